//! Wins back disk space: on a schedule, when it is worth it, and to clear a NOSPACE alarm.

use std::time::Duration;

use jiff::Timestamp;
use quorate_core::{
    api::{Defragmentation, Defragmented, WAL_RESERVE},
    reason::{Finding, Reason},
    schedule::Cursor,
};

use super::step::{Disruption, Step, hand_over};
use crate::{
    observe::{AlarmKind, Quorum},
    view::{Check, ClusterView, Intent, Member},
};

const MIB: i64 = 1 << 20;
/// Without a schedule, a member is not defragmented more often than this.
const LEAST_INTERVAL: Duration = Duration::from_mins(10);
/// The first call may have been lost with the operator that recorded it.
const MOST_CALLS: i32 = 2;

pub(super) fn next(view: &ClusterView) -> Option<Step> {
    // An etcd before 3.4 does not say how much of its database is in use.
    let quorum = view.quorum.filter(|_| view.has_learners())?;
    if view.has_alarm(AlarmKind::NoSpace) && quorum.has_history {
        return Some(Reason::ReclaimingSpace.because("The database is full. Compacting its history.").into());
    }
    let announced = view.observed.cluster.status.as_ref().and_then(|status| status.defragmentation.clone());
    if let Some((member, record)) = announced.and_then(|record| Some((view.member(&record.member)?, record))) {
        return proceed(view, quorum, member, record);
    }
    let (now, schedule) = (view.observed.now, view.wanted.defragment_schedule.as_ref());
    let mut cursor = schedule.map(|_| view.status.defragment_schedule.unwrap_or(Cursor::new(now)));
    let slot = schedule.zip(cursor).and_then(|(schedule, cursor)| schedule.due(&cursor, now));
    let mut due = view.voters().filter(|voter| is_due(*voter, quorum, slot));
    let step = if let Some(member) = due.clone().filter(|voter| has_room(*voter)).min_by_key(|voter| voter.leads()) {
        announce(member)?
    } else if let Some(member) = due.next() {
        // The slot stays open until this member has room.
        too_little_disk(member).into()
    } else {
        if let Some((slot, cursor)) = slot.zip(cursor.as_mut()) {
            cursor.complete(slot);
        }
        Step { finding: quota_is_full(view).or_else(|| view.unavailability()), ..Step::default() }
    };
    Some(step.recording(Intent::MoveDefragmentSchedule(cursor)))
}

/// A backup also announces its member in status first. Each then looks for the other, so that they never overlap.
fn announce(member: Member) -> Option<Step> {
    let (member_id, db_size) = (member.id?, member.answer()?.db_size);
    let record = Defragmentation { member: member.name.clone(), member_id, db_size, calls: 0, out_of_service: false };
    let finding = Reason::Defragmenting.because(format!("Preparing to defragment {}.", member.name));
    Some(Step::from(finding).recording(Intent::Defragment(record)))
}

fn proceed(view: &ClusterView, quorum: &Quorum, member: Member, mut record: Defragmentation) -> Option<Step> {
    let (name, shrank) = (&member.name, member.answer()?.db_size < record.db_size);
    let progress = |message: String| Step::from(Reason::Defragmenting.because(message));
    if (record.calls > 0 && shrank) || record.calls >= MOST_CALLS {
        let result = Defragmented { time: view.observed.now, revision: quorum.revision, shrank };
        return Some(
            progress(format!("Defragmented {name}.")).recording(Intent::FinishDefragmenting(name.clone(), result)),
        );
    }
    let wait = |cause: &str| progress(format!("Waiting to defragment {name}: {cause}."));
    let backup = match &view.observed.running_backups {
        Some(backups) => backups.get(&record.member_id).map(|backup| format!("the EtcdBackup {backup} is reading it")),
        None => Some("the EtcdBackups cannot be listed".to_owned()),
    };
    let waiting = (backup.filter(|_| view.checks.has(Check::NoSnapshot)).map(|backup| wait(&backup)))
        .or_else(|| (!member.others_serve()).then(|| wait("another member does not serve")))
        .or_else(|| hand_over(member, |_| ()).map(|moving| wait("it is the raft leader").doing(Some(moving))));
    // A member answers nothing while it is defragmented. It serves until its turn, and throughout if it is alone.
    record.out_of_service = waiting.is_none() && view.voters().count() > 1;
    let step = match waiting {
        Some(step) => step,
        None if record.out_of_service && member.pod().is_some_and(|pod| pod.gate_open) => wait("it still has clients"),
        None => {
            record.calls += 1;
            progress(format!("Defragmenting {name}.")).disrupting(Some(Disruption::Defragment { member: name.clone() }))
        }
    };
    Some(step.recording(Intent::Defragment(record)))
}

fn is_due(member: Member, quorum: &Quorum, slot: Option<Timestamp>) -> bool {
    let Some(answer) = member.answer() else { return false };
    let (size, quota, last) = (answer.db_size, member.quota(), member.defragmented.as_ref());
    let free = size.saturating_sub(answer.db_size_in_use);
    let is_long_ago = last.is_none_or(|last| member.cluster.since(last.time) >= LEAST_INTERVAL);
    let is_worth_it = (free >= 100 * MIB && free >= size / 2) || (size > quota / 10 * 8 && free >= quota / 10);
    let is_scheduled = slot.is_some_and(|slot| last.is_none_or(|last| last.time < slot)) && free >= MIB.max(size / 20);
    // etcd counts freed pages only at its next write, and under NOSPACE there is none. So each revision gets one try.
    let may_help = last
        .is_none_or(|last| last.revision != quorum.revision || (free >= quota / 20 && (last.shrank || is_long_ago)));
    // A pod of coreos/etcd-operator has no readiness gate, so its clients would stall.
    let has_gate = member.pod().is_some_and(|pod| pod.inherited.is_none());
    (is_worth_it && is_long_ago && has_gate)
        || is_scheduled
        || (member.fills_its_quota() && may_help && member.cluster.has_alarm(AlarmKind::NoSpace))
}

/// A defragmentation writes a second copy beside the first.
fn has_room(member: Member) -> bool {
    let needed = member.answer().map_or(0, |answer| answer.db_size.saturating_add(answer.db_size_in_use));
    member.volume().is_none_or(|volume| volume.capacity_bytes >= needed.unsigned_abs().saturating_add(WAL_RESERVE))
}

fn quota_is_full(view: &ClusterView) -> Option<Finding> {
    let full = view.voters().find(|voter| voter.fills_its_quota() && view.has_alarm(AlarmKind::NoSpace))?;
    Some(Reason::QuotaFull.because(format!(
        "After compaction and defragmentation, live data still fills the quota of {} bytes on {}. Delete keys, or \
         raise spec.etcd.quota.",
        full.quota(),
        full.name
    )))
}

fn too_little_disk(member: Member) -> Finding {
    Reason::TooLittleDisk.because(format!(
        "{} is not defragmented, because its volume has no room for a second copy of the database. Raise the size in \
         spec.pod.persistentVolumeClaimSpec.",
        member.name
    ))
}
