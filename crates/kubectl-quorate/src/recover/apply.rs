//! Creates a plan's objects and follows them. Each step looks first, so that a second run carries on.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams},
};
use quorate_core::{
    api::{Condition, EtcdBackup, EtcdCluster, EtcdRestore, EtcdRestoreSpec, REQUESTED_BY_ANNOTATION, RestorePhase},
    reason::{
        Reason,
        condition::{READY, SPEC_ACCEPTED, STALLED},
    },
};
use serde::Serialize;
use serde_json::{Value, json};

use super::plan::{CLUSTER_LABEL, Plan};
use crate::{
    conditions,
    exit::{Code, Failure, Outcome},
    output::{self, Progress},
    restore::follow,
    session::{Kind, Session},
    wait,
};

/// Marks what a recovery made, and a later run may therefore take up, replace or delete.
const MARK: &str = "etcd.database.coreos.com/recovered";

fn is_ours(object: &impl ResourceExt) -> bool {
    object.annotations().contains_key(MARK)
}

fn marked<K: Kind>(object: &K) -> K {
    let mut object = object.clone();
    object.annotations_mut().insert(MARK.to_owned(), "true".to_owned());
    object
}

/// The value of a cluster's mark: what it and its Secrets were made from.
fn made_from(plan: &Plan) -> Value {
    let secrets: Vec<_> = plan.secrets.iter().map(ResourceExt::name_any).collect();
    json!({"spec": plan.cluster.spec, "history": plan.history, "Secrets": secrets})
}

/// What this run asks for and an earlier run's cluster lacks. An edit of the cluster since then is no difference.
fn differences(cluster: &EtcdCluster, wanted: &Value) -> Vec<String> {
    let mark = cluster.annotations().get(MARK);
    let earlier: Value = mark.and_then(|mark| serde_json::from_str(mark).ok()).unwrap_or_default();
    let (now, before, after) = (json!(cluster.spec), &earlier["spec"], &wanted["spec"]);
    let fields: BTreeSet<_> =
        [before, after].into_iter().filter_map(Value::as_object).flat_map(|spec| spec.keys()).collect();
    let of_spec = fields.into_iter().filter(|field| before[field] != after[field]);
    let of_spec = of_spec.map(|field| (format!("spec.{field}"), &now[field], &after[field]));
    let of_kit = ["history", "Secrets"].map(|field| (field.to_owned(), &earlier[field], &wanted[field]));
    let differing = of_spec.chain(of_kit).filter(|(_, has, wants)| has != wants);
    differing.map(|(field, has, wants)| format!("{field} is {has}, not {wants}")).collect()
}

/// Changes nothing. Returns whether the namespace has to be created.
pub async fn check(session: &Session, plan: &Plan) -> Outcome<bool> {
    let name = plan.cluster.name_any();
    let cluster = session.find::<EtcdCluster>(&name).await?;
    if cluster.as_ref().is_some_and(|cluster| !is_ours(cluster) || cluster.metadata.deletion_timestamp.is_some()) {
        return Err(Failure::new(format!(
            "nothing was changed: EtcdCluster {name:?} exists. To replace its data, use `kubectl quorate restore`"
        )));
    }
    let empty = cluster.as_ref().filter(|cluster| cluster.status.as_ref().is_none_or(|status| status.awaiting_restore));
    let differing = empty.map(|cluster| differences(cluster, &made_from(plan))).unwrap_or_default();
    if !differing.is_empty() {
        return Err(Failure::new(format!(
            "nothing was changed: an earlier run made EtcdCluster {name:?} from another plan: {}. Repeat that run's \
             flags, or delete EtcdRestore {} and the EtcdCluster, which still awaits its data",
            differing.join("; "),
            plan.restore.name_any()
        )));
    }
    let mut taken = Vec::new();
    if session.find::<EtcdRestore>(&plan.restore.name_any()).await?.is_some_and(|found| !is_ours(&found)) {
        taken.push(format!("EtcdRestore {}", plan.restore.name_any()));
    }
    for secret in &plan.for_restore {
        if session.find::<Secret>(&secret.name_any()).await?.is_some_and(|found| !is_ours(&found)) {
            taken.push(format!("Secret {}", secret.name_any()));
        }
    }
    // Once the cluster exists, its operator may have renewed them.
    for secret in plan.secrets.iter().filter(|_| cluster.is_none()) {
        let name = secret.name_any();
        match session.find::<Secret>(&name).await? {
            Some(found) if found.data == secret.data => {}
            Some(_) if secret.labels().contains_key(CLUSTER_LABEL) => taken.push(format!("Secret {name}")),
            Some(_) => output::warn(&format!("Secret {name} differs from the kit's, and is used as it is")),
            None => {}
        }
    }
    if let Some(backup) = &plan.backup
        && let Some(found) = session.find::<EtcdBackup>(&backup.name_any()).await?
        && found.spec.etcd_cluster != backup.spec.etcd_cluster
    {
        taken.push(format!("EtcdBackup {}", backup.name_any()));
    }
    if !taken.is_empty() {
        let taken = taken.join(", ");
        return Err(Failure::new(format!(
            "nothing was changed: these exist with other content. Delete them first: {taken}"
        )));
    }
    // Whoever may not read namespaces works in one that exists.
    let namespaces = Api::<Namespace>::all(session.client.clone());
    Ok(matches!(session.call("read the namespace", namespaces.get(&session.namespace)).await, Ok(None)))
}

