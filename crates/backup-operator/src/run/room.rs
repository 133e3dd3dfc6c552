//! Keeps a one-shot backup from destroying what its path holds.

use quorate_archive::Room;
use quorate_core::api::{BackupAttempt, EtcdBackupStatus};

use super::Run;
use crate::{failure::Failure, settings};

impl Run<'_> {
    pub(super) async fn make_room(
        &self,
        attempt: &BackupAttempt,
        status: &mut EtcdBackupStatus,
    ) -> Result<(), Failure> {
        let room = self.archive.make_room(&attempt.member.cluster_id.to_string(), attempt.revision).await;
        match room.map_err(|error| self.blame(&error))? {
            Room::Free => {}
            Room::KeptAs(path) => {
                self.note("KeptEarlier", &format!("what {} held is kept as {path}", attempt.path)).await
            }
            Room::Unknown => {
                let reservation = format!("{}-{}", settings::place_hash(&self.backup.spec), attempt.member.cluster_id);
                if !holds_own_backup(status, attempt, &reservation) {
                    self.archive.reserve().await.map_err(|error| self.blame(&error))?;
                    status.reserved = Some(reservation);
                }
            }
        }
        Ok(())
    }
}

/// Whether status shows that the path holds nothing but an earlier snapshot of the same cluster.
fn holds_own_backup(status: &EtcdBackupStatus, attempt: &BackupAttempt, reservation: &str) -> bool {
    match status.last_backup.as_ref().filter(|last| last.path == attempt.path) {
        Some(last) if last.member.cluster_id == attempt.member.cluster_id => {
            status.etcd_revision <= Some(attempt.revision)
        }
        _ => status.reserved.as_deref() == Some(reservation),
    }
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
        next.member.cluster_id = ClusterId(0xd);
        assert!(!holds_own_backup(&status, &next, "here-d"));
    }
}
