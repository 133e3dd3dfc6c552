//! The recipes of `docs/applications.md`, as they are written.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use quorate_e2e::{Application, Etcd, Library, Namespace, chosen_etcd, merged};
use serde_json::{Value, json};

use crate::{manual::Manual, shell::Shell};

fn block(heading: &str, language: &str) -> Result<String> {
    Manual::page("applications.md")?.section(heading)?.first_block(language)
}

/// Runs one line of the commands under a heading.
pub async fn run(ns: &Namespace, heading: &str, line: usize) -> Result<String> {
    let commands = block(heading, "sh")?;
    let line = commands.lines().nth(line).with_context(|| format!("too few commands under {heading:?}"))?;
    let shell = Shell::new(ns)?;
    shell.says(&line.replacen("kubectl", &format!("kubectl -n {}", ns.name), 1), 0, "").await
}

/// The page's cluster.
pub struct Example {
    /// As root.
    pub etcd: Etcd,
}

impl Example {
    /// Applies the first manifest, with `spec` merged in, and waits until the cluster has settled.
    pub async fn create(ns: &Namespace, spec: Value) -> Result<Self> {
        let manifest: Value = serde_saphyr::from_str(&block("Users", "yaml")?)?;
        let spec = merged(json!({"version": chosen_etcd()}), spec);
        ns.apply(&merged(manifest, json!({"spec": spec})).to_string()).await?;
        let anonymous = ns.auto_tls_etcd("example");
        anonymous.says("Ready", "Settled", "").await?;
        let etcd = Etcd { password: ns.secret_data("example-user-root").await?.remove("password"), ..anonymous };
        etcd.settled().await?;
        Ok(Self { etcd })
    }

    /// Applies the patch under a heading, and waits until the cluster has settled.
    pub async fn follow(&self, heading: &str) -> Result<Value> {
        self.patch(&block(heading, "yaml")?).await
    }

    pub async fn patch(&self, patch: &str) -> Result<Value> {
        self.etcd.namespace.kubectl(&["patch", "etcd/example", "--type", "merge", "--patch", patch]).await?;
        self.etcd.settled().await
    }

    pub async fn secret(&self, user: &str) -> Result<BTreeMap<String, String>> {
        self.etcd.namespace.secret_data(&format!("example-user-{user}")).await
    }

    pub async fn application(&self, library: Library, user: &str) -> Result<Application> {
        Application::start(library, &self.secret(user).await?)
    }
}
