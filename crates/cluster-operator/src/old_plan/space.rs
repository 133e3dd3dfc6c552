//! Wins back disk space: defragments on a schedule, when it is worth it, and to clear a NOSPACE alarm.

use std::time::Duration;

use jiff::Timestamp;
use quorate_core::{
    api::{Defragmentation, Defragmented, MemberRole, MemberStatus, WAL_RESERVE},
    cron::Cron,
    reason::{Finding, Reason},
    schedule::Cursor,
};

use super::{Check, Planner, goal::Goal};
use crate::{
    objects::{EtcdCall, Write},
    observe::{AlarmKind, Answer, PodState},
};

const MIB: i64 = 1 << 20;
/// A member is not defragmented unasked more often than this, nor one that refused.
const REST: Duration = Duration::from_mins(10);
/// The first call may have been lost with the operator that recorded it.
const MOST_CALLS: i32 = 2;

impl<'a> Planner<'a> {
    pub(super) fn has_alarm(&self, kind: AlarmKind) -> bool {
        self.members()
            .iter()
            .filter_map(|member| self.answer(member))
            .any(|answer| answer.alarms.iter().any(|it| it.kind == kind))
    }

    pub(super) fn disarm(&mut self, kind: AlarmKind) {
        let alarms = self.voters().filter_map(|voter| self.answer(voter)).flat_map(|answer| &answer.alarms);
        let alarm = alarms.copied().find(|alarm| alarm.kind == kind);
        if let Some(alarm) = alarm {
            self.call(EtcdCall::Disarm(alarm), None);
        }
    }

    pub(super) fn defragment_schedule(&self) -> Result<Option<Cron>, String> {
        let schedule = self.seen.cluster.spec.defragment.as_ref();
        let cron = schedule.map(|it| Cron::new(&it.schedule, it.time_zone.as_deref())).transpose();
        cron.map_err(|error| format!("spec.defragment.{error}"))
    }

    fn quota(&self, member: &MemberStatus) -> i64 {
        let running = self.pod(member).and_then(|pod| self.settings(&pod.settings));
        running.and_then(|settings| settings.value.quota()).unwrap_or(i64::MAX)
    }

    /// With less room than this, the alarm would be back at once.
    fn is_full(&self, member: &MemberStatus) -> bool {
        self.answer(member).is_some_and(|answer| answer.db_size > self.quota(member) / 10 * 9)
    }

    /// The steps against NOSPACE that disturb nobody, and so need not wait for a rollout.
    pub(super) fn relieve(&mut self) {
        let Some(quorum) = self.quorum.filter(|_| self.has_alarm(AlarmKind::NoSpace)) else { return };
        if self.voters().filter(|voter| voter.healthy).all(|voter| !self.is_full(voter)) && self.majority_is_healthy() {
            self.disarm(AlarmKind::NoSpace);
        } else if quorum.has_history {
            self.call(EtcdCall::Compact(quorum.revision), None);
        }
    }

    /// Runs only when there is nothing else to do. `earlier` is the last pass's record, which lapses unless renewed.
    pub(super) fn defragment(&mut self, earlier: Option<Defragmentation>, goal: &Goal) -> Option<Finding> {
        let quorum = self.quorum?;
        if self.has_alarm(AlarmKind::NoSpace) && quorum.has_history {
            return Some(Reason::ReclaimingSpace.because("The database is full. Compacting its history."));
        }
        let current = earlier
            .and_then(|record| Some((self.members().iter().find(|it| it.name == record.member)?.clone(), record)));
        if let Some((member, record)) = current {
            return self.go_on(&member, record);
        }
        let slot = self.due_slot(goal);
        let due = self.voters().filter(|voter| self.is_due(voter, slot) && self.has_room(voter));
        let Some(member) = due.min_by_key(|member| member.role == Some(MemberRole::Leader)).cloned() else {
            // The slot stays open for a member that lacks room.
            if let Some(cramped) = self.voters().find(|voter| self.is_due(voter, slot)) {
                return Some(too_little_disk(cramped));
            }
            if let Some((slot, cursor)) = slot.zip(self.status.defragment_schedule.as_mut()) {
                cursor.complete(slot);
            }
            return self.quota_is_full();
        };
        // Only announced. A backup announces its member too, and each looks for the other afterwards.
        let db_size = self.answer(&member)?.db_size;
        let (name, member_id) = (member.name.clone(), member.id?);
        self.status.defragmentation =
            Some(Defragmentation { member: name, member_id, db_size, calls: 0, out_of_service: false });
        Some(Reason::Defragmenting.because(format!("Preparing to defragment {}.", member.name)))
    }

    fn due_slot(&mut self, goal: &Goal) -> Option<Timestamp> {
        let (now, Some(cron)) = (self.seen.now, &goal.defragment_schedule) else {
            self.status.defragment_schedule = None;
            return None;
        };
        cron.due(self.status.defragment_schedule.get_or_insert(Cursor::new(now)), now)
    }

