//! The effects of a step on a real API server, store and cluster.

use std::{net::SocketAddr, time::Duration};

use k8s_openapi::api::core::v1::{LimitRange, Pod};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
};
use quorate_core::{
    Guarded,
    api::{ClusterId, EtcdBackup, EtcdBackupStatus, EtcdCluster, EtcdRestore, KeysStatus, PodPolicy, ResolvedSource},
    controller::Kind,
    etcd::ClientTls,
    http, listing, pods,
    quorum::{self, Login, WithoutQuorum},
    reason::{Finding, Reason},
    runtime::Operator,
    secret::SecretData,
    seed::port,
};
use serde_json::json;

use super::{effects::Effects, source::Source};
use crate::{
    job::Progress,
    objects::{Inputs, Settings},
    steps::point::Unresolved,
    view::RestoreView,
};

const PROGRESS_DEADLINE: Duration = Duration::from_secs(1);

pub struct KubeEffects<'a> {
    pub operator: &'a Operator,
    pub settings: &'a Settings,
    pub namespace: &'a str,
}

impl KubeEffects<'_> {
    fn api<K: Kind>(&self) -> Api<K> {
        Api::namespaced(self.operator.client(), self.namespace)
    }

    async fn source(&self, restore: &EtcdRestore) -> Result<Source, Finding> {
        Source::of(self.operator.client(), restore, self.settings.ambient_credentials).await
    }

    async fn secret(&self, name: Option<&String>, field: &'static str) -> Result<Option<SecretData>, Finding> {
        let Some(name) = name else { return Ok(None) };
        Ok(Some(SecretData::read(&self.operator.client(), self.namespace, name, field).await?))
    }

    /// The highest revision of this cluster that an EtcdBackup holds. A partitioned member may be behind it.
    async fn backed_up(&self, cluster: ClusterId) -> Result<Option<(i64, String)>, Finding> {
        let backups = match listing::valid(&self.api::<Guarded<EtcdBackup>>(), |_| true).await {
            Ok(backups) => backups,
            Err(kube::Error::Api(status)) if status.is_not_found() => Vec::new(),
            Err(error) => return Err(Reason::BackupInvalid.because(format!("cannot list the EtcdBackups: {error}"))),
        };
        Ok(backups
            .iter()
            .filter_map(|backup| Some((highest_revision(backup.status.as_ref()?, cluster)?, backup.name_any())))
            .max())
    }
}

fn highest_revision(status: &EtcdBackupStatus, cluster: ClusterId) -> Option<i64> {
    let snapshot = status.last_backup.as_ref().filter(|backup| backup.member.cluster_id == cluster);
    let chain = status.continuous.as_ref().and_then(|log| log.chain.as_ref());
    let chain = chain.filter(|chain| chain.has_base && chain.cluster_id == cluster);
    snapshot.and(status.etcd_revision).max(chain.map(|chain| chain.stored.revision))
}

impl Effects for KubeEffects<'_> {
    type Error = kube::Error;

    async fn create(&self, mut pod: Pod, policy: &PodPolicy) -> Result<(), String> {
        let create = async {
            pods::assign_user(&self.operator.client(), self.namespace, policy, &mut pod).await?;
            self.api().create(&PostParams::default(), &pod).await
        };
        match create.await {
            Ok(_) => Ok(()),
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            Err(kube::Error::Api(status)) => Err(status.message),
            Err(error) => Err(error.to_string()),
        }
    }

    // With no grace period: it has only a copy of the data, and a pod on a dead node would keep its name taken.
    async fn delete(&self, pod: &Pod) -> Result<(), kube::Error> {
        let preconditions = Preconditions { uid: pod.uid(), resource_version: None };
        let parameters = DeleteParams::default().grace_period(0).preconditions(preconditions);
        match self.api::<Pod>().delete(&pod.name_any(), &parameters).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    async fn set_finalizers(&self, restore: &EtcdRestore, finalizers: Vec<String>) -> Result<(), kube::Error> {
        let patch = json!({"metadata": {"resourceVersion": restore.resource_version(), "finalizers": finalizers}});
        self.api::<EtcdRestore>().patch(&restore.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    async fn warn(&self, restore: &EtcdRestore, finding: &Finding) {
        self.operator.warn(&restore.object_ref(&()), finding.reason.name(), &finding.message).await;
    }

    async fn resolve(&self, restore: &EtcdRestore) -> Result<ResolvedSource, Unresolved> {
        self.source(restore).await?.resolve(&restore.spec).await
    }

    async fn inputs(&self, view: &RestoreView) -> Result<Inputs, Finding> {
        let (spec, mut inputs) = (&view.restore.spec, Inputs::default());
        if let Some(resolved) = &view.status.source {
            let source = self.source(&view.restore).await?;
            let (store, etag) = source.locate(spec, resolved).await?;
            (inputs.store, inputs.etag) = (Some(store), etag);
            if let Some(name) = source.cluster_name().filter(|_| spec.drill.is_some()) {
                let cluster = self.api::<Guarded<EtcdCluster>>().get(name).await.ok();
                inputs.member_resources = cluster.and_then(|guard| guard.0.ok()?.spec.pod?.resources);
            }
        } else if let Some(cluster) = view.cluster_status().and_then(|status| status.cluster_id)
            && !spec.accept_older_member
        {
            inputs.backed_up = self.backed_up(cluster).await?;
        }
        inputs.limit_ranges = self.api::<LimitRange>().list(&ListParams::default()).await.ok().map(|list| list.items);
        Ok(inputs)
    }

    async fn revision(&self, cluster: &EtcdCluster) -> Result<KeysStatus, Finding> {
        let status = cluster.status.clone().unwrap_or_default();
        let name = status.tls.and_then(|tls| tls.operator_secret);
        let tls = self.secret(name.as_ref(), "the EtcdCluster's status.TLS.operatorSecret").await?;
        let auth = self.secret(status.auth_secret.as_ref(), "the EtcdCluster's status.authSecret").await?;
        let tls = tls.as_ref().map(ClientTls::from_secret).transpose()?;
        let login =
            auth.map(|secret| secret.password()).transpose()?.map(|password| Login { user: "root".into(), password });
        let unavailable =
            |cause: String| Reason::EtcdUnavailable.because(format!("spec.keys needs a cluster that serves: {cause}"));
        let selection =
            quorum::select(&cluster.voter_urls(), tls.as_ref(), login.as_ref(), WithoutQuorum::Refuse).await;
        let members = selection.map_err(|error| unavailable(error.to_string()))?.members;
        let member = members.first().ok_or_else(|| unavailable("it has no member".to_owned()))?;
        Ok(KeysStatus { since: member.revision, cluster_id: member.cluster_id, result: None })
    }

    async fn progress(&self, pod: &Pod) -> Option<Progress> {
        let address = SocketAddr::new(pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?, port::PROGRESS);
        serde_json::from_slice(&http::get(&format!("http://{address}/"), None, PROGRESS_DEADLINE, 1024).await.ok()?)
            .ok()
    }
}
