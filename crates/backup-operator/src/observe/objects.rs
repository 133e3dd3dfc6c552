//! Reads the EtcdClusters and EtcdRestores that concern an EtcdBackup.

use std::{collections::BTreeSet, time::Duration};

use kube::{Api, Client};
use quorate_archive::InUse;
use quorate_core::{
    Guarded,
    api::{ClusterId, EtcdCluster, EtcdRestore, MemberId, RestorePhase},
    etcd,
    guarded::Unparsed,
    listing,
    quorum::{self, Login, Member},
    reason::{Finding, Reason},
};
use serde_json::{Value, from_value};
use url::Url;

const DEADLINE: Duration = Duration::from_secs(10);
/// An endpoint can name any number of clusters, and each costs a request. An EtcdCluster's members name only their own.
const MOST_CLUSTERS: usize = 4;

/// Where etcd is. Each Secret comes with the field that named it.
pub struct Source {
    /// The field that the endpoints came from.
    pub field: &'static str,
    pub endpoints: Vec<String>,
    pub tls_secret: Option<(String, &'static str)>,
    pub auth_secret: Option<(String, &'static str)>,
}

/// The voters of the cluster of that name, and the credentials that they accept now.
pub(super) async fn cluster_source(client: &Client, namespace: &str, name: &str) -> Result<Source, Finding> {
    let about = format!("spec.etcdCluster.name: EtcdCluster {name:?}");
    match read_clusters(api(client, namespace).get(name)).await? {
        None => Err(Reason::ClusterNotFound.because(format!("{about} does not exist in this namespace"))),
        Some(Guarded(Err(invalid))) => {
            Err(Reason::ClusterInvalid.because(format!("{about} cannot be read: {}", invalid.error)))
        }
        Some(Guarded(Ok(cluster))) => source_of(&cluster)
            .ok_or_else(|| Reason::ClusterNotReady.because(format!("{about} has no voters or no certificates yet"))),
    }
}

fn source_of(cluster: &EtcdCluster) -> Option<Source> {
    let status = cluster.status.as_ref()?;
    let tls_secret =
        if cluster.spec.secures_clients() { Some(status.tls.as_ref()?.operator_secret.clone()?) } else { None };
    let endpoints = cluster.voter_urls();
    (!endpoints.is_empty()).then(|| Source {
        field: "spec.etcdCluster",
        endpoints,
        tls_secret: tls_secret.map(|name| (name, "the EtcdCluster's status.TLS.operatorSecret")),
        auth_secret: status.auth_secret.clone().map(|name| (name, "the EtcdCluster's status.authSecret")),
    })
}

/// Both operators write their member to status before they read the other's, so at least one sees a clash.
pub async fn is_defragmenting(client: &Client, namespace: &str, member: MemberId) -> Result<bool, Finding> {
    let busy = |cluster: Guarded<EtcdCluster>| Some(cluster.0.ok()?.status?.defragmentation?.member_id);
    let busy = read_clusters(listing::filter_map(&api(client, namespace), busy)).await?;
    Ok(busy.is_some_and(|busy| busy.contains(&member)))
}

pub(super) fn api(client: &Client, namespace: &str) -> Api<Guarded<EtcdCluster>> {
    Api::namespaced(client.clone(), namespace)
}

/// `None` if the object is missing, or its kind is not installed.
pub async fn read_optional<T>(request: impl Future<Output = Result<T, kube::Error>>) -> Result<Option<T>, String> {
    match tokio::time::timeout(DEADLINE, request).await {
        Ok(Ok(found)) => Ok(Some(found)),
        Ok(Err(kube::Error::Api(status))) if status.is_not_found() => Ok(None),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err(format!("no answer within {DEADLINE:?}")),
    }
}

pub(super) async fn read_clusters<T>(
    request: impl Future<Output = Result<T, kube::Error>>,
) -> Result<Option<T>, Finding> {
    let unreadable = |cause| Reason::ClusterUnreadable.because(format!("cannot read EtcdClusters: {cause}"));
    read_optional(request).await.map_err(unreadable)
}

/// Keeps an EtcdBackup without a client certificate from copying the cluster of another namespace.
pub(super) async fn check_owner(
    client: &Client,
    namespace: &str,
    member: &Member,
    login: Option<&Login>,
) -> Result<(), Finding> {
    let mut connection = member.client.clone();
    let unavailable = |error| Reason::EtcdUnavailable.because(format!("{}: {error}", member.endpoint));
    let list = etcd::within(DEADLINE, connection.member_list()).await.map_err(unavailable)?;
    let peer_urls = list.members().iter().flat_map(|peer| peer.peer_urls());
    let others: BTreeSet<_> = peer_urls.filter_map(|url| cluster_of(url)).filter(|(own, _)| own != namespace).collect();
    for (namespace, name) in others.into_iter().take(MOST_CLUSTERS) {
        // Untyped, so that a cluster with a bad field is protected too.
        let api = Api::<Unparsed<EtcdCluster>>::namespaced(client.clone(), &namespace);
        if !read_clusters(api.get(&name))
            .await?
            .is_some_and(|found| may_be(&found.small_fields()["status"], member.cluster_id))
        {
            continue;
        }
        // A password proves nothing to a cluster that has authentication off.
        if let Some(login) = login
            && quorum::log_in(&mut connection, login).await.map_err(unavailable)?
        {
            return Ok(());
        }
        let message = format!(
            "spec.etcdEndpoints: {} is an EtcdCluster of another namespace, and checked no credentials of this backup. \
             Create the EtcdBackup in that namespace, or turn on the cluster's TLS or auth and name a Secret for it",
            member.endpoint
        );
        return Err(Reason::ForeignCluster.because(message));
    }
    Ok(())
}

/// The namespace and name in a peer URL of the form `<member>.<cluster>.<namespace>.svc`.
fn cluster_of(peer_url: &str) -> Option<(String, String)> {
    let url = Url::parse(peer_url).ok()?;
    let is_name =
        |label: &str| !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    match url.domain()?.split('.').collect::<Vec<_>>()[..] {
        [_, name, namespace, "svc", ..] if is_name(name) && is_name(namespace) => Some((namespace.into(), name.into())),
        _ => None,
    }
}

/// A new cluster, and one that is being restored, answers before its status has the ID.
fn may_be(status: &Value, cluster_id: ClusterId) -> bool {
    let is_restoring = status["restore"]["phase"].as_str().is_some_and(|phase| phase != "Done");
    is_restoring || status["clusterID"].as_str().is_none_or(|recorded| recorded == cluster_id.to_string())
}

pub async fn snapshots_in_use(client: &Client, namespace: &str) -> Result<Vec<InUse>, Finding> {
    // Untyped, so that a restore with a bad field still keeps its snapshot.
    let api = Api::<Unparsed<EtcdRestore>>::namespaced(client.clone(), namespace);
    let problem = "cannot tell which snapshots this namespace's EtcdRestores use";
    let restores = read_optional(listing::filter_map(&api, |restore| Some(used_by(&restore.small_fields())))).await;
    let restores = restores.map_err(|cause| Reason::RetentionFailed.because(format!("{problem}: {cause}")))?;
    Ok(restores.into_iter().flatten().flatten().collect())
}

fn used_by(restore: &Value) -> Vec<InUse> {
    let (spec, status) = (&restore["spec"], &restore["status"]);
    let is_finished = from_value(status["phase"].clone()).is_ok_and(RestorePhase::is_final);
    // A drill holds its snapshot only while it runs.
    let is_idle_drill = spec["drill"].is_object() && status["drill"]["runningSince"].is_null();
    let resolved = Some(&status["source"]["path"]).filter(|_| !is_idle_drill);
    // A restore that still waits has not resolved the object that it names.
    let named = ["s3", "abs", "gcs", "oss"].map(|store| &spec[store]["path"]);
    let paths = resolved.into_iter().chain(named).filter_map(Value::as_str);
    paths.map(|path| InUse { path: path.to_owned(), is_finished }).collect()
}

#[cfg(test)]
mod tests {
    use quorate_core::api::{MemberState, MemberStatus};
    use serde_json::json;

    use super::*;
    use crate::testing::at;

    #[test]
    fn a_cluster_gives_its_voters_once_it_has_credentials_for_them() {
        let object = json!({"metadata": {"name": "db", "namespace": "ns"}, "spec": {"size": 3, "TLS": {"auto": {}}}});
        let mut cluster: EtcdCluster = from_value(object).unwrap();
        let member = |name: &str, state| MemberStatus { name: name.into(), state, ..MemberStatus::default() };
        cluster.status.get_or_insert_default().members.details =
            vec![member("db-0", MemberState::Active), member("db-1", MemberState::Joining)];
        assert!(source_of(&cluster).is_none());

        let status = cluster.status.get_or_insert_default();
        status.tls = from_value(json!({"operatorSecret": "tls", "certificatesExpire": at(0)})).unwrap();
        status.auth_secret = Some("auth".into());
        let source = source_of(&cluster).unwrap();
        assert_eq!(source.endpoints, ["https://db-0.db.ns.svc:2379"]);
        assert_eq!([source.tls_secret.unwrap().0, source.auth_secret.unwrap().0], ["tls", "auth"]);
    }

    #[test]
    fn a_restore_uses_what_it_names_or_resolved_and_a_drill_only_while_it_runs() {
        let source = json!({"path": "b/db_v7"});
        for (spec, status, is_finished) in [
            (json!({"s3": source}), json!(null), Some(false)),
            (json!({"etcdBackup": {}}), json!({"source": source, "phase": "Staging"}), Some(false)),
            (json!({"etcdBackup": {}}), json!({"source": source, "phase": "Succeeded"}), Some(true)),
            (json!({"drill": {}}), json!({"source": source, "drill": {"runningSince": "now"}}), Some(false)),
            (json!({"drill": {}}), json!({"source": source, "drill": {}}), None),
        ] {
            let expected = is_finished.map(|is_finished| InUse { path: "b/db_v7".into(), is_finished });
            assert_eq!(used_by(&json!({"spec": spec, "status": status})), expected.as_slice(), "{spec} {status}");
        }
    }

    #[test]
    fn a_peer_url_names_its_cluster_in_any_dns_domain() {
        for url in ["http://db-0.db.prod.svc:2380", "https://db-x7k.db.prod.svc.corp.test:2380"] {
            assert_eq!(cluster_of(url), Some(("prod".into(), "db".into())));
        }
        for url in ["http://10.0.0.1:2380", "http://etcd.example.com:2380", "http://a..b.svc", ""] {
            assert_eq!(cluster_of(url), None);
        }
    }

    #[test]
    fn only_a_settled_cluster_with_another_id_is_not_the_one_that_answers() {
        for (status, expected) in [
            (json!({"clusterID": "c"}), true),
            (json!(null), true),
            (json!({"clusterID": "d", "restore": {"phase": "Seeding"}}), true),
            (json!({"clusterID": "d", "restore": {"phase": "Done"}}), false),
        ] {
            assert_eq!(may_be(&status, ClusterId(0xc)), expected, "{status}");
        }
    }
}
