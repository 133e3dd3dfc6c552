//! What an EtcdCluster's status asks of its backups.

use std::{
    collections::HashSet,
    sync::{Mutex, PoisonError},
};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use jiff::Timestamp;
use kube::{Api, Client, ResourceExt};
use quorate_core::{
    Guarded,
    api::{Condition, EtcdBackup, EtcdCluster, HibernationPhase},
    controller::{ObjectKey, changes},
    listing,
    reason::condition::AVAILABLE,
    runtime::Operator,
};

use super::objects::read_optional;

/// How many namespaces' EtcdBackups are listed at once.
const LISTS: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demands {
    /// The members stop once status says that the change log has this revision.
    pub log_up_to: Option<i64>,
    pub is_hibernated: bool,
    /// An upgrade waits for a backup that began at or after this time.
    pub backup_after: Option<Timestamp>,
}

impl Demands {
    fn of(cluster: &EtcdCluster) -> Self {
        let Some(status) = &cluster.status else { return Self::default() };
        let waiting = status.hibernation.filter(|hibernation| hibernation.phase == HibernationPhase::Waiting);
        // A waking cluster takes writes before its last member is back.
        let is_available = Condition::find(&status.conditions, AVAILABLE).is_some_and(Condition::is_true);
        let serves = is_available && status.hibernation_phase() == Some(HibernationPhase::Waking);
        Self {
            log_up_to: waiting.map(|hibernation| hibernation.revision),
            is_hibernated: status.is_hibernated() && !serves,
            backup_after: status.upgrade.as_ref().and_then(|upgrade| upgrade.backup_after),
        }
    }

    /// While the cluster cannot be read, a backup stays as it is.
    pub async fn read(client: Client, backup: &EtcdBackup) -> Self {
        let Some(reference) = &backup.spec.etcd_cluster else { return Self::default() };
        let api = Api::<Guarded<EtcdCluster>>::namespaced(client, &backup.namespace().unwrap_or_default());
        match read_optional(api.get(&reference.name)).await {
            Ok(Some(Guarded(Ok(cluster)))) => Self::of(&cluster),
            Ok(_) => Self::default(),
            Err(_) => {
                let is_hibernated = backup.status.as_ref().is_some_and(|status| status.is_hibernated());
                Self { is_hibernated, ..Self::default() }
            }
        }
    }
}

/// Names the EtcdBackups of each cluster that changes while it has demands, or that has just dropped them.
pub fn triggers(operator: &Operator) -> BoxStream<'static, ObjectKey> {
    let demanding = Mutex::new(HashSet::new());
    let clusters = changes(operator, "", move |cluster: &Guarded<EtcdCluster>| {
        let cluster = cluster.0.as_ref().ok()?;
        let (key, mut demanding) = (ObjectKey::of(cluster), demanding.lock().unwrap_or_else(PoisonError::into_inner));
        if Demands::of(cluster) == Demands::default() {
            return demanding.take(&key);
        }
        demanding.insert(key.clone());
        Some(key)
    });
    let client = operator.client();
    let lists = clusters.map(move |cluster| backups_of(client.clone(), cluster));
    lists.buffer_unordered(LISTS).flat_map(stream::iter).boxed()
}

/// If the list fails, each schedule still looks at its cluster within a minute.
async fn backups_of(client: Client, cluster: ObjectKey) -> Vec<ObjectKey> {
    let api = Api::<Guarded<EtcdBackup>>::namespaced(client, &cluster.namespace);
    let key = |backup: Guarded<EtcdBackup>| {
        let backup = backup.0.ok()?;
        (backup.spec.etcd_cluster.as_ref()?.name == cluster.name).then(|| ObjectKey::of(&backup))
    };
    let found = read_optional(listing::filter_map(&api, key)).await;
    found.inspect_err(|cause| tracing::warn!(cause, "cannot list EtcdBackups")).ok().flatten().unwrap_or_default()
}
