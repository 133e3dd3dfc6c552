//! An EtcdCluster as its owner sees it: the spec, the status, and etcd's own member list.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::{ResourceExt, api::ListParams};
use serde_json::{Value, json};

use crate::{Etcd, Install, Member, Namespace, Operator, Writer, chosen_etcd, condition, eventually};

const KIND: &str = "EtcdCluster";

/// The shortest spec of this size, which has volumes.
pub fn durable(size: usize) -> Value {
    json!({"size": size, "version": chosen_etcd()})
}

/// The objects of `patch` merged into those of `base`.
pub fn merged(mut base: Value, patch: Value) -> Value {
    let (true, Value::Object(fields)) = (base.is_object(), &patch) else { return patch };
    for (key, value) in fields {
        base[key] = merged(base[key].take(), value.clone());
    }
    base
}

/// Member IDs by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Membership {
    pub voters: BTreeMap<String, u64>,
    pub learners: BTreeMap<String, u64>,
}

impl Membership {
    pub fn names(&self) -> Vec<String> {
        self.voters.keys().cloned().collect()
    }

    /// The voters that `later` no longer has.
    pub fn lost_in(&self, later: &Self) -> Vec<String> {
        let lost = self.voters.iter().filter(|(name, id)| later.voters.get(*name) != Some(id));
        lost.map(|(name, _)| name.clone()).collect()
    }
}

impl Namespace {
    /// Installs a cluster operator for this namespace alone, which a test may disturb while others run.
    pub async fn own_operator(&self) -> Result<Install> {
        self.own(Operator::Cluster, &[]).await
    }

    /// The same for any operator, with further arguments for Helm.
    pub async fn own(&self, operator: Operator, args: &[&str]) -> Result<Install> {
        let own = Install { namespace: self.name.clone(), ..self.operator(operator) };
        own.deploy(&[&["--set=watch=namespace,crds.install=false"], args].concat()).await?;
        Ok(own)
    }

    /// Creates an object of an install's kind, for that install to manage.
    pub async fn put_for(&self, install: &Install, name: &str, spec: Value) -> Result<()> {
        let metadata =
            json!({"name": name, "annotations": {quorate_core::api::MANAGED_BY_ANNOTATION: install.claim()}});
        let (version, kind) = ("etcd.database.coreos.com/v1beta2", install.operator.kind());
        let object = json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec});
        self.objects(kind).create(&Default::default(), &serde_json::from_value(object)?).await?;
        Ok(())
    }
}

impl Etcd {
    /// Applies the EtcdCluster with this metadata, and does not wait.
    pub async fn apply(&self, metadata: Value, spec: Value) -> Result<()> {
        let metadata = merged(json!({"name": self.name}), metadata);
        let version = "etcd.database.coreos.com/v1beta2";
        let object = json!({"apiVersion": version, "kind": KIND, "metadata": metadata, "spec": spec});
        self.namespace.apply(&object.to_string()).await
    }

    /// Applies the EtcdCluster for one install to manage, and does not wait.
    pub async fn apply_for(&self, install: &Install, spec: Value) -> Result<()> {
        self.apply(json!({"annotations": {quorate_core::api::MANAGED_BY_ANNOTATION: install.claim()}}), spec).await
    }

    /// Merges `spec` into the cluster's. A null removes a field.
    pub async fn edit(&self, spec: Value) -> Result<()> {
        self.namespace.edit(KIND, &self.name, spec).await
    }

    /// Edits, and waits until the cluster has [`settled`](Self::settled).
    pub async fn change(&self, spec: Value) -> Result<Value> {
        self.edit(spec).await?;
        self.settled().await
    }

    pub async fn status(&self) -> Result<Value> {
        Ok(self.namespace.get(KIND, &self.name).await?["status"].take())
    }

    /// Waits for a status about the present spec that passes `test`.
    pub async fn until(&self, what: &str, test: impl Fn(&Value) -> bool) -> Result<Value> {
        self.namespace.status(KIND, &self.name, what, test).await
    }

    /// Waits for a condition with this reason, and `words` in its message. Returns the status.
    pub async fn says(&self, kind: &str, reason: &str, words: &str) -> Result<Value> {
        self.until(&format!("{kind} to be {reason}, with {words:?}"), |status| {
            let condition = condition(status, kind);
            condition["reason"] == reason && condition["message"].as_str().unwrap_or_default().contains(words)
        })
        .await
    }

    /// Waits until the operator has nothing left to do, and the cluster is [`ready`](Self::ready).
    pub async fn settled(&self) -> Result<Value> {
        self.says("Ready", "Settled", "").await?;
        self.ready().await?;
        self.says("Ready", "Settled", "").await
    }