/// Returns the cluster once it serves and its schedule has a backup, or with `no_wait` once all has been created.
pub async fn apply(session: &Session, plan: &Plan, lacks_namespace: bool, no_wait: bool) -> Outcome<EtcdCluster> {
    if lacks_namespace {
        let mut namespace = Namespace::default();
        namespace.metadata.name = Some(session.namespace.clone());
        let api = Api::all(session.client.clone());
        session.call("create the namespace", api.create(&PostParams::default(), &namespace)).await?;
    }
    validate(session, &plan.cluster).await?;
    // An older CRD would drop these, and another point would be restored.
    let choice = |restore: &EtcdRestore| (restore.spec.history.clone(), restore.spec.stores.clone());
    if validate(session, &plan.restore).await?.is_some_and(|taken| choice(&taken) != choice(&plan.restore)) {
        return Err(Failure::new("the EtcdRestore CRD lacks some fields: upgrade the restore operator"));
    }
    if let Some(backup) = &plan.backup {
        validate(session, backup).await?;
    }
    // First, or the cluster operator would make a new CA.
    for secret in plan.secrets.iter().chain(&plan.for_schedule) {
        ensure(session, secret).await?;
    }
    let mut cluster = plan.cluster.clone();
    cluster.annotations_mut().insert(MARK.to_owned(), made_from(plan).to_string());
    let cluster = ensure(session, &cluster).await?;
    let restore = start_restore(session, plan, &cluster).await?;
    if !no_wait {
        let outcome = match &restore {
            Some(restore) => follow::to_the_end(session, restore, &cluster).await.map(drop),
            None => serves(session, &cluster).await,
        };
        if outcome.as_ref().err().is_none_or(|failure| failure.code == Code::BAD_NEWS) {
            for secret in &plan.for_restore {
                remove(session, secret).await?;
            }
        }
        outcome?;
    }
    if let Some(backup) = &plan.backup {
        let backup = ensure(session, backup).await?;
        if !no_wait {
            runs(session, &backup).await?;
        }
    }
    session.get(&cluster.name_any()).await
}

/// What the API would store, unless the object exists.
async fn validate<K: Kind + Serialize>(session: &Session, object: &K) -> Outcome<Option<K>> {
    match session.find::<K>(&object.name_any()).await? {
        Some(_) => Ok(None),
        None => session.create(object, true).await.map(Some),
    }
}

async fn ensure<K: Kind + Serialize>(session: &Session, object: &K) -> Outcome<K> {
    if let Some(found) = session.find(&object.name_any()).await? {
        return Ok(found);
    }
    let created = session.create(object, false).await?;
    output::say(format!("Created {} {}.", K::kind(&()), object.name_any()));
    Ok(created)
}

/// Returns once it has gone.
async fn remove<K: Kind>(session: &Session, object: &K) -> Outcome<()> {
    let (name, api) = (object.name_any(), session.api::<K>());
    while let Some(found) = session.find::<K>(&name).await?.filter(is_ours) {
        match found.meta().deletion_timestamp {
            None => drop(session.call(&format!("delete {name:?}"), api.delete(&name, &DeleteParams::default())).await?),
            Some(_) => tokio::time::sleep(Duration::from_millis(250)).await,
        }
    }
    Ok(())
}

