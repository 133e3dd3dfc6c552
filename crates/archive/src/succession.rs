//! Tells a schedule whose cluster was replaced by a restore from one that backs up another cluster to the same path.

use jiff::Timestamp;

use crate::{Chain, Error, Origin, lineage::is_restored_past, names, store::Store};

/// When the schedule whose newest backup is `last` was last known to write. Its change log goes on after a snapshot.
pub(crate) async fn last_written(store: &Store, key: &str, owner: &str, last: &Origin) -> Result<Timestamp, Error> {
    let Some(chain) = &last.chain else { return Ok(last.started_at) };
    match Chain::new(store.clone(), names::chain(key, owner, chain)).extent().await {
        Err(error @ Error::Store { .. }) => Err(error),
        Ok(Some((_, end))) => Ok(end.time.max(last.started_at)),
        Ok(None) | Err(_) => Ok(last.started_at),
    }
}

/// Whether the schedule whose newest backup is `last` had stopped before the cluster of `ours` was restored.
///
/// `then` is our schedule's newest backup by the other's [`last_written`]. Unless that is of the other's cluster, or
/// of one that it had replaced, the two schedules backed up different clusters at the same time.
pub(crate) fn is_predecessor(last: &Origin, ours: &Origin, then: Option<&Origin>) -> bool {
    is_restored_past(last.revision, ours.revision)
        && then.is_none_or(|then| {
            then.cluster_id != ours.cluster_id
                && (then.cluster_id == last.cluster_id || is_restored_past(then.revision, last.revision))
        })
}
