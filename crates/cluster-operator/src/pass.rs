//! One pass over one cluster: observe, plan, act, report.

use std::{borrow::Cow, time::Duration};

use quorate_core::api::{Condition, EtcdClusterStatus};

use crate::{
    observed::Observed,
    plan::{self, Check, Event},
    reason::{Finding, Reason, condition::READY},
    write::{Refusal, Write},
};

/// Kubernetes and etcd, or a model of them.
pub trait World {
    type Error;

    async fn observe(&mut self) -> Result<Observed, Self::Error>;
    /// Fails with [`Refusal::Stale`] if the EtcdCluster changed after it was observed or last written here.
    async fn write_status(&mut self, status: &EtcdClusterStatus) -> Result<(), Refusal>;
    async fn write(&mut self, write: &Write) -> Result<(), Refusal>;
    async fn publish(&mut self, event: Event);
}

/// How soon the next pass is worth making.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    AtOnce,
    Soon,
    Routine,
}

#[derive(Debug, thiserror::Error)]
pub enum Error<E> {
    #[error(transparent)]
    Observe(E),
    #[error("cannot write status: {0}")]
    Status(Refusal),
}

/// For this long after its last news, a cluster that is not settled is watched closely.
const CLOSE_WATCH: Duration = Duration::from_secs(30);

pub async fn pass<W: World>(world: &mut W) -> Result<Pace, Error<W::Error>> {
    let seen = world.observe().await.map_err(Error::Observe)?;
    match carry_out(world, &seen).await {
        Ok(pace) => Ok(pace),
        Err(Refusal::Stale) => Ok(Pace::AtOnce),
        Err(refusal) => Err(Error::Status(refusal)),
    }
}

async fn carry_out(world: &mut impl World, seen: &Observed) -> Result<Pace, Refusal> {
    let plan::Plan { mut status, writes, mut waiting } = plan::plan(seen);
    let mut stored = seen.cluster.status.as_ref().map(Cow::Borrowed).unwrap_or_default();
    let mut wrote = false;
    if !writes.is_empty() {
        // What `Ready` has to say depends on how the writes go. Until then it only must not be True.
        if Condition::find(&status.conditions, READY).is_none_or(Condition::is_true) {
            set_ready(&mut status, waiting.as_ref(), seen);
        }
        // Written even if unchanged. It records the intents, and proves that nobody acted since we read it.
        if Check::StatusFirst.is_on() {
            store(world, &stored, &status).await?;
            if status != *stored {
                stored = Cow::Owned(status.clone());
            }
        }
        let mut failure = None;
        for write in &writes {
            match world.write(write).await {
                Ok(()) | Err(Refusal::Stale) => wrote = true,
                Err(refusal) => failure = failure.or(Some((write, refusal))),
            }
        }
        if let Some((write, refusal)) = failure {
            waiting = Some(explain(waiting, write, refusal, &status.retired_volumes));
        }
    }
    set_ready(&mut status, waiting.as_ref(), seen);
    if status != *stored {
        store(world, &stored, &status).await?;
    }
    let news = Condition::find(&status.conditions, READY).and_then(|ready| ready.last_update_time.parse().ok());
    let is_moving = waiting.is_some() && news.is_some_and(|news| plan::elapsed(news, seen.now) < CLOSE_WATCH);
    Ok(match (wrote, is_moving) {
        (true, _) => Pace::AtOnce,
        (false, true) => Pace::Soon,
        (false, false) => Pace::Routine,
    })
}

async fn store(world: &mut impl World, stored: &EtcdClusterStatus, status: &EtcdClusterStatus) -> Result<(), Refusal> {
    world.write_status(status).await?;
    for event in plan::events(stored, status) {
        world.publish(event).await;
    }
    Ok(())
}

fn explain(waiting: Option<Finding>, write: &Write, refusal: Refusal, retired: &[String]) -> Finding {
    match (waiting, refusal) {
        (Some(waiting), Refusal::NotYet(cause)) => {
            waiting.reason.because(format!("{} Cannot {write} yet: {cause}", waiting.message))
        }
        (waiting, refusal) => {
            let context = waiting.map(|waiting| format!(". {}", waiting.message)).unwrap_or_default();
            let in_the_way =
                plan::retired_claims(if matches!(write, Write::CreateVolume { .. }) { retired } else { &[] });
            write.failure_reason().because(format!("Cannot {write}: {refusal}{context}{in_the_way}"))
        }
    }
}

fn set_ready(status: &mut EtcdClusterStatus, waiting: Option<&Finding>, seen: &Observed) {
    let ready = match waiting {
        Some(finding) => finding.condition(READY, false),
        None => Reason::Settled.because("The cluster is healthy and matches its spec.").condition(READY, true),
    };
    ready.set_in(&mut status.conditions, seen.now);
}
