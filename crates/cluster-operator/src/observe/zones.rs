//! The zones of the nodes. They rarely change, so all clusters share one list.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, PartialObjectMeta},
};
use tokio::{sync::Mutex, time::Instant};

use crate::names::ZONE_LABEL;

const MAX_AGE: Duration = Duration::from_mins(1);
const PAGE: u32 = 200;

/// Empty where nodes have no zone labels, or may not be read.
#[derive(Clone, Debug, Default)]
pub struct Zones {
    /// For the nodes that members run on.
    pub by_node: BTreeMap<String, String>,
    /// Whether the Kubernetes cluster has more than one zone.
    pub are_several: bool,
    /// No list has succeeded or been forbidden yet.
    pub are_unknown: bool,
}

#[derive(Default)]
pub struct ZoneCache(Mutex<Listed>);

#[derive(Default)]
struct Listed {
    time: Option<Instant>,
    by_node: BTreeMap<String, String>,
    are_several: bool,
    is_answered: bool,
}

impl Listed {
    fn update(&mut self, outcome: Result<BTreeMap<String, String>, kube::Error>) {
        self.time = Some(Instant::now());
        match outcome {
            Ok(by_node) => {
                self.are_several = by_node.values().collect::<BTreeSet<_>>().len() > 1;
                (self.by_node, self.is_answered) = (by_node, true);
            }
            Err(error) => {
                // An install for one namespace may not read nodes.
                self.is_answered |= matches!(&error, kube::Error::Api(status) if status.is_forbidden());
                tracing::debug!(%error, "cannot list the nodes");
            }
        }
    }
}

impl ZoneCache {
    pub(super) async fn of(&self, client: Client, nodes: Vec<&String>) -> Zones {
        let mut listed = self.0.lock().await;
        if listed.time.is_none() {
            // The others wait for the first list, or they would take all nodes to be in one zone.
            listed.update(list(client).await);
        } else if listed.time.is_some_and(|time| time.elapsed() >= MAX_AGE) {
            listed.time = Some(Instant::now());
            drop(listed);
            let outcome = list(client).await;
            listed = self.0.lock().await;
            listed.update(outcome);
        }
        let known = nodes.into_iter().filter_map(|node| Some((node.clone(), listed.by_node.get(node)?.clone())));
        Zones { by_node: known.collect(), are_several: listed.are_several, are_unknown: !listed.is_answered }
    }
}

async fn list(client: Client) -> Result<BTreeMap<String, String>, kube::Error> {
    let api = Api::<PartialObjectMeta<Node>>::all(client);
    let (mut params, mut by_node) = (ListParams::default().labels(ZONE_LABEL).limit(PAGE), BTreeMap::new());
    loop {
        let page = api.list(&params).await?;
        by_node.extend(page.iter().filter_map(|node| Some((node.name_any(), node.labels().get(ZONE_LABEL)?.clone()))));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(by_node);
        }
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[tokio::test]
    async fn the_zones_are_unknown_until_a_list_succeeds_or_is_forbidden() {
        let failure = |code| kube::Error::Api(Status::failure("", "").with_code(code).boxed());
        for answer in [Ok(BTreeMap::new()), Err(failure(403))] {
            let mut listed = Listed::default();
            listed.update(Err(failure(503)));
            assert!(!listed.is_answered);
            listed.update(answer);
            listed.update(Err(failure(503)));
            assert!(listed.is_answered);
        }
    }
}
