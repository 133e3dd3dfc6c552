//! Whether a node is lost, or a volume is tied to nodes that all are. The scheduler's words for that differ by version.

use k8s_openapi::api::core::v1::{
    Node, NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume, PersistentVolumeClaim,
};
use kube::{Api, Client, api::ListParams};

const PAGE: u32 = 20;

/// False if that cannot be found out, as for an install that may not read nodes.
pub(super) async fn is_stranded(client: &Client, claim: &PersistentVolumeClaim) -> bool {
    let Some(volume) = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_deref()) else { return false };
    has_only_lost_nodes(client, volume).await.unwrap_or_else(|error| {
        tracing::debug!(%error, volume, "cannot tell which nodes can use the volume");
        false
    })
}

/// False if that cannot be found out.
pub(super) async fn is_node_lost(client: &Client, node: &str) -> bool {
    match Api::<Node>::all(client.clone()).get_opt(node).await {
        Ok(node) => !node.as_ref().is_some_and(is_ready),
        Err(error) => {
            tracing::debug!(%error, node, "cannot read the node");
            false
        }
    }
}

/// Whether it would take a new pod. False if that cannot be found out.
pub(super) async fn is_node_open(client: &Client, node: &str) -> bool {
    Api::<Node>::all(client.clone()).get(node).await.is_ok_and(|node| is_ready(&node) && !is_cordoned(&node))
}

async fn has_only_lost_nodes(client: &Client, volume: &str) -> Result<bool, kube::Error> {
    let volume = Api::<PersistentVolume>::all(client.clone()).get(volume).await?;
    let Some(required) = volume.spec.and_then(|spec| spec.node_affinity?.required) else { return Ok(false) };
    for term in &required.node_selector_terms {
        let Some(mut params) = selecting(term) else { return Ok(false) };
        loop {
            let page = Api::<Node>::all(client.clone()).list(&params).await?;
            if !page.iter().all(is_dead) {
                return Ok(false);
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                break;
            }
        }
    }
    Ok(true)
}

/// A cordoned node is under maintenance, and is expected back.
fn is_dead(node: &Node) -> bool {
    !is_ready(node) && !is_cordoned(node)
}

fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true)
}

fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Lets the API server do the matching. `None` for an operator that we do not know.
fn selecting(term: &NodeSelectorTerm) -> Option<ListParams> {
    let values = |requirement: &NodeSelectorRequirement| requirement.values.as_deref().unwrap_or_default().join(",");
    let labels = term.match_expressions.iter().flatten().map(|label| {
        let (key, values) = (&label.key, values(label));
        Some(match label.operator.as_str() {
            "In" => format!("{key} in ({values})"),
            "NotIn" => format!("{key} notin ({values})"),
            "Exists" => key.clone(),
            "DoesNotExist" => format!("!{key}"),
            "Gt" => format!("{key}>{values}"),
            "Lt" => format!("{key}<{values}"),
            _ => return None,
        })
    });
    // Kubernetes allows a field exactly one value.
    let fields = term.match_fields.iter().flatten().map(|field| match field.operator.as_str() {
        "In" => Some(format!("{}={}", field.key, values(field))),
        "NotIn" => Some(format!("{}!={}", field.key, values(field))),
        _ => None,
    });
    let (labels, fields) = (labels.collect::<Option<Vec<_>>>()?, fields.collect::<Option<Vec<_>>>()?);
    Some(ListParams::default().labels(&labels.join(",")).fields(&fields.join(",")).limit(PAGE))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_term_becomes_selectors() {
        let term = json!({
            "matchExpressions": [
                {"key": "zone", "operator": "In", "values": ["a", "b"]},
                {"key": "spot", "operator": "DoesNotExist"},
            ],
            "matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}],
        });
        let params = selecting(&from_value(term).unwrap()).unwrap();
        assert_eq!(params.label_selector.unwrap(), "zone in (a,b),!spot");
        assert_eq!(params.field_selector.unwrap(), "metadata.name=n1");
        assert!(
            selecting(&from_value(json!({"matchExpressions": [{"key": "a", "operator": "New"}]})).unwrap()).is_none()
        );
    }
}
