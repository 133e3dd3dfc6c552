//! Puts some keys of a point back into a running cluster.
//!
//! The point is compared with the cluster as it was when the restore began, and each write requires that its key has
//! not changed since. So no other client's write is lost, and a second run has the same plan and the same result.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use etcd_client::{
    Client, Compare, CompareOp, GetOptions, KeyValue, PutOptions, Txn, TxnOp, TxnOpResponse, WatchFilterType,
    WatchOptions,
};
use quorate_core::{
    api::{KeyCount, KeysMode, KeysResult},
    etcd,
    reason::{Finding, Reason},
};
use quorate_history::{State, show_key};
use tokio::time::{Instant, sleep, timeout};

use super::{fetch::explain, globs::Globs};
use crate::job::KeysJob;

/// etcd allows 128 operations and 1.5 MiB in a transaction, and counts nested ones with their parent's.
const BATCH_KEYS: usize = 64;
const BATCH_BYTES: usize = 512 << 10;
const PAGE: i64 = 1000;
const LARGEST_ANSWER: usize = 128 << 20;
const DEADLINE: Duration = Duration::from_secs(30);
/// etcd brings a new watch up to date every 100 ms.
const WATCH_SYNC: Duration = Duration::from_millis(300);
const EXAMPLES: usize = 3;
/// The kubelet keeps 4 KiB of a termination message.
const EXAMPLE_BYTES: usize = 80;

/// A key that is to become as the point has it.
#[derive(Clone)]
struct Write {
    name: Vec<u8>,
    /// The key's `mod_revision` when it was read, or 0 if it was absent.
    read_at: i64,
}

struct Run<'a> {
    client: Client,
    point: State,
    job: &'a KeysJob,
    /// The revision to read at, or 0 once that has been compacted.
    revision: i64,
    /// The latest revision that etcd has answered with.
    present: i64,
    live_leases: HashMap<i64, bool>,
    result: KeysResult,
}

pub(super) async fn restore(client: Client, point: State, globs: &Globs, job: &KeysJob) -> Result<KeysResult, Finding> {
    let result = KeysResult { revision: point.revision(), matched: point.keys().len() as i64, ..KeysResult::default() };
    let mut run =
        Run { client, point, job, revision: job.since, present: job.since, live_leases: HashMap::new(), result };
    let all = run.point.keys().map(|(name, _)| Write { name: name.to_vec(), read_at: 0 }).collect();
    let mut writes = Vec::new();
    for batch in run.batches(all) {
        writes.extend(run.compare(batch).await?);
    }
    for prefix in globs.prefixes() {
        writes = run.without_deleted_meanwhile(prefix, writes).await?;
    }
    for prefix in globs.prefixes().into_iter().filter(|_| job.mode == KeysMode::Exact) {
        writes.extend(run.find_new(prefix, globs).await?);
    }
    let writes = run.with_live_leases(writes).await?;
    if job.dry_run {
        writes.iter().for_each(|write| run.count(&write.name, write.read_at == 0));
        return Ok(run.result);
    }
    run.check_room(&writes).await?;
    for batch in run.batches(writes) {
        run.write(batch).await?;
    }
    Ok(run.result)
}

