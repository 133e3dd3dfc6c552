//! Notices changes of users, roles and passwords. No watch reports them, and only a snapshot holds the hashes.

use std::{convert::Infallible, error::Error, time::Duration};

use jiff::{SignedDuration, Timestamp};
use quorate_archive::{AuthVersion, Chain, Moment};
use quorate_core::{
    api::LogUsers,
    etcd::Metrics,
    schedule::{Retry, whole_second},
};
use tokio::{sync::watch, time::sleep};

use super::{
    connection::{CALL_DEADLINE, Connection},
    progress::{Progress, UsersAt},
};
use crate::clock;

const CHECK_EVERY: Duration = Duration::from_secs(5);
const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(10);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(15);
/// The pauses start afresh after so long without a change.
const QUIET: SignedDuration = SignedDuration::from_hours(1);

/// Records each change in the chain, and then calls `changed`.
pub async fn watch(
    client: &impl Connection,
    metrics: &Metrics,
    chain: &Chain,
    progress: &watch::Sender<Progress>,
    changed: impl Fn(),
) -> Infallible {
    loop {
        let known = progress.borrow().users;
        match check(client, metrics, chain, known).await {
            Ok(found) => {
                progress.send_modify(|progress| progress.users = Some(found));
                if known.is_none_or(|known| known.version != found.version) {
                    changed();
                }
            }
            Err(cause) => tracing::info!(%cause, "cannot check for changes of users"),
        }
        sleep(CHECK_EVERY).await;
    }
}

async fn check(
    client: &impl Connection,
    metrics: &Metrics,
    chain: &Chain,
    known: Option<UsersAt>,
) -> Result<UsersAt, Box<dyn Error + Send + Sync>> {
    let time = clock::now();
    // After a linearizable read, the member has applied every committed change of users.
    let header = client.linearizable_read(CALL_DEADLINE).await?;
    let version = client.auth_version(metrics, known.map(|known| known.version)).await?;
    match known {
        Some(known) if version < known.version => return Ok(known),
        Some(known) if version > known.version => {
            chain.mark_users(version, known.at).await?;
        }
        _ => {}
    }
    Ok(UsersAt { version, at: Moment { revision: header.revision(), time } })
}

/// When a snapshot should be taken, if none has the present users.
pub(crate) fn snapshot_wanted_at(users: &LogUsers) -> Option<Timestamp> {
    let is_behind = users.seen? > users.in_snapshot.unwrap_or(AuthVersion::UNTOUCHED.0);
    is_behind.then(|| users.pause.map_or(Timestamp::MIN, |pause| pause.not_before))
}

/// After a snapshot has been stored. Users that keep changing get snapshots ever more seldom.
pub(crate) fn snapshot_stored(users: &mut LogUsers, version: AuthVersion, now: Timestamp) {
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