/// The restore to follow. Only a cluster that has no data is given one: it may have found its volumes again.
async fn start_restore(session: &Session, plan: &Plan, cluster: &EtcdCluster) -> Outcome<Option<EtcdRestore>> {
    let look = |cluster: EtcdCluster, progress: &mut Progress| {
        let status = cluster.status.unwrap_or_default();
        if status.awaiting_restore || !status.members.details.is_empty() {
            return Some(Ok(status.awaiting_restore));
        }
        waiting_for(&status.conditions, "the cluster operator", progress).map(Err)
    };
    let is_empty = wait::until(session, cluster, &mut Progress::new(), look).await??;
    let earlier = session.find::<EtcdRestore>(&plan.restore.name_any()).await?.filter(|earlier| {
        let phase = earlier.status.as_ref().and_then(|status| status.phase);
        let is_same = EtcdRestoreSpec { run_id: String::new(), ..earlier.spec.clone() } == plan.restore.spec;
        earlier.metadata.deletion_timestamp.is_none()
            && !phase.is_some_and(RestorePhase::is_final)
            && (is_same || !is_empty)
    });
    if earlier.is_none() && !is_empty {
        output::warn(
            "the cluster has data already, so nothing is restored. `kubectl quorate restore` would replace it",
        );
        return Ok(None);
    }
    if earlier.is_none() {
        remove(session, &plan.restore).await?;
    }
    for secret in &plan.for_restore {
        if session.find::<Secret>(&secret.name_any()).await?.is_some_and(|found| found.data != secret.data) {
            remove(session, secret).await?;
        }
        ensure(session, &marked(secret)).await?;
    }
    // The cluster remembers a restore that was given up, and would refuse the same one.
    let mut restore = marked(&plan.restore);
    restore.spec.run_id = Timestamp::now().to_string();
    restore.annotations_mut().extend(session.user().await.map(|user| (REQUESTED_BY_ANNOTATION.to_owned(), user)));
    ensure(session, &restore).await.map(Some)
}

/// Shows what an object waits for. Returns a failure that only a person can end.
fn waiting_for(conditions: &[Condition], operator: &str, progress: &mut Progress) -> Option<Failure> {
    let refused = Condition::find(conditions, SPEC_ACCEPTED).filter(|accepted| !accepted.is_true());
    let shown = refused.or(Condition::find(conditions, READY));
    progress.step(&shown.map_or(format!("Waiting for {operator}"), conditions::describe));
    let stalled = conditions::holding(conditions, STALLED).map(conditions::describe);
    stalled.map(|stalled| Failure::bad_news(format!("{stalled}. Mend that, and run this again")))
}

async fn serves(session: &Session, cluster: &EtcdCluster) -> Outcome<()> {
    let look = |cluster: EtcdCluster, progress: &mut Progress| {
        let status = cluster.status.unwrap_or_default();
        if status.members.ready.len() >= cluster.spec.size.unsigned_abs() as usize {
            return Some(Ok(()));
        }
        waiting_for(&status.conditions, "the cluster operator", progress).map(Err)
    };
    wait::until(session, cluster, &mut Progress::new(), look).await?
}

async fn runs(session: &Session, backup: &EtcdBackup) -> Outcome<()> {
    // These do not stall an EtcdBackup, but nobody else is about to mend them.
    const LASTING: [Reason; 4] =
        [Reason::AccessDenied, Reason::BucketNotFound, Reason::SecretNotFound, Reason::SecretKeyMissing];
    let look = |backup: EtcdBackup, progress: &mut Progress| {
        let (name, status) = (backup.name_any(), backup.status.unwrap_or_default());
        let ready = conditions::ready(&status.conditions);
        if ready.is_true() {
            return Some(Ok(()));
        }
        if ready.known_reason().is_some_and(|reason| LASTING.contains(&reason)) {
            let problem = format!("the cluster serves, but EtcdBackup {name} fails: {}", conditions::describe(&ready));
            return Some(Err(Failure::bad_news(problem)));
        }
        waiting_for(&status.conditions, "the backup operator", progress).map(Err)
    };
    wait::until(session, backup, &mut Progress::new(), look).await?
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::cluster;

    #[test]
    fn another_plan_is_a_difference_and_an_edit_of_the_cluster_is_none() {
        let plan = |size: i32, history: &str| json!({"spec": {"size": size}, "history": history, "Secrets": []});
        let edited =
            cluster(json!({"metadata": {"annotations": {MARK: plan(3, "a").to_string()}}, "spec": {"size": 1}}));
        assert!(differences(&edited, &plan(3, "a")).is_empty() && differences(&edited, &plan(1, "a")).is_empty());
        assert_eq!(differences(&edited, &plan(5, "b")), ["spec.size is 1, not 5", r#"history is "a", not "b""#]);
    }
}
