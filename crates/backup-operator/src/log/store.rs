//! Empties the backlog into the chain.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use quorate_archive::{self as archive, Chain, Encoding, Moment, Sealed, Writer};
use quorate_core::schedule::until;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{
    backlog::{Backlog, Batch, Next},
    budget::Budget,
    connection::Connection,
    end::End,
    progress::{OUTAGE, Progress, REPORT_AFTER},
    ttl,
};
use crate::clock;

/// A write is tried again for so long with the watch open. Then the follower starts afresh, with the Secrets of then.
const RETRY_FOR: Duration = Duration::from_mins(1);
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(2)];
/// A restore waits a minute for a point that the store does not show yet.
const MARK_EVERY: Duration = Duration::from_secs(30);
const AFTER_DENIAL: Duration = Duration::from_hours(1);

/// Where a log is written, and how.
#[derive(Clone)]
pub struct Target {
    pub chain: Chain,
    pub encoding: Encoding,
    /// A segment is written when its first revision is this old.
    pub flush_interval: Duration,
    pub budget: Budget,
}

/// `members` are asked for the TTLs of leases. `failing` is told why the store has been failing for a while.
pub(super) async fn store(
    members: &[impl Connection],
    target: &Target,
    backlog: &Backlog,
    progress: &watch::Sender<Progress>,
    failing: impl Fn(&archive::Error),
) -> Result<(), End> {
    let (chain, mark_every) = (&target.chain, MARK_EVERY.max(target.flush_interval));
    let mut writer = Writer::new(chain.clone(), target.encoding.clone());
    let (mut ttls, mut appended_at, mut mark_at) = (BTreeMap::new(), clock::now(), Instant::now() + mark_every);
    // No revision that is still to come was committed much earlier.
    let mut earliest = progress.borrow().missing_since().unwrap_or_else(clock::now);
    loop {
        let Batch { mut segment, fingerprint, current_at, hold: _hold } =
            match backlog.next(target.flush_interval, mark_at).await {
                Next::Batch(batch) => batch,
                Next::Closed => return Ok(()),
                Next::Idle => {
                    let pause = mark_quiet(chain, progress).await.max(mark_every);
                    mark_at = Instant::now() + pause;
                    continue;
                }
            };
        if let Some(first) = segment.revisions.first().filter(|first| !first.is_caught_up) {
            earliest = first.moment().time;
        }
        segment.leases = ttl::ask(members, &segment, &ttls, earliest).await.map_err(End::Etcd)?;
        let last = segment.revisions.last().filter(|last| !last.is_unfinished).map(archive::Revision::moment);
        let Some(sealed) = writer.seal(&segment, Some(fingerprint)).map_err(End::Store)? else { continue };
        ttls = std::mem::take(&mut segment).leases;

        let Progress { stored: known, quiet, .. } = *progress.borrow();
        let is_new = write(&mut writer, &sealed, progress, &failing).await.map_err(End::Store)?;
        let Some(last) = last else { continue };
        // After a freeze, the key may be free only because another holder has gone on, and merged or trimmed it.
        let level_at =
            std::mem::replace(&mut appended_at, clock::now()).max(quiet.map_or(Timestamp::MIN, |at| at.time));
        if !is_new || until(clock::now(), level_at) > OUTAGE + target.flush_interval {
            check_end(chain, known.revision + i64::from(is_new), is_new, last, progress).await?;
        }
        progress.send_modify(|progress| progress.store(last, current_at));
        mark_at = mark_at.max(Instant::now() + mark_every);
    }
}

async fn write(
    writer: &mut Writer,
    sealed: &Sealed,
    progress: &watch::Sender<Progress>,
    failing: impl Fn(&archive::Error),
) -> Result<bool, archive::Error> {
    let (began, [mut pause, longest]) = (Instant::now(), PAUSES);
    loop {
        match writer.write(sealed).await {
            Err(error @ archive::Error::Store { .. }) if began.elapsed() < RETRY_FOR => {
                if began.elapsed() >= REPORT_AFTER {
                    progress.send_modify(|progress| progress.is_following = false);
                    failing(&error);
                }
            }
            outcome => return outcome,
        }
        sleep(pause).await;
        pause = longest.min(pause * 2);
    }
}

/// Fails unless the chain ends with `last`, as it also does if only the answer to a write was lost.
async fn check_end(
    chain: &Chain,
    after: i64,
    is_new: bool,
    last: Moment,
    progress: &watch::Sender<Progress>,
) -> Result<(), End> {
    match end_after(chain, after).await.map_err(End::Store)? {
        Some(end) if end.revision == last.revision => Ok(()),
        Some(end) => {
            progress.send_modify(|progress| progress.stored = end);
            Err(End::Overtaken)
        }
        None if is_new => Ok(()),
        None => Err(End::Broken("the log is longer than the operator knew, and it may not read it".to_owned())),
    }
}

/// Where the chain ends, if a segment begins after `known`. Write-only keys cannot tell.
pub(super) async fn end_after(chain: &Chain, known: i64) -> Result<Option<Moment>, archive::Error> {
    match chain.end_after(known).await {
        Err(archive::Error::Denied { .. }) => Ok(None),
        found => found,
    }
}

/// Returns the least time until the next try. No revision depends on the mark, so a failure ends nothing.
async fn mark_quiet(chain: &Chain, progress: &watch::Sender<Progress>) -> Duration {
    let Some(at) = progress.borrow().quiet_at_end() else { return Duration::ZERO };
    let Err(error) = chain.mark_quiet(at).await else { return Duration::ZERO };
    tracing::info!(%error, "cannot record that the cluster is quiet");
    if matches!(error, archive::Error::Denied { .. }) { AFTER_DENIAL } else { Duration::ZERO }
}
