//! Notices changes of users, roles and passwords. No watch reports them, and only a snapshot holds the hashes.
//!
//! Only etcd's metrics tell of them, and that page is costly. But such a change is a raft entry that makes no revision,
//! and no entry makes two. So the page is read only when the raft index has gained on the revision.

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
    let mut lead = None;
    loop {
        let known = progress.borrow().users;
        match check(client, metrics, chain, known, &mut lead).await {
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

/// `lead` is the raft index less the revision, or lower, as of the last time that the version was read.
async fn check(
    client: &impl Connection,
    metrics: &Metrics,
    chain: &Chain,
    known: Option<UsersAt>,
    lead: &mut Option<i64>,
) -> Result<UsersAt, Box<dyn Error + Send + Sync>> {
    let time = clock::now();
    // After a linearizable read, the member has applied every committed change of users.
    let at = Moment { revision: client.linearizable_read(CALL_DEADLINE).await?.revision(), time };
    let mut new_lead = None;
    if let Ok(raft) = client.raft_status().await {
        // A write between the two numbers of either difference can only make them unequal.
        if let Some(known) = known.filter(|_| *lead == Some(raft.committed.saturating_sub(raft.revision))) {
            return Ok(UsersAt { at, ..known });
        }
        new_lead = Some(raft.applied.saturating_sub(client.linearizable_read(CALL_DEADLINE).await?.revision()));
    }
    let version = client.auth_version(metrics, known.map(|known| known.version)).await?;
    match known {
        Some(known) if version < known.version => return Ok(known),
        Some(known) if version > known.version => {
            chain.mark_users(version, known.at).await?;
        }
        _ => {}
    }
    // Any lower version means that the page could not be read.
    *lead = new_lead.filter(|_| version >= AuthVersion::UNTOUCHED);
    Ok(UsersAt { version, at })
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
    use std::sync::{Arc, Mutex};

    use async_trait::async_trait;
    use etcd_client::{ResponseHeader, proto::PbResponseHeader};
    use object_store::memory::InMemory;
    use quorate_archive::Archive;
    use quorate_core::etcd;

    use super::*;
    use crate::log::{Events, RaftStatus};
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

    /// Counts the reads of the metrics.
    #[derive(Clone)]
    struct Member(Arc<Mutex<(RaftStatus, AuthVersion, usize)>>);

    #[async_trait]
    impl Connection for Member {
        async fn linearizable_read(&self, _: Duration) -> Result<ResponseHeader, etcd::Error> {
            Ok(ResponseHeader(PbResponseHeader { revision: self.0.lock().unwrap().0.revision, ..Default::default() }))
        }

        async fn watch_all(&self, _: i64, _: bool) -> Result<Events, etcd::Error> {
            unreachable!()
        }

        async fn granted_ttl(&self, _: i64, _: Vec<u8>) -> Result<Option<i64>, etcd::Error> {
            unreachable!()
        }

        async fn raft_status(&self) -> Result<RaftStatus, etcd::Error> {
            Ok(self.0.lock().unwrap().0)
        }

        async fn auth_version(&self, _: &Metrics, _: Option<AuthVersion>) -> Result<AuthVersion, etcd::Error> {
            let (_, version, reads) = &mut *self.0.lock().unwrap();
            *reads += 1;
            Ok(*version)
        }
    }

    #[tokio::test]
    async fn the_metrics_are_read_only_after_an_entry_that_made_no_revision_or_after_they_failed() {
        let chain = Archive::over(Arc::new(InMemory::new()), "bucket/db").unwrap().series("ns", "s").chain("c");
        let metrics = Metrics::of("http://127.0.0.1:1", None, None).unwrap();
        let (mut known, mut lead) = (None, None);
        // The revision, the two indexes and the page's version. Then the reads, and the version and revision noted.
        for ((revision, committed, applied, version), expected) in [
            ((1, 5, 5, 0), (1, 0, 1)),
            ((1, 5, 5, 2), (1, 2, 1)),
            ((1, 5, 5, 2), (0, 2, 1)),
            ((4, 8, 8, 2), (0, 2, 4)),
            ((4, 9, 8, 2), (1, 2, 4)),
            ((5, 10, 10, 0), (1, 2, 4)),
            ((5, 10, 10, 4), (1, 4, 5)),
            ((6, 11, 11, 4), (0, 4, 6)),
        ] {
            let raft = RaftStatus { revision, committed, applied };
            let member = Member(Arc::new(Mutex::new((raft, AuthVersion(version), 0))));
            let found = check(&member, &metrics, &chain, known, &mut lead).await.unwrap();
            known = Some(found);
            assert_eq!((member.0.lock().unwrap().2, found.version.0, found.at.revision), expected, "{raft:?}");
        }
    }
}
