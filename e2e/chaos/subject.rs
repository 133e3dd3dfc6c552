//! A cluster under test, with its clients and its backups.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use quorate_e2e::{Etcd, Link, Namespace, Writer, condition, durable, merged, within};
use serde_json::json;

use crate::{RECOVERY, backups::Backups, clients::Clients};

/// Only one kind goes without TLS. Pod addresses are reused, and a client could otherwise reach the wrong cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Durable,
    /// Its certificates last minutes, and its CAs are rotated.
    Rotating,
    /// It has no volumes.
    Fleeting,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Durable, Self::Rotating, Self::Fleeting];
}

pub struct Subject {
    pub kind: Kind,
    pub etcd: Etcd,
    pub backups: Backups,
    clients: Clients,
    writer: Writer,
}

impl Subject {
    pub async fn create(ns: &Namespace, kind: Kind, version: &str, store: &Link) -> Result<Self> {
        let (etcd, spec) = match kind {
            Kind::Durable => (ns.auto_tls_etcd("durable"), merged(durable(3), json!({"TLS": {"auto": {}}}))),
            Kind::Rotating => {
                (ns.auto_tls_etcd("rotating"), merged(durable(3), json!({"TLS": {"auto": {"lifetime": "5m"}}})))
            }
            Kind::Fleeting => (ns.etcd("fleeting"), json!({"size": 3, "ephemeral": true})),
        };
        etcd.apply(json!({}), merged(spec, json!({"version": version, "replaceAfter": "1m"}))).await?;
        etcd.settled().await?;
        let (clients, writer) = (Clients::start(&etcd), etcd.writer().await?);
        Ok(Self { kind, backups: Backups::start(&etcd, kind, store).await?, etcd, clients, writer })
    }

    /// Checks that once the faults have ended, the cluster reaches its spec and has every acknowledged write.
    pub async fn check_settles(&self) -> Result<()> {
        let (etcd, name) = (&self.etcd, &self.etcd.name);
        within(RECOVERY, &format!("{name} to settle"), async || {
            let object = etcd.namespace.get("EtcdCluster", name).await?;
            let (spec, status) = (&object["spec"], &object["status"]);
            let ready = condition(status, "Ready");
            ensure!(status["observedGeneration"] == object["metadata"]["generation"], "the status is out of date");
            ensure!(ready["reason"] == "Settled" && status["currentVersion"] == spec["version"], "{ready}");
            let pods = etcd.pods().await?.len();
            ensure!(spec["size"] == pods && self.is_whole().await?, "status says Settled, with {pods} pods");
            Ok(())
        })
        .await?;
        self.writer.progress().await?;
        etcd.check(&self.writer.written()).await.with_context(|| name.clone())?;
        self.clients.check().await.with_context(|| name.clone())?;
        self.backups.check_caught_up().await
    }

    /// Whether three or more voters all have their data and are not about to lose it, so that one may be destroyed.
    pub async fn is_whole(&self) -> Result<bool> {
        let (members, claims) = (self.etcd.members().await?, self.etcd.claims().await?);
        let mut voters = BTreeSet::new();
        for member in &members {
            let Ok(mut client) = self.etcd.connect(member).await else { continue };
            if client.get("current", None).await.is_ok() {
                let list = client.member_list().await?;
                voters.extend(
                    list.members().iter().filter(|member| !member.is_learner()).map(|member| member.name().to_owned()),
                );
                break;
            }
        }
        for voter in &voters {
            let Some(member) = members.iter().find(|member| &member.name == voter) else { return Ok(false) };
            let is_going = self.etcd.pod(voter).await?.metadata.deletion_timestamp.is_some()
                || claims.get(voter).is_some_and(|claim| !claim["metadata"]["deletionTimestamp"].is_null());
            if is_going || self.etcd.connect(member).await?.get("current", None).await.is_err() {
                return Ok(false);
            }
        }
        Ok(voters.len() >= 3)
    }

    /// Restores every backup, and shows that the checks can fail. Returns a summary.
    pub async fn finish(mut self, had_store_outage: bool) -> Result<String> {
        let written = self.writer.stop().await?;
        self.clients.stop().await;
        let (name, operations) = (&self.etcd.name, self.clients.check().await?);
        self.etcd.check(&written).await?;
        let backups = self
            .backups
            .check_all(&written, had_store_outage)
            .await
            .with_context(|| format!("the backups of {name}"))?;

        let (key, _) = written.keys().nth(written.revisions.len() / 2).context("nothing was written")?;
        self.etcd.client().await?.delete(key, None).await?;
        self.clients.undo_a_write().await?;
        for (outcome, complaint) in
            [(self.etcd.check(&written).await, "1 of"), (self.clients.check().await.map(drop), "not linearizable")]
        {
            let error = outcome.err().context("a planted loss went unnoticed")?;
            ensure!(error.to_string().contains(complaint), "a planted loss gave: {error:#}");
        }
        Ok(format!(
            "{name}: {} writes kept, longest pause {:.0?}; {operations}; {backups}; two planted losses caught",
            written.revisions.len(),
            written.longest_pause,
        ))
    }
}
