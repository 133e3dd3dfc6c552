//! Faults of what all clusters depend on: Kubernetes, the operators and the store. None destroys data.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use quorate_e2e::{Install, Link, Replies, Testbed, kubectl};
use tokio::time::{sleep, timeout};

use super::{Draw, Outcome, lasting};
use crate::{STORE_SPEED, backups::INTERVAL, ledger::Effect, operators::Operators};

/// Longer than Kubernetes takes to notice a dead node, and than the clusters' `replaceAfter`.
const LONG: Duration = Duration::from_secs(75);
/// Nodes get their power back this far apart, because unlike real ones they share the cores that start their pods.
const BOOT: Duration = Duration::from_secs(6);
const LEASE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub enum Platform {
    PowerCut,
    LongPowerCut,
    Blackout,
    Partition,
    LongPartition,
    ApiHangs,
    DnsDown,
}

pub const PLATFORM: [Platform; 10] = {
    use Platform::*;
    [PowerCut, PowerCut, LongPowerCut, Blackout, Partition, Partition, LongPartition, ApiHangs, ApiHangs, DnsDown]
};

impl Platform {
    pub fn effect(self) -> Effect {
        if matches!(self, Self::DnsDown) { Effect::StopsDns } else { Effect::MayPause }
    }
}

pub async fn platform(draw: &Draw<Platform>, testbed: &Testbed) -> Outcome {
    let node = *draw.among(&Testbed::NODES)?;
    let is_long = matches!(draw.fault, Platform::LongPowerCut | Platform::LongPartition);
    let length = if is_long { LONG } else { draw.length };
    match draw.fault {
        Platform::PowerCut | Platform::LongPowerCut => {
            testbed.stop_node(node).await?;
            testbed.lose_unsynced_writes(node).await?;
            lasting(length, Ok(node.into()), testbed.start_node(node)).await
        }
        Platform::Blackout => {
            try_join_all(Testbed::NODES.map(|node| testbed.stop_node(node))).await?;
            try_join_all(Testbed::NODES.map(|node| testbed.lose_unsynced_writes(node))).await?;
            let start_all = async {
                for (place, node) in Testbed::NODES.into_iter().enumerate() {
                    sleep(if place == 0 { Duration::ZERO } else { BOOT }).await;
                    testbed.start_node(node).await?;
                }
                Ok(())
            };
            lasting(length, Ok("all nodes".into()), start_all).await
        }
        Platform::Partition | Platform::LongPartition => {
            testbed.cut_node(node).await?;
            lasting(length, Ok(node.into()), testbed.heal_node(node)).await
        }
        Platform::ApiHangs => {
            testbed.freeze_api().await?;
            lasting(length, Ok("everywhere".into()), testbed.thaw_api()).await
        }
        Platform::DnsDown => {
            testbed.stop_dns().await?;
            lasting(length, Ok("everywhere".into()), testbed.start_dns()).await
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Process {
    KillOperator,
    DeleteOperator,
    FreezeHolder,
    /// A rolling update of its Deployment, as in an upgrade.
    RollOperator,
}

pub const OPERATOR: [Process; 4] =
    [Process::KillOperator, Process::DeleteOperator, Process::FreezeHolder, Process::RollOperator];

pub async fn operator(draw: &Draw<Process>, install: &Install, outsiders: &Operators) -> Outcome {
    let look = async {
        let replica =
            install.replicas().await?.into_iter().find(|replica| replica.pod.metadata.deletion_timestamp.is_none());
        anyhow::Ok((replica.context("it has no pod")?, install.lease().await?.holder_identity.unwrap_or_default()))
    };
    let (replica, holder) = match timeout(LEASE, look).await.context("the API hangs").flatten() {
        Ok(seen) => seen,
        Err(error) => return Ok(Err(error)),
    };
    if !holder.is_empty() && !holder.starts_with(&install.name()) {
        outsiders.note_holder(install.operator);
    }
    let named = |done: Result<()>| done.map(|()| replica.name.clone());
    // It has lost the lease by the time it resumes.
    let length = LEASE + draw.length / 2;
    match draw.fault {
        Process::KillOperator => Ok(named(install.kill(&replica).await)),
        Process::DeleteOperator => Ok(named(install.delete(&replica).await)),
        Process::RollOperator => {
            let restart = ["rollout", "restart", "deployment", &install.name(), "--namespace", &install.namespace];
            Ok(named(kubectl(&restart).await.map(drop)))
        }
        Process::FreezeHolder if holder.starts_with(&install.name()) => {
            if holder != replica.identity() {
                return Ok(Err(anyhow::anyhow!("the holder has gone")));
            }
            let wake = async {
                // Its node may have lost power meanwhile.
                let _ = install.testbed.signal(&replica.pod, "SIGCONT").await;
                Ok(())
            };
            lasting(length, named(install.testbed.signal(&replica.pod, "SIGSTOP").await), wake).await
        }
        Process::FreezeHolder => {
            outsiders.signal(install.operator, "STOP").await?;
            let target = format!("{} outside", install.operator.name());
            lasting(length, Ok(target), outsiders.signal(install.operator, "CONT")).await
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Store {
    Hangs,
    Resets,
    IsSlow,
    Fails,
    LosesReplies,
}

pub const STORE: [Store; 5] = [Store::Hangs, Store::Resets, Store::IsSlow, Store::Fails, Store::LosesReplies];

/// The first of a run is long enough to tell collapsed slots from those that are made up late.
pub async fn store(draw: &Draw<Store>, link: &Link, is_first: bool) -> Outcome {
    let length = if is_first { INTERVAL.unsigned_abs() * 9 / 2 } else { draw.length * 2 };
    let (speed, replies) = match draw.fault {
        _ if is_first => (0, Replies::Delivered),
        Store::Hangs | Store::Resets => (0, Replies::Delivered),
        Store::IsSlow => (100 << 10, Replies::Delivered),
        Store::Fails => (STORE_SPEED, Replies::Unavailable),
        Store::LosesReplies => (STORE_SPEED, Replies::Lost),
    };
    link.set_speed(speed);
    link.set_replies(replies);
    let outage = async {
        loop {
            if matches!(draw.fault, Store::Resets | Store::Fails) {
                link.reset();
            }
            sleep(Duration::from_millis(200)).await;
        }
    };
    let _: Result<(), _> = timeout(length, outage).await;
    link.set_speed(STORE_SPEED);
    link.set_replies(Replies::Delivered);
    Ok(Ok("the store".into()))
}
