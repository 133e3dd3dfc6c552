//! What the spec asks for, as far as it can be had.

use std::time::Duration;

use quorate_core::{
    api::{DEFAULT_VERSION, MemberState, MemberStatus, SettingsRecord, VolumeRetention, parse_duration},
    cron::Cron,
    reason::{Finding, Reason},
};

use super::{Check, Planner, version::Path};
use crate::{
    objects::EtcdCall,
    observe::VolumeView,
    resources::VolumeState,
    settings::{self, ClaimTemplate},
};

const DEFAULT_REPLACE_AFTER: Duration = Duration::from_mins(10);
const SIZES: std::ops::RangeInclusive<usize> = 1..=9;

pub(super) struct Goal {
    pub size: usize,
    /// The spec's settings or, while `frozen`, the last that worked.
    pub settings: SettingsRecord,
    /// No healthy member is restarted or replaced for the spec's sake. Repairs and scaling go on.
    pub frozen: bool,
    /// The part of the spec that is refused or has to wait.
    pub hold: Option<Finding>,
    /// What etcd must be told before members change version.
    pub version_call: Option<EtcdCall>,
    pub defragment_schedule: Option<Cron>,
    pub claim: Option<ClaimTemplate>,
    /// The claim spec is refused, so no member can be given storage.
    pub claim_refused: bool,
    pub replace_after: Duration,
    pub deletes_volumes: bool,
}

