//! The lease loop: campaign, work for one term, and campaign again.
//!
//! Expiry is measured on the local monotonic clock, never from the times in the Lease. The holder counts from when it
//! sent a renewal, and a standby from when it saw that renewal. So the holder always stops first.

use std::{pin::pin, time::Duration};

use futures::{Stream, StreamExt};
use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, api::PostParams, runtime::watcher};
use prometheus_client::metrics::{counter::Counter, gauge::Gauge};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

#[cfg(test)]
mod tests;

/// Limits how long shutdown waits for an unreachable API server. The lease then expires by itself.
const RELEASE_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub lease: Duration,
    pub renew_deadline: Duration,
    pub retry: Duration,
}

#[derive(Clone, Default)]
pub(crate) struct Metrics {
    pub held: Gauge,
    pub acquired: Counter,
    pub lost: Counter,
}

pub(crate) trait LeaseStore {
    type Error: std::fmt::Display;

    async fn read(&self) -> Result<Option<Lease>, Self::Error>;
    /// Replaces the Lease if its resourceVersion is current, or creates it if it has none.
    async fn write(&self, lease: Lease) -> Result<Lease, Self::Error>;
    fn changes(&self) -> impl Stream<Item = ()>;
}

pub(crate) struct ApiLease {
    pub api: Api<Lease>,
    pub name: String,
}

impl LeaseStore for ApiLease {
    type Error = kube::Error;

    async fn read(&self) -> Result<Option<Lease>, kube::Error> {
        self.api.get_opt(&self.name).await
    }

    async fn write(&self, mut lease: Lease) -> Result<Lease, kube::Error> {
        lease.metadata.name = Some(self.name.clone());
        match lease.metadata.resource_version {
            Some(_) => self.api.replace(&self.name, &PostParams::default(), &lease).await,
            None => self.api.create(&PostParams::default(), &lease).await,
        }
    }

    fn changes(&self) -> impl Stream<Item = ()> {
        let only_ours = watcher::Config::default().fields(&format!("metadata.name={}", self.name));
        crate::watching::watch(self.api.clone(), only_ours).map(drop)
    }
}

pub(crate) struct Election<S> {
    pub store: S,
    pub identity: String,
    pub timing: Timing,
    pub metrics: Metrics,
}

/// The Lease as another process holds it, and when it expires unless it is renewed.
struct OtherHolder {
    record: LeaseSpec,
    expires: Instant,
}

impl<S: LeaseStore> Election<S> {
    /// Runs a new `term` each time the lease is won, and drops it when the lease is lost or `shutdown` completes.
    pub async fn run<F: Future<Output = ()>>(&self, mut term: impl FnMut() -> F, shutdown: impl Future<Output = ()>) {
        let terms = async {
            loop {
                let sent = self.campaign().await;
                tracing::info!(identity = self.identity, "holding the lease");
                self.metrics.held.set(1);
                self.metrics.acquired.inc();
                tokio::select! {
                    // A process that wakes from a freeze must see the deadline before it does more work.
                    biased;
                    cause = self.keep(sent) => tracing::warn!(cause, "lost the lease; standing by"),
                    () = term() => tracing::error!("the work stopped by itself; starting a new term"),
                }
                self.metrics.held.set(0);
                self.metrics.lost.inc();
                sleep(self.timing.retry).await;
            }
        };
        tokio::select! {
            biased;
            () = shutdown => {}
            _ = terms => {}
        }
        self.metrics.held.set(0);
        if timeout(RELEASE_DEADLINE, self.release()).await.is_err() {
            tracing::warn!("could not release the lease; it will run out");
        }
    }

