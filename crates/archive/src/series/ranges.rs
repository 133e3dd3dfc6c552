//! The points that a schedule's snapshots and change log can restore, by what the store holds.

use jiff::Timestamp;

use super::Series;
use crate::{Error, Moment, lineage, manifest::MOST_READ};

/// Points that can be restored, with none missing between them. Only the ends of the log have been read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RestorableRange {
    pub chain: String,
    pub from: Moment,
    pub to: Moment,
    /// The objects that its start depends on: a snapshot, its manifest, and the first segment if there is one.
    pub keys: Vec<String>,
}

impl RestorableRange {
    pub fn has_segments(&self) -> bool {
        self.keys.iter().any(|key| key.ends_with(".seg"))
    }
}

impl Series {
    /// The ranges of the history that the backup of `slot` belongs to, oldest first. What is archived is left out.
    pub async fn restorable_ranges(&self, slot: Timestamp) -> Result<Vec<RestorableRange>, Error> {
        let mut errors = Vec::new();
        let mut inventory = self.inventory(MOST_READ, &mut errors).await;
        inventory.manifests.retain(|(own, manifest)| *own <= slot && !manifest.origin.possibly_stale);
        let manifests = &inventory.manifests;
        let extents = self.extents(manifests, &mut errors).await;
        // A damaged or missing object is simply not restorable. After any other error the answer is unknown.
        let is_certain = |error: &Error| {
            matches!(error, Error::Manifest { .. } | Error::Damaged { .. } | Error::MissingBucket { .. })
        };
        if let Some(error) = errors.into_iter().find(|error| !is_certain(error)) {
            return Err(error);
        }
        if manifests.is_empty() {
            return Ok(Vec::new());
        }
        let snapshots = self.snapshots(&inventory).await?;
        let lost = lineage::lost(&manifests.iter().map(|(_, manifest)| &manifest.origin).collect::<Vec<_>>());

        let mut ranges = Vec::<RestorableRange>::new();
        for ((slot, manifest), is_lost) in manifests.iter().zip(lost) {
            let (origin, key) = (&manifest.origin, self.key_of(&manifest.origin));
            let (Some(chain), Some(from), false) = (&origin.chain, origin.at_most, is_lost) else { continue };
            if let Some(last) =
                ranges.last_mut().filter(|last| last.chain == *chain && from.revision <= last.to.revision)
            {
                // An idle cluster writes no segments, but this manifest shows that nothing had changed by its time.
                last.to.time = last.to.time.max(from.time);
            } else if snapshots.present.contains(slot) {
                let extent = extents.get(chain).copied();
                let end = origin.log_end(extent).unwrap_or(from);
                let first_segment = if extent.is_some() { self.chain(chain).first_key().await? } else { None };
                let keys = [key, self.manifest_key(*slot)].into_iter().chain(first_segment).collect();
                let to = Moment { time: end.time.max(from.time), ..end };
                ranges.push(RestorableRange { chain: chain.clone(), from, to, keys });
            }
        }
        Ok(ranges)
    }

    /// Whether the objects that these ranges start from still exist. Much cheaper than listing them again.
    pub async fn still_holds(&self, ranges: &[RestorableRange]) -> Result<bool, Error> {
        for key in ranges.iter().flat_map(|range| &range.keys) {
            if self.store.head(key).await?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
