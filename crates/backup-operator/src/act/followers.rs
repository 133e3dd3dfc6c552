//! Keeps a follower running for each EtcdBackup with a live chain, between its reconciles.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::channel::mpsc::UnboundedSender;
use kube::ResourceExt;
use quorate_archive::{AuthVersion, Moment, is_restored_past, spec};
use quorate_core::{
    api::{EtcdBackup, EtcdBackupStatus, LogChain},
    controller::ObjectKey,
    etcd,
    quorum::WithoutQuorum,
    reason::{Finding, Reason},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::clients::Clients;
use crate::{
    clock,
    log::{
        Budget, End, Health, NOT_SERVING, Progress, REPORT_AFTER, Report, Target, UsersAt, follow, keep_merged, users,
    },
    metrics::{LogGauges, Metrics},
    settings,
    view::log::other_cluster,
};

const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const PAUSE_WHILE_RESTORING: Duration = Duration::from_millis(500);
const LONGEST_RESTORE: Duration = Duration::from_mins(5);

pub struct Followers<C> {
    clients: Arc<C>,
    metrics: Metrics,
    budget: Budget,
    /// Triggers a reconcile of an object whose follower has something new to report.
    trigger: UnboundedSender<ObjectKey>,
    tasks: Mutex<HashMap<ObjectKey, Task<C>>>,
}

/// Dropping it stops the follower.
type Task<C> = (Arc<Follower<C>>, AbortOnDropHandle<()>);

impl<C: Clients> Followers<C> {
    pub fn new(clients: Arc<C>, metrics: Metrics, trigger: UnboundedSender<ObjectKey>) -> Self {
        Self { clients, metrics, budget: Budget::default(), trigger, tasks: Mutex::default() }
    }

    pub fn report(&self, key: &ObjectKey) -> Option<Report> {
        let follower = self.tasks().get(key)?.0.clone();
        let (progress, health) = (*follower.progress.borrow(), follower.health.borrow().clone());
        Some(Report { chain: follower.chain.name.clone(), progress, health })
    }

    /// Starts, restarts or stops the follower, to match a status that has been stored.
    pub fn sync(&self, backup: &EtcdBackup, status: &EtcdBackupStatus) {
        let key = ObjectKey::of(backup);
        let log =
            status.continuous.as_ref().filter(|_| !settings::policy(&backup.spec).suspend && !status.is_hibernated());
        let Some(chain) = log.and_then(|log| log.chain.clone()) else { return self.stop(&key) };
        let mut tasks = self.tasks();
        let earlier =
            tasks.get(&key).map(|(follower, _)| follower).filter(|follower| follower.chain.name == chain.name);
        if earlier.is_some_and(|earlier| earlier.backup.metadata.generation == backup.metadata.generation) {
            return;
        }
        let flush_interval = settings::flush_interval(&backup.spec).unwrap_or_default();
        let grace = flush_interval.saturating_sub(settings::DEFAULT_FLUSH_INTERVAL);
        // After a restart the lag goes on from what status says, so that a log that is stuck never looks fresh.
        let behind_since = log.filter(|log| log.lag_seconds > 0).and_then(|log| {
            log.measured_at?.checked_sub(Duration::from_secs(log.lag_seconds.unsigned_abs()) + grace).ok()
        });
        let stored = Moment { revision: chain.stored.revision, time: chain.stored.time };
        let users = chain.users.seen.map(|version| UsersAt { version: AuthVersion(version), at: stored });
        let afresh = Progress { users, ..Progress::at(stored, behind_since.unwrap_or_else(clock::now)) };
        let start = earlier.map_or(afresh, |earlier| Progress { is_following: false, ..*earlier.progress.borrow() });
        let follower = Arc::new(Follower {
            clients: self.clients.clone(),
            budget: self.budget.clone(),
            backup: backup.clone(),
            chain,
            progress: watch::Sender::new(Progress { grace, ..start }),
            health: watch::Sender::new(Health::Starting),
            trigger: self.trigger.clone(),
        });
        let task = tokio::spawn(follower.clone().run(self.metrics.log_gauges(&key)).in_current_span());
        tasks.insert(key, (follower, AbortOnDropHandle::new(task)));
    }

    pub fn set_awaited(&self, key: &ObjectKey, is_awaited: bool) {
        if let Some((follower, _)) = self.tasks().get(key) {
            follower.progress.send_if_modified(|now| std::mem::replace(&mut now.is_awaited, is_awaited) != is_awaited);
        }
    }

    pub fn stop(&self, key: &ObjectKey) {
        self.tasks().remove(key);
        self.metrics.forget_log(key);
    }

    fn tasks(&self) -> MutexGuard<'_, HashMap<ObjectKey, Task<C>>> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Follower<C> {
    clients: Arc<C>,
    budget: Budget,
    backup: EtcdBackup,
    chain: LogChain,
    progress: watch::Sender<Progress>,
    health: watch::Sender<Health>,
    trigger: UnboundedSender<ObjectKey>,
}

impl<C: Clients> Follower<C> {
    async fn run(self: Arc<Self>, gauges: LogGauges) {
        let publish = async {
            let mut changes = self.progress.subscribe();
            loop {
                let progress = *changes.borrow_and_update();
                let lag = progress.lag(clock::now());
                gauges.set(progress.stored.revision, lag);
                if progress.is_following {
                    self.set_health(Health::of_lag(lag));
                }
                let _ = tokio::time::timeout(Duration::from_secs(1), changes.changed()).await;
            }
        };
        tokio::select! {
            biased;
            end = self.keep_following() => self.set_health(end),
            () = publish => {}
        }
    }

    /// Reconnects until the chain cannot go on, and returns why.
    async fn keep_following(&self) -> Health {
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
                progress.behind_since.get_or_insert_with(clock::now);
            });
            // During a restore, retry quickly: the log misses the restored cluster's writes until it has noticed.
            let may_be_restoring = failing_since.elapsed() < LONGEST_RESTORE
                && outcome.as_ref().is_err_and(|failure| NOT_SERVING.contains(&failure.reason));
            match outcome {
                Ok(Some(end)) => return end,
                Ok(None) => {}
                Err(failure) if failing_since.elapsed() >= REPORT_AFTER => self.set_health(Health::Failing(failure)),
                Err(failure) => tracing::info!(cause = failure.message, "the change log reconnects"),
            }
            let longest = if may_be_restoring { PAUSE_WHILE_RESTORING } else { LONGEST_PAUSE };
            sleep(pauses.next().unwrap_or(longest).min(longest)).await;
        }
    }

    /// Reads the Secrets afresh, so renewed ones are picked up. Returns the cause if the chain has broken.
    async fn connect_and_follow(&self) -> Result<Option<Health>, Finding> {
        let (spec, namespace) = (&self.backup.spec, self.backup.namespace().unwrap_or_default());
        let (store, encoding) = (settings::store(spec)?, settings::encoding(spec)?);
        let flush_interval = settings::flush_interval(spec)?;
        let archive = self.clients.open(&self.backup, &store).await?;
        let selection = self.clients.select(&self.backup, WithoutQuorum::Refuse).await?;
        let others: Vec<_> = selection.members.iter().skip(1).map(|member| member.client.clone()).collect();
        let Some(member) = selection.members.into_iter().next() else { return Ok(None) };
        if is_restored_past(self.progress.borrow().stored.revision, member.revision) {
            return Ok(Some(Health::Restored));
        }
        if member.cluster_id != self.chain.cluster_id {
            return Ok(Some(Health::Broken(other_cluster(&self.chain, member.cluster_id))));
        }
        let chain = archive.series(&namespace, &self.backup.name_any()).chain(&self.chain.name);
        let watch_failed = |error| Reason::WatchFailed.because(format!("{}: {error}", member.endpoint));
        let page = etcd::Metrics::of(&member.endpoint, member.tls.as_ref(), None).map_err(watch_failed)?;
        let target = Target { chain, encoding, flush_interval, budget: self.budget.clone() };
        let failing = |error: &_| self.set_health(Health::Failing(spec::blame(&store, error)));
        let users = users::watch(&member.client, &page, &target.chain, &self.progress, || self.trigger_reconcile());
        let end = tokio::select! {
            biased;
            end = follow(&member.client, &others, &target, &self.progress, failing) => end,
            never = keep_merged(&target, &self.progress) => match never {},
            never = users => match never {},
        };
        match end {
            End::Broken(cause) => Ok(Some(Health::Broken(cause))),
            End::Store(error @ quorate_archive::Error::Damaged { .. }) => Ok(Some(Health::Broken(error.to_string()))),
            End::Overtaken => Ok(None),
            End::Etcd(error) => Err(watch_failed(error)),
            End::Store(error) => Err(spec::blame(&store, &error)),
        }
    }

    fn set_health(&self, health: Health) {
        // A message may differ from one failure to the next, which is not worth a reconcile.
        let has_changed = match (&*self.health.borrow(), &health) {
            (Health::Failing(old), Health::Failing(new)) => old.reason != new.reason,
            (old, new) => old != new,
        };
        if has_changed {
            self.health.send_replace(health);
            self.trigger_reconcile();
        }
    }

    fn trigger_reconcile(&self) {
        // It fails only after the lease has been lost.
        let _ = self.trigger.unbounded_send(ObjectKey::of(&self.backup));
    }
}
