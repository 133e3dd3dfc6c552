//! What a change of version needs beside a rollout.

use quorate_core::reason::Reason;

use super::step::{Action, Call, Disruption, Step, call, hand_over, pause_warning};
use crate::view::{ClusterView, Intent, VersionCall};

/// Enables or cancels a downgrade.
pub(super) fn prepare(view: &ClusterView) -> Option<Step> {
    let needed = view.wanted.version_call.filter(|needed| !matches!(needed, VersionCall::PadLog(_)))?;
    let finding =
        view.wanted.hold.clone().unwrap_or(Reason::PreparingVersionChange.because("Cancelling the downgrade."));
    Some(Step::from(finding).doing(call(view, Call::Version(needed))))
}

/// It takes many reconciles, so repairs and scaling go first.
pub(super) fn pad_log(view: &ClusterView) -> Option<Step> {
    let needed = view.wanted.version_call.filter(|needed| matches!(needed, VersionCall::PadLog(_)))?;
    Some(Step::from(view.wanted.hold.clone()?).doing(call(view, Call::Version(needed))))
}

/// Before etcd 3.4 no member can join, so an adopted one without a volume gets a new image in the pod that it has.
///
/// A pod whose image cannot run loses its data, so another pod on the same node checks the image first.
pub(super) fn upgrade_in_place(view: &ClusterView) -> Option<Step> {
    let wanted = &view.wanted.settings;
    if view.has_learners() || view.wanted.frozen {
        return None;
    }
    let pods =
        view.active().filter(|member| !member.has_volume).filter_map(|member| Some((member, member.live_pod()?)));
    let outdated = pods.filter(|(_, pod)| pod.inherited.is_some() && pod.settings != wanted.hash);
    let (member, pod) = outdated.min_by_key(|(member, _)| (member.settings != wanted.hash, member.leads()))?;
    let (name, node, image) = (&member.name, pod.node.as_ref()?, &wanted.value.image);
    let progress = |message: String| Step::from(Reason::RollingOut.because(message));
    let check = view.observed.image_checks.get(name);
    let outcome = check
        .filter(|check| check.image == *image)
        .and_then(|check| Some((&check.object.name, check.outcome.as_ref()?)));
    Some(match (outcome, hand_over(member, |_| ())) {
        (None, _) => {
            let begin = check.is_none().then(|| Action::CheckImage { member: name.clone(), node: node.clone() });
            progress(format!("Trying the image {image} on node {node}, before {name} gets it.")).doing(begin)
        }
        (Some((check, Err(cause))), _) => Step::from(Reason::RolloutStuck.because(format!(
            "{name} would lose its data with the image {image}: {cause}. No member is touched. Its pod needs an \
             image with a shell, as etcd's own have up to 3.4.22. Correct or undo the edit, or delete the pod \
             {check} to try again."
        ))),
        _ if !member.others_serve() => progress(format!("{name} restarts once every member serves.")),
        (_, Some(moving)) => progress(format!("Moving raft leadership away from {name}.")).doing(Some(moving)),
        (_, None) => progress(format!("Restarting {name} in its pod with the image {image}.{}", pause_warning(view)))
            .recording(Intent::ChangeImage(name.clone()))
            .disrupting(Some(Disruption::ChangeImage(pod.object.clone()))),
    })
}