    fn is_due(&self, member: &MemberStatus, slot: Option<Timestamp>) -> bool {
        let (Some(answer), Some(quorum)) = (self.answer(member), self.quorum) else { return false };
        let (free, quota, last) = (free(answer), self.quota(member), member.defragmented.as_ref());
        let has_rested = last.is_none_or(|last| self.since(last.time) >= REST);
        let is_worth_it = (free >= 100 * MIB && free >= answer.db_size / 2)
            || (answer.db_size > quota / 10 * 8 && free >= quota / 10);
        let is_scheduled =
            slot.is_some_and(|slot| last.is_none_or(|last| last.time < slot)) && free >= MIB.max(answer.db_size / 20);
        // etcd counts freed pages only at its next write, and there is none under NOSPACE. So one try is made no_access.
        let may_help = last
            .is_none_or(|last| last.revision != quorum.revision || (free >= quota / 20 && (last.shrank || has_rested)));
        // Nothing keeps clients from a pod of coreos/etcd-operator meanwhile, so it is not stalled unasked.
        let has_gate = self.pod(member).is_some_and(|pod| pod.inherited.is_none());
        (is_worth_it && has_rested && has_gate)
            || is_scheduled
            || (self.has_alarm(AlarmKind::NoSpace) && self.is_full(member) && may_help)
    }

    /// A defragmentation writes a second copy beside the first.
    fn has_room(&self, member: &MemberStatus) -> bool {
        let needed = self.answer(member).map_or(0, |answer| answer.db_size.saturating_add(answer.db_size_in_use));
        self.volume(member)
            .is_none_or(|volume| volume.capacity_bytes >= needed.unsigned_abs().saturating_add(WAL_RESERVE))
    }

    fn go_on(&mut self, member: &MemberStatus, mut record: Defragmentation) -> Option<Finding> {
        let (name, shrank) = (&member.name, self.answer(member)?.db_size < record.db_size);
        if (record.calls > 0 && shrank) || record.calls >= MOST_CALLS {
            let done = Defragmented { time: self.seen.now, revision: self.quorum?.revision, shrank };
            self.member_mut(name)?.defragmented = Some(done);
            return Some(Reason::Defragmenting.because(format!("Defragmented {name}.")));
        }
        let backup = match &self.seen.running_backups {
            Some(backups) => {
                backups.get(&record.member_id).map(|backup| format!("the EtcdBackup {backup} is reading it"))
            }
            None => Some("the EtcdBackups cannot be listed".to_owned()),
        };
        let turn = backup
            .filter(|_| Check::NoSnapshot.is_on())
            .or_else(|| (!self.others_are_healthy(member)).then(|| "another member does not serve".to_owned()))
            .or_else(|| self.hand_over_leadership(member, None).then(|| "it is the raft leader".to_owned()));
        // Only now, so that a member which waits for its turn goes on serving.
        record.out_of_service = turn.is_none() && self.voters().count() > 1;
        let has_clients = record.out_of_service && self.pod(member).is_some_and(|pod| pod.gate_open);
        let obstacle = turn.or(has_clients.then(|| "it still has clients".to_owned()));
        if obstacle.is_none() {
            record.calls += 1;
            self.writes.push(Write::Etcd { via: name.clone(), call: EtcdCall::Defragment });
        }
        self.status.defragmentation = Some(record);
        Some(Reason::Defragmenting.because(match obstacle {
            Some(obstacle) => format!("Waiting to defragment {name}: {obstacle}."),
            None => format!("Defragmenting {name}."),
        }))
    }

    /// A member answers nothing while it is defragmented, so it is kept from clients unless it is all that they have.
    pub(super) fn is_set_aside(&self, member: &MemberStatus) -> bool {
        self.status.defragmentation.as_ref().is_some_and(|record| record.member == member.name && record.out_of_service)
    }

    /// A pause must not keep a member from its clients, so it gets them back as soon as it answers.
    pub(super) fn end_defragmentation(&mut self) {
        let Some(record) = &self.status.defragmentation else { return };
        let member = self.members().iter().find(|member| member.name == record.member);
        let closed = member.and_then(|member| self.live_pod(member)).filter(|pod| !pod.gate_open);
        let is_fit = member.is_some_and(|member| member.healthy) && !self.status.revision_dropped;
        match closed.filter(|_| record.out_of_service) {
            Some(pod) if is_fit => self.writes.push(Write::Gate { pod: pod.object.clone(), open: true }),
            Some(_) => {}
            None => self.status.defragmentation = None,
        }
    }

    /// Whether its silence is expected. etcd's liveness probe puts a limit on that.
    pub(super) fn is_defragmenting(&self, member: &MemberStatus) -> bool {
        let mut record = self.seen.cluster.status.iter().flat_map(|status| &status.defragmentation);
        record.any(|record| record.member == member.name && record.calls > 0)
            && self.live_pod(member).is_some_and(|pod| pod.state == PodState::Running)
    }

    fn quota_is_full(&self) -> Option<Finding> {
        let full = self.voters().find(|voter| self.is_full(voter) && self.has_alarm(AlarmKind::NoSpace))?;
        Some(Reason::QuotaFull.because(format!(
            "After compaction and defragmentation, live data still fills the quota of {} bytes on {}. Delete keys, or \
             raise spec.etcd.quota.",
            self.quota(full),
            full.name
        )))
    }
}

fn free(answer: &Answer) -> i64 {
    answer.db_size.saturating_sub(answer.db_size_in_use)
}

fn too_little_disk(member: &MemberStatus) -> Finding {
    Reason::TooLittleDisk.because(format!(
        "{} is not defragmented, because its volume has no room for a second copy of the database. Raise the size in \
         spec.pod.persistentVolumeClaimSpec.",
        member.name
    ))
}
