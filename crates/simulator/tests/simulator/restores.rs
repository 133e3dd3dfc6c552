//! A stand-in for the restore operator, which is free to be careless, and the promises of a recovery.

use cluster_operator::observe::{Offer, SurvivorRestore};
use quorate_core::{
    api::{Condition, EtcdClusterStatus, MemberState, SeedOffer, SwitchPhase},
    reason::condition::READY,
};
use rand::RngExt;

use super::model::Model;

fn offer(name: String, uid: String, id: String, from_member: Option<String>) -> Offer {
    let seed = SeedOffer { id: uid.clone(), highest_revision: 7, from_member, ..SeedOffer::default() };
    Offer { name, uid, id, seed, donor: Default::default(), is_deleted: false, discards_v2_keys: false }
}

impl Model {
    pub fn toggle_restore(&mut self) -> String {
        if !self.offers.is_empty() || !self.survivor_restores.is_empty() {
            self.delete_restore();
            return "the EtcdRestore is deleted".into();
        }
        let id = self.pick(["a", "b", "c"]).unwrap();
        self.offer_restore(id)
    }

    pub fn delete_restore(&mut self) {
        self.offers.clear();
        self.survivor_restores.clear();
    }

    pub fn offer_restore(&mut self, id: &str) -> String {
        self.delete_restore();
        let uid = self.next_version();
        // The backup `a` was taken with authentication off.
        self.maintenance.backup_has_auth = id != "a";
        self.offers.push(offer("restore".into(), uid, id.into(), None));
        format!("restore {id} is staged")
    }

    pub fn ask_for_survivor(&mut self, member: &str) -> String {
        self.delete_restore();
        let uid = self.next_version();
        self.survivor_restores.push(SurvivorRestore {
            name: "restore".into(),
            id: uid.clone(),
            uid,
            member: member.into(),
            is_deleted: false,
        });
        format!("a restore asks for {member}")
    }

    /// Mostly during an outage that will pass, so that the others come back at any step of the recovery.
    pub fn ask_for_survivor_in_haste(&mut self, member: &str) -> String {
        if self.chance(0.8) {
            for other in
                self.voters().into_iter().filter(|voter| voter != member && self.is_up(voter)).collect::<Vec<_>>()
            {
                self.starved.insert(other.clone(), self.clock + self.random.random_range(5..80));
                let stopped = self.stop_process(&other, "runs out of memory", |_, _| {});
                self.log(|| format!("FAULT {stopped}"));
            }
        }
        self.ask_for_survivor(member)
    }

    /// From the survivor that status names, if it does, or else from a backup.
    pub fn recover_as_advised(&mut self) {
        let message = &Condition::find(&self.status().conditions, READY).unwrap().message;
        let named = message.split_once("`fromMember: ").and_then(|(_, rest)| Some(rest.split_once('`')?.0.to_owned()));
        let staged = match named.filter(|_| self.chance(0.7)) {
            Some(best) => {
                let revision = |name: &str| self.data(name).map(|data| data.revision);
                let is_rival =
                    |voter: &&String| self.is_up(voter) && self.has_lasting_data(voter) && self.is_active(voter);
                let ahead = self.voters().iter().filter(is_rival).any(|voter| revision(voter) > revision(&best));
                self.require(!ahead, || format!("{best} was named, and is not the best survivor"));
                self.ask_for_survivor(&best)
            }
            None => {
                let id = self.next_version();
                self.offer_restore(&id)
            }
        };
        self.log(|| format!("ADVICE {staged}"));
    }

    fn is_active(&self, name: &str) -> bool {
        self.status().members.details.iter().any(|member| member.name == name && member.departure.is_none())
    }

    /// Offers the claim that the cluster has granted. The offer then stays, whatever the cluster says later.
    pub fn follow_survivor(&mut self) {
        let Some(ask) = self.survivor_restores.first().cloned() else { return };
        let answer = self.status().survivor.as_ref().filter(|answer| answer.uid == ask.uid);
        let Some(claim) = answer.and_then(|answer| answer.claim.clone()).filter(|_| self.chance(0.3)) else { return };
        let is_applied = self.status().applied_restores.iter().any(|applied| applied.id == ask.id);
        if !self.has_lasting_data(&claim)
            && (!is_applied || self.status().restore.iter().any(|restore| !restore.is_over()))
        {
            self.log(|| format!("no seed can read {claim}, and the restore fails"));
            self.surprises += 1;
            self.delete_restore();
        } else if self.offers.is_empty() {
            self.log(|| format!("{claim} is offered"));
            self.maintenance.backup_has_auth = true;
            self.offers.push(offer(ask.name, ask.uid, ask.id, Some(ask.member)));
        }
    }

    pub fn judge_recovery(&mut self, new: &EtcdClusterStatus, is_informed: bool) {
        let bootstraps = new.bootstrap_token.is_some() && self.status().bootstrap_token.is_none();
        self.require(!bootstraps || !self.cluster.spec.bootstraps_from_restore(), || {
            "a cluster that was to wait for a restore started empty".into()
        });
        let is_commit = |status: &EtcdClusterStatus| {
            status.restore.as_ref().is_some_and(|restore| restore.phase == SwitchPhase::Committed)
        };
        let survivor = new.restore.as_ref().and_then(|restore| restore.from_member.as_ref());
        if let Some(survivor) = survivor.filter(|_| is_informed && is_commit(new) && !is_commit(self.status())) {
            let voters = self.voters();
            let available = voters
                .iter()
                .filter(|voter| *voter == survivor || (self.is_up(voter) && self.admitted.contains(*voter)));
            // Without quorum nobody can learn whether a last change of membership went through.
            let recorded = self.status().members.details.iter().filter(|member| member.state != MemberState::Joining);
            self.require(2 * available.count() <= voters.len().max(recorded.count()), || {
                format!("the cluster was rebuilt from {survivor}, although it could have had quorum")
            });
        }
    }
}
