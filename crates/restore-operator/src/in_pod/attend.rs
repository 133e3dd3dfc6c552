//! The `attend` container: renews the leases of the donor's etcd for as long as it runs, and replays the change log.

use std::{convert::Infallible, time::Duration};

use etcd_client::{Client, CompactionOptions};
use quorate_core::{
    etcd::{self, ClientTls},
    reason::{Finding, Reason},
};
use tokio::time::{Instant, sleep};

use super::{
    mounts::{open_archive, read_secret},
    progress::Progress,
};
use crate::{
    donor::{CLIENT_PORT, CheckError, Log, clear_alarms, mount, tls},
    leases,
    replay::{Replayed, replay},
};

const START_TIMEOUT: Duration = Duration::from_mins(5);
/// Well below the shortest lease that etcd grants.
const POLL: Duration = Duration::from_millis(50);
const CALL_DEADLINE: Duration = Duration::from_secs(10);
const SHRINK_DEADLINE: Duration = Duration::from_mins(10);

pub(super) async fn attend(host: &str, log: Option<&Log>, progress: &Progress) -> Result<Infallible, Finding> {
    let client = await_etcd(host).await?;
    // A task of its own, so that nothing that the replay does can hold it up.
    let keeper = tokio::spawn(leases::keep_alive(client.clone()));
    if let Some(log) = log {
        catch_up(client, log, progress).await?;
    }
    progress.end_replay();
    let ended = keeper.await.err().map(|error| error.to_string()).unwrap_or_default();
    Err(Reason::DonorFailed.because(format!("the donor's leases are no longer kept alive: {ended}")))
}

async fn await_etcd(host: &str) -> Result<Client, Finding> {
    let files = read_secret(mount::TLS)?.unwrap_or_default();
    let [certificate, key, ca] =
        [tls::CLIENT_CERTIFICATE, tls::CLIENT_KEY, tls::CA].map(|name| files.get(name).cloned().unwrap_or_default());
    let (tls, start) = (ClientTls { certificate, key, ca }, Instant::now());
    loop {
        let answer = async {
            let mut client = etcd::connect_as(&format!("https://127.0.0.1:{CLIENT_PORT}"), Some(&tls), host).await?;
            etcd::linearizable_read(&mut client, CALL_DEADLINE).await.map(|_| client)
        };
        match answer.await {
            Ok(client) => return Ok(client),
            Err(error) if start.elapsed() > START_TIMEOUT => {
                let message = format!("the donor's etcd does not answer in its own pod: {error}");
                return Err(Reason::DonorSilent.because(message));
            }
            Err(_) => sleep(POLL).await,
        }
    }
}

async fn catch_up(mut client: Client, log: &Log, progress: &Progress) -> Result<(), Finding> {
    let failed =
        |error: etcd::Error| Reason::DonorFailed.because(format!("the donor's etcd failed during the replay: {error}"));
    let (archive, keys) = open_archive(&log.schedule)?;
    let part = serde_json::from_value(log.replay.clone())
        .map_err(|error| Reason::DonorFailed.because(format!("status.source.replay cannot be read: {error}")))?;
    clear_alarms(&mut client).await.map_err(|error| match error {
        CheckError::NoAnswer(error) => failed(error),
        CheckError::Rejected(finding) | CheckError::Blocked(finding) => finding,
    })?;
    let Replayed { revision, unknown_ttls } =
        replay(&client, &archive, &part, &keys, |revision| progress.reach(revision)).await?;
    progress.count_unknown_ttls(unknown_ttls);
    // Drop the replayed history if it does not fit. The restored cluster does not keep it anyway.
    if !log.capacity.holds(etcd::within(CALL_DEADLINE, client.status()).await.map_err(failed)?.db_size()) {
        let compact = client.compact(revision, Some(CompactionOptions::new().with_physical()));
        etcd::within(SHRINK_DEADLINE, compact).await.map_err(failed)?;
        etcd::within(SHRINK_DEADLINE, client.defragment()).await.map_err(failed)?;
    }
    Ok(())
}
