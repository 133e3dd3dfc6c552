//! Clients that read, write and compare-and-swap a few shared keys, and keep a history of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use etcd_client::{Client, Compare, CompareOp, GetOptions, Txn, TxnOp, TxnOpResponse};
use quorate_e2e::{
    Etcd, Member, eventually,
    history::{Answer, Operation, Request, is_linearizable},
};
use rand::seq::IndexedRandom;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

const PREFIX: &str = "/register/";
const CLIENTS: usize = 4;
const PACE: Duration = Duration::from_millis(700);
const ATTEMPT: Duration = Duration::from_secs(2);
/// After this, all clients move to a new key, which keeps each history short enough to check.
const OPERATIONS_PER_KEY: u64 = 200;
/// After this, a client picks a member again.
const OPERATIONS_PER_CONNECTION: usize = 40;

pub struct Clients {
    shared: Arc<Shared>,
    tasks: JoinSet<()>,
}

struct Shared {
    etcd: Etcd,
    start: Instant,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    issued: u64,
    histories: BTreeMap<u64, Vec<Operation>>,
    /// By key, the value that it was seen to have at each revision.
    values: BTreeMap<u64, BTreeMap<i64, u64>>,
    cluster_ids: BTreeSet<u64>,
}

impl Clients {
    pub fn start(etcd: &Etcd) -> Self {
        let shared = Arc::new(Shared { etcd: etcd.clone(), start: Instant::now(), seen: Mutex::default() });
        let tasks = (0..CLIENTS).map(|number| shared.clone().work(number == 0)).collect();
        Self { shared, tasks }
    }

    pub async fn stop(&mut self) {
        self.tasks.shutdown().await;
    }

    /// Reads each key once more, and checks the whole history. Returns a summary.
    pub async fn check(&self) -> Result<String> {
        let mut unread: Vec<_> = self.shared.seen().histories.keys().copied().collect();
        eventually("a last read of each key", async || {
            let mut client = self.shared.etcd.client().await?;
            while let Some(&key) = unread.last() {
                self.shared.perform(&mut client, key, Request::Read).await?;
                unread.pop();
            }
            Ok(())
        })
        .await?;
        let (histories, ids) = {
            let seen = self.shared.seen();
            (seen.histories.clone(), seen.cluster_ids.clone())
        };
        ensure!(ids.len() == 1, "clients were answered by the clusters {ids:x?}");
        let all = || histories.values().flatten();
        let (total, open) = (all().count(), all().filter(|operation| operation.answer.is_none()).count());
        let find_bad = move || histories.into_iter().find(|(_, history)| !is_linearizable(history));
        if let Some((key, history)) = tokio::task::spawn_blocking(find_bad).await? {
            anyhow::bail!("the history of {} is not linearizable: {history:#?}", name(key));
        }
        Ok(format!("{total} operations linearizable, {open} of them unanswered"))
    }

    /// In a copy at this revision, each key has its last acknowledged value, or that of a write that got no answer.
    pub async fn check_at(&self, revision: i64, mut copy: Client) -> Result<()> {
        let response = copy.get(PREFIX, Some(GetOptions::new().with_prefix())).await?;
        let seen = self.shared.seen();
        for (key, history) in &seen.histories {
            let pair = response.kvs().iter().find(|pair| pair.key() == name(*key).as_bytes());
            let found = pair.map_or(Ok(0), |pair| anyhow::Ok(pair.value_str()?.parse()?))?;
            let last = seen.values.get(key).and_then(|values| values.range(..=revision).next_back());
            let last = last.map_or(0, |(_, value)| *value);
            let is_its_write =
                |request| matches!(request, Request::Write(new) | Request::CompareAndSwap { new, .. } if new == found);
            let was_unanswered =
                history.iter().any(|operation| operation.answer.is_none() && is_its_write(operation.request));
            ensure!(found == last || was_unanswered, "{} is {found}, and clients had {last}", name(*key));
        }
        Ok(())
    }

