//! The operator's own image, which a restore's pods run. A Deployment of coreos/etcd-operator has no flag that names it.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::Api;
use quorate_core::runtime::{Operator, Program};

const DEFAULT_POLICY: &str = "IfNotPresent";
const RETRY: Duration = Duration::from_secs(10);

pub enum OwnImage {
    Given { image: String, policy: Option<String> },
    OfPod { pod: String, policy: Option<String> },
}

impl OwnImage {
    pub fn new(image: Option<String>, policy: Option<String>, pod: Option<String>) -> Result<Self, &'static str> {
        match (image, pod.filter(|pod| !pod.is_empty())) {
            (Some(image), _) if image.is_empty() => Err("--image must not be empty"),
            (Some(image), _) => Ok(Self::Given { image, policy }),
            (None, Some(pod)) => Ok(Self::OfPod { pod, policy }),
            (None, None) => Err("give --image, or set MY_POD_NAME so that the image can be read from the pod"),
        }
    }

    /// The image and its pull policy. Waits for as long as they cannot be found.
    pub(crate) async fn find(&self, operator: &Operator, program: &Program) -> (String, String) {
        let (image, policy) = match self {
            Self::Given { image, policy } => (image.clone(), policy.clone()),
            Self::OfPod { pod, policy } => loop {
                match read(operator, pod, [program.name, program.old_name]).await {
                    Ok((image, of_pod)) => break (image, policy.clone().or(of_pod)),
                    Err(cause) => tracing::error!("cannot tell this program's image; give --image: pod {pod}: {cause}"),
                }
                tokio::time::sleep(RETRY).await;
            },
        };
        (image, policy.unwrap_or_else(|| DEFAULT_POLICY.to_owned()))
    }
}

async fn read(operator: &Operator, name: &str, programs: [&str; 2]) -> Result<(String, Option<String>), String> {
    let pods = Api::<Pod>::namespaced(operator.client(), operator.namespace());
    let containers = pods.get(name).await.map_err(|error| error.to_string())?.spec.unwrap_or_default().containers;
    let ours =
        own_container(&containers, programs).ok_or("none of its containers names this program in its command")?;
    Ok((ours.image.clone().unwrap_or_default(), ours.image_pull_policy.clone()))
}

/// The pod may hold the other operators too, or a proxy.
fn own_container<'a>(containers: &'a [Container], programs: [&str; 2]) -> Option<&'a Container> {
    let starts_us = |container: &&Container| {
        let program = container.command.iter().chain(&container.args).flatten().next();
        program.and_then(|path| path.rsplit('/').next()).is_some_and(|name| programs.contains(&name))
    };
    match containers {
        [only] => Some(only),
        several => several.iter().find(starts_us),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn ours_is_the_container_that_starts_this_program() {
        let ours = |list: Value| {
            own_container(&from_value::<Vec<_>>(list).unwrap(), ["restore-operator", "etcd-restore-operator"])
                .map(|container| container.name.clone())
        };
        let (proxy, sibling) = (json!({"name": "proxy"}), json!({"name": "sibling", "command": ["etcd-operator"]}));
        for start in ["command", "args"] {
            let us = json!({"name": "us", start: ["/usr/local/bin/etcd-restore-operator", "-create-crd=false"]});
            assert_eq!(ours(json!([proxy, sibling, us])).as_deref(), Some("us"));
        }
        assert_eq!(ours(json!([proxy, sibling])), None);
        assert_eq!(ours(json!([{"name": "only"}])).as_deref(), Some("only"));
    }
}
