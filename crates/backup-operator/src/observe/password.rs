//! Keeps an EtcdCluster's passwords from going to any other server.
//!
//! A login sends the password itself. Otherwise whoever may create an EtcdBackup could name a server of their own, and
//! so read a Secret that they have no right to.

use kube::{Client, ResourceExt};
use quorate_core::{
    Guarded,
    api::EtcdCluster,
    listing,
    reason::{Finding, Reason},
};
use url::Url;

use super::objects::{api, read_clusters};

pub(super) async fn check_destination(
    client: &Client,
    namespace: &str,
    secret: &str,
    endpoints: &[String],
) -> Result<(), Finding> {
    let judge = |cluster: Guarded<EtcdCluster>| {
        // Of a cluster that cannot be read, only the Secrets that are named after it are known.
        let cluster = cluster.0.unwrap_or_else(|invalid| EtcdCluster {
            metadata: invalid.metadata,
            ..EtcdCluster::new("", Default::default())
        });
        let reaches = endpoints.iter().all(|endpoint| is_address_of(&cluster, endpoint));
        uses(&cluster, secret).then(|| (cluster.name_any(), reaches))
    };
    let users = read_clusters(listing::filter_map(&api(client, namespace), judge)).await?.unwrap_or_default();
    match users.first() {
        Some((name, _)) if !users.iter().any(|(_, reaches)| *reaches) => Err(Reason::PasswordWithheld.because(format!(
            "spec.authSecret: Secret {secret:?} holds a password of EtcdCluster {name:?}, and spec.etcdEndpoints are not \
             that cluster's Services or members. Set spec.etcdCluster in their place, or name another Secret"
        ))),
        // They outlive their cluster, for as long as its volumes do.
        None if secret.ends_with("-quorate-auth") || secret.ends_with("-user-root") => {
            Err(Reason::PasswordWithheld.because(format!(
                "spec.authSecret: Secret {secret:?} is named like the cluster operator's own, and no EtcdCluster uses it"
            )))
        }
        _ => Ok(()),
    }
}

fn uses(cluster: &EtcdCluster, secret: &str) -> bool {
    let root = cluster.spec.auth.as_ref().map(|auth| &auth.root_secret);
    let mut named = cluster.spec.users().iter().map(|user| &user.password_secret).chain(root);
    let own = secret.strip_prefix(&cluster.name_any());
    own.is_some_and(|rest| rest.starts_with("-quorate-") || rest.starts_with("-user-"))
        || named.any(|name| name.as_deref() == Some(secret))
}

/// Any longer name than these could be in somebody else's domain.
fn is_address_of(cluster: &EtcdCluster, endpoint: &str) -> bool {
    let (name, namespace) = (cluster.name_any(), cluster.namespace().unwrap_or_default());
    let url = Url::parse(endpoint).ok();
    let labels: Vec<_> = url.as_ref().and_then(Url::domain).unwrap_or_default().split('.').collect();
    let is_service = |label: &str| label == name || label.strip_suffix("-client") == Some(&name);
    let is_own = match labels.strip_suffix(&["cluster", "local"]).unwrap_or(&labels) {
        [service] => labels.len() == 1 && is_service(service),
        [service, space] | [service, space, "svc"] => is_service(service) && *space == namespace,
        [_, service, space, "svc"] => *service == name && *space == namespace,
        _ => false,
    };
    is_own || cluster.spec.join().is_some_and(|join| join.endpoints.iter().any(|source| source == endpoint))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_password_goes_only_to_its_own_clusters_names() {
        let auth = json!({"rootSecret": "root", "users": [{"name": "app", "passwordSecret": "app"}]});
        let cluster = json!({"metadata": {"name": "db", "namespace": "ns"}, "spec": {"size": 1, "auth": auth}});
        let cluster: EtcdCluster = serde_json::from_value(cluster).unwrap();
        assert!(["root", "app", "db-user-app", "db-quorate-auth"].iter().all(|secret| uses(&cluster, secret)));
        assert!(!uses(&cluster, "db-backup") && !uses(&cluster, "other"));
        let reaches = |host: &&str| is_address_of(&cluster, &format!("http://{host}:2379"));
        assert!(["db-client", "db.ns", "db-client.ns.svc", "db-a.db.ns.svc.cluster.local"].iter().all(reaches));
        assert!(
            !["10.0.0.1", "mine.ns.svc", "db.other.svc", "db-client.ns.svc.mine.test", "a.db.ns"].iter().any(reaches)
        );
    }
}
