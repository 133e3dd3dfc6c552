//! Keeps a one-shot backup from destroying what its path holds.

use quorate_archive::{Reservation, Room};
use quorate_core::api::{BackupAttempt, EtcdBackupStatus};

use super::Run;
use crate::{failure::Failure, settings};

impl Run<'_> {
    pub(super) async fn make_room(
        &self,
        attempt: &BackupAttempt,
        status: &mut EtcdBackupStatus,
    ) -> Result<(), Failure> {
        let reservation = format!("{}-{}", settings::place_hash(&self.backup.spec), attempt.member.cluster_id);
        let room = self.archive.make_room(&attempt.member.cluster_id.to_string(), attempt.revision).await;
        match room.map_err(|error| self.blame(&error))? {
            Room::Free => {}
            Room::KeptAs(path) => {
                self.note("KeptEarlier", &format!("what {} held is kept as {path}", attempt.path)).await
            }
            Room::Unknown if holds_own_backup(status, attempt, &reservation) => {}
            Room::Unknown => match self.archive.reserve().await.map_err(|error| self.blame(&error))? {
                Reservation::Made => {}
                Reservation::NotNeeded => return Ok(()),
                Reservation::Impossible => {
                    // Each try writes to the store, so it backs off as a failed upload does.
                    status.attempt = Some(attempt.clone());
                    let message = format!(
                        "{}.path: the credentials may not read {:?} and the store has no conditional write, so a \
                         backup that is there could be lost. Allow reading it, or use a schedule",
                        self.store.field(),
                        attempt.path
                    );
                    return Err(Failure::new("AccessDenied", message));
                }
            },
        }
        status.reserved = Some(reservation);
        Ok(())
    }
}

/// Whether status shows that the path holds nothing but an earlier snapshot of the same cluster.
fn holds_own_backup(status: &EtcdBackupStatus, attempt: &BackupAttempt, reservation: &str) -> bool {
    let last = status.last_backup.as_ref();
    let wrote_here =
        last.is_some_and(|last| last.path == attempt.path && last.member.cluster_id == attempt.member.cluster_id);
    // The reservation also names the store, which an edit may have changed under the same path.
    let is_ours = status.reserved.as_ref().map_or(wrote_here, |reserved| reserved == reservation);
    is_ours && (!wrote_here || status.etcd_revision <= Some(attempt.revision))
}

#[cfg(test)]
mod tests {
    use quorate_core::api::{BackupPolicy, ClusterId};

    use super::*;
    use crate::{
        report,
        testing::{at, attempt, success},
    };

    #[test]
    fn keys_that_only_write_replace_nothing_but_their_own_earlier_snapshot() {
        let (mut status, mut next) = (EtcdBackupStatus::default(), attempt(None, 5));
        assert!(!holds_own_backup(&status, &next, "here-c"));
        status.reserved = Some("here-c".into());
        assert!(holds_own_backup(&status, &next, "here-c"), "a failed upload is tried again");
        report::succeeded(&mut status, success(None, 0), &BackupPolicy::default(), at(1));
        assert!(holds_own_backup(&status, &next, "here-c"));
        assert!(!holds_own_backup(&status, &BackupAttempt { revision: 1, ..next.clone() }, "here-c"));
        assert!(!holds_own_backup(&status, &next, "elsewhere-c"), "the same path in another store");
        next.member.cluster_id = ClusterId(0xd);
        assert!(!holds_own_backup(&status, &next, "here-d"));
    }
}
