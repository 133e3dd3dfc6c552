//! etcd 3.7 panics if it replays a raft entry in which 3.5 announced a member or a version. 3.6 panics on a request of
//! the v2 API, which 3.4 logs for each health check. Nothing tells whether a log has such entries.
//!
//! A member replays its log from its last snapshot on. No call tells when that was or asks for another, but one is
//! saved in every `--snapshot-count` entries. So before the upgrade, that many entries are added to the log.

use quorate_core::{api::EtcdVersion, reason::Reason};

use super::{
    cluster::{Cluster, Member},
    upgrade_path::{MEANWHILE, Path, VersionCall, held},
};
use crate::settings::flags::snapshot_count;

const FIRST_STRICT_MINOR: u64 = 6;
/// The entries stay on every member's volume until the snapshot, at some tens of bytes each.
const MOST_PADDING: u64 = 1_000_000;

/// Holds a path that is otherwise clear, and leads to 3.6 or later, until enough entries have been added.
pub(super) fn pad_before_upgrade(cluster: &mut Cluster, path: Path, target: &EtcdVersion) -> Path {
    if !is_about_to_be_strict(cluster, target) {
        cluster.status.upgrade_log_index = None;
        return path;
    }
    if path != Path::default() {
        return path;
    }
    let recorded = cluster.status.upgrade_log_index;
    let indexes: Vec<_> = cluster.voters().filter_map(|voter| Some(voter.answer()?.applied_index)).collect();
    let (Some(&slowest), Some(&fastest)) = (indexes.iter().min(), indexes.iter().max()) else {
        // A sole member that crashes may have run the new version unseen, but not since the padding began.
        return if recorded.is_some() { padding(target, None) } else { path };
    };
    let Some(count) = longest_between_snapshots(cluster).filter(|count| *count <= MOST_PADDING) else {
        return held(format!(
            "{target} needs the members to run with a --snapshot-count of at most {MOST_PADDING}, given in plain \
             digits. Set spec.version back, change that, and then upgrade"
        ));
    };
    // A restore begins a new log, whose index may be below the recorded one.
    let start = recorded.and_then(|index| u64::try_from(index).ok()).map_or(fastest, |index| index.min(fastest));
    cluster.status.upgrade_log_index = start.try_into().ok();
    let end = start.saturating_add(count).saturating_add(1);
    // A member that caught up by a snapshot reports its old index until the next entry.
    let left = end.saturating_sub(fastest).max(1);
    if slowest >= end { path } else { padding(target, Some(VersionCall::PadLog(left))) }
}

fn is_about_to_be_strict(cluster: &Cluster, target: &EtcdVersion) -> bool {
    let Some(minor) = target.minor().filter(|minor| *minor >= FIRST_STRICT_MINOR) else { return false };
    cluster.begun_settings().all(|settings| settings.value.version.minor() != Some(minor))
        && cluster.voters().all(|voter| voter.version.minor() == Some(minor - 1))
}

/// In raft entries, over the settings that members run and those that they are about to. `None` if one is unknown.
fn longest_between_snapshots(cluster: &Cluster) -> Option<u64> {
    let running = cluster.members().filter_map(|member| cluster.settings(&member.pod()?.settings));
    let mut all = running.chain(cluster.members().filter_map(Member::assigned_settings));
    all.try_fold(0, |longest: u64, settings| Some(longest.max(snapshot_count(&settings.value)?)))
}

fn padding(target: &EtcdVersion, call: Option<VersionCall>) -> Path {
    let hold = Reason::PreparingVersionChange.because(format!(
        "The upgrade to {target} begins once the raft log has been moved on by --snapshot-count entries that change \
         nothing, since it cannot replay all that older versions wrote. {MEANWHILE}"
    ));
    Path { hold: Some(hold), call }
}