impl Run<'_> {
    fn size(&self, write: &Write) -> usize {
        3 * write.name.len() + self.point.key(&write.name).map_or(0, |key| key.size)
    }

    fn batches(&self, writes: Vec<Write>) -> Vec<Vec<Write>> {
        let (mut batches, mut bytes) = (Vec::<Vec<_>>::new(), 0);
        for write in writes {
            bytes += self.size(&write);
            match batches.last_mut().filter(|last| last.len() < BATCH_KEYS && bytes <= BATCH_BYTES) {
                Some(last) => last.push(write),
                None => {
                    bytes = self.size(&write);
                    batches.push(vec![write]);
                }
            }
        }
        batches
    }

    /// Then waits for as long again, so that other clients have at least half of etcd's time.
    async fn call(&mut self, operations: Vec<TxnOp>) -> Result<Vec<TxnOpResponse>, etcd::Error> {
        let start = Instant::now();
        let txn = &Txn::new().and_then(operations);
        let send = |client: Client| async move {
            client.kv_client().max_decoding_message_size(LARGEST_ANSWER).txn(txn.clone()).await
        };
        let answer = etcd::logged_in(&self.client, DEADLINE, send).await?;
        self.present = answer.header().map_or(self.present, |header| header.revision());
        sleep(start.elapsed()).await;
        Ok(answer.op_responses())
    }

    async fn read(&mut self, ranges: &[(Vec<u8>, GetOptions)]) -> Result<Vec<Vec<KeyValue>>, Finding> {
        loop {
            let get = |(name, options): &(Vec<u8>, GetOptions)| {
                TxnOp::get(name.clone(), Some(options.clone().with_revision(self.revision)))
            };
            match self.call(ranges.iter().map(get).collect()).await {
                Err(error) if self.revision > 0 && error.to_string().contains("has been compacted") => {
                    self.revision = 0
                }
                answers => return Ok(answers.map_err(failed)?.into_iter().map(found).collect()),
            }
        }
    }

    async fn compare(&mut self, batch: Vec<Write>) -> Result<Vec<Write>, Finding> {
        let only_missing = self.job.mode == KeysMode::Missing;
        // After a compaction, only its value tells a key that an earlier run put back from another client's.
        let options =
            if only_missing && self.revision > 0 { GetOptions::new().with_keys_only() } else { GetOptions::new() };
        let was_at = self.revision;
        let ranges: Vec<_> = batch.iter().map(|write| (write.name.clone(), options.clone())).collect();
        let answers = self.read(&ranges).await?;
        if self.revision != was_at {
            return Box::pin(self.compare(batch)).await;
        }
        let mut writes = Vec::new();
        for (write, live) in batch.into_iter().zip(answers) {
            match live.first() {
                None => writes.push(write),
                Some(live) if only_missing && live.create_revision() <= self.job.since => {}
                Some(live) if live.mod_revision() > self.job.since => {
                    self.count_changed(&write.name, Some(live), live.create_revision() > self.job.since)?;
                }
                Some(live) if self.is_restored(&write.name, Some(live))? => {}
                Some(live) => writes.push(Write { read_at: live.mod_revision(), ..write }),
            }
        }
        Ok(writes)
    }

    /// No comparison tells a key that is still absent from one that has been written and deleted again. A watch does,
    /// as far back as etcd has not compacted.
    async fn without_deleted_meanwhile(&mut self, prefix: Vec<u8>, writes: Vec<Write>) -> Result<Vec<Write>, Finding> {
        let mut from = self.job.since + 1;
        let mut deleted = HashSet::new();
        let mut watcher = self.client.watch_client().max_decoding_message_size(LARGEST_ANSWER);
        let collect = async {
            'watch: loop {
                let options = WatchOptions::new().with_prefix().with_filters([WatchFilterType::NoPut]);
                let mut watch = watcher.watch(prefix.clone(), Some(options.with_start_revision(from))).await?;
                loop {
                    let Ok(answer) = timeout(WATCH_SYNC, watch.message()).await else {
                        watch.request_progress().await?;
                        continue;
                    };
                    match answer? {
                        Some(answer) if answer.compact_revision() > from => {
                            from = answer.compact_revision();
                            continue 'watch;
                        }
                        Some(answer) if etcd::is_stale_token(answer.cancel_reason()) => {
                            self.client.refresh_token().await?;
                            continue 'watch;
                        }
                        Some(answer) if answer.canceled() => return Ok(Some(answer.cancel_reason().to_owned())),
                        Some(answer) if answer.created() => {
                            // etcd reports no progress on a watch that starts in the future.
                            if answer.header().is_some_and(|header| header.revision() < from) {
                                return Ok(None);
                            }
                        }
                        Some(answer) => {
                            let keys = answer.events().iter().filter_map(|event| event.kv());
                            deleted.extend(keys.clone().map(|key| key.key().to_vec()));
                            // Progress is reported only once the watch has caught up.
                            if keys.map(KeyValue::mod_revision).max().is_none_or(|last| last >= self.present) {
                                return Ok(None);
                            }
                        }
                        None => return Ok(Some("it closed the watch".to_owned())),
                    }
                }
            }
        };
        if let Some(refusal) = etcd::within(DEADLINE, collect).await.map_err(failed)? {
            return Err(failed(refusal));
        }
        let (gone, kept): (Vec<_>, _) =
            writes.into_iter().partition(|write| write.read_at == 0 && deleted.contains(&write.name));
        gone.iter().for_each(|write| add(&mut self.result.changed_meanwhile, &write.name));
        Ok(kept)
    }

    /// The matching keys that the point does not have.
    async fn find_new(&mut self, prefix: Vec<u8>, globs: &Globs) -> Result<Vec<Write>, Finding> {
        let last = prefix.iter().rposition(|&byte| byte < 0xff);
        let end = last.map_or(vec![0], |last| [&prefix[..last], &[prefix[last] + 1]].concat());
        let options = GetOptions::new().with_range(end).with_keys_only().with_limit(PAGE);
        let (mut from, mut writes) = (if prefix.is_empty() { vec![0] } else { prefix }, Vec::new());
        loop {
            let page = self.read(&[(from, options.clone())]).await?.pop().unwrap_or_default();
            for live in page.iter().filter(|live| globs.matches(live.key()) && self.point.key(live.key()).is_none()) {
                if live.mod_revision() > self.job.since {
                    add(&mut self.result.changed_meanwhile, live.key());
                } else {
                    writes.push(Write { name: live.key().to_vec(), read_at: live.mod_revision() });
                }
            }
            let Some(last) = page.get(PAGE as usize - 1) else { return Ok(writes) };
            from = [last.key(), &[0]].concat();
        }
    }

    /// A key whose lease has ended would have been deleted by now, so it is not written.
    async fn with_live_leases(&mut self, writes: Vec<Write>) -> Result<Vec<Write>, Finding> {
        let mut kept = Vec::new();
        for write in writes {
            let lease = self.point.key(&write.name).map_or(0, |key| key.lease);
            if lease != 0 && !self.live_leases.contains_key(&lease) {
                let ask = |mut client: Client| async move { client.lease_time_to_live(lease, None).await };
                let left = etcd::logged_in(&self.client, DEADLINE, ask).await.map_err(failed)?;
                self.live_leases.insert(lease, left.granted_ttl() > 0 && left.ttl() >= 0);
            }
            if self.live_leases.get(&lease) == Some(&false) {
                add(&mut self.result.lease_ended, &write.name);
            } else {
                kept.push(write);
            }
        }
        Ok(kept)
    }

    async fn check_room(&mut self, writes: &[Write]) -> Result<(), Finding> {
        let Some(quota) = self.job.quota.filter(|_| !writes.is_empty()) else { return Ok(()) };
        let ask = |mut client: Client| async move { client.status().await };
        let status = etcd::logged_in(&self.client, DEADLINE, ask).await.map_err(failed)?;
        let mut needed = 0;
        for batch in self.batches(writes.to_vec()) {
            let get = |write: &Write| TxnOp::get(write.name.clone(), Some(GetOptions::new().with_keys_only()));
            let answers = self.call(batch.iter().map(get).collect()).await.map_err(failed)?;
            for (write, live) in batch.iter().zip(answers.into_iter().map(found)) {
                // What an earlier run has written takes no more room. The rest goes into pages that are not full.
                if live.first().map_or(0, KeyValue::mod_revision) == write.read_at {
                    needed += (self.size(write) as i64 + 64) * 3 / 2;
                }
            }
        }
        let used = status.raft_used_db_size();
        if needed == 0 || status.db_size().max(used + needed) < quota {
            return Ok(());
        }
        Err(Reason::QuotaTooSmall.because(format!(
            "the keys need about {needed} bytes, and the cluster uses {used} of its quota of {quota}. Raise the \
             EtcdCluster's spec.etcd.quota, or restore fewer keys"
        )))
    }

    async fn write(&mut self, mut batch: Vec<Write>) -> Result<(), Finding> {
        let answers = loop {
            let operations = batch.iter().map(|write| self.operation(write)).collect::<Result<_, _>>()?;
            match self.call(operations).await {
                Err(error) if error.to_string().contains("lease not found") => {
                    let before = batch.len();
                    self.live_leases.clear();
                    batch = self.with_live_leases(batch).await?;
                    if batch.len() == before {
                        return Err(failed(error));
                    }
                }
                answers => break answers.map_err(failed)?,
            }
        };
        for (write, answer) in batch.iter().zip(answers) {
            match answer {
                TxnOpResponse::Txn(answer) if answer.succeeded() => self.count(&write.name, write.read_at == 0),
                TxnOpResponse::Txn(answer) => {
                    let live = answer.op_responses().pop().map(found).unwrap_or_default();
                    self.count_changed(&write.name, live.first(), write.read_at == 0)?;
                }
                _ => return Err(failed("it answered another request")),
            }
        }
        Ok(())
    }

    fn operation(&mut self, Write { name, read_at }: &Write) -> Result<TxnOp, Finding> {
        let change = match self.value(name)?.zip(self.point.key(name)) {
            Some((value, key)) => TxnOp::put(name.clone(), value, Some(PutOptions::new().with_lease(key.lease))),
            None => TxnOp::delete(name.clone(), None),
        };
        let unchanged = Compare::mod_revision(name.clone(), CompareOp::Equal, *read_at);
        Ok(TxnOp::txn(Txn::new().when([unchanged]).and_then([change]).or_else([TxnOp::get(name.clone(), None)])))
    }

    fn value(&mut self, name: &[u8]) -> Result<Option<Vec<u8>>, Finding> {
        self.point.value(name).map_err(|error| explain("the snapshot", &error))
    }

    /// A holder that has taken another lease for the same value has not changed its key.
    fn is_restored(&mut self, name: &[u8], live: Option<&KeyValue>) -> Result<bool, Finding> {
        let is_leased = self.point.key(name).map(|key| key.lease != 0);
        Ok(is_leased == live.map(|live| live.lease() != 0) && self.value(name)?.as_deref() == live.map(KeyValue::value))
    }

    /// The change may be that of an earlier run, which was killed.
    fn count_changed(&mut self, name: &[u8], live: Option<&KeyValue>, was_absent: bool) -> Result<(), Finding> {
        if self.is_restored(name, live)? {
            self.count(name, was_absent);
        } else {
            add(&mut self.result.changed_meanwhile, name);
        }
        Ok(())
    }

    fn count(&mut self, name: &[u8], was_absent: bool) {
        let kind = match self.point.key(name) {
            None => &mut self.result.deleted,
            Some(_) if was_absent => &mut self.result.put_back,
            Some(_) => &mut self.result.overwritten,
        };
        add(kind, name);
    }
}

fn found(answer: TxnOpResponse) -> Vec<KeyValue> {
    if let TxnOpResponse::Get(mut answer) = answer { answer.take_kvs() } else { Vec::new() }
}

fn add(kind: &mut KeyCount, name: &[u8]) {
    kind.count += 1;
    if kind.examples.len() < EXAMPLES {
        let mut shown = show_key(&name[..name.len().min(EXAMPLE_BYTES)]);
        shown.truncate(shown.floor_char_boundary(EXAMPLE_BYTES));
        kind.examples.push(shown);
    }
}

fn failed(cause: impl std::fmt::Display) -> Finding {
    Reason::KeysFailed.because(format!("etcd failed during the restore, which goes on from there: {cause}"))
}