    /// Waits until the cluster has settled without this member.
    pub async fn replaced(&self, member: &str) -> Result<Value> {
        self.until(&format!("{member} to go"), |status| !status["members"].to_string().contains(member)).await?;
        self.settled().await
    }

    /// Waits until status has caught up with the sizes and revisions that it reports at most once a minute.
    pub async fn idle(&self) -> Result<()> {
        eventually("status to have the latest sizes and revisions", async || {
            let status = self.settled().await?;
            for member in self.members().await? {
                let live = self.connect(&member).await?.status().await?;
                let live = json!([live.header().context("no header")?.revision(), live.db_size()]);
                let reported = json!([status["revision"], member_status(&status, &member.name)["dbSize"]]);
                ensure!(live == reported, "[revision, size] of {} is {live}, and reported as {reported}", member.name);
            }
            Ok(())
        })
        .await
    }

    /// The member list, read from a member that has quorum.
    pub async fn membership(&self) -> Result<Membership> {
        eventually("the member list", async || {
            let mut client = self.client().await?;
            client.get("current", None).await?;
            let mut membership = Membership::default();
            for member in client.member_list().await?.members() {
                // One that has not started has no name yet.
                let name = member.peer_urls().first().and_then(|url| url.split(['/', '.']).nth(2));
                let group = if member.is_learner() { &mut membership.learners } else { &mut membership.voters };
                group.insert(name.context("no peer URL")?.to_owned(), member.id());
            }
            Ok(membership)
        })
        .await
    }

    /// Waits for this many voters and a learner that is none of `known`, and returns the learner's name.
    pub async fn learner_beside(&self, voters: usize, known: &[&str]) -> Result<String> {
        eventually(&format!("{voters} voters and a new learner"), async || {
            let now = self.membership().await?;
            let learner =
                now.learners.keys().find(|name| now.voters.len() == voters && !known.contains(&name.as_str()));
            learner.cloned().with_context(|| format!("{now:x?}"))
        })
        .await
    }

    /// The raft leader, and the other serving members.
    pub async fn roles(&self) -> Result<(Member, Vec<Member>)> {
        eventually("a raft leader", async || {
            let (leader, voters) = (self.client().await?.status().await?.leader(), self.membership().await?.voters);
            let (mut leaders, followers): (Vec<_>, _) =
                self.serving().await?.into_iter().partition(|member| voters.get(&member.name) == Some(&leader));
            Ok((leaders.pop().context("no serving member leads")?, followers))
        })
        .await
    }

    pub async fn pod(&self, member: &str) -> Result<Pod> {
        Ok(self.namespace.api::<Pod>().get(member).await?)
    }

    /// The UID of each pod, and how often its containers have restarted.
    pub async fn incarnations(&self) -> Result<BTreeMap<String, (String, i32)>> {
        let restarts = |pod: &Pod| {
            pod.status
                .iter()
                .flat_map(|status| status.container_statuses.iter().flatten())
                .map(|status| status.restart_count)
                .sum()
        };
        Ok(self
            .pods()
            .await?
            .iter()
            .map(|pod| (pod.name_any(), (pod.uid().unwrap_or_default(), restarts(pod))))
            .collect())
    }

    /// The cluster's volume claims by name, as JSON.
    pub async fn claims(&self) -> Result<BTreeMap<String, Value>> {
        let ours = ListParams::default().labels(&format!("etcd_cluster={}", self.name));
        let claims = self.namespace.api::<PersistentVolumeClaim>().list(&ours).await?;
        Ok(claims.into_iter().map(|claim| (claim.name_any(), json!(claim))).collect())
    }

    /// The pods that an operator has deleted or evicted, in order.
    pub async fn stopped_since(&self, since: Timestamp) -> Result<Vec<String>> {
        let mut writes = self.namespace.writes_since(since).await?;
        writes
            .retain(|write| write.resource == "pods/eviction" || (write.resource == "pods" && write.verb == "delete"));
        writes.retain(|write| write.succeeded() && write.name.starts_with(&format!("{}-", self.name)));
        Ok(writes.into_iter().map(|write| write.name).collect())
    }

    /// The end of a journey: the cluster settles, the writer still gets through, and the standing checks hold.
    pub async fn finish(&self, writer: Writer) -> Result<()> {
        self.settled().await?;
        self.check(&writer.stop().await?).await
    }
}

/// A member's entry in a cluster's status, or null.
pub fn member_status<'a>(status: &'a Value, name: &str) -> &'a Value {
    let mut details = status["members"]["details"].as_array().into_iter().flatten();
    details.find(|member| member["name"] == name).unwrap_or(&Value::Null)
}
