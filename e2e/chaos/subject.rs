//! A cluster under test, with its clients and its backups.

use std::{cell::RefCell, collections::BTreeSet, ops::Range};

use anyhow::{Context, Result, ensure};
use quorate_e2e::{Etcd, Namespace, Writer, condition, eventually, merged, within};
use serde_json::{Value, json};

use crate::{
    ATTEMPT, PACE, RECOVERY,
    acknowledged::Acknowledged,
    availability::{Account, Observer},
    backups::{Backups, Setting},
    clients::Clients,
    ledger::Ledger,
    mirror::Mirror,
};

/// The declared user that the writer logs in as.
const WRITER: &str = "writer";
const GUESTS: [&str; 2] = ["ann", "bob"];

/// Only one kind goes without TLS. Pod addresses are reused, and a client could otherwise reach the wrong cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It has users, a change log and a drill, and some of its keys are restored again and again.
    Durable,
    /// Its certificates last minutes, and its CAs are rotated.
    Rotating,
    /// It has no volumes.
    Fleeting,
    /// It has users and a change log, and is restored whole again and again.
    Restored,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Durable, Self::Rotating, Self::Fleeting, Self::Restored];
}

pub struct Subject {
    pub kind: Kind,
    pub etcd: Etcd,
    pub backups: Backups,
    /// On the client Service.
    pub writer: Writer,
    /// The revisions that whole restores have undone.
    pub undone: RefCell<Vec<Range<i64>>>,
    /// `None` where restores take the keys back, which is not linearizable.
    clients: Option<Clients>,
    observer: Observer,
}

/// `auth.users`: the writer, and the guests that `pick` chooses, each with a prefix of its choice.
pub fn users(pick: usize) -> Value {
    let user =
        |name: &str, prefix: String| json!({"name": name, "permissions": [{"prefix": prefix, "access": "ReadWrite"}]});
    let guests = GUESTS.into_iter().enumerate().filter(|(place, _)| pick >> place & 1 == 1);
    let guests = guests.map(|(_, name)| user(name, format!("/{name}/{pick}/")));
    [user(WRITER, "/writer/".into())].into_iter().chain(guests).collect()
}

impl Subject {
    pub async fn create(ns: &Namespace, kind: Kind, mirror: &Mirror, setting: &Setting<'_>) -> Result<Self> {
        // At the usual cost, clients that keep logging in would take the cores that twenty members share.
        let secure =
            json!({"TLS": {"auto": {}}, "auth": {"users": users(0)}, "etcd": {"extraArgs": ["--bcrypt-cost=4"]}});
        let (etcd, spec) = match kind {
            Kind::Durable => (ns.auto_tls_etcd("durable"), secure),
            Kind::Rotating => (ns.auto_tls_etcd("rotating"), json!({"TLS": {"auto": {"lifetime": "5m"}}})),
            Kind::Fleeting => (ns.etcd("fleeting"), json!({"ephemeral": true})),
            Kind::Restored => (ns.auto_tls_etcd("restored"), secure),
        };
        let has_users = !spec["auth"].is_null();
        let version = setting.versions.first();
        // With two, a member here takes a quarter more CPU time.
        let pod = json!({"etcdEnv": [{"name": "GOMAXPROCS", "value": "1"}]});
        let common = json!({"size": 3, "version": version, "replaceAfter": "1m", "pod": pod});
        etcd.apply(json!({}), merged(spec, common)).await?;
        etcd.says("Ready", "Settled", "").await?;
        let etcd = Etcd { secrets: Some(mirror.secrets.clone()), ..etcd };
        let (etcd, application) = if has_users {
            (as_user(&etcd, "root").await?, as_user(&etcd, WRITER).await?)
        } else {
            (etcd.clone(), etcd)
        };
        etcd.settled().await?;

        let (observer, clients) =
            (Observer::start(&etcd, mirror), (kind != Kind::Restored).then(|| Clients::start(&etcd)));
        let writer = Writer::through_service_at(application, ATTEMPT, PACE).await?;
        let backups = Backups::start(&etcd, setting, has_users, kind == Kind::Durable).await?;
        if backups.is_continuous {
            backups.logged_point(&writer).await?;
        }
        Ok(Self { kind, etcd, backups, writer, undone: RefCell::default(), clients, observer })
    }

