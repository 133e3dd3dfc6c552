//! What the spec asks for, as far as it can be had.

use std::{ops::RangeInclusive, time::Duration};

use quorate_core::{
    api::{EtcdClusterSpec, EtcdVersion, JoinPhase, MemberStatus, SettingsRecord, VolumeRetention, parse_duration},
    reason::{Finding, Reason},
    schedule::Schedule,
};

use super::{
    cluster::{Cluster, Member},
    raft_log,
    upgrade_path::{self, Path, VersionCall},
    upgrade_plan,
};
use crate::{
    resources::VolumeState,
    settings::{self, ClaimTemplate, access},
    tls,
};

const DEFAULT_REPLACE_AFTER: Duration = Duration::from_mins(10);
const SIZES: RangeInclusive<usize> = 0..=9;
const LIFETIMES: RangeInclusive<Duration> = Duration::from_mins(1)..=Duration::from_hours(10 * 365 * 24);

#[derive(Clone)]
pub struct Wanted {
    pub size: usize,
    /// The spec's settings or, while `frozen`, the last that worked.
    pub settings: SettingsRecord,
    /// Whether the spec's settings are refused or have to wait. Repairs and scaling go on meanwhile.
    pub frozen: bool,
    /// The part of the spec that is refused or has to wait.
    pub hold: Option<Finding>,
    pub version_call: Option<VersionCall>,
    pub defragment_schedule: Option<Schedule>,
    /// `None` if members are to have no volumes, or `claim_refused`.
    pub claim: Option<ClaimTemplate>,
    /// Whether the claim spec is refused, so that no new member can be given storage.
    pub claim_refused: bool,
    pub replace_after: Duration,
    pub deletes_volumes: bool,
}

impl Wanted {
    /// Also adds the wanted settings to the cluster's records, so that members can refer to them.
    pub(super) fn resolve(cluster: &mut Cluster) -> Self {
        let spec = cluster.spec();
        let recorded = cluster.last_good_settings().map(|settings| settings.value.version.clone());
        let version = version_while_joined(cluster, &recorded).or(spec.requested_version()).or(recorded);
        // The flags differ by version, and etcd does not start with one that it does not know.
        let is_unknown_image = spec.has_own_image() && version.is_none();
        let version = upgrade_plan::next_version(cluster, version.unwrap_or_else(EtcdVersion::for_new_clusters));
        let asked = cluster.settings_from_spec(&version);
        let size = usize::try_from(spec.size).ok().filter(|size| SIZES.contains(size));
        let replace_after = spec.replace_after.as_deref().map_or(Ok(DEFAULT_REPLACE_AFTER), parse_duration);
        let claim = ClaimTemplate::from_spec(spec, &cluster.defaults()).and_then(|claim| match claim {
            None if cluster.is_joined() => {
                Err("spec.ephemeral: a joined source's quorum needs members with volumes".to_owned())
            }
            None if spec.size == 0 => {
                Err("spec.size: 0 needs members with volumes. Set `spec.ephemeral: false` first".to_owned())
            }
            claim => Ok(claim),
        });
        let schedule = defragment_schedule(spec);
        let invalid = (size.is_none().then(|| format!("spec.size must be from 0 to 9, not {}", spec.size)))
            .or(replace_after.as_ref().err().map(|error| format!("spec.replaceAfter: {error}")))
            .or(is_unknown_image.then(|| "spec.version must say which etcd spec.image holds".to_owned()))
            .or(claim.as_ref().err().cloned())
            .or(certificate_lifetime(spec).err())
            .or_else(|| check_others(cluster).err())
            .or(schedule.as_ref().err().cloned())
            .or_else(|| check_settings(cluster, &asked).err())
            .map(|message| Reason::InvalidSpec.because(format!("{message}.")));
        let secret_problem = cluster.observed.secret_problem.as_ref();
        let path = match invalid.or(secret_problem.map(|problem| Reason::SecretProblem.because(format!("{problem}."))))
        {
            Some(refusal) => Path { hold: Some(refusal), call: None },
            None => match too_early(cluster, &asked) {
                Some(wait) => Path { hold: Some(wait), call: None },
                None => upgrade_path::towards(cluster, &version),
            },
        };
        let path = raft_log::pad_before_upgrade(cluster, path, &version);
        let Path { hold, call } = upgrade_plan::wait_for_backup(cluster, path, &version);
        let mut wanted = Self {
            size: voters_to_have(cluster, size),
            settings: choose_settings(cluster, asked, hold.is_some()),
            frozen: hold.is_some(),
            hold,
            version_call: call,
            defragment_schedule: schedule.unwrap_or_default(),
            claim_refused: claim.is_err(),
            claim: claim.unwrap_or_default(),
            replace_after: replace_after.unwrap_or(DEFAULT_REPLACE_AFTER),
            deletes_volumes: spec.volume_retention == Some(VolumeRetention::Delete)
                && !cluster.observed.cluster.is_joined(),
        };
        wanted.keep_volume_size(cluster);
        wanted
    }

