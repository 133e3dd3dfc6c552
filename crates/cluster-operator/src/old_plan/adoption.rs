//! Takes over a cluster of coreos/etcd-operator without restarting anything.
//!
//! Its pods and volumes are first marked as ours would be. Its members are then taken back like any that have no records.

use quorate_core::{
    api::{MemberStatus, SettingsRecord, VolumeRetention},
    reason::{Finding, Reason},
};

use super::{Planner, roster::is_entry_of};
use crate::{
    objects::Write,
    observe::{Answer, Binding, Owner, PodView, VolumeView},
    resources::{ClaimRecord, RanAs, VolumeState},
    settings,
};

impl<'a> Planner<'a> {
    /// Sets `status.adopted`, or refuses a cluster that has objects of neither operator.
    pub(super) fn recognise_inheritance(&mut self) -> Result<(), Finding> {
        let pods = self.unmarked_pods().filter(|pod| pod.inherited.is_none()).map(|pod| ("pod", &pod.object));
        let volumes =
            self.unmarked_volumes().filter(|it| !self.is_inherited(it)).map(|it| ("volume claim", &it.object));
        if let Some((kind, object)) = pods.chain(volumes).next() {
            return Err(Reason::NotAdopted.because(format!(
                "The {kind} {} is labelled {}, but was not made for this cluster by this operator or by \
                 coreos/etcd-operator. Nothing is changed until it is gone, or has other labels.",
                object.name,
                self.names.selector()
            )));
        }
        let is_current = |owner: Owner| owner != Owner::Predecessor;
        self.status.adopted |= (!self.status.phase.is_empty() && !self.status.awaiting_restore)
            || self.seen.pods.values().any(|pod| is_current(pod.owner) && (pod.inherited.is_some() || pod.adopted))
            || self.seen.volumes.values().any(|it| is_current(it.owner) && self.holds_inheritance(it));
        Ok(())
    }

    fn holds_inheritance(&self, volume: &VolumeView) -> bool {
        let is_in_use = !volume.terminating && volume.record.state != Some(VolumeState::Retired);
        is_in_use && (volume.record.state.is_none() || volume.record.adopted)
    }

    fn unmarked_pods(&self) -> impl Iterator<Item = &'a PodView> + use<'a> {
        self.seen.pods.values().filter(|pod| pod.settings.is_empty())
    }

    fn unmarked_volumes(&self) -> impl Iterator<Item = &'a VolumeView> + use<'a> {
        self.seen.volumes.values().filter(|volume| volume.record.state.is_none())
    }

    fn is_inherited(&self, volume: &VolumeView) -> bool {
        let name = &volume.object.name;
        let is_mounted = self.seen.pods.get(name).is_some_and(|pod| pod.inherited.is_some() && pod.has_volume);
        let is_vouched_for = volume.owner != Owner::Nobody || self.last_listed().any(|listed| listed == name);
        is_mounted || (is_vouched_for && self.is_member_name(name))
    }

    fn is_member_name(&self, name: &str) -> bool {
        name.strip_prefix(&self.names.cluster).is_some_and(|suffix| suffix.starts_with('-'))
    }

    /// The members in the status that the old operator left.
    fn last_listed(&self) -> impl Iterator<Item = &String> {
        self.status.members.ready.iter().chain(&self.status.members.unready).filter(|name| self.is_member_name(name))
    }

