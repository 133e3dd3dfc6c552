//! Which restore the cluster takes, and with which settings.

use quorate_core::api::{
    ClusterDefaults, JoinPhase, MemberStatus, REVISION_BUMP, ReplacedCluster, RestoreProgress, SettingsRecord,
    SwitchPhase, quota_for,
};

use super::{checks::Check, cluster::Cluster, wanted::Wanted};
use crate::{
    observe::{Offer, PodState, PodView},
    settings,
};

/// Whether the restore's offer still stands. `None` if the EtcdRestores could not be listed.
pub(super) fn stands(cluster: &Cluster, restore: &RestoreProgress) -> Option<bool> {
    cluster.observed.offers.as_ref().map(|_| cluster.offer_of(restore).is_some())
}

impl<'a> Cluster<'a> {
    /// The offer that `restore` runs, if it still stands.
    pub fn offer_of(&self, restore: &RestoreProgress) -> Option<&'a Offer> {
        let is_same =
            |offer: &&Offer| offer.uid == restore.uid && offer.id == restore.id && offer.seed.id == restore.offer;
        let offer = self.observed.offers.iter().flatten().find(is_same)?;
        (self.is_switching() || may_be_committed(self, offer)).then_some(offer)
    }
}

/// An offer of a member's data needs that member to be kept stopped for it. One of some keys must replace no others.
fn may_be_committed(cluster: &Cluster, offer: &Offer) -> bool {
    let is_stopped_for_it = |member: &String| {
        let survivor = cluster.status.survivor.as_ref();
        survivor.is_some_and(|survivor| survivor.uid == offer.uid && survivor.claim.as_ref() == Some(member))
    };
    let has_survivor = offer.seed.from_member.as_ref().is_none_or(is_stopped_for_it);
    // Beside a joined source that serves, restored data would be a second cluster.
    let is_ours = cluster.status.join.as_ref().is_none_or(|join| join.phase == JoinPhase::Done)
        || (cluster.takes_over() && cluster.quorum.is_none());
    is_ours
        && !offer.is_deleted
        && (!offer.seed.partial || cluster.status.awaiting_restore)
        && cluster.checks.passes(Check::OfferNeedsSurvivor, has_survivor)
}

pub(super) fn drop_if_withdrawn(cluster: &mut Cluster) {
    if cluster.seeding().is_some_and(|restore| stands(cluster, restore) == Some(false)) {
        cluster.status.restore = None;
    }
}

/// Takes the next offer unless one is being seeded, and begins that again if an edit calls for it.
pub(super) fn take_next(cluster: &mut Cluster, wanted: &Wanted) {
    match cluster.seeding() {
        Some(restore) if is_outdated(cluster, wanted, restore) => cluster.status.restore = None,
        Some(_) => return,
        None => {}
    }
    let is_new = |offer: &&Offer| {
        cluster.status.applied_restores.iter().all(|applied| applied.id != offer.id) && may_be_committed(cluster, offer)
    };
    let Some(offer) = cluster.observed.offers.iter().flatten().find(is_new) else { return };
    let settings = settings_for_seed(cluster, wanted);
    if wanted.claim_refused || !settings.value.version.has_learners() {
        return;
    }
    let on_volumes = cluster.observed.volumes.values().map(|volume| volume.record.revision_floor);
    let others = [cluster.status.revision, offer.seed.highest_revision];
    let highest = on_volumes.chain(others).fold(cluster.quorum.map_or(0, |quorum| quorum.revision), i64::max);
    cluster.status.restore = Some(RestoreProgress {
        name: offer.name.clone(),
        uid: offer.uid.clone(),
        id: offer.id.clone(),
        phase: SwitchPhase::Seeding,
        offer: offer.seed.id.clone(),
        from_member: offer.seed.from_member.clone(),
        staged: None,
        replaces: (cluster.status.cluster_id)
            .map(|cluster_id| ReplacedCluster { cluster_id, revision: cluster.status.revision }),
        failure: None,
        member: cluster.new_member_name("restored member"),
        has_volume: wanted.claim.is_some(),
        settings: settings.hash.clone(),
        token: cluster.random_word("restore token", 24),
        revision: highest.saturating_add(REVISION_BUMP),
        reachable: false,
        message: String::new(),
    });
    if cluster.settings(&settings.hash).is_none() {
        cluster.status.settings.insert(0, settings);
    }
}

/// Whether an edit has made this attempt useless, or may mend one that is stuck.
fn is_outdated(cluster: &Cluster, wanted: &Wanted, restore: &RestoreProgress) -> bool {
    let works = |pod: &PodView| matches!(pod.state, PodState::Starting | PodState::Running | PodState::Finished);
    let record = restored_member(cluster, restore);
    let member = cluster.join(&record);
    let is_stuck = !cluster.observed.pods.get(&restore.seed_pod()).is_some_and(works) || member.is_locked_out();
    wanted.has_wrong_storage(member) || (is_stuck && restore.settings != settings_for_seed(cluster, wanted).hash)
}

/// The restored member is the only one, so it tries no new settings unless the old ones have stopped working.
fn settings_for_seed(cluster: &Cluster, wanted: &Wanted) -> SettingsRecord {
    let work = |settings: &&SettingsRecord| cluster.quorum.is_some() && !settings.presumed;
    let base = cluster.last_good_settings().filter(work).unwrap_or(&wanted.settings);
    if let Some(version) = cluster.spec().requested_version().filter(|_| !base.value.version.has_learners()) {
        return cluster.settings_from_spec(&version);
    }
    // The data was checked against the quota of a new member, which no member may have run with yet.
    let defaults = cluster.defaults();
    let quota = defaults.quota.map(|quota| wanted.claim.as_ref().map_or(quota, |claim| quota_for(claim.bytes)));
    let asked = settings::from_spec(cluster.spec(), &ClusterDefaults { quota, ..defaults }, &base.value.version, "");
    match settings::flags::with_quota_of(&base.value, &asked.value) {
        Some(larger) => settings::trusting(larger, &base.value.tls.trust),
        None => base.clone(),
    }
}

/// The record that the restore's member has from the commit on.
pub fn restored_member(cluster: &Cluster, restore: &RestoreProgress) -> MemberStatus {
    let settings = cluster.settings(&restore.settings).map(|settings| settings.value.clone()).unwrap_or_default();
    MemberStatus {
        name: restore.member.clone(),
        peer_url: settings::peer_url(&cluster.names, &restore.member, &settings),
        has_volume: restore.has_volume,
        started: true,
        settings: restore.settings.clone(),
        version: settings.version,
        problem: "it is starting".to_owned(),
        ..MemberStatus::default()
    }
}
