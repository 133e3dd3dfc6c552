//! Stage 1: reads the objects that a restore depends on.

use futures::{StreamExt, stream, stream::BoxStream};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt, api::PartialObjectMeta};
use quorate_core::{
    Guarded,
    api::{EtcdBackup, EtcdCluster, EtcdRestore},
    controller::{ObjectKey, changes},
    runtime::Operator,
};

use crate::identity;

/// On the pod of a drill or of a restore of keys. It has none of the cluster's labels, and so is in no Service.
pub const LABEL: &str = "etcd.database.coreos.com/donor";

#[derive(Default)]
pub struct Observed {
    /// This operator's pod for the identity in the status.
    pub pod: Option<Pod>,
    /// The cluster operator's pod for this restore.
    pub seed: Option<Pod>,
    pub others: Vec<EtcdRestore>,
    pub target: Target,
    /// For a drill: the EtcdBackup of this namespace whose backups it reads.
    pub backup: Option<Box<EtcdBackup>>,
    /// For a drill or `users: Drop`: the EtcdCluster of this namespace that was backed up, unless that is the target.
    pub original: Option<Box<EtcdCluster>>,
}

/// The EtcdCluster that a restore names.
#[derive(Clone, Default)]
pub enum Target {
    /// Also for a drill, for a cluster that is being deleted, and when the CRD is not installed.
    #[default]
    Missing,
    Unreadable(String),
    Present(Box<EtcdCluster>),
}

/// `id` is the identity of the current spec.
pub async fn observe(client: &Client, restore: &EtcdRestore, id: &str) -> Result<Observed, kube::Error> {
    let recorded_id = restore.status.as_ref().and_then(|status| status.id.as_deref());
    let (client, namespace) = (client.clone(), restore.namespace().unwrap_or_default());
    let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
    let pod = pods.get_opt(&pod_name(restore, recorded_id.unwrap_or(id))).await?;
    let clusters = Api::<Guarded<EtcdCluster>>::namespaced(client.clone(), &namespace);
    let Some(name) = restore.spec.cluster_name() else {
        let mut backup = backup_of(&client, restore).await?;
        let original = original_of(&clusters, backup.as_deref()).await?;
        // A backup operator that is down never records the wake, and its hibernation would excuse data of any age.
        if !original.as_ref().and_then(|cluster| cluster.status.as_ref()).is_some_and(|status| status.is_hibernated())
            && let Some(status) = backup.as_mut().and_then(|backup| backup.status.as_mut())
            && status.is_hibernated()
        {
            status.hibernation = None;
        }
        return Ok(Observed { pod, backup, original, ..Observed::default() });
    };

    let restores = Api::<Guarded<EtcdRestore>>::namespaced(client.clone(), &namespace);
    let others = quorate_core::listing::valid(&restores, |other| {
        let is_another = other.metadata.deletion_timestamp.is_none() && other.uid() != restore.uid();
        is_another && other.spec.etcd_cluster == restore.spec.etcd_cluster && !other.spec.is_dry_run()
    })
    .await?;

    let target = match clusters.get(name).await {
        Ok(Guarded(Ok(cluster))) if cluster.metadata.deletion_timestamp.is_some() => Target::Missing,
        Ok(Guarded(Ok(cluster))) => Target::Present(Box::new(cluster)),
        Ok(Guarded(Err(invalid))) => Target::Unreadable(invalid.error),
        Err(kube::Error::Api(status)) if status.is_not_found() => Target::Missing,
        Err(error) => return Err(error),
    };
    let switch = if let Target::Present(cluster) = &target { cluster.status.as_ref() } else { None };
    let seed = match switch.and_then(|status| status.restore.as_ref()) {
        Some(switch) if !switch.is_over() && Some(&switch.uid) == restore.metadata.uid.as_ref() => {
            pods.get_opt(&switch.seed_pod()).await?
        }
        _ => None,
    };
    let backup = if restore.spec.drops_users() { backup_of(&client, restore).await? } else { None };
    let original = original_of(&clusters, backup.as_deref()).await?.filter(|original| original.name_any() != name);
    Ok(Observed { pod, seed, others, target, backup: None, original })
}

async fn backup_of(client: &Client, restore: &EtcdRestore) -> Result<Option<Box<EtcdBackup>>, kube::Error> {
    let backups = Api::<Guarded<EtcdBackup>>::namespaced(client.clone(), &restore.namespace().unwrap_or_default());
    let found = match &restore.spec.etcd_backup {
        Some(named) => backups.get(&named.name).await.map(|guard| guard.0.ok()),
        None => quorate_core::listing::valid(&backups, |backup| restore.reads(backup))
            .await
            .map(|all| all.into_iter().next()),
    };
    match found {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
        found => Ok(found?.map(Box::new)),
    }
}

async fn original_of(
    clusters: &Api<Guarded<EtcdCluster>>,
    backup: Option<&EtcdBackup>,
) -> Result<Option<Box<EtcdCluster>>, kube::Error> {
    let Some(named) = backup.and_then(|backup| backup.spec.etcd_cluster.as_ref()) else { return Ok(None) };
    Ok(clusters.get_opt(&named.name).await?.and_then(|guard| guard.0.ok()).map(Box::new))
}

pub fn pod_name(restore: &EtcdRestore, id: &str) -> String {
    // It is also a label's value, which has at most 63 characters.
    let readable: String = restore.name_any().replace('.', "-").chars().take(40).collect();
    format!("donor-{readable}-{}", &identity::hash(&[&restore.uid().unwrap_or_default(), id])[..10])
}

/// Requeues a restore when its pod changes, or the cluster that is applying it.
pub fn triggers(operator: &Operator) -> BoxStream<'static, ObjectKey> {
    let pods = changes(operator, LABEL, |pod: &PartialObjectMeta<Pod>| {
        Some(ObjectKey { namespace: pod.namespace()?, name: pod.owner_references().first()?.name.clone() })
    });
    let clusters = changes(operator, "", |cluster: &Guarded<EtcdCluster>| {
        let cluster = cluster.0.as_ref().ok()?;
        Some(ObjectKey {
            namespace: cluster.namespace()?,
            name: cluster.status.as_ref()?.restore.as_ref()?.name.clone(),
        })
    });
    stream::select(pods, clusters).boxed()
}
