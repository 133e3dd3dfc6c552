//! The parts of status that describe the members: who serves, their versions, their sizes and their credentials.

use std::time::Duration;

use quorate_core::api::{EtcdClusterStatus, EtcdVersion, RecoveryStatus, TlsStatus};

use crate::{
    names::CLIENT_PORT,
    resources::VolumeState,
    view::{ClusterView, Login, Member},
};

/// Numbers that move with traffic would otherwise cost an API write in every reconcile.
const SIZES_PERIOD: Duration = Duration::from_mins(1);

pub(super) fn report(view: &ClusterView, status: &mut EtcdClusterStatus) {
    let named =
        |ready| view.members().filter(|member| member.is_ready() == ready).map(|member| member.name.clone()).collect();
    (status.members.ready, status.members.unready) = (named(true), named(false));
    let count = |members: usize| i32::try_from(members).unwrap_or(i32::MAX);
    status.size = count(view.members().filter(|member| member.is_listed()).count());
    status.healthy = count(view.voters().filter(|voter| voter.healthy).count());
    status.selector = view.names.selector();
    (status.service_name, status.client_port) = (view.names.client_service(), Some(CLIENT_PORT.into()));
    let retired = view.observed.volumes.values().filter(|volume| volume.record.state == Some(VolumeState::Retired));
    status.retired_volumes = retired.map(|volume| volume.object.name.clone()).collect();

    let mut versions = view.voters().filter_map(version_of);
    if let Some(first) = versions.next().filter(|first| versions.all(|version| version == *first)) {
        status.current_version.clone_from(first);
    }
    status.target_version = version_being_rolled_out(view).cloned().unwrap_or_default();
    report_credentials(view, status);
    report_sizes(view, status);
}

pub(super) fn version_being_rolled_out<'a>(view: &'a ClusterView) -> Option<&'a EtcdVersion> {
    let target = &view.wanted.settings.value.version;
    view.voters().filter_map(version_of).any(|version| version != target).then_some(target)
}

/// As the spec spells it where the member runs as asked, and otherwise as the member reports it.
fn version_of(member: Member<'_>) -> Option<&EtcdVersion> {
    let asked = member.record.healthy_on.as_ref().and_then(|hash| member.cluster.settings(hash));
    Some(asked.map_or(&member.record.version, |settings| &settings.value.version)).filter(|version| !version.is_empty())
}

fn report_credentials(view: &ClusterView, status: &mut EtcdClusterStatus) {
    status.tls = view.keyring().map(|ring| TlsStatus {
        operator_secret: view.spec().secures_clients().then(|| view.names.keyring()),
        authority: ring.installed.clone(),
        certificates_expire: ring.expires,
        ca_expires: ring.authority_expires,
    });
    let credentials = &view.observed.credentials;
    let users = credentials.user_secrets.iter().filter(|(_, user)| user.is_wanted || user.secret.value().is_some());
    status.users = users.map(|(name, _)| name.clone()).collect();
    status.recovery =
        credentials.kit.value().map(|id| RecoveryStatus { secret: view.names.kit_secret(), id: id.clone() });
    match view.login() {
        Login::With(_) => status.auth_secret = view.observed.auth_secret.value().map(|_| view.names.auth_secret()),
        // Until restored data is served, this field is the record that authentication has to come back.
        Login::NotNeeded if !status.awaiting_admission => status.auth_secret = None,
        Login::NotNeeded | Login::Unknown => {}
    }
}

fn report_sizes(view: &ClusterView, status: &mut EtcdClusterStatus) {
    let is_due = status.measured_at.is_none_or(|time| view.since(time) >= SIZES_PERIOD);
    let mut changed = false;
    for (member, record) in view.members().zip(&mut status.members.details) {
        let size = member.answer().map(|answer| answer.db_size);
        if size.is_some() && size != record.db_size && (is_due || record.db_size.is_none()) {
            (record.db_size, changed) = (size, true);
        }
    }
    // Until clients can reach a restore's copy, it may be made again at its first revision.
    let is_copy = view.is_switching() && status.restore.as_ref().is_some_and(|restore| !restore.reachable);
    // The lowest, because a corrupt member's may be too high, and the others would then seem to have lost data.
    let lowest = view.answers().filter_map(|answer| Some(answer.quorum.as_ref().ok()?.revision)).min();
    let higher = lowest.filter(|revision| *revision > status.revision && !status.revision_dropped && !is_copy);
    if let Some(revision) = higher.filter(|_| is_due || changed || view.is_switching()) {
        (status.revision, changed) = (revision, true);
    }
    if changed {
        status.measured_at = Some(view.observed.now);
    }
}
