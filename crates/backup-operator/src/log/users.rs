//! Notices changes of users, roles and passwords. No watch tells them, and only a snapshot holds the hashes.
//!
//! The auth revision is read from the member's metrics. The call AuthStatus has it too, but goes through the raft log,
//! where it costs a write on every member and crashes those on etcd 3.4 during an upgrade.

use std::{convert::Infallible, time::Duration};

use etcd_client::Client;
use jiff::{SignedDuration, Timestamp};
use quorate_archive::{AuthVersion, Chain, Moment};
use quorate_core::{
    api::LogUsers,
    etcd::{self, Metrics},
    quorum,
    schedule::{Retry, whole_second},
};
use tokio::{sync::watch, time::sleep};

use super::follow::Progress;

const CHECK_EVERY: Duration = Duration::from_secs(5);
const CALL_DEADLINE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(10);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(15);
/// The pauses start afresh after so long without a change.
const QUIET: SignedDuration = SignedDuration::from_hours(1);

/// A version, and the last moment at which the cluster still had it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seen {
    pub version: AuthVersion,
    pub at: Moment,
}

/// The member's version. It is too low, and never too high, if the metrics cannot be read.
pub async fn read(client: &Client, metrics: &Metrics, known: Option<AuthVersion>) -> Result<AuthVersion, etcd::Error> {
    let revision = metrics.count("etcd_debugging_auth_revision").await.unwrap_or_else(|error| {
        tracing::warn!(%error, "changes of users cannot be seen");
        0
    });
    // Turning it off would have raised the revision, and etcd logs each login that fails.
    if known == Some(AuthVersion::new(revision, true)) {
        return Ok(AuthVersion::new(revision, true));
    }
    let login = etcd::within(CALL_DEADLINE, client.auth_client().authenticate(String::new(), String::new())).await;
    let is_enabled = match login {
        Err(error) if error.to_string().contains("authentication is not enabled") => false,
        Err(error) if !quorum::is_refusal(&error.to_string()) => return Err(error),
        _ => true,
    };
    Ok(AuthVersion::new(revision, is_enabled))
}

/// Marks each change in the chain, and then calls `changed`.
pub async fn watch(
    client: &Client,
    metrics: &Metrics,
    chain: &Chain,
    progress: &watch::Sender<Progress>,
    changed: impl Fn(),
) -> Infallible {
    loop {
        let known = progress.borrow().users;
        match check(client, metrics, chain, known).await {
            Ok(seen) => {
                progress.send_modify(|progress| progress.users = Some(seen));
                if known.is_none_or(|known| known.version != seen.version) {
                    changed();
                }
            }
            Err(cause) => tracing::info!(cause, "cannot check for changes of users"),
        }
        sleep(CHECK_EVERY).await;
    }
}

async fn check(client: &Client, metrics: &Metrics, chain: &Chain, known: Option<Seen>) -> Result<Seen, String> {
    let time = Timestamp::now();
    // It also brings the member up to date.
    let header =
        etcd::linearizable_read(&mut client.clone(), CALL_DEADLINE).await.map_err(|error| error.to_string())?;
    let version = read(client, metrics, known.map(|known| known.version)).await.map_err(|error| error.to_string())?;
    match known {
        Some(known) if version < known.version => return Ok(known),
        Some(known) if version > known.version => {
            chain.mark_users(version, known.at).await.map_err(|error| error.to_string())?;
        }
        _ => {}
    }
    Ok(Seen { version, at: Moment { revision: header.revision(), time } })
}

/// When a snapshot should be taken, if none has the present users.
pub(super) fn snapshot_wanted_at(users: &LogUsers) -> Option<Timestamp> {
    let is_behind = users.seen? > users.in_snapshot.unwrap_or(AuthVersion::UNTOUCHED.0);
    is_behind.then(|| users.pause.map_or(Timestamp::MIN, |pause| pause.not_before))
}

/// After a snapshot has been stored. Users that keep changing get snapshots ever more seldom.
pub fn snapshot_stored(users: &mut LogUsers, version: AuthVersion, now: Timestamp) {
    if users.in_snapshot.is_some_and(|earlier| earlier < version.0) {
        let recent = users.pause.filter(|pause| now.duration_since(pause.not_before) < QUIET);
        let count = recent.map_or(0, |pause| pause.failures);
        let not_before = whole_second(now).checked_add((FIRST_PAUSE * (1 << count.min(7))).min(LONGEST_PAUSE));
        users.pause = not_before.ok().map(|not_before| Retry { failures: count.saturating_add(1), not_before });
    }
    users.in_snapshot = Some(version.0);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn a_change_wants_a_snapshot_at_once_and_constant_changes_four_an_hour() {
        let mut users = LogUsers { seen: Some(AuthVersion::UNTOUCHED.0), ..LogUsers::default() };
        assert_eq!(snapshot_wanted_at(&users), None);
        snapshot_stored(&mut users, AuthVersion::UNTOUCHED, at(0));
        let (mut now, mut pauses) = (at(0), Vec::new());
        for version in 3..13 {
            users.seen = Some(version);
            let wanted = snapshot_wanted_at(&users).unwrap().max(now);
            pauses.push(wanted.duration_since(now).as_secs());
            now = wanted;
            snapshot_stored(&mut users, AuthVersion(version), now);
            assert_eq!(snapshot_wanted_at(&users), None);
        }
        assert_eq!(pauses, [0, 10, 20, 40, 80, 160, 320, 640, 900, 900]);
    }
}
