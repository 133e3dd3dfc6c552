//! Asks etcd for the TTLs of leases, which the events of a watch do not carry.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use quorate_archive::Segment;
use quorate_core::{etcd, quorum, schedule::until};
use tokio::time::{Instant, sleep};

use super::connection::Connection;
use crate::clock;

const AT_ONCE: usize = 64;
const PAUSE: Duration = Duration::from_millis(100);
/// If no member answers for so long, the cluster may be lost, and its last writes matter more than their TTLs.
const LONGEST_WAIT: Duration = Duration::from_secs(15);
/// Added to what was left of the life of a lease that has ended.
const MARGIN: Duration = Duration::from_secs(60);

/// The TTL of each lease in `segment`, which holds nothing from before `earliest`. It takes as long as any member
/// keeps answering. `earlier` is used only where etcd no longer tells, since an ID can be granted again.
///
/// Fails if etcd refuses the credentials.
pub async fn ask<C: Connection>(
    members: &[C],
    segment: &Segment,
    earlier: &BTreeMap<i64, i64>,
    earliest: Timestamp,
) -> Result<BTreeMap<i64, i64>, etcd::Error> {
    let changes = segment.revisions.iter().flat_map(|revision| &revision.changes);
    let mut unknown: BTreeMap<_, _> =
        changes.filter(|change| change.lease != 0).map(|change| (change.lease, change.key.clone())).collect();
    let (mut ttls, mut answered_at) = (BTreeMap::new(), Instant::now());
    for member in members.iter().cycle() {
        let mut answers = stream::iter(unknown.clone())
            .map(|(id, key)| async move { member.granted_ttl(id, key).await.map(|ttl| (id, ttl)) })
            .buffer_unordered(AT_ONCE);
        while let Some(answer) = answers.next().await {
            let (id, ttl) = match answer {
                Ok(answer) => answer,
                Err(error) if quorum::is_refusal(&error.to_string()) => return Err(error),
                Err(_) => break,
            };
            let left = until(clock::now(), earliest).saturating_add(MARGIN).as_secs();
            ttls.insert(id, ttl.or(earlier.get(&id).copied()).unwrap_or(left.try_into().unwrap_or(i64::MAX)));
            unknown.remove(&id);
            answered_at = Instant::now();
        }
        if unknown.is_empty() || answered_at.elapsed() > LONGEST_WAIT {
            break;
        }
        sleep(PAUSE).await;
    }
    ttls.extend(unknown.keys().filter_map(|id| Some((*id, *earlier.get(id)?))));
    Ok(ttls)
}
