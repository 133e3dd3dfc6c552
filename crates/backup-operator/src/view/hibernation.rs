//! A backup's record of its cluster's hibernation.

use jiff::{SignedDuration, Timestamp};
use quorate_core::{
    api::{BackupHibernation, BackupPolicy, EtcdBackupStatus},
    reason::Finding,
    schedule::whole_second,
};

use crate::{log::NOT_SERVING, settings};

/// DNS may deny the members' names for a while after they are back.
const WAKING: SignedDuration = SignedDuration::from_mins(1);

pub fn record(status: &mut EtcdBackupStatus, policy: &BackupPolicy, is_hibernated: bool, now: Timestamp) {
    let now = whole_second(now);
    if is_hibernated == status.is_hibernated() {
        return;
    }
    let BackupHibernation { since, seconds, .. } =
        status.hibernation.unwrap_or(BackupHibernation { since: now, until: None, seconds: 0 });
    status.hibernation = Some(if is_hibernated {
        BackupHibernation { since: now, until: None, seconds }
    } else {
        // The time after a missed slot never counts towards the window anyway.
        let schedule = settings::schedule(policy).ok().flatten().zip(status.schedule);
        let end = schedule.map_or(now, |(schedule, cursor)| schedule.next(&cursor).min(now));
        let seconds = seconds.saturating_add(end.duration_since(since).as_secs().max(0));
        BackupHibernation { since, until: Some(now), seconds }
    });
}

/// Whether this is only how a cluster fails that has just woken.
pub fn excuses(status: &EtcdBackupStatus, failure: &Finding, now: Timestamp) -> bool {
    let woke = status.hibernation.and_then(|hibernation| hibernation.until);
    NOT_SERVING.contains(&failure.reason) && woke.is_some_and(|woke| now.duration_since(woke) < WAKING)
}
