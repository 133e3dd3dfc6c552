//! Reads what the store holds of one schedule.

use std::collections::HashMap;

use jiff::Timestamp;

use super::Series;
use crate::{Error, Manifest, Moment, manifest::read_last, names};

/// The first revision and the end of each chain that has segments.
pub(super) type Extents = HashMap<String, (i64, Moment)>;

impl Series {
    /// The newest `most` manifests, oldest first.
    pub(super) async fn manifests(&self, most: usize, errors: &mut Vec<Error>) -> Vec<(Timestamp, Manifest)> {
        let folder = format!("{}/{}", names::manifests(&self.key), self.owner);
        let keys = self.store.list(&folder).await.unwrap_or_else(|error| {
            errors.push(error);
            Vec::new()
        });
        let mut backups = Vec::new();
        for (key, read) in read_last(&self.store, keys, most).await {
            match read.and_then(|manifest| manifest.map(|manifest| self.own(&key, manifest)).transpose()) {
                Ok(backup) => backups.extend(backup),
                Err(error) => errors.push(error),
            }
        }
        backups
    }

    /// Of the chains that these manifests name.
    pub(super) async fn extents(&self, manifests: &[(Timestamp, Manifest)], errors: &mut Vec<Error>) -> Extents {
        let mut chains: Vec<_> = manifests.iter().filter_map(|(_, manifest)| manifest.origin.chain.clone()).collect();
        chains.sort();
        chains.dedup();
        let mut extents = Extents::new();
        for name in chains {
            match self.chain(&name).extent().await {
                Ok(extent) => extents.extend(extent.map(|extent| (name, extent))),
                Err(error) => errors.push(error),
            }
        }
        extents
    }
}
