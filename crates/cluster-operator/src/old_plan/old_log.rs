//! etcd 3.7 panics if it replays a raft entry in which 3.5 announced a member or a version.
//!
//! A member replays its log from its last snapshot on. Nothing tells when that was or asks for another, but one is
//! saved in every `--snapshot-count` entries. So before the upgrade the log is moved on by that many.

use super::{
    Planner,
    goal::Goal,
    version::{MEANWHILE, Path, held, minor},
};
use crate::{objects::EtcdCall, settings::flags::snapshot_count};
use quorate_core::reason::{Finding, Reason};

const FIRST_STRICT_MINOR: u64 = 7;
/// The entries stay on every member's volume until the snapshot, at some tens of bytes each.
const MOST_PADDING: u64 = 1_000_000;

impl Planner<'_> {
    /// Holds a path that is otherwise clear, and leads to 3.7, until the log has moved on.
    pub(super) fn shed_old_log(&mut self, path: Path, target: &super::EtcdVersion) -> Path {
        let recorded = self.status.upgrade_log_index.take();
        if !self.is_about_to_be_strict(target) {
            return path;
        }
        self.status.upgrade_log_index = recorded;
        if path != Path::default() {
            return path;
        }
        let indexes: Vec<_> = self.voters().filter_map(|voter| Some(self.answer(voter)?.applied_index)).collect();
        let (Some(&slowest), Some(&fastest)) = (indexes.iter().min(), indexes.iter().max()) else {
            // A sole member that crashes may have run 3.7 unseen, but not since the padding began.
            return if recorded.is_some() { padding(target, None) } else { path };
        };
        let Some(count) = self.longest_between_snapshots().filter(|count| *count <= MOST_PADDING) else {
            return held(format!(
                "3.7 needs the members to run with a --snapshot-count of at most {MOST_PADDING}, given in plain \
                 digits. Set spec.version back, change that, and then upgrade"
            ));
        };
        // A restore begins a new log.
        let start = recorded.and_then(|index| u64::try_from(index).ok()).map_or(fastest, |index| index.min(fastest));
        self.status.upgrade_log_index = start.try_into().ok();
        let end = start.saturating_add(count).saturating_add(1);
        if slowest >= end { path } else { padding(target, (fastest < end).then(|| EtcdCall::PadLog(end - fastest))) }
    }

    /// It takes many passes, so repairs and scaling go first.
    pub(super) fn pad_log(&mut self, goal: &Goal) -> Option<Finding> {
        self.call(goal.version_call.clone().filter(|call| matches!(call, EtcdCall::PadLog(_)))?, None);
        goal.hold.clone()
    }

    fn is_about_to_be_strict(&self, target: &super::EtcdVersion) -> bool {
        let mut assigned = self.members().iter().filter_map(|member| self.settings(&member.settings));
        minor(target) == Some(FIRST_STRICT_MINOR)
            && assigned.all(|settings| minor(&settings.value.version) != minor(target))
            && self.voters().all(|voter| minor(&voter.version) == Some(FIRST_STRICT_MINOR - 1))
    }

    /// In raft entries, over the settings that members run and those that they are about to. `None` if one is unknown.
    fn longest_between_snapshots(&self) -> Option<u64> {
        let running = self.members().iter().filter_map(|member| Some(&self.pod(member)?.settings));
        let hashes = running.chain(self.members().iter().map(|member| &member.settings));
        let mut counts = hashes.filter_map(|hash| self.settings(hash)).map(|it| snapshot_count(&it.value));
        counts.try_fold(0, |longest: u64, count| Some(longest.max(count?)))
    }
}

fn padding(target: &super::EtcdVersion, call: Option<EtcdCall>) -> Path {
    let hold = Reason::PreparingVersionChange.because(format!(
        "The upgrade to {target} begins once the raft log has been moved on by --snapshot-count entries that change \
         nothing, since 3.7 cannot replay all that 3.5 wrote. {MEANWHILE}"
    ));
    Path { hold: Some(hold), call }
}