    /// Volumes cannot shrink, and a new member must be able to hold whatever all the others can.
    ///
    /// The smallest volume is the floor, so an expansion that failed for some or all of them can be taken back.
    fn keep_volume_size(&mut self, cluster: &Cluster) {
        let volumes = cluster.members().filter_map(Member::volume);
        let with_data = volumes.filter(|volume| volume.record.state == Some(VolumeState::Active));
        let sizes = with_data.filter_map(|volume| Some((volume.usable_bytes()?, &volume.object.name)));
        let Some((floor, name)) = sizes.min() else { return };
        let Some(claim) = self.claim.as_mut().filter(|claim| claim.bytes < floor) else { return };
        claim.bytes = floor;
        if cluster.spec().requested_storage().is_some() {
            self.hold.get_or_insert(Reason::VolumeShrinkRefused.because(format!(
                "spec.pod.persistentVolumeClaimSpec.resources.requests.storage: volumes cannot shrink, and {name} has \
                 {floor} bytes. Set it back."
            )));
        }
    }

    /// The record of a member that has yet to get its pod.
    pub fn new_member(&self, cluster: &Cluster, name: String, settings: &SettingsRecord) -> MemberStatus {
        MemberStatus {
            peer_url: settings::peer_url(&cluster.names, &name, &settings.value),
            name,
            has_volume: self.claim.is_some(),
            settings: settings.hash.clone(),
            problem: "it has no pod".to_owned(),
            ..MemberStatus::default()
        }
    }
}

fn voters_to_have(cluster: &Cluster, asked: Option<usize>) -> usize {
    match asked.filter(|size| *size > 0) {
        _ if cluster.is_going_back() || cluster.join_phase() == Some(JoinPhase::Left) => 0,
        // Of two voters, neither can be stopped and then removed.
        Some(size) if cluster.takes_over() => size.max(2),
        Some(size) => size,
        None => match cluster.status.hibernation.and_then(|record| record.size.try_into().ok()) {
            Some(size) => size,
            // One that is to be replaced must not count, or its successor would raise the number.
            None => cluster.active().filter(|member| !member.has_deleted_claim()).count().max(1),
        },
    }
}

/// Members join at the source's minor version, and keep it until the source is out. `None` if the spec decides.
fn version_while_joined(cluster: &Cluster, recorded: &Option<EtcdVersion>) -> Option<EtcdVersion> {
    let (spec, source) = (cluster.spec(), &cluster.status.join.as_ref().filter(|_| cluster.is_joined())?.version);
    let fits = |version: &EtcdVersion| version.minor() == source.minor();
    let is_given = spec.requested_version().as_ref().is_some_and(fits) || spec.has_own_image();
    (!is_given).then(|| recorded.clone().filter(fits).unwrap_or_else(|| source.clone()))
}

