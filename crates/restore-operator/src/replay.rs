//! Applies the change log to a donor, one transaction for each revision, which reproduces the source exactly.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    pin::pin,
    time::Duration,
};

use etcd_client::{Client, GetOptions, LeaseGrantOptions, PutOptions, Txn, TxnOp};
use futures::StreamExt;
use quorate_archive::{Archive, Change, Keys, Replay, Revision, UNKNOWN_TTL, spec};
use quorate_core::{
    etcd,
    reason::{Finding, Reason},
};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

/// One range delete becomes a transaction with an operation for each key. A donor that crashes is thrown away, so it
/// need not wait for its disk.
pub const ETCD_FLAGS: &[&str] = &["--max-txn-ops=2000000", "--max-request-bytes=134217728", "--unsafe-no-fsync"];

/// The donor is compacted after this many bytes, since a long log may hold far more than the source's database did.
const MAX_HISTORY_BYTES: usize = 64 << 20;
const DEADLINE: Duration = Duration::from_secs(60);

/// Where a replay ended.
#[derive(Debug, PartialEq, Eq)]
pub struct Replayed {
    pub revision: i64,
    /// How many leases have [`UNKNOWN_TTL`].
    pub unknown_ttls: usize,
}

/// The donor's leases must be [kept alive](crate::leases::keep_alive) meanwhile.
pub async fn replay(
    client: &Client,
    archive: &Archive,
    replay: &Replay,
    keys: &Keys,
    progress: impl Fn(i64),
) -> Result<Replayed, Finding> {
    let mut donor = Donor::open(client.clone()).await.map_err(failed)?;
    let start = donor.revision;
    let expired =
        || Reason::ReplayDiverged.because(format!("a lease expired in the donor, which took it to revision {start}"));
    if replay.base_at_most.is_some_and(|most| start > most) {
        return Err(expired());
    }
    // The donor's last revision may come from an expired lease and not from the snapshot. Compare it with the log.
    let after = if start > replay.base_at_least { start - 1 } else { start };
    // On a task of its own, so that downloads go on, and do not run into their deadlines, while a segment is applied.
    let (changes, (sender, mut segments)) = (archive.changes(replay, after, keys), mpsc::channel(1));
    let reader = AbortOnDropHandle::new(tokio::spawn(async move {
        let mut changes = pin!(changes);
        while let Some(segment) = changes.next().await
            && sender.send(segment).await.is_ok()
        {}
    }));
    while let Some(segment) = segments.recv().await {
        let segment = segment.map_err(|error| spec::reason(&error).because(error))?;
        for revision in segment.revisions {
            let expected = revision.number;
            if expected == start {
                if !donor.ends_with(&revision).await.map_err(failed)? {
                    return Err(expired());
                }
                continue;
            }
            donor.apply(revision, &segment.leases).await.map_err(failed)?;
            if donor.revision != expected {
                let message = format!("replaying revision {expected} took the donor to {}", donor.revision);
                return Err(Reason::ReplayDiverged.because(message));
            }
            progress(expected);
        }
    }
    reader.await.map_err(failed)?;
    Ok(Replayed { revision: donor.revision, unknown_ttls: donor.unknown.len() })
}

fn failed(cause: impl std::fmt::Display) -> Finding {
    Reason::ReplayFailed.because(format!("cannot replay the change log into the donor: {cause}"))
}

struct Donor {
    client: Client,
    revision: i64,
    /// The bytes applied since the last compaction.
    history: usize,
    /// The leases that came with the snapshot.
    inherited: HashSet<i64>,
    /// The leases that were granted here, with their numbers of keys.
    granted: HashMap<i64, usize>,
    /// The keys that have one of those.
    leased: HashMap<Vec<u8>, i64>,
    /// Those of them whose TTL the log did not have.
    unknown: HashSet<i64>,
}

impl Donor {
    async fn open(mut client: Client) -> Result<Self, etcd::Error> {
        let revision = etcd::linearizable_read(&mut client, DEADLINE).await?.revision();
        let inherited =
            etcd::within(DEADLINE, client.leases()).await?.leases().iter().map(|lease| lease.id()).collect();
        let (granted, leased, unknown) = Default::default();
        Ok(Self { client, revision, history: 0, inherited, granted, leased, unknown })
    }

    async fn ends_with(&mut self, revision: &Revision) -> Result<bool, etcd::Error> {
        let Some(change) = revision.changes.iter().max_by_key(|change| change.value.is_some()) else { return Ok(true) };
        let found =
            etcd::within(DEADLINE, self.client.get(change.key.clone(), Some(GetOptions::new().with_keys_only())))
                .await?;
        Ok(found.kvs().first().map(|stored| stored.mod_revision()) == change.value.as_ref().map(|_| revision.number))
    }

    async fn apply(&mut self, revision: Revision, lifetimes: &BTreeMap<i64, i64>) -> Result<(), etcd::Error> {
        let (mut operations, mut released) = (Vec::new(), Vec::new());
        for Change { key, value, lease } in revision.changes {
            self.history += key.len() + value.as_ref().map_or(0, Vec::len) + 64;
            released.extend(self.leased.remove(&key));
            if value.is_some() && lease != 0 && !self.inherited.contains(&lease) {
                self.hold(lease, lifetimes.get(&lease).copied().unwrap_or(UNKNOWN_TTL)).await?;
                self.leased.insert(key.clone(), lease);
            }
            operations.push(match value {
                Some(value) => TxnOp::put(key, value, Some(PutOptions::new().with_lease(lease))),
                None => TxnOp::delete(key, None),
            });
        }
        let mut client = self.client.kv_client().max_decoding_message_size(usize::MAX);
        let answer = etcd::within(DEADLINE, client.txn(Txn::new().and_then(operations))).await?;
        self.revision = answer.header().map_or(0, |header| header.revision());
        for lease in released {
            self.release(lease).await?;
        }
        if self.history > MAX_HISTORY_BYTES {
            self.history = 0;
            etcd::within(DEADLINE, self.client.compact(self.revision, None)).await?;
        }
        Ok(())
    }

    async fn hold(&mut self, lease: i64, ttl: i64) -> Result<(), etcd::Error> {
        if !self.granted.contains_key(&lease) {
            etcd::within(DEADLINE, self.client.lease_grant(ttl, Some(LeaseGrantOptions::new().with_id(lease)))).await?;
            self.unknown.extend((ttl == UNKNOWN_TTL).then_some(lease));
        }
        *self.granted.entry(lease).or_default() += 1;
        Ok(())
    }

    /// Revokes a lease once its last key is gone. The log does not record revocations, and most leases end that way.
    async fn release(&mut self, lease: i64) -> Result<(), etcd::Error> {
        match self.granted.get_mut(&lease) {
            Some(keys @ 2..) => *keys -= 1,
            _ => {
                self.granted.remove(&lease);
                self.unknown.remove(&lease);
                etcd::within(DEADLINE, self.client.lease_revoke(lease)).await?;
            }
        }
        Ok(())
    }
}
