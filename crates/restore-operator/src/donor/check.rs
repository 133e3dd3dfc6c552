//! The result of checking a running donor's data, and the check that both the operator and the pod make.

use std::time::Duration;

use etcd_client::{AlarmAction, AlarmOptions, AlarmType, Client};
use quorate_core::{
    etcd, quorum,
    reason::{Finding, Reason},
};

const DEADLINE: Duration = Duration::from_secs(3);

/// The data of a donor that passed the checks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    pub revision: i64,
    /// Counted only for a drill.
    pub keys: i64,
}

pub enum CheckError {
    /// It may still be loading its database.
    NoAnswer(etcd::Error),
    /// The data cannot be used.
    Rejected(Finding),
    /// The data is fine, but something else, such as a Secret, is missing.
    Blocked(Finding),
}

impl From<etcd::Error> for CheckError {
    fn from(error: etcd::Error) -> Self {
        if quorum::is_refusal(&error.to_string()) {
            let message = format!("the backup has etcd authentication on, and root's password cannot be set: {error}");
            return Self::Rejected(Reason::AuthEnabled.because(message));
        }
        Self::NoAnswer(error)
    }
}

/// Clears NOSPACE, which was about the source cluster's quota. Fails on CORRUPT, which is about the data itself.
pub async fn clear_alarms(client: &mut Client) -> Result<(), CheckError> {
    let alarms = etcd::within(DEADLINE, client.alarm(AlarmAction::Get, AlarmType::None, None)).await?;
    if alarms.alarms().iter().any(|alarm| alarm.alarm() == AlarmType::Corrupt) {
        let message = "the data was stored under a CORRUPT alarm; use another source";
        return Err(CheckError::Rejected(Reason::CorruptAlarm.because(message)));
    }
    for alarm in alarms.alarms().iter().filter(|alarm| alarm.alarm() == AlarmType::Nospace) {
        let mut options = AlarmOptions::new();
        options.with_member(alarm.member_id());
        etcd::within(DEADLINE, client.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(options))).await?;
    }
    Ok(())
}
