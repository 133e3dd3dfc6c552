//! What an EtcdBackup's status shows of its change log at present.

use jiff::{SignedDuration, Timestamp};
use quorate_core::api::{Condition, EtcdBackup, EtcdBackupStatus};

use crate::{
    lease::{self, Pulse},
    session::Session,
};

/// A write reaches the store within seconds, and status within a minute more. The rest allows for the clocks.
const SETTLED: SignedDuration = SignedDuration::from_mins(2);

/// Whether status says that each new write extends the log. The caller must check that the operator is running.
pub fn is_following(status: &EtcdBackupStatus) -> bool {
    // The operator does not update `status.continuous` during an upload.
    Condition::find(&status.conditions, "Continuous").is_some_and(Condition::is_true)
        && status.attempt.is_none()
        && status.continuous.as_ref().is_some_and(|log| log.behind_since.is_none())
}

/// The last revision, if the cluster is known to have written nothing between that and `time`.
///
/// The store cannot tell an idle cluster from a log that has stopped, but a running operator can.
pub async fn idle_revision(session: &Session, backup: &EtcdBackup, time: Timestamp) -> Option<i64> {
    let status = backup.status.as_ref()?;
    let revision = last_before(status, time, Timestamp::now())?;
    (lease::pulse(session, status.managed_by.as_ref()?).await == Pulse::Alive).then_some(revision)
}

fn last_before(status: &EtcdBackupStatus, time: Timestamp, now: Timestamp) -> Option<i64> {
    let last = status.continuous.as_ref().filter(|log| log.lag_seconds == 0)?.to?;
    (is_following(status) && last.time < time && now.duration_since(time) >= SETTLED).then_some(last.revision)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{NOW, ago, backup, condition};

    #[test]
    fn a_time_after_the_last_write_is_that_write_only_while_the_log_follows() {
        let found = |patch: serde_json::Value, seconds| {
            let mut status = backup(json!({"status": patch})).status.unwrap();
            status.continuous.as_mut().unwrap().to.as_mut().unwrap().time = ago(3600);
            last_before(&status, ago(seconds), NOW)
        };
        assert_eq!(found(json!({}), 600), Some(90));
        assert_eq!(found(json!({}), 4000), None, "the store knows that time");
        assert_eq!(found(json!({}), 30), None, "status may not show a write yet");
        assert_eq!(found(json!({"continuous": {"behindSince": ago(900)}}), 600), None);
        assert_eq!(found(json!({"conditions": [condition("Continuous", "False", "Gap")]}), 600), None);
    }
}
