//! etcd 3.7 panics if it replays a raft entry in which 3.5 announced a member or a version.
//!
//! A member replays its log from its last snapshot on. Nothing tells when that was or asks for another, but one is
//! saved in every `--snapshot-count` entries. So before the upgrade the log is moved on by that many.

use super::{
    Planner,
    version::{MEANWHILE, Path, minor},
};
use crate::{reason::Reason, resources::flags::snapshot_count, write::EtcdCall};

const FIRST_STRICT_MINOR: u64 = 7;

impl Planner<'_> {
    /// Holds a path that is otherwise clear, and leads to 3.7, until the log has moved on.
    pub(super) fn shed_old_log(&mut self, path: Path, target: &str) -> Path {
        let recorded = self.status.upgrade_log_index.take();
        let assigned = self.members().iter().filter_map(|member| self.settings(&member.settings));
        let is_before = |version: &str| minor(version) == Some(FIRST_STRICT_MINOR - 1);
        let is_due = minor(target) == Some(FIRST_STRICT_MINOR)
            && assigned.clone().all(|settings| minor(&settings.value.version) != minor(target))
            && self.voters().all(|voter| is_before(&voter.version));
        let Some(count) = assigned.map(|settings| snapshot_count(&settings.value)).max().filter(|_| is_due) else {
            return path;
        };
        let indexes: Vec<_> = self.voters().filter_map(|voter| Some(self.answer(voter)?.applied_index)).collect();
        let range = indexes.iter().min().zip(indexes.iter().max());
        let Some((&slowest, &fastest)) = range.filter(|_| path == Path::default()) else {
            self.status.upgrade_log_index = recorded;
            return path;
        };
        // A restore begins a new log.
        let start = recorded.and_then(|index| u64::try_from(index).ok()).map_or(fastest, |index| index.min(fastest));
        self.status.upgrade_log_index = start.try_into().ok();
        let end = start.saturating_add(count).saturating_add(1);
        if slowest >= end {
            return path;
        }
        let hold = Reason::PreparingVersionChange.because(format!(
            "The upgrade to {target} begins once the raft log has been moved on by {count} entries that change \
             nothing, since 3.7 cannot replay all that 3.5 wrote. {MEANWHILE}"
        ));
        Path { hold: Some(hold), call: (fastest < end).then(|| EtcdCall::PadLog(end - fastest)) }
    }
}
