//! Names all the permissions that the operator's account lacks, in one message, and waits for them.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec},
    rbac::v1::PolicyRule,
};
use kube::{Api, Client, api::PostParams};

const RECHECK: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Permission {
    /// `None` for all namespaces, and for cluster-scoped resources.
    namespace: Option<String>,
    group: String,
    /// With its subresource, as in `pods/status`.
    resource: String,
    name: Option<String>,
    verb: String,
}

/// Reads a list of RBAC rules.
pub(super) fn listed(rules: &str, namespace: Option<&str>) -> Result<Vec<Permission>, String> {
    let mut permissions = Vec::new();
    for rule in serde_saphyr::from_str::<Vec<PolicyRule>>(rules).map_err(|error| error.to_string())? {
        let names = rule.resource_names.map_or(vec![None], |names| names.into_iter().map(Some).collect());
        for group in rule.api_groups.iter().flatten() {
            for resource in rule.resources.iter().flatten() {
                for name in &names {
                    permissions.extend(each(&rule.verbs, group, resource, name.as_deref(), namespace));
                }
            }
        }
    }
    Ok(permissions)
}

pub(super) fn for_lease(namespace: &str, name: &str) -> Vec<Permission> {
    let leases = |verbs: &[&str], name| each(verbs, "coordination.k8s.io", "leases", name, Some(namespace));
    [leases(&["get", "list", "watch", "update"], Some(name)), leases(&["create"], None)].concat()
}

/// A server-side apply that creates the object needs both verbs.
pub(super) fn for_crd(name: &str) -> Vec<Permission> {
    each(&["create", "patch"], "apiextensions.k8s.io", "customresourcedefinitions", Some(name), None)
}

fn each(
    verbs: &[impl AsRef<str>],
    group: &str,
    resource: &str,
    name: Option<&str>,
    at: Option<&str>,
) -> Vec<Permission> {
    let permission = |verb: &str| Permission {
        namespace: at.map(str::to_owned),
        group: group.to_owned(),
        resource: resource.to_owned(),
        name: name.map(str::to_owned),
        verb: verb.to_owned(),
    };
    verbs.iter().map(|verb| permission(verb.as_ref())).collect()
}

/// Returns once the account has all of `wanted`.
pub(super) async fn wait_for(client: &Client, mut wanted: Vec<Permission>) {
    let mut has_logged = false;
    loop {
        match lacking(client, &wanted).await {
            Ok(lacking) if lacking.is_empty() => break,
            Ok(lacking) => {
                if !has_logged || lacking != wanted {
                    tracing::error!("{}", message(&lacking));
                }
                (wanted, has_logged) = (lacking, true);
            }
            Err(kube::Error::Api(status)) if status.is_forbidden() => {
                return tracing::warn!("this account may not ask what its permissions are, so they are not checked");
            }
            Err(error) => tracing::warn!(%error, "cannot ask what this account's permissions are"),
        }
        tokio::time::sleep(RECHECK).await;
    }
    if has_logged {
        tracing::info!("this account now has the permissions that it needs");
    }
}

async fn lacking(client: &Client, wanted: &[Permission]) -> Result<Vec<Permission>, kube::Error> {
    let api = &Api::<SelfSubjectAccessReview>::all(client.clone());
    let ask = async |permission: &Permission| {
        let answer = api.create(&PostParams::default(), &permission.review()).await?;
        Ok((!answer.status.is_some_and(|status| status.allowed)).then(|| permission.clone()))
    };
    stream::iter(wanted).map(ask).buffered(4).try_filter_map(async |missing| Ok(missing)).try_collect().await
}

impl Permission {
    fn review(&self) -> SelfSubjectAccessReview {
        let mut parts = self.resource.split('/').map(str::to_owned);
        let attributes = ResourceAttributes {
            namespace: self.namespace.clone(),
            group: Some(self.group.clone()),
            resource: parts.next(),
            subresource: parts.next(),
            name: self.name.clone(),
            verb: Some(self.verb.clone()),
            ..ResourceAttributes::default()
        };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), non_resource_attributes: None };
        SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() }
    }
}

fn message(lacking: &[Permission]) -> String {
    let mut by_namespace = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for Permission { namespace, group, resource, name, verb } in lacking {
        let group = if group.is_empty() { String::new() } else { format!(" ({group})") };
        let name = name.as_ref().map(|name| format!(" named {name}")).unwrap_or_default();
        by_namespace
            .entry(namespace)
            .or_default()
            .entry(format!("{resource}{group}{name}"))
            .or_default()
            .push(verb.as_str());
    }
    let by_namespace = by_namespace.into_iter().map(|(namespace, targets)| {
        let heading = namespace.as_ref().map_or("Cluster-wide".to_owned(), |name| format!("In namespace {name}"));
        let targets = targets.into_iter().map(|(target, verbs)| format!("{} {target}", verbs.join(", ")));
        format!("{heading}: {}. ", targets.collect::<Vec<_>>().join("; "))
    });
    format!(
        "nothing is done until this account has the permissions that it lacks. {}\
         examples/migration/rights.yaml has what the role of coreos/etcd-operator lacks",
        by_namespace.collect::<String>()
    )
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::rbac::v1::ClusterRole;

    use super::*;

    fn read(path: &str) -> String {
        std::fs::read_to_string(format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    #[test]
    fn one_message_names_each_missing_permission_and_its_namespace() {
        let rules = "[{apiGroups: [''], resources: [pods/status, secrets], verbs: [get, patch]}]";
        let lacking = [listed(rules, None).unwrap(), for_lease("ops", "lock")].concat();
        let expected = "Cluster-wide: get, patch pods/status; get, patch secrets. In namespace ops: create leases \
                        (coordination.k8s.io); get, list, watch, update leases (coordination.k8s.io) named lock. ";
        assert!(message(&lacking).contains(expected), "{}", message(&lacking));
    }

    #[test]
    fn the_shipped_role_adds_all_that_the_old_one_lacks() {
        let role: ClusterRole = serde_saphyr::from_str(&read("examples/migration/rights.yaml")).unwrap();
        let added = listed(&serde_json::to_string(&role.rules).unwrap(), None).unwrap();
        let old = "etcdclusters etcdbackups etcdrestores pods services endpoints persistentvolumeclaims";
        let mut needed = for_lease("ops", "lock");
        for operator in ["cluster", "backup", "restore"] {
            needed.extend(listed(&read(&format!("charts/{operator}-operator/rules.yaml")), None).unwrap());
        }
        assert!(needed.len() > 80, "{needed:?}");
        needed.retain(|permission| {
            let anywhere = Permission { namespace: None, name: None, ..permission.clone() };
            !added.contains(&anywhere) && old.split(' ').all(|resource| resource != permission.resource)
        });
        assert_eq!(needed, []);
    }
}
