//! An adopted cluster on an etcd before 3.4. It has no learners, so no member can join it, and one without a volume
//! can change its version only in the pod that it has.

use quorate_core::{
    api::{MemberRole, MemberState, MemberStatus, SettingsRecord},
    reason::{Finding, Reason},
};

use super::{Planner, goal::Goal};
use crate::{objects::Write, settings};

impl Planner<'_> {
    fn old_members(&self) -> impl Iterator<Item = &MemberStatus> {
        self.members()
            .iter()
            .filter(|member| super::predates_learners(&member.version) && member.state != MemberState::Leaving)
    }

    pub(super) fn has_learners(&self) -> bool {
        self.old_members().next().is_none()
    }

    pub(super) fn upgrade_needed(&self) -> Option<Finding> {
        let version = &self.old_members().next()?.version;
        Some(Reason::UpgradeNeeded.because(format!(
            "The members run etcd {version}, which has no learners, so none can be added or replaced. Raise \
             spec.version to 3.4, one minor version at a time: see docs/migration.md."
        )))
    }

    /// All that can be had of `wanted`. Only the image of a pod can change.
    pub(super) fn within_reach(&self, wanted: SettingsRecord) -> SettingsRecord {
        let is_bound_to_pods = !self.has_learners() && self.members().iter().any(|it| self.is_bound_to_pod(it));
        let Some(running) = self.last_good_settings().filter(|_| is_bound_to_pods) else { return wanted };
        let mut value = running.value.clone();
        (value.version, value.image) = (wanted.value.version, wanted.value.image);
        settings::trusting(value, &running.value.tls.trust)
    }

    fn is_bound_to_pod(&self, member: &MemberStatus) -> bool {
        member.state == MemberState::Active && !member.has_volume
    }

    /// The step that ended this member would end the next one too, so it stays as the reason to stop.
    pub(super) fn died_of_upgrade(&self, member: &MemberStatus, goal: &Goal) -> bool {
        let hash = &goal.settings.hash;
        let is_next = |other: &MemberStatus| self.is_bound_to_pod(other) && other.settings != *hash;
        let is_trying = member.settings == *hash
            && member.healthy_on.as_ref().is_some_and(|before| before != hash)
            && (!goal.settings.proven || self.members().iter().any(is_next));
        is_trying && self.is_bound_to_pod(member) && !self.has_learners()
    }

    /// Runs with every member healthy.
    pub(super) fn upgrade_in_place(&mut self, goal: &Goal) -> Option<Finding> {
        let Goal { settings, .. } = goal;
        let behind =
            self.members().iter().filter(|it| self.is_bound_to_pod(it) && !self.has_learners() && !goal.frozen);
        let behind = behind.filter_map(|member| Some((member, self.live_pod(member)?)));
        let (member, pod) = (behind.filter(|(_, pod)| pod.inherited.is_some() && pod.settings != settings.hash))
            .min_by_key(|(member, _)| (member.settings != settings.hash, member.role == Some(MemberRole::Leader)))?;
        let (member, node, image) = (member.clone(), pod.node.clone()?, &settings.value.image);
        let name = &member.name;
        let progress = |message: String| Some(Reason::RollingOut.because(message));
        let trial = self.seen.image_checks.get(name);
        match trial.filter(|trial| trial.image == *image).and_then(|it| Some((&it.object.name, it.outcome.as_ref()?))) {
            None => {
                if trial.is_none() {
                    let settings = Box::new(settings.value.clone());
                    self.writes.push(Write::CreateImageCheck { member: name.clone(), node: node.clone(), settings });
                }
                return progress(format!("Trying the image {image} on node {node}, before {name} gets it."));
            }
            Some((trial, Err(cause))) => {
                return Some(Reason::RolloutStuck.because(format!(
                    "{name} would lose its data with the image {image}: {cause}. No member is touched. Its pod needs an \
                     image with a shell, as etcd's own have up to 3.4.22. Correct or undo the edit, or delete the pod \
                     {trial} to try again."
                )));
            }
            Some((_, Ok(()))) => {}
        }
        if !self.others_are_healthy(&member) {
            return progress(format!("{name} restarts once every member serves."));
        }
        if self.hand_over_leadership(&member, None) {
            return progress(format!("Moving raft leadership away from {name}."));
        }
        self.member_mut(name)?.settings.clone_from(&settings.hash);
        let settings = Box::new(settings.clone());
        self.writes.push(Write::SetPodSettings { pod: pod.object.clone(), settings, changes_image: true });
        progress(format!("Restarting {name} in its pod with the image {image}.{}", self.pause_warning()))
    }

    /// A trial stays until its member runs the image, because that keeps the kubelet from removing the image.
    pub(super) fn clear_trials(&mut self, goal: &Goal) {
        for (name, trial) in &self.seen.image_checks {
            let is_waiting =
                |it: &MemberStatus| it.name == *name && it.healthy_on.as_ref() != Some(&goal.settings.hash);
            if trial.image != goal.settings.value.image || self.has_learners() || !self.members().iter().any(is_waiting)
            {
                self.writes.push(Write::DeleteImageCheck(trial.object.clone()));
            }
        }
    }
}
