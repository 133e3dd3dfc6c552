//! Keeps a follower running for each EtcdBackup with a live chain, between the passes over it.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::channel::mpsc::UnboundedSender;
use jiff::Timestamp;
use kube::ResourceExt;
use quorate_archive::{AuthVersion, Moment, is_restored_past, spec};
use quorate_core::{
    api::{EtcdBackup, EtcdBackupStatus, LogChain},
    controller::ObjectKey,
    etcd,
    quorum::WithoutQuorum,
    runtime::Operator,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{
    follow::{End, Progress, follow},
    record::{self, Health, Report},
    users::{self, Seen},
};
use crate::{failure::Failure, metrics::Metrics, settings, source};

/// A change of etcd's leader, or one lost request, is over sooner than this and is not worth a condition.
const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// How connecting fails while a restore replaces the members.
const WHILE_RESTORING: [&str; 3] = ["ClusterNotReady", "EtcdUnavailable", "NoQuorum"];
const PAUSE_WHILE_RESTORING: Duration = Duration::from_millis(500);
const LONGEST_RESTORE: Duration = Duration::from_mins(5);

pub struct Followers {
    operator: Operator,
    ambient: bool,
    metrics: Metrics,
    /// Asks for a pass over an object whose follower has news.
    wake: UnboundedSender<ObjectKey>,
    tasks: Mutex<HashMap<ObjectKey, Task>>,
}

struct Task {
    generation: Option<i64>,
    chain: String,
    progress: watch::Receiver<Progress>,
    health: watch::Receiver<Health>,
    _ends_with_this: AbortOnDropHandle<()>,
}

impl Followers {
    pub fn new(operator: Operator, ambient: bool, metrics: Metrics, wake: UnboundedSender<ObjectKey>) -> Self {
        Self { operator, ambient, metrics, wake, tasks: Mutex::default() }
    }

    pub fn report(&self, key: &ObjectKey) -> Option<Report> {
        let report = |task: &Task| Report {
            chain: task.chain.clone(),
            progress: *task.progress.borrow(),
            health: task.health.borrow().clone(),
        };
        self.tasks().get(key).map(report)
    }

    /// Starts, restarts or stops the follower, to match a status that has been stored.
    pub fn tend(&self, backup: &EtcdBackup, status: &EtcdBackupStatus) {
        let key = ObjectKey::of(backup);
        let log = status.continuous.as_ref().filter(|_| !settings::policy(&backup.spec).suspend);
        let Some(chain) = log.and_then(|log| log.chain.clone()) else { return self.stop(&key) };
        let (mut tasks, generation) = (self.tasks(), backup.metadata.generation);
        let earlier = tasks.get(&key).filter(|task| task.chain == chain.name);
        if earlier.is_some_and(|task| task.generation == generation) {
            return;
        }
        // After a restart the lag goes on from what status says, so that a log that is stuck never looks fresh.
        let behind_since = log
            .filter(|log| log.lag_seconds > 0)
            .and_then(|log| log.figures_time?.checked_sub(Duration::from_secs(log.lag_seconds.unsigned_abs())).ok());
        let stored = Moment { revision: chain.stored.revision, time: chain.stored.time };
        let users = chain.users.seen.map(|version| Seen { version: AuthVersion(version), at: stored });
        let afresh = Progress { users, ..Progress::at(stored, behind_since.unwrap_or_else(Timestamp::now)) };
        let start = earlier.map_or(afresh, |task| Progress { is_following: false, ..*task.progress.borrow() });
        let follower = Follower {
            operator: self.operator.clone(),
            ambient: self.ambient,
            backup: backup.clone(),
            chain,
            progress: watch::Sender::new(start),
            health: watch::Sender::new(Health::Starting),
            wake: self.wake.clone(),
        };
        let (chain, progress, health) =
            (follower.chain.name.clone(), follower.progress.subscribe(), follower.health.subscribe());
        let task = tokio::spawn(follower.run(self.metrics.clone()).in_current_span());
        tasks.insert(key, Task { generation, chain, progress, health, _ends_with_this: AbortOnDropHandle::new(task) });
    }

    pub fn stop(&self, key: &ObjectKey) {
        self.tasks().remove(key);
        self.metrics.forget_log(key);
    }

    fn tasks(&self) -> MutexGuard<'_, HashMap<ObjectKey, Task>> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Follower {
    operator: Operator,
    ambient: bool,
    backup: EtcdBackup,
    chain: LogChain,
    progress: watch::Sender<Progress>,
    health: watch::Sender<Health>,
    wake: UnboundedSender<ObjectKey>,
}

impl Follower {
    fn run(self, metrics: Metrics) -> impl Future<Output = ()> {
        let gauges = metrics.log_gauges(&ObjectKey::of(&self.backup));
        async move {
            let publish = async {
                let mut changes = self.progress.subscribe();
                loop {
                    let progress = *changes.borrow_and_update();
                    let lag = record::lag(&progress, Timestamp::now());
                    gauges.set(progress.stored.revision, lag);
                    if progress.is_following {
                        self.tell(Health::of_lag(lag));
                    }
                    let _ = tokio::time::timeout(Duration::from_secs(1), changes.changed()).await;
                }
            };
            tokio::select! {
                end = self.persist() => self.tell(end),
                () = publish => {}
            }
        }
    }

    /// Reconnects until the chain cannot go on, and returns why.
    async fn persist(&self) -> Health {
        let backoff =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_max_delay(LONGEST_PAUSE);
        let (mut pauses, mut failing_since) = (backoff.build(), Instant::now());
        loop {
            let outcome = self.connect_and_follow().await;
            if self.progress.borrow().is_following {
                (pauses, failing_since) = (backoff.build(), Instant::now());
            }
            self.progress.send_modify(|progress| {
                progress.is_following = false;
                progress.behind_since.get_or_insert_with(Timestamp::now);
            });
            // A restored cluster's writes are covered only once it has been noticed.
            let may_be_restoring = failing_since.elapsed() < LONGEST_RESTORE
                && outcome.as_ref().is_err_and(|failure| WHILE_RESTORING.contains(&failure.reason));
            match outcome {
                Ok(Some(end)) => return end,
                Ok(None) => {}
                Err(failure) if failing_since.elapsed() >= PATIENCE => self.tell(Health::Failing(failure)),
                Err(failure) => tracing::info!(cause = failure.message, "the change log reconnects"),
            }
            let longest = if may_be_restoring { PAUSE_WHILE_RESTORING } else { LONGEST_PAUSE };
            sleep(pauses.next().unwrap_or(longest).min(longest)).await;
        }
    }

    /// Reads the Secrets afresh, so renewed ones are picked up. Returns the cause if the chain has broken.
    async fn connect_and_follow(&self) -> Result<Option<Health>, Failure> {
        let (spec, namespace) = (&self.backup.spec, self.backup.namespace().unwrap_or_default());
        let (store, encoding) = (spec.store()?, settings::encoding(spec)?);
        let archive = spec::open_in(&self.operator.client(), &namespace, &store, self.ambient).await?;
        let selection = source::select(&self.operator, &self.backup, WithoutQuorum::Refuse).await?;
        let others: Vec<_> = selection.members.iter().skip(1).map(|member| member.client.clone()).collect();
        let Some(member) = selection.members.into_iter().next() else { return Ok(None) };
        if is_restored_past(self.progress.borrow().stored.revision, member.revision) {
            return Ok(Some(Health::Restored));
        }
        if member.cluster_id != self.chain.cluster_id {
            return Ok(Some(Health::Broken(record::other_cluster(&self.chain, member.cluster_id))));
        }
        let chain = archive.series(&namespace, &self.backup.name_any()).chain(&self.chain.name);
        let end = match etcd::Metrics::of(&member.endpoint, member.tls.as_ref(), None) {
            Ok(page) => tokio::select! {
                end = follow(&member.client, &others, &chain, &encoding, &self.progress) => end,
                never = users::watch(&member.client, &page, &chain, &self.progress, || self.ask_for_pass()) => match never {},
            },
            Err(error) => End::Etcd(error),
        };
        match end {
            End::Broken(cause) => Ok(Some(Health::Broken(cause))),
            End::Store(error @ quorate_archive::Error::Damaged { .. }) => Ok(Some(Health::Broken(error.to_string()))),
            End::Overtaken => Ok(None),
            End::Etcd(error) => Err(Failure::new("WatchFailed", format!("{}: {error}", member.endpoint))),
            End::Store(error) => Err(Failure::of_store(&store, &error)),
        }
    }

    fn tell(&self, health: Health) {
        // A message may differ from one failure to the next, which is no news.
        let is_news = match (&*self.health.borrow(), &health) {
            (Health::Failing(old), Health::Failing(new)) => old.reason != new.reason,
            (old, new) => old != new,
        };
        if is_news {
            self.health.send_replace(health);
            self.ask_for_pass();
        }
    }

    fn ask_for_pass(&self) {
        // It fails only once the term is over.
        let _ = self.wake.unbounded_send(ObjectKey::of(&self.backup));
    }
}
