//! The measures against NOSPACE that disrupt no member, and so need not wait for any step.

use super::write::{EtcdCall, Write};
use crate::{observe::AlarmKind, view::ClusterView};

pub(super) fn clear_no_space(view: &ClusterView, writes: &mut Vec<Write>) {
    let mut alarms = view.answers().flat_map(|answer| &answer.alarms);
    let (Some(alarm), Some(quorum)) = (alarms.find(|alarm| alarm.kind == AlarmKind::NoSpace), view.quorum) else {
        return;
    };
    let has_sound_data = !view.status.revision_dropped && !view.has_alarm(AlarmKind::Corrupt) && !view.is_switching();
    if !has_sound_data || !view.majority_is_healthy() || !view.has_learners() || view.is_joined() {
        return;
    }
    let call = if view.voters().all(|voter| !voter.healthy || !voter.fills_its_quota()) {
        Some(EtcdCall::Disarm(*alarm))
    } else {
        quorum.has_history.then_some(EtcdCall::Compact(quorum.revision))
    };
    writes.extend(view.member_to_call(None).zip(call).map(|(via, call)| Write::Etcd { via, call }));
}