/// Settings that are valid, and not safe yet.
fn too_early(cluster: &Cluster, asked: &SettingsRecord) -> Option<Finding> {
    let source = cluster.status.join.as_ref().filter(|_| cluster.is_joined());
    if let Some(source) = source.filter(|source| source.version.minor() != asked.value.version.minor()) {
        return Some(Reason::VersionHeld.because(format!(
            "spec.image: members stay on the source's minor version, that of {}, until the source is out.",
            source.version
        )));
    }
    let is_mutual =
        cluster.last_good_settings().is_some_and(|running| running.proven && !running.value.tls.server_only);
    (asked.value.tls.server_only && is_mutual && !cluster.has_auth())
        .then(|| Reason::UpdatingAuth.because("Clients need a certificate until authentication is on."))
}

fn check_others(cluster: &Cluster) -> Result<(), String> {
    let (spec, defaults) = (cluster.spec(), cluster.defaults());
    if cluster.is_joined() && spec.join().is_none() {
        return Err("spec.bootstrap.join must stay while the source has members. Put it back".to_owned());
    }
    spec.recovery.iter().try_for_each(|recovery| tls::recipients::encryptor(&recovery.recipients).map(drop))?;
    access::client_service(spec, &defaults).map(drop)
}

/// `None` without `TLS.auto`.
pub fn certificate_lifetime(spec: &EtcdClusterSpec) -> Result<Option<Duration>, String> {
    let Some(auto) = spec.auto_tls() else { return Ok(None) };
    let lifetime = auto.lifetime.as_deref().map_or(Ok(tls::DEFAULT_LIFETIME), parse_duration).ok();
    let lifetime = lifetime.filter(|lifetime| LIFETIMES.contains(lifetime));
    lifetime.map(Some).ok_or_else(|| "spec.TLS.auto.lifetime must be from 1m to 87600h".to_owned())
}

fn defragment_schedule(spec: &EtcdClusterSpec) -> Result<Option<Schedule>, String> {
    let cron = spec.defragment.as_ref().map(|policy| Schedule::parse(&policy.schedule, policy.time_zone.as_deref()));
    cron.transpose().map_err(|error| format!("spec.defragment.{error}"))
}

fn check_settings(cluster: &Cluster, asked: &SettingsRecord) -> Result<(), String> {
    // Settings that are in status already have been shown to fit there.
    if cluster.settings(&asked.hash).is_none() {
        settings::check_size(&asked.value)?;
    }
    settings::validate(cluster.spec(), &asked.value)?;
    let tls = |settings: &SettingsRecord| (settings.value.tls.peers, settings.value.tls.clients);
    if cluster.last_good_settings().is_some_and(|running| tls(running) != tls(asked)) {
        return Err("spec.TLS: TLS cannot be turned on or off on an existing cluster".to_owned());
    }
    Ok(())
}

fn choose_settings(cluster: &mut Cluster, asked: SettingsRecord, frozen: bool) -> SettingsRecord {
    // Before etcd 3.4 no member can join, so those without volumes keep their pods, in which only the image can change.
    let keeps_pods = !cluster.has_learners() && cluster.active().any(|member| !member.has_volume);
    let trust = cluster.trust();
    let mut chosen = match cluster.last_good_settings() {
        Some(last_good) if frozen && last_good.value.tls.trust == trust => return last_good.clone(),
        // A refused edit must not stop a change of CA, which has a deadline.
        Some(last_good) if frozen => settings::trusting(last_good.value.clone(), &trust),
        None if frozen => return asked,
        Some(running) if keeps_pods => {
            let mut value = running.value.clone();
            (value.version, value.image) = (asked.value.version, asked.value.image);
            settings::trusting(value, &running.value.tls.trust)
        }
        _ => asked,
    };
    (chosen.proven, chosen.presumed) = (cluster.is_proven(&chosen.hash), cluster.is_presumed(&chosen.hash));
    if cluster.status.settings.last() != Some(&chosen) {
        cluster.status.settings.retain(|settings| settings.hash != chosen.hash);
        cluster.status.settings.push(chosen.clone());
    }
    chosen
}
