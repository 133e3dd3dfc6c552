//! What keeps members from having the storage that they need.

use quorate_core::{
    api::{Condition, MemberState, least_volume_for, quota_for},
    reason::{Finding, Reason, condition::QUOTA_FITS},
};

use super::{Planner, goal::Goal};
use crate::{observe::Binding, resources::VolumeState, settings::ClaimTemplate};

const SIZE_FIELD: &str = "spec.pod.persistentVolumeClaimSpec.resources.requests.storage";

impl Planner<'_> {
    /// Kubernetes fills in the default class, so a pending claim without one shows that there is none.
    pub(super) fn no_storage_class(&self) -> Option<Finding> {
        let volume = self.seen.volumes.values().find(|volume| {
            let is_new = volume.record.state == Some(VolumeState::Joining) && !volume.terminating;
            is_new && volume.binding == Binding::Pending && volume.class.is_none()
        })?;
        Some(Reason::NoStorageClass.because(format!(
            "The volume claim {} is not bound, and there is no default StorageClass. Name a class in \
             spec.pod.persistentVolumeClaimSpec.storageClassName, or set `spec.ephemeral: true` to run without volumes.",
            volume.object.name
        )))
    }

    pub(super) fn full_volume(&self) -> Option<Finding> {
        let active = self.members().iter().filter(|member| member.state == MemberState::Active);
        let full: Vec<_> = active.filter(|member| self.has_full_volume(member)).map(|member| &*member.name).collect();
        let message = || format!("etcd has exited on the full volume of {}. Raise {SIZE_FIELD}.", full.join(", "));
        (!full.is_empty()).then(|| Reason::VolumeFull.because(message()))
    }

    /// `None` without volumes.
    pub(super) fn quota_fit(&self, goal: &Goal) -> Option<Condition> {
        let volume = goal.claim.as_ref()?.bytes;
        let (advised, quota) = (quota_for(volume), goal.settings.value.quota());
        let finding = match quota {
            Some(quota) if least_volume_for(quota) <= volume => Reason::QuotaFits.because(""),
            Some(quota) => Reason::VolumeTooSmall.because(format!(
                "The volumes of {}Mi can fill before the quota of {}Mi protects them. Raise {SIZE_FIELD} to {}Mi.",
                volume >> 20,
                quota >> 20,
                least_volume_for(quota).div_ceil(1 << 20)
            )),
            None => Reason::VolumeTooSmall
                .because(format!("Without a quota the volumes can fill. Set one of at most {}Mi.", advised >> 20)),
        };
        Some(finding.condition(QUOTA_FITS, finding.reason == Reason::QuotaFits))
    }

    /// Why the ResourceQuotas would not admit this many further claims of this class.
    pub(super) fn lack_of_room(&self, claim: &ClaimTemplate, class: Option<&String>, count: u64) -> Option<String> {
        let Some(quotas) = &self.seen.claim_quotas else {
            return Some("Waiting until the namespace's ResourceQuotas can be read.".to_owned());
        };
        let mut applying = quotas.iter().filter(|quota| quota.class.is_none() || quota.class.as_ref() == class);
        let quota = applying
            .find(|quota| quota.left < count.saturating_mul(if quota.counts_bytes { claim.bytes } else { 1 }))?;
        Some(format!(
            "The ResourceQuota {} has no room for {count} more volume claims of {}Mi, which the restored members need \
             while the old claims are kept. Raise it.{}",
            quota.name,
            claim.bytes >> 20,
            retired_claims(&self.status.retired_volumes)
        ))
    }
}

/// A sentence to append where claims are refused.
pub fn retired_claims(names: &[String]) -> String {
    if names.is_empty() {
        return String::new();
    }
    format!(" These retired claims count against any quota, and hold earlier data: {}.", names.join(", "))
}
