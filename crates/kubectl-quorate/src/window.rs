//! What an EtcdBackup's status shows of its change log at present.

use quorate_core::{api::EtcdBackupStatus, reason::condition::CONTINUOUS};

use crate::conditions;

/// Whether status says that each new write extends the log. The caller must check that the operator is running.
pub fn is_following(status: &EtcdBackupStatus) -> bool {
    // The operator does not update `status.continuous` during an upload.
    conditions::holding(&status.conditions, CONTINUOUS).is_some()
        && !status.is_hibernated()
        && status.attempt.is_none()
        && status.continuous.as_ref().is_some_and(|log| log.behind_since.is_none())
}
