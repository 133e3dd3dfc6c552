//! The parts of status that only describe: conditions, counts, versions and figures.

use std::time::Duration;

use quorate_core::{
    api::{Condition, ConditionStatus, MemberState, MemberStatus},
    reason::{Finding, Reason, condition::*},
};

use super::{Planner, goal::Goal};
use crate::{names::CLIENT_PORT, observe::AlarmKind, resources::VolumeState};

/// Figures that move with traffic would otherwise cost an API write on every pass.
const FIGURES_PERIOD: Duration = Duration::from_mins(1);

impl Planner<'_> {
    fn set(&mut self, condition: Condition) {
        condition.set_in(&mut self.status.conditions, self.seen.now);
    }

    /// For the conditions that coreos/etcd-operator showed only while they held.
    fn set_while(&mut self, type_: &str, holds: Option<(&str, String)>) {
        match holds {
            Some((reason, message)) => self.set(Condition::new(type_, true, reason, message)),
            None => self.status.conditions.retain(|condition| condition.type_ != type_),
        }
    }

    /// For a cluster that has no members of ours.
    pub(super) fn report_held(&mut self, held: &Finding) {
        let seed_settings = self.status.restore.as_ref().map(|restore| &restore.settings);
        self.status.settings.retain(|settings| Some(&settings.hash) == seed_settings);
        self.status.survivor = None;
        self.status.observed_generation = self.seen.cluster.metadata.generation;
        self.status.control_paused = self.seen.cluster.spec.paused;
        let may_be_running = !self.seen.pods.is_empty();
        self.set(held.condition(AVAILABLE, if may_be_running { ConditionStatus::Unknown } else { false.into() }));
        self.report_spec(Some(held));
    }

    pub(super) fn report(&mut self, goal: &Goal) {
        self.forget_unused_settings(goal);
        self.report_members();
        self.report_certificates();
        self.report_auth();
        self.report_progress(goal);
        self.report_figures();
        self.report_spec(goal.hold.as_ref());
        self.set(self.durability(goal));
        self.set(self.protection());
        if let Some(spread) = self.spread(goal) {
            self.set(spread);
        }
        match self.quota_fit(goal) {
            Some(fit) => self.set(fit),
            None => self.status.conditions.retain(|condition| condition.type_ != QUOTA_FITS),
        }
        let v2_keys = "The members serve etcd's v2 API. Its keys are in no backup, and a restore drops them. Move its \
                       clients to the v3 API, then turn it off.";
        self.set_while(V2_KEYS, self.serves_v2().then(|| (Reason::V2Unprotected.name(), v2_keys.to_owned())));
        let unavailability = self.unavailability();
        self.set(match &unavailability {
            None => Condition::new(AVAILABLE, true, "Cluster available", ""),
            Some(finding) if self.seen.no_access.is_some() => finding.condition(AVAILABLE, ConditionStatus::Unknown),
            Some(finding) => finding.condition(AVAILABLE, false),
        });
        let failure = unavailability
            .filter(|it| matches!(it.reason, Reason::DataLost | Reason::RevisionDropped | Reason::CopiedVolumes));
        self.status.awaiting_admission &= self.status.members.ready.is_empty();
        let is_creating = self.status.bootstrap_token.is_some() || self.status.awaiting_restore;
        let phase = if is_creating { "Creating" } else { "Running" };
        self.status.phase = if failure.is_some() { "Failed" } else { phase }.to_owned();
        self.status.reason = failure.map(|finding| finding.message).unwrap_or_default();
        self.status.observed_generation = self.seen.cluster.metadata.generation;
        self.status.control_paused = self.seen.cluster.spec.paused;
    }

    /// Why a client of the Service could not commit a write now.
    pub(super) fn unavailability(&self) -> Option<Finding> {
        if let Some(finding) = self.copied_volumes().or(self.seen.no_access.clone()) {
            return Some(finding);
        }
        let alarms = [(AlarmKind::Corrupt, "CORRUPT"), (AlarmKind::NoSpace, "NOSPACE")];
        if let Some((_, alarm)) = alarms.into_iter().find(|(kind, _)| self.has_alarm(*kind)) {
            return Some(Reason::Alarm.because(format!("etcd refuses writes while this alarm is raised: {alarm}.")));
        }
        if let Some(dropped) = self.revision_dropped() {
            return Some(dropped);
        }
        if self.members().iter().any(|member| self.is_ready(member)) {
            let name = self.names.client_service();
            let lack =
                || Reason::NoClientService.because(format!("The Service {name} is missing, or is not this cluster's."));
            return self.seen.client_service.value().is_none().then(lack);
        }
        Some(match self.quorum {
            _ if self.is_switching() => Reason::Restoring.because("The restored member does not serve yet."),
            None => self.without_quorum(),
            Some(_) if self.status.awaiting_admission => {
                Reason::Bootstrapping.because("Admitting the first members to the Service.")
            }
            Some(_) => Reason::NoMemberServing.because("The cluster has quorum, but no member's pod is ready yet."),
        })
    }

    fn is_ready(&self, member: &MemberStatus) -> bool {
        member.healthy && self.is_voter(member) && self.pod(member).is_some_and(|pod| pod.ready && pod.gate_open)
    }

    fn report_spec(&mut self, hold: Option<&Finding>) {
        use Reason::{InvalidSpec, PreparingVersionChange, SecretProblem, VersionHeld, VolumeShrinkRefused};
        let is_about_spec = |hold: &&Finding| {
            matches!(
                hold.reason,
                InvalidSpec | SecretProblem | VersionHeld | PreparingVersionChange | VolumeShrinkRefused
            )
        };
        self.set(match hold.filter(is_about_spec) {
            Some(refusal) => refusal.condition(SPEC_ACCEPTED, false),
            None => Reason::Accepted.because("").condition(SPEC_ACCEPTED, true),
        });
    }

    fn durability(&self, goal: &Goal) -> Condition {
        let will_be = !self.status.awaiting_restore || goal.claim.is_some();
        if will_be && self.members().iter().all(|member| self.is_durable(member)) {
            let small = "With fewer than three members, any restart pauses the cluster.";
            Reason::OnVolumes.because(if self.seen.cluster.spec.size < 3 { small } else { "" }).condition(DURABLE, true)
        } else {
            let remedy = match goal.claim {
                Some(_) => "Each is replaced by one with a volume.",
                None => "Set `spec.ephemeral: false` to give them volumes.",
            };
            let message = format!(
                "Members keep their data only as long as their pods. If most pods go at once, the data is lost. {remedy}"
            );
            Reason::NoVolumes.because(message).condition(DURABLE, false)
        }
    }

    fn report_members(&mut self) {
        let (ready, unready): (Vec<_>, Vec<_>) = self.members().iter().partition(|member| self.is_ready(member));
        let names = |members: Vec<&MemberStatus>| members.into_iter().map(|member| member.name.clone()).collect();
        (self.status.members.ready, self.status.members.unready) = (names(ready), names(unready));
        let listed = self.members().iter().filter(|it| it.id.is_some() || it.state == MemberState::Active).count();
        self.status.size = i32::try_from(listed).unwrap_or(i32::MAX);
        self.status.healthy = i32::try_from(self.voters().filter(|voter| voter.healthy).count()).unwrap_or(i32::MAX);
        self.status.selector = self.names.selector();
        self.status.service_name = self.names.client_service();
        self.status.client_port = Some(CLIENT_PORT.into());
        let retired = self.seen.volumes.values().filter(|volume| volume.record.state == Some(VolumeState::Retired));
        self.status.retired_volumes = retired.map(|volume| volume.object.name.clone()).collect();
    }

    fn report_progress(&mut self, goal: &Goal) {
        let (voters, size) = (self.voters().count(), goal.size);
        let direction = if voters < size { "Scaling up" } else { "Scaling down" };
        let sizes = format!("Current cluster size: {voters}, desired cluster size: {size}");
        self.set_while(SCALING, (voters != size && !self.status.awaiting_restore).then_some((direction, sizes)));

        let versions: Vec<_> = self.voters().filter_map(|voter| self.version_of(voter)).collect();
        if let Some(first) = versions.first().filter(|first| versions.iter().all(|version| version == *first)) {
            self.status.current_version.clone_from(first);
        }
        let target = &goal.settings.value.version;
        let is_changing = versions.iter().any(|version| version != target);
        self.status.target_version = if is_changing { target.clone() } else { Default::default() };
        self.set_while(UPGRADING, is_changing.then(|| ("Cluster upgrading", format!("upgrading to {target}"))));
    }

    /// The spec's spelling of the version where the member runs as asked, and otherwise its own word.
    fn version_of(&self, member: &MemberStatus) -> Option<super::EtcdVersion> {
        let asked = member.healthy_on.as_ref().and_then(|hash| self.settings(hash)).map(|it| it.value.version.clone());
        asked.or(Some(member.version.clone())).filter(|version| !version.is_empty())
    }

    fn report_figures(&mut self) {
        let is_due = self.status.figures_time.is_none_or(|time| self.since(time) >= FIGURES_PERIOD);
        let revision = {
            // The lowest, because a corrupt member's may be too high, and the others would then seem to have lost data.
            let answers = self.members().iter().filter_map(|member| self.answer(member)?.quorum.as_ref().ok());
            // Until clients can reach a restore's copy, it may be made again at its first revision.
            let is_copy = self.is_switching() && self.status.restore.as_ref().is_some_and(|restore| !restore.reachable);
            let is_final = !self.status.revision_dropped && !is_copy;
            let lowest = answers.map(|quorum| quorum.revision).min().filter(|_| is_final);
            lowest.unwrap_or_default().max(self.status.revision)
        };
        let sizes: Vec<_> = self.members().iter().map(|member| self.answer(member).map(|it| it.db_size)).collect();
        let mut changed = false;
        for (member, size) in self.status.members.details.iter_mut().zip(sizes) {
            if size.is_some() && size != member.db_size && (is_due || member.db_size.is_none()) {
                (member.db_size, changed) = (size, true);
            }
        }
        if revision != self.status.revision && (is_due || changed || self.is_switching()) {
            (self.status.revision, changed) = (revision, true);
        }
        if changed {
            self.status.figures_time = Some(self.seen.now);
        }
    }
}
