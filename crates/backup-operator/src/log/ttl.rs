//! Asks etcd for the TTLs of leases, which the events of a watch do not carry.

use std::{collections::BTreeMap, time::Duration};

use etcd_client::{Client, GetOptions};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use quorate_archive::Segment;
use quorate_core::{etcd, quorum, schedule::until};
use tokio::time::{Instant, sleep};

const CALL_DEADLINE: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 64;
const PAUSE: Duration = Duration::from_millis(100);
/// If no member answers for so long, the cluster may be lost, and its last writes matter more than their TTLs.
const SILENCE: Duration = Duration::from_secs(15);
/// Added to what was left of the life of a lease that has ended.
const MARGIN: Duration = Duration::from_secs(60);

/// The TTL of each lease in `segment`, which holds nothing from before `earliest`. It takes as long as any member
/// keeps answering. `earlier` is used only where etcd no longer tells, since an ID can be granted again.
///
/// Fails if etcd wants a new login.
pub async fn ask(
    members: &[Client],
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
            .map(|(id, key)| granted_ttl(member.clone(), id, key))
            .buffer_unordered(AT_ONCE);
        while let Some(answer) = answers.next().await {
            let (id, ttl) = match answer {
                Ok(answer) => answer,
                Err(error) if wants_login(&error) => return Err(error),
                Err(_) => break,
            };
            let left = until(Timestamp::now(), earliest).saturating_add(MARGIN).as_secs();
            ttls.insert(id, ttl.or(earlier.get(&id).copied()).unwrap_or(left.try_into().unwrap_or(i64::MAX)));
            unknown.remove(&id);
            answered_at = Instant::now();
        }
        if unknown.is_empty() || answered_at.elapsed() > SILENCE {
            break;
        }
        sleep(PAUSE).await;
    }
    ttls.extend(unknown.keys().filter_map(|id| Some((*id, *earlier.get(id)?))));
    Ok(ttls)
}

/// Returns `id` too. The TTL is `None` if the lease has ended.
async fn granted_ttl(mut client: Client, id: i64, key: Vec<u8>) -> Result<(i64, Option<i64>), etcd::Error> {
    let ttl = etcd::within(CALL_DEADLINE, client.lease_time_to_live(id, None)).await?.granted_ttl();
    if ttl > 0 {
        return Ok((id, Some(ttl)));
    }
    // The raft leader answers, and in etcd 3.4 it does so even before it has applied the grant.
    let found = etcd::within(CALL_DEADLINE, client.get(key, Some(GetOptions::new().with_keys_only()))).await?;
    if found.kvs().iter().any(|pair| pair.lease() == id) {
        return Err(etcd::Error::Failed(format!("lease {id:x} has a key, and is not known to the raft leader")));
    }
    Ok((id, None))
}

fn wants_login(error: &etcd::Error) -> bool {
    let text = error.to_string();
    quorum::is_refusal(&text) || text.contains("invalid auth token") || text.contains("revision of auth store is old")
}