impl Planner<'_> {
    pub(super) fn goal(&mut self) -> Goal {
        let spec = &self.seen.cluster.spec;
        let recorded = self.last_good_settings().map(|settings| settings.value.version.clone());
        // The flags differ by version, and etcd does not start with one that it does not know.
        let is_unknown_image = spec.image.is_some() && spec.requested_version().or(recorded.clone()).is_none();
        let trust = self.trust();
        let wanted =
            self.settings_from_spec(&spec.requested_version().or(recorded).unwrap_or(DEFAULT_VERSION.into()), &trust);
        let size = usize::try_from(spec.size).ok().filter(|size| SIZES.contains(size));
        let replace_after = spec.replace_after.as_deref().map_or(Ok(DEFAULT_REPLACE_AFTER), parse_duration);
        let (claim, schedule) = (ClaimTemplate::from_spec(spec, &self.defaults()), self.defragment_schedule());
        let invalid = (size.is_none().then(|| format!("spec.size must be from 1 to 9, not {}", spec.size)))
            .or(replace_after.as_ref().err().map(|error| format!("spec.replaceAfter: {error}")))
            .or(is_unknown_image.then(|| "spec.version must say which etcd spec.image holds".to_owned()))
            .or(claim.as_ref().err().cloned())
            .or(self.lifetime().err())
            .or(schedule.as_ref().err().cloned())
            // Settings that status holds already have been shown to fit.
            .or_else(|| self.settings(&wanted.hash).is_none().then(|| settings::check_size(&wanted.value).err())?)
            .or_else(|| settings::validate(spec, &wanted.value).and_then(|()| self.tls_is_unchanged(&wanted)).err())
            .map(|message| Reason::InvalidSpec.because(format!("{message}.")))
            .or(self.seen.secret_problem.as_ref().map(|problem| Reason::SecretProblem.because(format!("{problem}."))));
        let path = match invalid {
            Some(invalid) => Path { hold: Some(invalid), call: None },
            None => self.version_path(&wanted.value.version),
        };
        let Path { hold, call } = self.shed_old_log(path, &wanted.value.version);
        let (frozen, wanted) = (hold.is_some(), self.within_reach(wanted));
        let settings = match self.last_good_settings() {
            Some(last_good) if frozen && last_good.value.tls.trust == trust => last_good.clone(),
            Some(last_good) if frozen => self.remember(settings::trusting(last_good.value.clone(), &trust)),
            _ if frozen => wanted,
            _ => self.remember(wanted),
        };
        let mut goal = Goal {
            size: size.unwrap_or_else(|| self.members().iter().filter(|it| it.state == MemberState::Active).count()),
            settings,
            frozen,
            hold,
            version_call: call,
            defragment_schedule: schedule.unwrap_or_default(),
            claim_refused: claim.is_err(),
            claim: claim.unwrap_or_default(),
            replace_after: replace_after.unwrap_or(DEFAULT_REPLACE_AFTER),
            deletes_volumes: spec.volume_retention == Some(VolumeRetention::Delete),
        };
        self.refuse_shrinking(&mut goal);
        goal
    }

    /// The newest settings that a member was last healthy with or, failing that, the newest.
    pub(super) fn last_good_settings(&self) -> Option<&SettingsRecord> {
        let all = &self.status.settings;
        let worked = |hash: &String| self.members().iter().any(|member| member.healthy_on.as_ref() == Some(hash));
        all.iter().rfind(|it| worked(&it.hash)).or_else(|| all.iter().rfind(|it| it.proven)).or(all.last())
    }

    fn remember(&mut self, mut wanted: SettingsRecord) -> SettingsRecord {
        wanted.proven = self.is_proven(&wanted.hash);
        if self.status.settings.last() != Some(&wanted) {
            self.status.settings.retain(|settings| settings.hash != wanted.hash);
            self.status.settings.push(wanted.clone());
        }
        wanted
    }

    pub(super) fn forget_unused_settings(&mut self, goal: &Goal) {
        let last_good = self.last_good_settings().map(|settings| settings.hash.clone());
        let is_restoring = self.is_restoring();
        let members = self.status.members.details.iter().flat_map(|it| it.healthy_on.iter().chain([&it.settings]));
        let seed = self.status.restore.iter().filter(|_| is_restoring).map(|restore| &restore.settings);
        let used = members.chain(seed).chain(&last_good).chain([&goal.settings.hash]);
        self.status.settings.retain(|settings| used.clone().any(|hash| *hash == settings.hash));
    }

    fn tls_is_unchanged(&self, wanted: &SettingsRecord) -> Result<(), String> {
        let is_on = |it: &SettingsRecord| (it.value.tls.peers, it.value.tls.clients);
        match self.last_good_settings() {
            Some(running) if is_on(running) != is_on(wanted) => {
                Err("spec.TLS: TLS cannot be turned on or off on an existing cluster".to_owned())
            }
            _ => Ok(()),
        }
    }

    /// A new member must be able to hold whatever the others can, so it gets the larger size too.
    fn refuse_shrinking(&self, goal: &mut Goal) {
        let volumes = self.members().iter().filter_map(|member| self.volume(member));
        let holds_data = |volume: &&VolumeView| volume.record.state == Some(VolumeState::Active);
        let largest = volumes.filter(holds_data).max_by_key(|volume| volume.requested_bytes);
        let (Some(claim), Some(largest)) = (&mut goal.claim, largest) else { return };
        if claim.bytes < largest.requested_bytes {
            claim.bytes = largest.requested_bytes;
            if self.seen.cluster.spec.requested_storage().is_none() {
                return;
            }
            goal.hold.get_or_insert(Reason::VolumeShrinkRefused.because(format!(
                "spec.pod.persistentVolumeClaimSpec.resources.requests.storage: volumes cannot shrink, and {} asks for \
                 {} bytes. Set it back.",
                largest.object.name, largest.requested_bytes
            )));
        }
    }

    /// Whether a member other than `except` is already trying the goal's settings, which have not worked yet.
    pub(super) fn other_canary(&self, goal: &Goal, except: &str) -> Option<&MemberStatus> {
        let is_canary = |member: &&MemberStatus| {
            let is_doomed =
                self.volume(member).is_some_and(|volume| volume.terminating) || self.data_loss(member).is_some();
            // Without a volume it never gets another pod, so its record says nothing of what it runs.
            let is_stuck = member.started
                && !member.has_volume
                && self.pod(member).is_some_and(|pod| pod.settings != member.settings);
            let can_tell = member.state != MemberState::Leaving && !is_doomed && !is_stuck;
            member.settings == goal.settings.hash && member.name != except && can_tell
        };
        self.members().iter().find(is_canary).filter(|_| !Check::OneCanary.passes(goal.settings.proven))
    }

    pub(super) fn settings_for_newcomer(&self, goal: &Goal, name: &str) -> String {
        // One that has yet to restart does so only after the newcomer has joined.
        let is_trying = |canary: &MemberStatus| {
            !canary.healthy || self.pod(canary).is_none_or(|pod| pod.settings == canary.settings)
        };
        let last_good = self.last_good_settings().filter(|_| self.other_canary(goal, name).is_some_and(is_trying));
        last_good.unwrap_or(&goal.settings).hash.clone()
    }

    pub(super) fn new_member(&mut self, goal: &Goal, settings: &str, purpose: &str) -> MemberStatus {
        let name = self.fresh_member_name(purpose);
        let record = self.settings(settings).unwrap_or(&goal.settings);
        MemberStatus {
            peer_url: settings::peer_url(&self.names, &name, &record.value),
            name,
            has_volume: goal.claim.is_some(),
            settings: record.hash.clone(),
            problem: "it has no pod".to_owned(),
            ..MemberStatus::default()
        }
    }

    /// Whether the member's storage is of another kind than the spec asks for.
    pub(super) fn has_wrong_storage(&self, member: &MemberStatus, goal: &Goal) -> bool {
        !goal.claim_refused
            && match (&goal.claim, self.volume(member)) {
                (Some(claim), Some(volume)) if member.has_volume => {
                    let class = &claim.spec.storage_class_name;
                    volume.shape != claim.shape || (class.is_some() && *class != volume.class)
                }
                (claim, _) => claim.is_some() != member.has_volume,
            }
    }

    /// Whether the member can reach the goal only by giving way to a new one.
    pub(super) fn needs_successor(&self, member: &MemberStatus, goal: &Goal) -> bool {
        let pod = self.pod(member);
        // A seeded pod would run its init containers again if its sandbox restarted.
        let is_doomed = self.volume(member).is_some_and(|it| it.terminating) || pod.is_some_and(|it| it.seed.is_some());
        let differs = member.peer_url != settings::peer_url(&self.names, &member.name, &goal.settings.value)
            || self.has_wrong_user(member, &goal.settings);
        // The old operator did not apply every edit, and adoption alone replaces nobody for that.
        let is_as_adopted = pod.is_some_and(|pod| pod.inherited.is_some() && pod.settings == goal.settings.hash);
        let is_outdated = self.has_wrong_storage(member, goal)
            || (differs && !is_as_adopted)
            || (!member.has_volume && pod.is_some_and(|pod| pod.settings != goal.settings.hash));
        self.has_learners() && (is_doomed || (is_outdated && !self.is_held_back(member, goal)))
    }

    /// A refused edit must not stop a change of CA, which has a deadline.
    pub(super) fn is_held_back(&self, member: &MemberStatus, goal: &Goal) -> bool {
        let wanted = &goal.settings.value;
        goal.frozen
            && !self.pod(member).is_some_and(|pod| pod.trust != wanted.tls.trust && pod.version == wanted.version)
    }
}