    /// Waits until the lease is won. Returns the time at which the winning write was sent.
    async fn campaign(&self) -> Instant {
        let mut changes = pin!(self.store.changes().fuse());
        let mut other = None;
        loop {
            let attempt = timeout(self.timing.renew_deadline, self.try_acquire(&mut other)).await;
            // After a failure, ignore watch events: one may be our own write, whose reply was lost.
            let wake_on_change = matches!(attempt, Ok(Ok(_)));
            match attempt {
                Ok(Ok(Some(sent))) => return sent,
                Ok(Ok(None)) => {}
                Ok(Err(error)) => tracing::warn!(%error, "cannot campaign for the lease"),
                Err(_) => tracing::warn!("cannot campaign for the lease: the API did not answer"),
            }
            let now = Instant::now();
            let expiry = other.as_ref().map(|other| other.expires).filter(|expires| *expires > now);
            let retry = now + self.timing.retry;
            tokio::select! {
                () = sleep_until(expiry.map_or(retry, |expires| expires.min(retry))) => {}
                Some(()) = changes.next(), if wake_on_change => {}
            }
        }
    }

    async fn try_acquire(&self, other: &mut Option<OtherHolder>) -> Result<Option<Instant>, S::Error> {
        let lease = self.store.read().await?.unwrap_or_default();
        let record = lease.spec.clone().unwrap_or_default();
        match holder(&lease) {
            Some(holder) if holder != self.identity => {
                if other.as_ref().is_none_or(|other| other.record != record) {
                    if other.as_ref().is_none_or(|other| other.record.holder_identity != record.holder_identity) {
                        tracing::info!(holder, "standing by");
                    }
                    let stated = record.lease_duration_seconds.and_then(|seconds| u64::try_from(seconds).ok());
                    let expires = Instant::now() + stated.map_or(self.timing.lease, Duration::from_secs);
                    *other = Some(OtherHolder { record, expires });
                }
            }
            // A deleted or blank Lease is not a released one: its holder may still be at work.
            None if record.renew_time.is_none() => {}
            _ => *other = None,
        }
        if other.as_ref().is_some_and(|other| Instant::now() < other.expires) {
            return Ok(None);
        }
        self.claim(lease).await.map(Some)
    }

    /// Renews the lease until it is lost, and returns the cause.
    async fn keep(&self, mut sent: Instant) -> &'static str {
        loop {
            let renewal = async {
                loop {
                    sleep(self.timing.retry).await;
                    // Half the deadline each, so that one hung connection does not use it all up.
                    match timeout(self.timing.renew_deadline / 2, self.try_renew()).await {
                        Ok(Ok(outcome)) => return outcome,
                        Ok(Err(error)) => tracing::warn!(%error, "cannot renew the lease"),
                        Err(_) => tracing::warn!("cannot renew the lease: the API did not answer"),
                    }
                }
            };
            match timeout_at(sent + self.timing.renew_deadline, renewal).await {
                Ok(Some(renewed)) => sent = renewed,
                Ok(None) => return "another process holds it",
                Err(_) => return "it could not be renewed in time",
            }
        }
    }

    async fn try_renew(&self) -> Result<Option<Instant>, S::Error> {
        let lease = self.store.read().await?.unwrap_or_default();
        if holder(&lease).is_some_and(|holder| holder != self.identity) {
            return Ok(None);
        }
        self.claim(lease).await.map(Some)
    }

    async fn claim(&self, mut lease: Lease) -> Result<Instant, S::Error> {
        let now = Some(MicroTime(Timestamp::now()));
        let is_ours = holder(&lease) == Some(&self.identity);
        let record = lease.spec.get_or_insert_default();
        if !is_ours {
            record.holder_identity = Some(self.identity.clone());
            record.acquire_time = now.clone();
            record.lease_transitions = Some(record.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        record.renew_time = now;
        record.lease_duration_seconds = Some(self.timing.lease.as_secs_f64().ceil() as i32);
        let sent = Instant::now();
        self.store.write(lease).await?;
        Ok(sent)
    }

    /// Tries until it works: a renewal that was in flight at shutdown can make the first write conflict.
    async fn release(&self) {
        loop {
            if let Ok(lease) = self.store.read().await {
                let Some(mut lease) = lease.filter(|lease| holder(lease) == Some(&self.identity)) else { return };
                lease.spec.get_or_insert_default().holder_identity = None;
                if self.store.write(lease).await.is_ok() {
                    tracing::info!("released the lease");
                    return;
                }
            }
            sleep(RELEASE_DEADLINE / 10).await;
        }
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
