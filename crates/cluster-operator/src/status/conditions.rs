//! Every condition but `Ready`.

use quorate_core::{
    api::{Condition, ConditionStatus, EtcdVersion, least_volume_for, quota_for},
    reason::{Finding, Reason, condition::*},
};

use super::{members::version_being_rolled_out, spread};
use crate::view::{ClusterView, Member};

/// By type. `None` removes the condition.
pub(super) fn of(view: &ClusterView, unavailability: Option<&Finding>) -> Vec<(&'static str, Option<Condition>)> {
    let upgrading = upgrading(view);
    let mut conditions = vec![
        (SCALING, scaling(view)),
        (UPGRADING, upgrading.map(|finding| finding.condition(UPGRADING, true))),
        (SPEC_ACCEPTED, Some(spec_accepted(view.wanted.hold.as_ref()))),
        (DURABLE, Some(durable(view))),
        (PROTECTED, Some(protected(view))),
    ];
    // It stays as it was while members come and go.
    conditions.extend(spread::of(view).map(|condition| (SPREAD, Some(condition))));
    conditions.extend([
        (QUOTA_FITS, quota_fits(view)),
        (V2_KEYS, v2_keys(view)),
        (AVAILABLE, Some(available(view, unavailability))),
    ]);
    conditions
}

fn available(view: &ClusterView, unavailability: Option<&Finding>) -> Condition {
    match unavailability {
        None => Reason::Available.because("").condition(AVAILABLE, true),
        Some(finding) if view.observed.no_access.is_some() => finding.condition(AVAILABLE, ConditionStatus::Unknown),
        Some(finding) => finding.condition(AVAILABLE, false),
    }
}

fn upgrading(view: &ClusterView) -> Option<Finding> {
    let message = match view.status.upgrade.as_ref().filter(|upgrade| upgrade.plan.len() > 1) {
        Some(upgrade) => upgrade.plan.iter().map(EtcdVersion::as_str).collect::<Vec<_>>().join(", then "),
        None => version_being_rolled_out(view)?.to_string(),
    };
    Some(Reason::Upgrading.because(format!("upgrading to {message}")))
}

fn scaling(view: &ClusterView) -> Option<Condition> {
    let (voters, size) = (view.voters().count(), view.wanted.size);
    (voters != size && !view.status.awaiting_restore).then(|| {
        let reason = if voters < size { Reason::ScalingUp } else { Reason::ScalingDown };
        reason.because(format!("Current cluster size: {voters}, desired cluster size: {size}")).condition(SCALING, true)
    })
}

pub(super) fn spec_accepted(hold: Option<&Finding>) -> Condition {
    use Reason::{InvalidSpec, PreparingVersionChange, SecretProblem, VersionHeld, VolumeShrinkRefused};
    let about_the_spec = [InvalidSpec, SecretProblem, VersionHeld, PreparingVersionChange, VolumeShrinkRefused];
    match hold.filter(|hold| about_the_spec.contains(&hold.reason)) {
        Some(refusal) => refusal.condition(SPEC_ACCEPTED, false),
        None => Reason::Accepted.because("").condition(SPEC_ACCEPTED, true),
    }
}

fn durable(view: &ClusterView) -> Condition {
    let wants_volumes = view.wanted.claim.is_some();
    if view.members().all(Member::is_durable) && (wants_volumes || !view.status.awaiting_restore) {
        let caveat =
            if view.wanted.size < 3 { "With fewer than three members, any restart pauses the cluster." } else { "" };
        return Reason::OnVolumes.because(caveat).condition(DURABLE, true);
    }
    let remedy = if wants_volumes {
        "Each is replaced by one with a volume."
    } else {
        "Set `spec.ephemeral: false` to give them volumes."
    };
    let risk = "Members keep their data only as long as their pods. If most pods go at once, the data is lost.";
    Reason::NoVolumes.because(format!("{risk} {remedy}")).condition(DURABLE, false)
}

fn protected(view: &ClusterView) -> Condition {
    let (spec, has_auth, policy) = (view.spec(), view.has_auth(), view.observed.network_policy.value());
    let restricts_clients = policy.is_some_and(Option::is_some);
    let in_force = [
        (spec.requires_client_certificates(), "Clients need a certificate."),
        (has_auth, "Clients must log in."),
        (spec.secures_peers(), "Peers need a certificate."),
        (
            restricts_clients,
            "A NetworkPolicy admits clients only from this namespace, the operators and spec.allowFrom.",
        ),
        (policy.is_some(), "A NetworkPolicy admits only members as peers. It needs a network plugin that enforces it."),
    ];
    let in_force: Vec<_> = in_force.into_iter().filter_map(|(holds, sentence)| holds.then_some(sentence)).collect();
    let in_force = in_force.join(" ");
    let remedy = if view.wants_network_policy() {
        "The NetworkPolicy is not in place yet."
    } else {
        "Set `spec.allowFrom: []` to admit only this namespace and the operators, and list other clients there."
    };
    let finding = if !spec.requires_client_certificates() && !has_auth && !restricts_clients {
        Reason::OpenToAll.because(format!("Every pod of every namespace can read and write the data. {remedy}"))
    } else if !spec.secures_peers() && policy.is_none() {
        Reason::PeerPortOpen.because(format!("{in_force} But every pod can send members raft messages. {remedy}"))
    } else {
        Reason::Protected.because(in_force)
    };
    finding.condition(PROTECTED, finding.reason == Reason::Protected)
}

fn quota_fits(view: &ClusterView) -> Option<Condition> {
    // A volume may be smaller than the spec asks, because its class cannot expand it.
    let volume = view.active().filter_map(Member::usable_bytes).fold(view.wanted.claim.as_ref()?.bytes, u64::min);
    let finding = match view.wanted.settings.value.quota() {
        Some(quota) if least_volume_for(quota) <= volume => Reason::QuotaFits.because(""),
        Some(quota) => Reason::VolumeTooSmall.because(format!(
            "The volumes of {}Mi can fill before the quota of {}Mi protects them. Raise \
             spec.pod.persistentVolumeClaimSpec.resources.requests.storage to {}Mi.",
            volume >> 20,
            quota >> 20,
            least_volume_for(quota).div_ceil(1 << 20)
        )),
        None => Reason::VolumeTooSmall.because(format!(
            "Without a quota the volumes can fill. Set one of at most {}Mi.",
            quota_for(volume) >> 20
        )),
    };
    Some(finding.condition(QUOTA_FITS, finding.reason == Reason::QuotaFits))
}

fn v2_keys(view: &ClusterView) -> Option<Condition> {
    let message = "The members serve etcd's v2 API. Its keys are in no backup, and a restore drops them. Move its \
                   clients to the v3 API, then turn it off.";
    view.serves_v2().then(|| Reason::V2Unprotected.because(message).condition(V2_KEYS, true))
}
