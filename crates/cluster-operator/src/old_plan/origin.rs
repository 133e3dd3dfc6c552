//! Where the members of a cluster without records come from: its volumes, its pods, or, only if there are none, a
//! bootstrap or a first restore.

use std::collections::BTreeSet;

use quorate_core::{
    api::{ClusterDefaults, DEFAULT_VERSION, MemberStatus, SettingsRecord},
    reason::{Finding, Reason},
};

use super::{Check, Planner, goal::Goal, paused, version};
use crate::{
    names::{label, seed_pod},
    observe::{Owner, PodView, VolumeView},
    resources::VolumeState,
};

impl Planner<'_> {
    pub(super) fn begin(&mut self) -> Result<(), Finding> {
        let seen = self.seen;
        self.recognise_inheritance()?;
        let awaits =
            (seen.cluster.spec.bootstraps_from_restore() && Check::AwaitRestore.is_on()) || self.status.adopted;
        let is_new = self.has_no_data(awaits) && !self.status.adopted;
        self.status.defaults =
            Some(if is_new { ClusterDefaults::for_new(&seen.cluster.spec) } else { self.found_defaults() });
        if seen.cluster.spec.paused {
            return Err(paused());
        }
        let is_live = |name: &String| seen.pods.get(name).is_some_and(|pod| pod.terminating_since.is_none());
        let is_held = |claim: &String| is_live(claim) || is_live(&seed_pod(claim));
        let is_going = |volume: &&VolumeView| {
            volume.owner == Owner::Predecessor
                || (volume.terminating && !is_held(&volume.object.name) && !self.is_spare_seed(volume))
        };
        let pods = seen.pods.values().filter(|pod| pod.owner == Owner::Predecessor).map(|pod| &pod.object);
        if let Some(leftover) = pods.chain(seen.volumes.values().filter(is_going).map(|volume| &volume.object)).next() {
            return Err(Reason::WaitingForCleanup.because(format!(
                "Waiting until the pod or volume claim {} of an earlier EtcdCluster of this name is gone.",
                leftover.name
            )));
        }
        let goal = self.goal();
        // What an inherited cluster runs may be older than anything that we would start.
        if let Some(refusal) = goal.hold.clone().filter(|it| !(self.status.adopted && it.reason == Reason::VersionHeld))
        {
            return Err(refusal);
        }
        // Before any member, whose settings name the CAs.
        if let Some(preparing) = self.keep_certificates().filter(|_| self.seen.keyring.value().is_none()) {
            return Err(preparing);
        }
        self.writes.clear();
        self.adopt()?;
        self.status.awaiting_admission = true;
        if !Check::NothingBeforeBootstrap.passes(self.has_no_data(awaits)) {
            self.take_back()?;
            // A seed's settings are gone from status. If the offer stands, it is taken again.
            self.status.restore = None;
        } else if !awaits {
            self.bootstrap(&goal);
        }
        self.status.awaiting_restore = self.members().is_empty();
        Ok(())
    }

    /// Retired volumes keep a cluster from starting empty, but not from waiting for a restore.
    fn has_no_data(&self, awaits: bool) -> bool {
        let is_seed = |pod: &PodView| self.expects_seeds() && pod.seed.is_some() && !pod.labelled;
        let is_retired = |volume: &VolumeView| awaits && volume.record.state == Some(VolumeState::Retired);
        self.seen.pods.values().all(is_seed)
            && self.seen.volumes.values().all(|volume| self.is_spare_seed(volume) || is_retired(volume))
    }

    fn expects_seeds(&self) -> bool {
        self.status.awaiting_restore || self.seen.cluster.spec.bootstraps_from_restore()
    }

    /// A copy of a donor that no client has reached: that takes a volume marked active.
    fn is_spare_seed(&self, volume: &VolumeView) -> bool {
        self.expects_seeds() && volume.is_seed && volume.record.state == Some(VolumeState::Joining)
    }

    fn bootstrap(&mut self, goal: &Goal) {
        self.status.bootstrap_token = Some(self.fresh_word("bootstrap token", 24));
        for index in 0..goal.size {
            let founder = self.new_member(goal, &goal.settings.hash, &format!("first member {index}"));
            self.status.members.details.push(founder);
        }
    }

    /// Presumes that every volume and pod in use is a voter's. etcd's member list then corrects that.
    fn take_back(&mut self) -> Result<(), Finding> {
        let volumes = self.volumes_in_use()?;
        let from_volumes = volumes.iter().map(member_on);
        let from_pods = self.seen.pods.values().filter(|pod| pod.labelled && !pod.has_volume).map(|pod| MemberStatus {
            name: pod.object.name.clone(),
            peer_url: pod.peer_url.clone(),
            version: pod.version.clone(),
            started: true,
            ..MemberStatus::default()
        });
        let mut members: Vec<_> = from_volumes.chain(from_pods).collect();
        members.extend(self.vanished_members(&members));
        if !members.iter().any(|member| member.started) {
            return Err(self.ambiguous("none of them is marked active"));
        }
        let mut known = Vec::new();
        let others_version = members.iter().map(|member| member.version.clone()).max().unwrap_or_default();
        for member in &mut members {
            let found = [&member.version, &others_version].into_iter().find(|version| !version.is_empty());
            let settings = self.settings_for_found(member, found)?;
            member.settings = settings.hash.clone();
            if !known.contains(&settings) {
                known.push(settings);
            }
        }
        self.status.settings = known;
        self.status.members.details = members;
        self.status.cluster_id = volumes.iter().find_map(|volume| volume.record.cluster_id);
        let applied = volumes.iter().map(|volume| &volume.record.applied_restores).max_by_key(|applied| applied.len());
        self.status.applied_restores = applied.cloned().unwrap_or_default();
        Ok(())
    }

    /// Claims may be labelled, or be put back from a backup, one by one, and quorum may need the later ones.
    pub(super) fn take_back_latecomers(&mut self) {
        let Some(cluster_id) = self.status.cluster_id else { return };
        let settings = self.last_good_settings().map(|settings| settings.hash.clone()).unwrap_or_default();
        let is_late = |volume: &&VolumeView| {
            let is_active = volume.record.state == Some(VolumeState::Active) && !volume.terminating;
            is_active && volume.record.cluster_id == Some(cluster_id) && self.is_stray(&volume.object.name)
        };
        for volume in self.seen.volumes.values().filter(is_late).collect::<Vec<_>>() {
            self.status.members.details.push(MemberStatus { settings: settings.clone(), ..member_on(volume) });
        }
    }

    fn volumes_in_use(&self) -> Result<Vec<VolumeView>, Finding> {
        let all = self.seen.volumes.values();
        let is_active = |volume: &VolumeView| volume.record.state == Some(VolumeState::Active);
        let ids: BTreeSet<_> = all.clone().filter(|it| is_active(it)).map(|it| it.record.cluster_id).collect();
        if ids.len() > 1 {
            return Err(self.ambiguous("the active ones belong to more than one etcd cluster"));
        }
        // A learner may have been promoted, or a first member have started, before its volume was marked.
        let is_joining = |volume: &VolumeView| {
            let of_this_cluster =
                volume.record.cluster_id.is_none() || ids.iter().all(|id| *id == volume.record.cluster_id);
            volume.record.state == Some(VolumeState::Joining) && !volume.is_seed && of_this_cluster
        };
        Ok(all.filter(|volume| is_active(volume) || is_joining(volume)).cloned().collect())
    }

    /// The spec's settings, but at the version that wrote the data. Any change of version then takes the usual path.
    pub(super) fn settings_for_found(
        &self,
        member: &MemberStatus,
        found: Option<&super::EtcdVersion>,
    ) -> Result<SettingsRecord, Finding> {
        let spec = &self.seen.cluster.spec;
        let asked = spec.requested_version();
        let (asked, default) = (asked.as_ref(), DEFAULT_VERSION.into());
        let version = found.or(asked).unwrap_or(&default);
        let image_is_fixed = spec.image.as_ref().is_some_and(|image| !image.is_empty());
        if image_is_fixed && asked.is_some_and(|asked| version::minor(asked) != version::minor(version)) {
            return Err(Reason::VersionHeld.because(format!(
                "spec.image: the data of {} was written by etcd {version}. Start with an image of that version.",
                member.name
            )));
        }
        let settings =
            self.settings_from_spec(if image_is_fixed { asked.unwrap_or(version) } else { version }, &self.trust());
        if member.peer_url.starts_with("https") != settings.value.tls.peers {
            return Err(Reason::InvalidSpec
                .because(format!("spec.TLS does not fit the existing member at {}.", member.peer_url)));
        }
        Ok(settings)
    }

    fn ambiguous(&self, cause: &str) -> Finding {
        Reason::AmbiguousData.because(format!(
            "Volume claims or pods labelled {}={} exist, but {cause}. Label the claims to use with {}=active and all \
             others with retired, or delete them all to start an empty cluster.",
            label::PART_OF,
            self.names.cluster,
            label::STATE
        ))
    }
}

fn member_on(volume: &VolumeView) -> MemberStatus {
    MemberStatus {
        name: volume.object.name.clone(),
        id: volume.record.member_id,
        peer_url: volume.record.peer_url.clone(),
        version: volume.record.version.clone(),
        has_volume: true,
        started: volume.record.state == Some(VolumeState::Active),
        ..MemberStatus::default()
    }
}
