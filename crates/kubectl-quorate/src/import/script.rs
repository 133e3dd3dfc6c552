//! A plan, and its commands for bash. Whatever was read from Kubernetes is quoted, or kept to one line of a comment.

use serde::Serialize;
use serde_json::Value;

use super::settings::SecretKey;
use crate::{
    exit::{Failure, Outcome},
    output::{command, plain},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Way {
    Join,
    Restore,
}

#[derive(Serialize)]
pub struct Plan {
    pub summary: Vec<String>,
    pub way: Way,
    pub cluster: Value,
    /// What would fight the move, and how to turn it off.
    pub hazards: Vec<Step>,
    pub steps: Vec<Step>,
}

#[derive(Serialize)]
pub struct Step {
    pub text: Vec<String>,
    pub commands: Vec<String>,
}

impl Step {
    pub fn new<T: Into<String>>(text: impl IntoIterator<Item = T>) -> Self {
        Self { text: text.into_iter().map(Into::into).collect(), commands: Vec::new() }
    }

    pub fn running(mut self, commands: impl IntoIterator<Item = String>) -> Self {
        self.commands.extend(commands);
        self
    }

    fn render(&self, mark: &str) -> String {
        let comment =
            |(index, line): (usize, &String)| format!("# {:3}{}\n", if index == 0 { mark } else { "" }, plain(line));
        let commands = self.commands.iter().map(|command| format!("{command}\n"));
        self.text.iter().enumerate().map(comment).chain(commands).collect()
    }
}

impl Plan {
    pub fn render(&self) -> String {
        let summary = self.summary.iter().map(|line| format!("# {}\n", plain(line))).collect();
        let hazards = self.hazards.iter().map(|hazard| hazard.render("!"));
        let steps = self.steps.iter().zip(1..).map(|(step, number)| step.render(&format!("{number}.")));
        [summary].into_iter().chain(hazards).chain(steps).collect::<Vec<String>>().join("\n")
    }
}

/// The flags that lead to the source's namespace.
pub struct Kubectl<'a>(pub &'a [String]);

impl Kubectl<'_> {
    pub fn run(&self, words: &[&str]) -> String {
        format!("kubectl {} {}", command(self.0), command(words))
    }

    pub fn plugin(&self, words: &[&str]) -> String {
        format!("kubectl quorate {} {}", command(self.0), command(words))
    }

    /// A flag that Helm lacks is kept, so that it refuses the command and does not go to another cluster.
    pub fn helm(&self, words: &[&str]) -> String {
        let flags = self.0.iter().map(|word| match word.as_str() {
            "--context" => "--kube-context",
            "--server" => "--kube-apiserver",
            "--as" => "--kube-as-user",
            other => other,
        });
        format!("helm {} {}", command(flags), command(words))
    }

    pub fn patch(&self, kind: &str, name: &str, patch: &Value) -> String {
        let type_ = if patch.is_array() { "json" } else { "merge" };
        format!(
            "{} '{}'",
            self.run(&["patch", kind, name, "--type", type_, "--patch"]),
            patch.to_string().replace('\'', r"'\''")
        )
    }

    pub fn apply(&self, object: &Value) -> Outcome<String> {
        let yaml = serde_saphyr::to_string(object)
            .map_err(|error| Failure::new(format!("cannot print a manifest: {error}")))?;
        Ok(format!("{} <<'EOF'\n{}\nEOF", self.run(&["apply", "-f", "-"]), yaml.trim_end()))
    }

    /// Each file is a word for the shell.
    pub fn create_secret(&self, name: &str, files: &[(&str, String)]) -> String {
        let files = files.iter().map(|(key, file)| format!(" \\\n  --from-file={key}={file}"));
        [self.run(&["create", "secret", "generic", name])].into_iter().chain(files).collect()
    }

    /// A pipe with a Secret's value, which is thus on no command line.
    pub fn value_of(&self, SecretKey { secret, key }: &SecretKey) -> String {
        let path = format!("jsonpath={{.data.{}}}", key.replace('.', r"\."));
        format!("<({} | base64 -d)", self.run(&["get", "secret", secret, "-o", &path]))
    }
}