    /// Returns `Ok` once everything is marked.
    pub(super) fn adopt(&mut self) -> Result<(), Finding> {
        let has_claim = self.seen.cluster.spec.claim_spec().is_some();
        if let Some(volume) = self.unmarked_volumes().next().filter(|_| !has_claim) {
            return Err(Reason::InvalidSpec.because(format!(
                "spec.pod.persistentVolumeClaimSpec is missing, although {} has a volume, so the members would not keep \
                 theirs as they are. Put it back.",
                volume.object.name
            )));
        }
        let mut writes = Vec::new();
        for pod in self.unmarked_pods() {
            let settings = Box::new(self.settings_of_inherited(&pod.object.name)?.1);
            writes.push(Write::SetPodSettings { pod: pod.object.clone(), settings, changes_image: false });
        }
        for volume in self.unmarked_volumes() {
            let (member, settings) = self.settings_of_inherited(&volume.object.name)?;
            let witness = self.seen.pods.get(&member.name).into_iter().chain(self.seen.pods.values());
            let ran_as = witness.filter_map(|pod| pod.inherited).next();
            let marks = ClaimRecord {
                state: Some(if volume.binding == Binding::Pending {
                    VolumeState::Joining
                } else {
                    VolumeState::Active
                }),
                peer_url: member.peer_url,
                adopted: true,
                ran_as: Some(ran_as.unwrap_or_else(|| RanAs::from(settings::named_user(&settings.value.pod)))),
                version: settings.value.version,
                ..ClaimRecord::default()
            };
            let owned = self.seen.cluster.spec.volume_retention == Some(VolumeRetention::Delete);
            writes.push(Write::LabelVolume { volume: volume.object.clone(), record: marks, owned });
        }
        if writes.is_empty() {
            return Ok(());
        }
        self.writes = writes;
        Err(Reason::Adopting
            .because("Marking the pods and volume claims of coreos/etcd-operator. Nothing is restarted."))
    }

    /// Without a pod, the newest version that is known: etcd can open data from the minor version before its own.
    fn settings_of_inherited(&self, name: &str) -> Result<(MemberStatus, SettingsRecord), Finding> {
        let pod = self.seen.pods.get(name);
        let known = self.seen.pods.values().map(|pod| &pod.version).chain([&self.status.current_version]);
        let newest = known.filter_map(|version| Some((version.release()?, version))).max();
        let version = pod.map(|pod| &pod.version).filter(|it| !it.is_empty()).or(newest.map(|(_, version)| version));
        let peer_url = pod.map_or_else(|| self.usual_peer_url(name), |pod| pod.peer_url.clone());
        let member = MemberStatus { name: name.to_owned(), peer_url, ..MemberStatus::default() };
        let settings = self.settings_for_found(&member, version)?;
        Ok((member, settings))
    }

    fn usual_peer_url(&self, name: &str) -> String {
        settings::peer_url(&self.names, name, &self.settings_from_spec(&"".into(), "").value)
    }

    /// Members of which nothing is left still count towards quorum.
    pub(super) fn vanished_members(&self, found: &[MemberStatus]) -> Vec<MemberStatus> {
        let has_vanished = |name: &&String| found.iter().all(|member| member.name != **name);
        let vanished = self.last_listed().filter(has_vanished).map(|name| MemberStatus {
            name: name.clone(),
            peer_url: self.usual_peer_url(name),
            started: true,
            ..MemberStatus::default()
        });
        vanished.collect()
    }

    /// Without quorum, a running member's own list is all that says who is who. It may be old, so it only adds.
    pub(super) fn learn_from_survivors(&mut self) {
        let places_itself = |(member, answer): &(&MemberStatus, &Answer)| {
            answer.last_known.iter().any(|it| it.id == answer.member_id && is_entry_of(it, member))
        };
        let answers = self.members().iter().filter_map(|it| Some((it, self.seen.probes.get(&it.name)?.as_ref().ok()?)));
        let best = answers.filter(places_itself).map(|(_, answer)| answer).max_by_key(|answer| answer.applied_index);
        let Some(answer) = best.filter(|_| self.status.cluster_id.is_none()) else { return };
        self.status.cluster_id = Some(answer.cluster_id);
        for listed in &answer.last_known {
            self.record_unknown(listed);
            if let Some(member) = self.status.members.details.iter_mut().find(|member| is_entry_of(listed, member)) {
                member.id = Some(listed.id);
            }
        }
    }

    /// The old operator's probe passes without quorum, so only ours says that such a pod serves nobody.
    pub(super) fn seems_to_serve(&self, member: &MemberStatus) -> bool {
        let lacks_quorum = self.answer(member).is_some_and(|answer| answer.quorum.is_err());
        self.live_pod(member).is_some_and(|pod| pod.ready && !(pod.inherited.is_some() && lacks_quorum))
    }

    /// Whether the spec names another user than the one that the member's data belongs to.
    pub(super) fn has_wrong_user(&self, member: &MemberStatus, settings: &SettingsRecord) -> bool {
        let ran_as = self.volume(member).and_then(|volume| volume.record.ran_as);
        ran_as.zip(settings::named_user(&settings.value.pod)).is_some_and(|(ran_as, user)| ran_as != RanAs::User(user))
    }
}
