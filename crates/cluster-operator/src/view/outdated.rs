//! How a member differs from what is wanted, and which member tries new settings first.

use quorate_core::api::{MemberState, SettingsRecord};

use super::{
    checks::Check,
    cluster::{Cluster, Member},
    upgrade_path::is_below_floor_of,
    wanted::Wanted,
};
use crate::{observe::PodView, resources::RanAs, settings};

impl Wanted {
    /// Whether the member's record or its pod has other settings.
    pub fn needs_restart(&self, member: Member) -> bool {
        let hash = &self.settings.hash;
        // Quorum may rest on a member that was being promoted or removed when it was lost.
        let may_vote = member.state == MemberState::Promoting || member.is_voter();
        (member.is_active() || (member.cluster.quorum.is_none() && may_vote))
            && (member.settings != *hash || member.live_pod().is_some_and(|pod| pod.settings != *hash))
    }

    /// Whether no restart can make the member what is wanted, so that a new member must take its place.
    pub fn needs_replacement(&self, member: Member) -> bool {
        let (pod, wanted) = (member.pod(), &self.settings);
        // A restored member's pod would run its init containers again if its sandbox restarted.
        let cannot_last = member.has_deleted_claim() || pod.is_some_and(|pod| pod.seed.is_some());
        let has_other_identity = member.peer_url
            != settings::peer_url(&member.cluster.names, &member.name, &wanted.value)
            || self.has_wrong_user(member);
        // coreos/etcd-operator did not apply every edit, and adoption alone replaces nobody for that.
        let is_as_adopted = pod.is_some_and(|pod| pod.inherited.is_some() && pod.settings == wanted.hash);
        let is_outdated = self.has_wrong_storage(member)
            || (has_other_identity && !is_as_adopted)
            || (!member.has_volume && pod.is_some_and(|pod| pod.settings != wanted.hash));
        (cannot_last || (is_outdated && !self.is_frozen_for(member))) && member.cluster.has_learners()
    }

    /// Whether the member's storage is of another kind than the spec asks for.
    pub fn has_wrong_storage(&self, member: Member) -> bool {
        !self.claim_refused
            && match (&self.claim, member.volume()) {
                (Some(claim), Some(volume)) => {
                    let class = &claim.spec.storage_class_name;
                    volume.shape != claim.shape || (class.is_some() && *class != volume.class)
                }
                (claim, _) => claim.is_some() != member.has_volume,
            }
    }

    /// Whether the spec names another user than the one that the member's data belongs to.
    fn has_wrong_user(&self, member: Member) -> bool {
        let ran_as = member.volume().and_then(|volume| volume.record.ran_as);
        ran_as
            .zip(settings::named_user(&self.settings.value.pod))
            .is_some_and(|(ran_as, user)| ran_as != RanAs::User(user))
    }

    /// While the settings are frozen, only a change of CA restarts or replaces a healthy member.
    pub fn is_frozen_for(&self, member: Member) -> bool {
        let wanted = &self.settings.value;
        self.frozen && !member.pod().is_some_and(|pod| pod.trust != wanted.tls.trust && pod.version == wanted.version)
    }

    /// The member, other than `except`, that is trying the wanted settings while they have not worked yet.
    pub fn canary<'a>(&self, cluster: &'a Cluster, except: Option<&str>) -> Option<Member<'a>> {
        if cluster.checks.passes(Check::OneCanary, self.settings.proven && !self.settings.presumed) {
            return None;
        }
        let has_broken_voter = cluster.voters().filter_map(Member::live_pod).any(PodView::is_broken);
        cluster.members().find(|member| {
            let is_about_to_go =
                member.state == MemberState::Leaving || member.has_deleted_claim() || member.data_loss().is_some();
            // Without a volume it never gets another pod, so its record does not tell what it runs.
            let keeps_old_pod =
                member.started && !member.has_volume && member.pod().is_some_and(|pod| pod.settings != member.settings);
            let is_as_adopted = self.settings.presumed && member.pod().is_some_and(|pod| pod.inherited.is_some());
            // It would restart only after the broken voter's repair, which would wait for it.
            let is_deadlocked = has_broken_voter && member.healthy && self.settings_to_go_back_to(*member).is_none();
            let has_them = member.settings == self.settings.hash && Some(member.name.as_str()) != except;
            has_them && !is_about_to_go && !keeps_old_pod && !is_as_adopted && !is_deadlocked
        })
    }

    /// What a canary that has not restarted yet can be given again. Those of its pod may have been lost with the status.
    pub(super) fn settings_to_go_back_to<'a>(&self, canary: Member<'a>) -> Option<&'a SettingsRecord> {
        let other = canary.cluster.last_good_settings().filter(|good| good.proven && good.hash != self.settings.hash);
        let other = other.filter(|good| !is_below_floor_of(canary.cluster, &good.value.version));
        canary.cluster.settings(&canary.live_pod()?.settings).or(other)
    }

    /// The wanted settings, unless another member is still trying them.
    pub fn settings_for_learner<'a>(&'a self, cluster: &'a Cluster, learner: Option<&str>) -> &'a SettingsRecord {
        // A canary that has not restarted yet does so only after the learner has joined.
        let is_trying =
            |canary: Member| !canary.healthy || canary.pod().is_none_or(|pod| pod.settings == canary.settings);
        let last_good = cluster.last_good_settings().filter(|_| self.canary(cluster, learner).is_some_and(is_trying));
        last_good.unwrap_or(&self.settings)
    }

    /// Whether a member of an etcd before 3.4, without a volume, got the wanted image and did not come back.
    ///
    /// The same image would end the next member too, so this one stays, as the reason to stop.
    pub fn died_of_upgrade(&self, member: Member) -> bool {
        let (cluster, hash) = (member.cluster, &self.settings.hash);
        let has_next = || cluster.active().any(|other| !other.has_volume && other.settings != *hash);
        let is_trying = member.settings == *hash
            && member.healthy_on.as_ref().is_some_and(|before| before != hash)
            && (!self.settings.proven || has_next());
        is_trying && member.is_active() && !member.has_volume && !cluster.has_learners()
    }
}
