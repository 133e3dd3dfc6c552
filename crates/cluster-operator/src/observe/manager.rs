//! Whether the StatefulSet of a joined source's member still wants it to run.

use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Pod};
use kube::{Api, Client};

use crate::names::{host_of, pod_at};

#[derive(Clone, Debug, PartialEq)]
pub enum Manager {
    /// It would start the member again. Scaling it to `replicas` stops that.
    Runs {
        namespace: String,
        stateful_set: String,
        replicas: i32,
    },
    /// It has been scaled down, and the pod is still there.
    Stopping,
    Stopped,
    /// The member is no StatefulSet's, or one that this install may not read.
    Unknown,
    Unreadable(String),
}

pub(super) async fn of(client: &Client, own_namespace: &str, peer_url: &str) -> Manager {
    match read(client, own_namespace, peer_url).await {
        Ok(manager) => manager.unwrap_or(Manager::Unknown),
        Err(kube::Error::Api(status)) if status.is_forbidden() => Manager::Unknown,
        Err(error) => Manager::Unreadable(error.to_string()),
    }
}

async fn read(client: &Client, own_namespace: &str, peer_url: &str) -> Result<Option<Manager>, kube::Error> {
    let host = host_of(peer_url);
    let is_name = host.chars().all(|letter| letter.is_ascii_alphanumeric() || "-.".contains(letter));
    let Some((pod, namespace)) = pod_at(host, own_namespace).filter(|(_, namespace)| is_name && !namespace.is_empty())
    else {
        return Ok(None);
    };
    let ordinal = pod.rsplit_once('-').and_then(|(name, ordinal)| Some((name, ordinal.parse::<i32>().ok()?)));
    let Some((name, ordinal)) = ordinal.filter(|(name, _)| !name.is_empty()) else { return Ok(None) };
    let set = Api::<StatefulSet>::namespaced(client.clone(), namespace).get_opt(name).await?;
    let Some(spec) = set.and_then(|set| set.spec) else { return Ok(None) };
    let position = ordinal.saturating_sub(spec.ordinals.and_then(|ordinals| ordinals.start).unwrap_or_default());
    if (0..spec.replicas.unwrap_or(1)).contains(&position) {
        return Ok(Some(Manager::Runs {
            namespace: namespace.to_owned(),
            stateful_set: name.to_owned(),
            replicas: position,
        }));
    }
    let pod = Api::<Pod>::namespaced(client.clone(), namespace).get_opt(pod).await?;
    Ok(Some(if pod.is_some() { Manager::Stopping } else { Manager::Stopped }))
}
