//! A StatefulSet with authentication that moves in during a storm, as `docs/move-in.md` has it.

use anyhow::{Context, Result, ensure};
use quorate_e2e::{Etcd, Namespace, Source, Testbed, Writer, condition, holds, kubectl, within};
use serde_json::json;

use crate::{ATTEMPT, PACE, RECOVERY, ledger::say};

const PASSWORD: &str = "the-old-one";

pub struct Move {
    pub new: Etcd,
    /// On the source's Service throughout.
    writer: Writer,
}

impl Move {
    pub async fn prepare(testbed: &Testbed, version: &str) -> Result<Self> {
        let ns = Namespace::create(testbed, "move").await?;
        let mut source = Source::start(&ns, 3, version, "", None).await?;
        source.enable_auth(PASSWORD).await?;
        ns.secret("old-root", &[("password", PASSWORD)]).await?;
        let writer = Writer::through_service_at(source.etcd, ATTEMPT, PACE).await?;
        Ok(Self { new: Etcd { password: Some(PASSWORD.into()), ..ns.etcd("moved") }, writer })
    }

    pub async fn run(&self) -> Result<()> {
        let (new, ns) = (&self.new, &self.new.namespace);
        let join = json!({"authSecret": "old-root", "endpoints": ["http://old-client:2379"]});
        let spec = json!({"size": 3, "auth": {}, "bootstrap": {"join": join}});
        within(RECOVERY, "the manifest to be applied", async || new.apply(json!({}), spec.clone()).await).await?;
        within(RECOVERY, "the join", async || {
            let status = new.status().await?;
            ensure!(condition(&status, "Ready")["reason"] == "Joined", "{}", condition(&status, "Ready"));
            let selector = json!({"spec": {"selector": {"app": "etcd", "etcd_cluster": new.name}}}).to_string();
            ns.kubectl(&["patch", "service", "old-client", "--patch", &selector]).await?;
            new.edit(json!({"bootstrap": {"join": {"takeOver": true}}})).await
        })
        .await?;
        within(RECOVERY, "the source to be out", async || {
            let status = new.status().await?;
            let message = condition(&status, "Ready")["message"].as_str().unwrap_or_default();
            if let Some((_, command)) = message.split_once("no other yet: kubectl ") {
                kubectl(&command.split(' ').collect::<Vec<_>>()).await?;
            }
            holds!(status["join"]["phase"] == "Done", "{message}")
        })
        .await?;
        say("the StatefulSet has moved in");
        Ok(())
    }

    pub async fn finish(self) -> Result<()> {
        self.new.finish(self.writer).await.context("after the move")?;
        self.new.namespace.delete().await
    }
}