    fn acknowledged(&self) -> Acknowledged {
        Acknowledged { written: self.writer.written(), undone: self.undone.borrow().clone() }
    }

    pub fn account(&self, ledger: &Ledger) -> Account {
        self.observer.account(&self.writer.written().times, &ledger.bearing_on(&self.etcd.name))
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
        self.check_data().await.with_context(|| name.clone())?;
        self.check_users().await.with_context(|| name.clone())?;
        self.backups.check_caught_up().await?;
        if self.backups.is_continuous {
            self.backups.logged_point(&self.writer).await?;
        }
        // Each takes a loop device.
        for claim in etcd.status().await?["retiredVolumes"].as_array().into_iter().flatten().filter_map(Value::as_str) {
            etcd.namespace.kubectl(&["delete", "--wait=false", "--ignore-not-found", "pvc", claim]).await?;
        }
        Ok(())
    }

    async fn check_data(&self) -> Result<()> {
        let acknowledged = self.acknowledged();
        let revision = acknowledged.check(&eventually("a login", async || self.etcd.client().await).await?).await?;
        ensure!(acknowledged.written.revisions.last() <= Some(&revision), "it has gone back to revision {revision}");
        self.etcd.check_agreement().await?;
        match &self.clients {
            Some(clients) => clients.check().await.map(drop),
            None => Ok(()),
        }
    }

    /// etcd has the declared users and no others, and each can write only under its prefix.
    async fn check_users(&self) -> Result<()> {
        let cluster = self.etcd.namespace.get("EtcdCluster", &self.etcd.name).await?;
        let Some(declared) = cluster["spec"]["auth"]["users"].as_array() else { return Ok(()) };
        let found = self.etcd.client().await?.user_list().await?;
        ensure!(found.users().len() == declared.len() + 1, "etcd has the users {:?}", found.users());
        for user in declared {
            let (name, prefix) =
                user["name"].as_str().zip(user["permissions"][0]["prefix"].as_str()).context("no user")?;
            let etcd = as_user(&self.etcd, name).await?;
            etcd.put(&format!("{prefix}guest"), "").await.with_context(|| format!("as {name}"))?;
            let refusal = etcd.put(&format!("/{name}"), "").await.err().context("a write was not refused")?;
            ensure!(refusal.to_string().contains("permission denied"), "{name} got: {refusal:#}");
        }
        Ok(())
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
        let acknowledged = Acknowledged { written: self.writer.stop().await?, undone: self.undone.take() };
        let (name, written, mut client) = (&self.etcd.name, &acknowledged.written, self.etcd.client().await?);
        let mut summary =
            format!("{name}: {} writes, longest pause {:.0?}", written.revisions.len(), written.longest_pause);
        acknowledged.check(&client).await?;
        if let Some(clients) = &mut self.clients {
            clients.stop().await;
            summary += &format!("; {}", clients.check().await?);
        }
        let backups = self.backups.check_all(&acknowledged, self.clients.as_ref(), had_store_outage).await;
        summary += &format!("; {}", backups.with_context(|| format!("the backups of {name}"))?);

        let (last, _) = written.keys().last().context("nothing was written")?;
        client = self.etcd.client().await?;
        client.delete(last, None).await?;
        let mut planted = vec![(acknowledged.check(&client).await.map(drop), "lacks")];
        if let Some(clients) = &self.clients {
            clients.undo_a_write().await?;
            planted.push((clients.check().await.map(drop), "not linearizable"));
        }
        summary += &format!("; {} planted losses caught", planted.len());
        for (outcome, complaint) in planted {
            let error = outcome.err().context("a planted loss went unnoticed")?;
            ensure!(error.to_string().contains(complaint), "a planted loss gave: {error:#}");
        }
        Ok(summary)
    }
}

/// With the password in the Secret that the operator made.
async fn as_user(etcd: &Etcd, user: &str) -> Result<Etcd> {
    let password = etcd.namespace.secret_data(&format!("{}-user-{user}", etcd.name)).await?.remove("password");
    Ok(Etcd { user: user.to_owned(), password, ..etcd.clone() })
}
