//! Compares what stock etcd finds in the restored data with what was written.
//!
//! It asks on the peer and metrics ports, which need neither a leader nor a password.

use std::{fs, path::Path, time::Duration};

use quorate_core::{
    api::StagedSnapshot,
    etcd::Metrics,
    http,
    reason::{Finding, Reason},
};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::stage::EXPECTED;

/// How long etcd may take to load its database.
const START_TIMEOUT: Duration = Duration::from_mins(15);
/// With the time that the kubelet takes to stop etcd, this is less than the life of any lease.
const HASH_DEADLINE: Duration = Duration::from_secs(80);
const POLL: Duration = Duration::from_millis(50);

pub(super) async fn prove(scratch: &Path, [_, peer, metrics]: [u16; 3]) -> Result<StagedSnapshot, Finding> {
    let expected = fs::read(scratch.join(EXPECTED)).and_then(|json| Ok(serde_json::from_slice(&json)?));
    let expected: StagedSnapshot =
        expected.map_err(|error| Reason::DonorFailed.because(format!("{EXPECTED}: {error}")))?;
    let keys = await_metric(metrics, "etcd_debugging_mvcc_keys_total", 0).await?;
    let url = format!("http://127.0.0.1:{peer}/members/hashkv");
    let answer = http::get(&url, Some(b"{}".to_vec()), HASH_DEADLINE, 4096).await.map_err(silent)?;
    let answer: Value = serde_json::from_slice(&answer).map_err(silent)?;
    let (revision, digest) = (answer["header"]["revision"].as_i64().unwrap_or(0), answer["hash"].as_i64().unwrap_or(0));
    // etcd counts the empty entry that moves the revision on.
    let has_keys = expected.keys.is_none_or(|expected| (expected..=expected + 1).contains(&keys));
    if revision == expected.starts_at && has_keys && expected.digest.is_none_or(|expected| expected == digest) {
        return Ok(expected);
    }
    Err(Reason::ProofFailed.because(format!(
        "etcd has revision {revision}, {keys} keys and the digest {digest}, but revision {}, {} keys and {} were written",
        expected.starts_at,
        expected.keys.unwrap_or(keys),
        expected.digest.unwrap_or(digest)
    )))
}

/// Waits until the etcd in this pod has started, and the metric is at least `least`.
pub(super) async fn await_metric(port: u16, name: &str, least: i64) -> Result<i64, Finding> {
    let (metrics, start) =
        (Metrics::of(&format!("http://127.0.0.1:{port}"), None, None).map_err(silent)?, Instant::now());
    loop {
        match metrics.count(name).await {
            Ok(value) if value >= least => return Ok(value),
            _ if start.elapsed() < START_TIMEOUT => sleep(POLL).await,
            Ok(value) => return Err(silent(format!("{name} stays at {value}, below {least}"))),
            Err(error) => return Err(silent(error)),
        }
    }
}

fn silent(cause: impl std::fmt::Display) -> Finding {
    Reason::DonorSilent.because(format!("etcd does not answer in the restore's pod: {cause}"))
}