    /// Puts a key back to the value that an acknowledged write replaced, and keeps that out of the history.
    pub async fn undo_a_write(&self) -> Result<()> {
        let replaced = |operation: &Operation| match (operation.request, operation.answer?.found) {
            (Request::Write(_), found) if found != 0 => Some(found),
            _ => None,
        };
        let earlier = self.shared.seen().histories.get(&0).and_then(|history| history.iter().rev().find_map(replaced));
        self.shared.etcd.put(&name(0), &earlier.context("no value was replaced")?.to_string()).await.map(drop)
    }
}

impl Shared {
    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn work(self: Arc<Self>, uses_service: bool) {
        let (mut members, mut known) = (Vec::new(), 0);
        loop {
            sleep(PACE).await;
            let Ok(Ok(mut client)) = timeout(ATTEMPT * 2, self.dial(uses_service, &mut members)).await else {
                continue;
            };
            for _ in 0..OPERATIONS_PER_CONNECTION {
                let new = {
                    let mut seen = self.seen();
                    seen.issued += 1;
                    seen.issued
                };
                let request = match rand::random_range(0..3) {
                    0 => Request::Read,
                    1 => Request::Write(new),
                    _ => Request::CompareAndSwap { expected: known, new },
                };
                let Ok(found) = self.perform(&mut client, new / OPERATIONS_PER_KEY, request).await else { break };
                known = request.after(found);
                sleep(PACE.mul_f64(rand::random_range(0.0..2.0))).await;
            }
        }
    }

    /// Uses any pod, ready or not. While the API server is down, it uses the last known pods.
    async fn dial(&self, uses_service: bool, members: &mut Vec<Member>) -> Result<Client> {
        if uses_service {
            return self.etcd.client().await;
        }
        if let Ok(Ok(now)) = timeout(ATTEMPT, self.etcd.members()).await {
            *members = now;
        }
        let member = members.choose(&mut rand::rng()).context("there is no pod")?;
        self.etcd.connect(member).await
    }

    /// The request is in the history before it is sent, since a check may come at any moment.
    async fn perform(&self, client: &mut Client, key: u64, request: Request) -> Result<u64> {
        let place = {
            let mut seen = self.seen();
            let history = seen.histories.entry(key).or_default();
            history.push(Operation { request, sent: self.start.elapsed(), answer: None });
            history.len() - 1
        };
        let response = timeout(ATTEMPT, client.txn(transaction(&name(key), request))).await??;
        let Some(TxnOpResponse::Get(read)) = response.op_responses().into_iter().next() else {
            anyhow::bail!("the transaction read nothing")
        };
        let found = read.kvs().first().map_or(Ok(0), |pair| anyhow::Ok(pair.value_str()?.parse()?))?;
        let mut seen = self.seen();
        let header = response.header().context("no header")?;
        seen.cluster_ids.insert(header.cluster_id());
        seen.values.entry(key).or_default().insert(header.revision(), request.after(found));
        seen.histories.entry(key).or_default()[place].answer = Some(Answer { at: self.start.elapsed(), found });
        Ok(found)
    }
}

fn name(key: u64) -> String {
    format!("{PREFIX}{key}")
}

fn transaction(key: &str, request: Request) -> Txn {
    let read = || TxnOp::get(key, None);
    let replace = |new: u64| [read(), TxnOp::put(key, new.to_string(), None)];
    match request {
        Request::Read => Txn::new().and_then([read()]),
        Request::Write(new) => Txn::new().and_then(replace(new)),
        Request::CompareAndSwap { expected, new } => {
            let holds = match expected {
                0 => Compare::version(key, CompareOp::Equal, 0),
                _ => Compare::value(key, CompareOp::Equal, expected.to_string()),
            };
            Txn::new().when([holds]).and_then(replace(new)).or_else([read()])
        }
    }
}
