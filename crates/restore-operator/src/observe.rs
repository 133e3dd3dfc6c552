//! Stage 1: reads the objects that a restore depends on.

use futures::{StreamExt, stream, stream::BoxStream};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt, api::PartialObjectMeta};
use quorate_core::{
    Guarded,
    api::{EtcdCluster, EtcdRestore},
    controller::{Kind, ObjectKey, changes},
    runtime::Operator,
};

use crate::donor::{Donor, LABEL};

#[derive(Default)]
pub struct Observed {
    pub donor: Donor,
    pub others: Vec<EtcdRestore>,
    pub target: Target,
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
    let mut donor = Donor::named(restore, recorded_id.unwrap_or(id));
    (donor.pod, donor.service, donor.secret) =
        futures::try_join!(get(client, &donor), get(client, &donor), get(client, &donor))?;
    let Some(name) = restore.spec.cluster_name() else { return Ok(Observed { donor, ..Observed::default() }) };

    let restores = Api::<Guarded<EtcdRestore>>::namespaced(client.clone(), &donor.namespace);
    let others = quorate_core::listing::valid(&restores, |other| {
        let is_another = other.metadata.deletion_timestamp.is_none() && other.uid() != restore.uid();
        is_another && other.spec.etcd_cluster == restore.spec.etcd_cluster
    })
    .await?;

    let clusters = Api::<Guarded<EtcdCluster>>::namespaced(client.clone(), &donor.namespace);
    let target = match clusters.get(name).await {
        Ok(Guarded(Ok(cluster))) if cluster.metadata.deletion_timestamp.is_some() => Target::Missing,
        Ok(Guarded(Ok(cluster))) => Target::Present(Box::new(cluster)),
        Ok(Guarded(Err(invalid))) => Target::Unreadable(invalid.error),
        Err(kube::Error::Api(status)) if status.is_not_found() => Target::Missing,
        Err(error) => return Err(error),
    };
    Ok(Observed { donor, others, target })
}

async fn get<K: Kind>(client: &Client, donor: &Donor) -> Result<Option<K>, kube::Error> {
    Api::namespaced(client.clone(), &donor.namespace).get_opt(&donor.name).await
}

/// Requeues a restore when its donor's pod changes, or the cluster that is applying it.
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
