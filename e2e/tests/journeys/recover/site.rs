//! What outlives a disaster: the bucket, and somebody's shell with its keys and `key.txt`.

use anyhow::{Result, ensure};
use quorate_e2e::{Namespace, condition, eventually, holds, kubectl};
use serde_json::Value;

use crate::{backup::BACKUP, manual::Manual, restore::page::Page, shell::Shell};

pub struct Site<'a> {
    pub ns: &'a Namespace,
    pub page: Page,
    pub shell: Shell<'a>,
}

impl<'a> Site<'a> {
    pub async fn open(ns: &'a Namespace, page: Page) -> Result<Self> {
        let (shell, get) = (Shell::new(ns)?, format!("kubectl -n {} get secret", ns.name));
        let keys = format!("mkdir .aws && {get} aws -o jsonpath={{.data.credentials}} | base64 -d >.aws/credentials");
        shell
            .says(&format!("{keys} && {get} backup-key -o 'jsonpath={{.data.key\\.txt}}' | base64 -d >key.txt"), 0, "")
            .await?;
        Ok(Self { ns, page, shell })
    }

    /// The line, with the store's address in its environment. The alias `store` of `mc` has all rights.
    pub fn with_store(&self, line: &str) -> String {
        let bucket = &self.page.bucket;
        format!("export AWS_ENDPOINT_URL={} MC_HOST_store={}; {line}", bucket.endpoint, bucket.mc_host())
    }

    pub async fn says(&self, line: &str, code: i32, words: &str) -> Result<String> {
        self.shell.says(&self.with_store(line), code, words).await
    }

    /// The command of the disaster page that has these words, with the reader's own names.
    pub fn command(&self, words: &str) -> Result<String> {
        let line = Manual::page("disaster-recovery.md")?.command(words)?;
        let line = line.replace("my-bucket", &self.page.bucket.name).replace("my-namespace", &self.ns.name);
        Ok(line.replace("age1yourpublickey", &self.page.recipient))
    }

    /// The namespace that `recover` made lacks the label by which a failed journey's is cleaned up.
    pub async fn label_namespace(&self) -> Result<()> {
        kubectl(&["label", "namespace", &self.ns.name, "--overwrite", "quorate.test/journey=true"]).await.map(drop)
    }

    /// Waits for this reason of one of a schedule's conditions.
    pub async fn reports(&self, name: &str, kind: &str, reason: &str) -> Result<Value> {
        eventually(&format!("{kind} of {name} to be {reason}"), async || {
            let status = self.ns.get(BACKUP, name).await?["status"].take();
            if condition(&status, kind)["reason"] != reason {
                // By itself the operator looks only once a minute.
                let nudge = format!("quorate.test/nudge={}", jiff::Timestamp::now().as_second() / 2);
                self.ns.kubectl(&["annotate", "--overwrite", BACKUP, name, &nudge]).await?;
                anyhow::bail!("{status:#}");
            }
            Ok(status)
        })
        .await
    }

    pub async fn wait_for_log(&self, key: &str, value: &str) -> Result<()> {
        let get = format!("kubectl quorate archive get s3://{}/example {key} -i key.txt", self.page.bucket.name);
        eventually("the log to have the write", async || {
            let found = self.says(&get, 0, "").await?;
            holds!(found == value, "it has {found:?}")
        })
        .await
    }

    pub async fn lose_namespace(&self) -> Result<()> {
        let name = &self.ns.name;
        self.ns.delete().await?;
        eventually("the namespace and its volumes to go", async || {
            let left = kubectl(&["get", "namespace", name, "--ignore-not-found"]).await?;
            let claimed = kubectl(&["get", "pv", "--output=jsonpath={.items[*].spec.claimRef.namespace}"]).await?;
            ensure!(left.is_empty() && !claimed.contains(name), "{left} {claimed}");
            Ok(())
        })
        .await
    }
}
