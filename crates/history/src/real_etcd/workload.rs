//! Random writes to a real etcd, with all that it said about them.

use std::collections::BTreeMap;

use etcd_client::{CompactionOptions, DeleteOptions, EventType, PutOptions, Txn, TxnOp, WatchOptions};
use rand::{RngExt, rngs::Xoshiro256PlusPlus as Random};

use super::server::{Row, Server};

/// A key, its value unless it was deleted, and its lease.
pub type Event = (Vec<u8>, Option<Vec<u8>>, i64);

#[derive(Default)]
pub struct Record {
    /// etcd's own answer at some revisions.
    pub points: BTreeMap<i64, Vec<Row>>,
    /// What a watch saw.
    pub log: BTreeMap<i64, Vec<Event>>,
    pub ttls: BTreeMap<i64, i64>,
    /// With the revision of each.
    pub snapshots: Vec<(i64, Vec<u8>)>,
}

pub async fn run(server: &mut Server, random: &mut Random, steps: usize) -> Record {
    let (mut record, mut leases, mut compacted) = (Record::default(), Vec::new(), 1);
    let mut watcher = server.client.watch_client().max_decoding_message_size(usize::MAX);
    let mut watch = watcher.watch("", Some(WatchOptions::new().with_all_keys().with_start_revision(1))).await.unwrap();
    for step in 0..=steps {
        if step % (steps / 3) == 0 {
            let (revision, rows) = server.contents().await;
            record.points.insert(revision, rows);
            record.snapshots.push((revision, server.snapshot().await));
        } else if random.random_ratio(1, 12) {
            record.points.extend([server.contents().await]);
        }
        let (mut kv, seen) = (server.kv(), record.log.keys().next_back().copied().unwrap_or(1));
        match random.random_range(0..40) {
            _ if step == steps => {}
            0..3 => {
                let ttl = random.random_range(3000..9000);
                // Clients may choose an ID, also a negative one, which sorts last in the file.
                let id = random.random::<i64>() | 1;
                server.client.lease_grant(ttl, Some(etcd_client::LeaseGrantOptions::new().with_id(id))).await.unwrap();
                record.ttls.insert(id, ttl);
                leases.push(id);
            }
            3 if !leases.is_empty() => {
                server.client.lease_revoke(leases.swap_remove(random.random_range(0..leases.len()))).await.unwrap();
            }
            4 if seen > compacted => {
                compacted = if random.random() { seen } else { random.random_range(compacted + 1..=seen) };
                let options = random.random::<bool>().then(|| CompactionOptions::new().with_physical());
                kv.compact(compacted, options).await.unwrap();
            }
            5 => drop(kv.delete(&key(random)[..3], Some(DeleteOptions::new().with_prefix())).await.unwrap()),
            6..12 => drop(kv.delete(key(random), None).await.unwrap()),
            12..20 => {
                let keys: std::collections::BTreeSet<_> =
                    (0..random.random_range(1..60)).map(|_| key(random)).collect();
                let operation = |key| match random.random_ratio(1, 5) {
                    true => TxnOp::delete(key, None),
                    false => TxnOp::put(key, value(random, 600), lease(random, &leases)),
                };
                kv.txn(Txn::new().and_then(keys.into_iter().rev().map(operation).collect::<Vec<_>>())).await.unwrap();
            }
            _ => {
                let largest = if random.random_ratio(1, 30) { 1 << 20 } else { 9000 };
                kv.put(key(random), value(random, largest), lease(random, &leases)).await.unwrap();
            }
        }
        let revision = kv.get("none", None).await.unwrap().header().unwrap().revision();
        while record.log.keys().next_back().copied().unwrap_or(1) < revision {
            for event in watch.message().await.unwrap().unwrap().events() {
                let kv = event.kv().unwrap();
                let value = (event.event_type() == EventType::Put).then(|| kv.value().to_vec());
                record.log.entry(kv.mod_revision()).or_default().push((kv.key().to_vec(), value, kv.lease()));
            }
        }
    }
    record
}

fn key(random: &mut Random) -> Vec<u8> {
    let mut key = vec![b'/', random.random_range(b'a'..b'i'), b'/', random.random_range(0..64) * 4];
    key.resize(if key[3] == 0 { 5000 } else { 4 }, 0xff);
    key
}

fn value(random: &mut Random, largest: usize) -> Vec<u8> {
    let size = if random.random_ratio(1, 10) { 0 } else { random.random_range(0..largest) };
    random.random::<[u8; 7]>().repeat(size / 7)
}

fn lease(random: &mut Random, leases: &[i64]) -> Option<PutOptions> {
    let has_one = !leases.is_empty() && random.random_ratio(1, 4);
    has_one.then(|| PutOptions::new().with_lease(leases[random.random_range(0..leases.len())]))
}
