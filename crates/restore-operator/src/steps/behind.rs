//! How many of the cluster's revisions are missing from the newest backup, or from a survivor's data.

use quorate_core::api::EtcdRestoreStatus;

use crate::view::RestoreView;

/// `None` for a chosen point, and for another cluster's data.
pub fn revisions(view: &RestoreView, staged: i64) -> Option<i64> {
    let replaced = view.own_switch()?.replaces?;
    let origin = view.status.source.as_ref().and_then(|source| source.cluster_id.clone());
    let is_own = view.restore.spec.from_member.is_some() || origin? == replaced.cluster_id.to_string();
    is_own.then(|| replaced.revision.saturating_sub(staged).max(0))
}

/// `None` if nothing is known to be missing.
pub fn describe(status: &EtcdRestoreStatus) -> Option<String> {
    let missing = status.revisions_behind.filter(|missing| *missing > 0)?;
    let lack = format!("it lacks at least {missing} revisions that the cluster had");
    Some(match status.source.as_ref().and_then(|source| source.latest) {
        Some(end) => format!("the backup ends with revision {} at {}, so {lack}", end.revision, end.time),
        None => format!("the member was behind, so {lack}"),
    })
}
