//! The order of a plan's writes.

use std::{borrow::Cow, time::Duration};

use quorate_core::{
    api::{Condition, EtcdClusterStatus},
    reason::{Finding, condition::READY},
};

use super::error::WriteError;
use crate::{
    objects::{Turn, Write},
    observe::Observed,
    plan::Plan,
    status::{Event, events, set_ready},
    view::{Check, Checks, elapsed, retired_claims},
};

/// For this long after `Ready` last changed, a cluster that is not settled is reconciled often.
const CLOSE_WATCH: Duration = Duration::from_secs(30);

/// Kubernetes and etcd, or the simulator's model of them.
#[expect(async_fn_in_trait, reason = "both implementations are ours, and the simulator's is not Send")]
pub trait Writer {
    /// Fails with [`WriteError::Stale`] if the EtcdCluster changed after it was observed or last written here.
    async fn write_status(&mut self, status: &EtcdClusterStatus) -> Result<(), WriteError>;
    async fn write(&mut self, write: &Write) -> Result<(), WriteError>;
    async fn publish(&mut self, event: Event);
}

/// How soon the next reconcile is worth making.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requeue {
    AtOnce,
    Soon,
    Routine,
}

/// Fails only if status cannot be written. Any other write that fails is reported in `Ready`.
pub async fn apply(
    writer: &mut impl Writer,
    observed: &Observed,
    plan: Plan,
    checks: Checks,
) -> Result<Requeue, WriteError> {
    match write_in_order(writer, observed, plan, checks).await {
        Err(WriteError::Stale) => Ok(Requeue::AtOnce),
        outcome => outcome,
    }
}

async fn write_in_order(
    writer: &mut impl Writer,
    observed: &Observed,
    Plan { mut status, writes, mut waiting }: Plan,
    checks: Checks,
) -> Result<Requeue, WriteError> {
    let mut stored = observed.cluster.status.as_ref().map(Cow::Borrowed).unwrap_or_default();
    // What `Ready` has to say depends on how the writes go. Until then it only must not be True, or blame the
    // new spec for the last one's failure.
    let is_edited = status.observed_generation != stored.observed_generation;
    if !writes.is_empty() && (is_edited || Condition::find(&status.conditions, READY).is_none_or(Condition::is_true)) {
        set_ready(&mut status, waiting.as_ref(), observed.now);
    }
    let mut news = Vec::new();
    // It is written even if unchanged, since that proves that no other lease holder has acted since we read it.
    if !writes.is_empty() && checks.has(Check::StatusFirst) {
        writer.write_status(&status).await?;
        if status != *stored {
            news = events(&stored, &status);
            stored = Cow::Owned(status.clone());
        }
    }
    let (mut wrote, mut failure) = (false, None);
    for write in &writes {
        // Each event is a request of its own, which clients should not wait for.
        if write.turn() > Turn::Access {
            publish(writer, std::mem::take(&mut news)).await;
        }
        match writer.write(write).await {
            Ok(()) | Err(WriteError::Stale) => wrote = true,
            Err(error) => failure = failure.or(Some((write, error))),
        }
    }
    publish(writer, news).await;
    if let Some((write, error)) = failure {
        waiting = Some(explain(waiting, write, error, &status.retired_volumes));
    }
    set_ready(&mut status, waiting.as_ref(), observed.now);
    if status != *stored {
        writer.write_status(&status).await?;
        publish(writer, events(&stored, &status)).await;
    }
    let updated = Condition::find(&status.conditions, READY).and_then(|ready| ready.last_update_time.parse().ok());
    let is_moving = waiting.is_some() && updated.is_some_and(|updated| elapsed(updated, observed.now) < CLOSE_WATCH);
    Ok(match (wrote, is_moving) {
        (true, _) => Requeue::AtOnce,
        (false, true) => Requeue::Soon,
        (false, false) => Requeue::Routine,
    })
}

async fn publish(writer: &mut impl Writer, events: Vec<Event>) {
    for event in events {
        writer.publish(event).await;
    }
}

fn explain(waiting: Option<Finding>, write: &Write, error: WriteError, retired: &[String]) -> Finding {
    match (waiting, error) {
        (Some(waiting), WriteError::NotYet(cause)) => {
            waiting.reason.because(format!("{} Cannot {write} yet: {cause}", waiting.message))
        }
        (waiting, error) => {
            let context = waiting.map(|waiting| format!(". {}", waiting.message)).unwrap_or_default();
            let in_the_way = retired_claims(if matches!(write, Write::CreateVolume { .. }) { retired } else { &[] });
            write.failure_reason().because(format!("Cannot {write}: {error}{context}{in_the_way}"))
        }
    }
}
