//! Stops the members for `size: 0`, and lets them start again in peace.

use quorate_core::reason::Reason;

use super::step::{Disruption, Step};
use crate::view::{ClusterView, Member};

pub(super) fn stop_or_wake(view: &ClusterView) -> Option<Step> {
    let running = view.members().find(|member| member.pod().is_some()).filter(|_| view.is_stopped());
    let Some(running) = running else { return view.status.is_hibernated().then(|| view.no_majority().into()) };
    let may_stop = view.members().filter(|member| member.data_outlives_pod() || !member.started);
    let pods: Vec<_> = may_stop.filter_map(Member::live_pod).map(|pod| pod.object.clone()).collect();
    let message = match running.live_pod() {
        Some(_) if pods.is_empty() => format!("{} runs on, because its volume claim has been deleted.", running.name),
        _ => "Stopping the members.".to_owned(),
    };
    Some(
        Step::from(Reason::Hibernating.because(message))
            .disrupting((!pods.is_empty()).then_some(Disruption::Hibernate(pods))),
    )
}
