//! Merges a chain's old segments beside its follower.

use std::{convert::Infallible, time::Duration};

use quorate_archive::{Error, Merger};
use tokio::{sync::watch, time::sleep};

use super::{progress::Progress, store::Target};

const AFTER_FAILURE: Duration = Duration::from_mins(1);
/// Keys that may not list or delete, or a lock on the objects.
const AFTER_DENIAL: Duration = Duration::from_hours(1);

/// Looks at the store only after the follower has written to it, so an idle log costs no request.
pub async fn keep_merged(target: &Target, progress: &watch::Sender<Progress>) -> Infallible {
    let (mut merger, mut changes) = (Merger::new(target.chain.clone()), progress.subscribe());
    let mut due = progress.borrow().segments + 1;
    loop {
        let stored = changes.wait_for(|progress| progress.segments >= due).await.map_or(due, |now| now.segments);
        match merger.run(&target.budget.merging).await {
            Ok(lacking) => due = stored + lacking as u64,
            Err(error) => {
                tracing::warn!(%error, "the change log's segments are not being merged");
                sleep(if matches!(error, Error::Denied { .. }) { AFTER_DENIAL } else { AFTER_FAILURE }).await;
                due = stored + 1;
            }
        }
    }
}
