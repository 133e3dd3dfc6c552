//! Runs command lines, with the plugin on the `PATH`.

use std::{path::Path, process::Stdio};

use anyhow::{Context, Result, ensure};
use quorate_e2e::{LocalEtcd, Namespace, PATIENCE};
use serde_json::Value;
use tempfile::TempDir;
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

/// Somebody's shell, in an empty folder that is also their home and holds their temporary files.
pub struct Shell<'a> {
    ns: &'a Namespace,
    pub folder: TempDir,
}

impl<'a> Shell<'a> {
    pub fn new(ns: &'a Namespace) -> Result<Self> {
        let folder = TempDir::new()?;
        std::fs::create_dir(folder.path().join("tmp"))?;
        Ok(Self { ns, folder })
    }

    /// Returns standard output, if the line ends with `code` and says `words` anywhere. `$Q` is the plugin.
    pub async fn expect(&self, line: &str, input: &str, code: i32, words: &str) -> Result<String> {
        let test = std::env::current_exe()?;
        let built = test.parent().and_then(Path::parent).context("no target folder")?;
        let etcd = LocalEtcd::usual_program()?.with_file_name("");
        let mut child = Command::new("bash")
            .args(["-c", line])
            .env_clear()
            .env("PATH", format!("{}:{}:{}", built.display(), etcd.display(), std::env::var("PATH")?))
            .envs([("HOME", self.folder.path()), ("TMPDIR", &self.folder.path().join("tmp"))])
            .env("KUBECONFIG", self.ns.testbed.state.join("kubeconfig"))
            .env("Q", format!("kubectl quorate -n {}", self.ns.name))
            .current_dir(&self.folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        child.stdin.take().context("no pipe")?.write_all(input.as_bytes()).await?;
        let output = timeout(PATIENCE * 2, child.wait_with_output()).await.with_context(|| line.to_owned())??;
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let is_so = output.status.code() == Some(code) && (out.contains(words) || err.contains(words));
        ensure!(is_so, "`{line}` should end with {code} and say {words:?}. {}:\n{out}\n{err}", output.status);
        Ok(out)
    }

    pub async fn says(&self, line: &str, code: i32, words: &str) -> Result<String> {
        self.expect(line, "", code, words).await
    }

    /// Runs the line on a terminal, where `answer` is typed. Returns all that the terminal showed.
    pub async fn answer(&self, line: &str, answer: &str, code: i32, words: &str) -> Result<String> {
        std::fs::write(self.folder.path().join("line"), line)?;
        let script = "script --quiet --return --command 'bash line' /dev/null";
        self.expect(script, &format!("{answer}\n"), code, words).await.with_context(|| line.to_owned())
    }

    pub async fn json(&self, line: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.says(line, 0, "").await?)?)
    }
}
