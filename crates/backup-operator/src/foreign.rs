//! Keeps an EtcdBackup from copying another namespace's cluster with nothing but the operator's reach.

use std::{collections::BTreeSet, time::Duration};

use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject},
};
use quorate_core::{
    api::{ClusterId, EtcdCluster},
    etcd,
    quorum::{self, Login, Member},
};
use serde_json::Value;
use url::Url;

use crate::{cluster, failure::Failure};

const CALL_DEADLINE: Duration = Duration::from_secs(10);
/// An endpoint can name any number of clusters, and each costs a request. One of ours names one.
const MOST_CLUSTERS: usize = 4;

/// For a member that was reached without a client certificate.
pub async fn check(client: &Client, namespace: &str, member: &Member, login: Option<&Login>) -> Result<(), Failure> {
    let mut connection = member.client.clone();
    let unavailable = |error| Failure::new("EtcdUnavailable", format!("{}: {error}", member.endpoint));
    let list = etcd::within(CALL_DEADLINE, connection.member_list()).await.map_err(unavailable)?;
    let peer_urls = list.members().iter().flat_map(|peer| peer.peer_urls());
    let others: BTreeSet<_> = peer_urls.filter_map(|url| cluster_of(url)).filter(|(own, _)| own != namespace).collect();
    for (namespace, name) in others.into_iter().take(MOST_CLUSTERS) {
        // Untyped, so that a cluster with a bad field is protected too.
        let api =
            Api::<DynamicObject>::namespaced_with(client.clone(), &namespace, &ApiResource::erase::<EtcdCluster>(&()));
        if !cluster::read(api.get(&name)).await?.is_some_and(|found| may_be(&found.data["status"], member.cluster_id)) {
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
        return Err(Failure::new("ForeignCluster", message));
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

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
