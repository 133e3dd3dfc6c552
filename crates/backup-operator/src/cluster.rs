//! What a backup needs to know of the EtcdClusters beside it.

use std::time::Duration;

use kube::{Api, Client, api::ListParams, core::DeserializeGuard};
use quorate_core::api::{EtcdCluster, MemberId};

use crate::{failure::Failure, source::Source};

const DEADLINE: Duration = Duration::from_secs(10);

/// The voters of the cluster of that name, and the credentials that they accept now.
pub async fn source(client: &Client, namespace: &str, name: &str) -> Result<Source, Failure> {
    let about = format!("spec.etcdCluster.name: EtcdCluster {name:?}");
    match read(api(client, namespace).get(name)).await? {
        None => Err(Failure::new("ClusterNotFound", format!("{about} does not exist in this namespace"))),
        Some(DeserializeGuard(Err(invalid))) => {
            Err(Failure::new("ClusterInvalid", format!("{about} cannot be read: {}", invalid.error)))
        }
        Some(DeserializeGuard(Ok(cluster))) => source_of(&cluster)
            .ok_or_else(|| Failure::new("ClusterNotReady", format!("{about} has no voters or no certificates yet"))),
    }
}

fn source_of(cluster: &EtcdCluster) -> Option<Source> {
    let status = cluster.status.as_ref()?;
    let tls_secret =
        if cluster.spec.secures_clients() { Some(status.tls.as_ref()?.operator_secret.clone()?) } else { None };
    let voters = status.members.details.iter().filter(|member| member.takes_clients());
    let endpoints: Vec<_> = voters.map(|member| cluster.client_url(&member.name)).collect();
    (!endpoints.is_empty()).then(|| Source {
        field: "spec.etcdCluster",
        endpoints,
        tls_secret: tls_secret.map(|name| (name, "the EtcdCluster's status.TLS.operatorSecret")),
        auth_secret: status.auth_secret.clone().map(|name| (name, "the EtcdCluster's status.authSecret")),
    })
}

/// Each side publishes its member and then reads the other's, so at least one of them sees a clash.
pub async fn is_defragmenting(client: &Client, namespace: &str, member: MemberId) -> Result<bool, Failure> {
    let clusters = read(api(client, namespace).list(&ListParams::default())).await?;
    let mut busy = clusters.into_iter().flatten().filter_map(|guard| guard.0.ok()?.status?.defragmentation);
    Ok(busy.any(|it| it.member_id == member))
}

fn api(client: &Client, namespace: &str) -> Api<DeserializeGuard<EtcdCluster>> {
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

pub async fn read<T>(request: impl Future<Output = Result<T, kube::Error>>) -> Result<Option<T>, Failure> {
    let unreadable = |cause| Failure::new("ClusterUnreadable", format!("cannot read EtcdClusters: {cause}"));
    read_optional(request).await.map_err(unreadable)
}

#[cfg(test)]
mod tests {
    use quorate_core::api::{MemberState, MemberStatus};
    use serde_json::{from_value, json};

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
}
