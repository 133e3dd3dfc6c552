//! Keeps a donor's leases alive. Their holders cannot reach it, and an expiry would delete keys and add a revision.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use etcd_client::Client;
use futures::{StreamExt, stream};
use quorate_core::etcd;
use tokio::time::{Instant, sleep};

const DEADLINE: Duration = Duration::from_secs(5);
/// etcd's shortest TTL is 2 s.
const TICK: Duration = Duration::from_millis(250);
const CONCURRENT_RENEWALS: usize = 32;

/// Also renews leases that are granted later, and goes on after an error.
pub async fn keep_alive(client: Client) -> Infallible {
    let mut due = HashMap::new();
    loop {
        if let Err(error) = renew_due(&client, &mut due).await {
            tracing::warn!(%error, "cannot list the donor's leases");
        }
        sleep(TICK).await;
    }
}

async fn renew_due(client: &Client, due: &mut HashMap<i64, Instant>) -> Result<(), etcd::Error> {
    let listed = etcd::within(DEADLINE, client.lease_client().leases()).await?;
    let now = Instant::now();
    due.retain(|_, time| *time > now);
    let wanted: Vec<_> = listed.leases().iter().map(|lease| lease.id()).filter(|id| !due.contains_key(id)).collect();
    let renewals = stream::iter(wanted).map(|id| async move {
        // One that fails was revoked meanwhile, or is tried again at the next tick.
        let ttl = etcd::within(DEADLINE, renew(client, id)).await.ok()?;
        Some((id, now.checked_add(Duration::from_secs(ttl.unsigned_abs()) / 8)?))
    });
    due.extend(renewals.buffer_unordered(CONCURRENT_RENEWALS).collect::<Vec<_>>().await.into_iter().flatten());
    Ok(())
}

/// Returns the TTL.
async fn renew(client: &Client, id: i64) -> Result<i64, etcd_client::Error> {
    let (mut keeper, mut answers) = client.lease_client().keep_alive(id).await?;
    keeper.keep_alive().await?;
    Ok(answers.message().await?.map_or(0, |answer| answer.ttl()))
}
