//! Recovery from one member after quorum is lost for good: names the best one, and keeps it stopped while a restore
//! copies its volume.

use quorate_core::{
    api::{MemberState, MemberStatus, Survivor},
    reason::{Finding, Reason},
};

use super::{Check, Planner, diagnosis::RESTART_TIME, majority, restore::waiting_for};
use crate::{
    objects::Write,
    observe::{Offer, PodState, SurvivorRestore},
    resources::RanAs,
};

impl<'a> Planner<'a> {
    /// Sets `status.survivor`, and stops the member if that is granted.
    pub(super) fn answer_for_survivor(&mut self) -> Option<Finding> {
        let Some(asks) = &self.seen.survivor_restores else {
            // Whether the request still stands is unknown, and a donor may be reading the volume.
            self.held = self.status.survivor.as_ref().and_then(|it| it.claim.as_ref().map(|_| it.member.clone()));
            return None;
        };
        let earlier = self.status.survivor.take();
        let is_answered =
            |ask: &&SurvivorRestore| earlier.as_ref().is_some_and(|it| it.uid == ask.uid && it.member == ask.member);
        let is_open = |ask: &&SurvivorRestore| self.status.applied_restores.iter().all(|applied| applied.id != ask.id);
        let open = asks.iter().filter(|ask| is_open(ask) && !ask.is_deleted).min_by_key(|ask| !is_answered(ask));
        let Some(ask) = open.filter(|_| !self.is_switching()) else {
            // After the commit the volume is nobody's, and a new donor may read it again.
            let stands = asks.iter().any(|ask| is_answered(&ask) && !is_open(&ask));
            self.status.survivor = earlier.filter(|_| stands);
            return None;
        };
        let mut answer = match earlier.clone().filter(|_| is_answered(&ask)) {
            // For good, or a forgotten request would fire at the next short outage.
            Some(refused) if !refused.refusal.is_empty() => {
                self.status.survivor = Some(refused);
                return None;
            }
            Some(earlier) => earlier,
            None => Survivor { uid: ask.uid.clone(), member: ask.member.clone(), ..Survivor::default() },
        };
        let finding = match self.fit_survivor(&answer).cloned() {
            Ok(member) => {
                let message = self.hold(&member, &mut answer);
                Some(Reason::Restoring.because(format!("EtcdRestore {}: {message}", ask.name)))
            }
            Err(refusal) => {
                (answer.claim, answer.refusal) = (None, refusal);
                None
            }
        };
        self.status.survivor = Some(answer);
        finding
    }

    fn fit_survivor(&self, asked: &Survivor) -> Result<&MemberStatus, String> {
        let name = &asked.member;
        let Some(member) = self.members().iter().find(|member| member.name == *name) else {
            return Err(format!("{name:?} is not in status.members of the EtcdCluster"));
        };
        if self.quorum.is_some() && Check::SurvivorNeedsOutage.is_on() {
            return Err("the cluster has quorum, and replaces lost members by itself".to_owned());
        }
        if self.make_quorum(member, |other| self.runs(other)) && Check::SurvivorNeedsOutage.is_on() {
            return Err(format!(
                "{name} and the other voters that run on their data are enough for quorum, which loses nothing. Mend \
                 what keeps them from it"
            ));
        }
        // Whatever has become of the claim since, the donor may hold the only copy.
        if asked.claim.is_some() {
            return Ok(member);
        }
        if member.state != MemberState::Active || !member.started {
            Err(format!("{name} is not an active voter"))
        } else if !member.has_volume && Check::SurvivorKeepsData.is_on() {
            Err(format!("{name} has no volume, so stopping it would destroy its data"))
        } else if self.data_loss(member).is_some() {
            Err(format!("the data of {name} is gone or corrupt"))
        } else if !Check::SurvivorKeepsData.passes(self.data_outlives_pod(member)) {
            Err(format!("the volume claim of {name} has been deleted, so stopping it would destroy its data"))
        } else if self.seen.cluster.spec.paused {
            Err("the EtcdCluster is paused".to_owned())
        } else {
            Ok(member)
        }
    }

    fn hold(&mut self, member: &MemberStatus, answer: &mut Survivor) -> String {
        let name = &member.name;
        if let Some(doubt) = self.doubt_of_outage(member).filter(|_| answer.claim.is_none()) {
            return format!("{name} is stopped once it is certain that quorum is lost: {doubt}.");
        }
        self.held = Some(name.clone());
        let ran_as = self.volume(member).and_then(|volume| volume.record.ran_as);
        answer.user = ran_as.map(|user| if let RanAs::User(id) = user { id } else { 0 }).or(answer.user);
        // A deposed operator's late write can bring a pod back, so the claim is judged anew on every pass.
        answer.claim = self.pod(member).is_none().then(|| name.clone());
        match self.pod(member) {
            None => format!("{name} is stopped, so that its volume can be copied."),
            Some(pod) if pod.terminating_since.is_some() => waiting_for(pod),
            Some(pod) => {
                if !self.seen.cluster.spec.paused && Check::SurvivorKeepsData.passes(self.data_outlives_pod(member)) {
                    self.writes.push(Write::DeletePod(pod.object.clone()));
                }
                format!("Stopping {name}, so that its volume can be copied.")
            }
        }
    }

    pub(super) fn is_held(&self, member: &MemberStatus) -> bool {
        self.held.as_ref() == Some(&member.name) && Check::SurvivorStaysDown.is_on()
    }

    pub(super) fn is_stopped_survivor(&self, member: &MemberStatus) -> bool {
        self.status.survivor.as_ref().is_some_and(|it| it.claim.as_ref() == Some(&member.name))
    }

    /// Whether an offer may still be committed. One of a member's data needs that member kept stopped for it.
    pub(super) fn offer_holds(&self, offer: &Offer) -> bool {
        let is_stopped_for_it = |member: &String| {
            self.status.survivor.as_ref().is_some_and(|it| it.uid == offer.uid && it.claim.as_ref() == Some(member))
        };
        !offer.is_deleted
            && Check::OfferNeedsSurvivor.passes(offer.donor.from_member.as_ref().is_none_or(is_stopped_for_it))
    }

    /// Why the cluster may have quorum, or be about to, although no member has answered with it.
    pub(super) fn doubt_of_outage(&self, survivor: &MemberStatus) -> Option<String> {
        if let Some(no_access) = &self.seen.no_access {
            return Some(format!("the members cannot be asked ({})", no_access.reason.name()));
        }
        // The operator may be the one that is cut off. A dead node's pod stays ready for most of a minute.
        if let Some(ready) = self.members().iter().find(|member| self.seems_to_serve(member)) {
            return Some(format!("the pod of {} is still ready", ready.name));
        }
        let is_starting = |other: &MemberStatus| {
            let began = self.live_pod(other).and_then(|pod| match pod.state {
                PodState::Starting => Some(pod.created),
                PodState::Running => pod.running_since,
                _ => None,
            });
            began.is_some_and(|began| self.since(began) < RESTART_TIME) && self.data_loss(other).is_none()
        };
        self.make_quorum(survivor, |other| self.runs(other) || is_starting(other))
            .then(|| "other voters are starting".to_owned())
    }

    /// The survivor counts although it may be stopped: it is only we who keep it so.
    fn make_quorum(&self, survivor: &MemberStatus, counts: impl Fn(&MemberStatus) -> bool) -> bool {
        if self.is_copy(survivor) {
            return false;
        }
        // Without quorum nobody can say whether a promotion went through.
        let voters = self.members().iter().filter(|it| self.is_voter(it) || it.state == MemberState::Promoting);
        let counted = voters.clone().filter(|voter| voter.name == survivor.name || counts(voter));
        counted.count() >= majority(voters.count())
    }

    /// A member that has started runs only on its own data: the join list sees to that.
    fn runs(&self, member: &MemberStatus) -> bool {
        member.started && self.applied_index(member).is_some()
    }

    fn applied_index(&self, member: &MemberStatus) -> Option<u64> {
        let position = self.seen.positions.get(&member.name).filter(|it| Some(it.member_id) == member.id);
        self.answer(member).map(|answer| answer.applied_index).or(position.map(|it| it.applied_index))
    }

    /// The ways back for a cluster that cannot regain quorum.
    pub(super) fn remedy(&self) -> String {
        let is_fit = |member: &&MemberStatus| {
            member.state == MemberState::Active
                && member.started
                && self.data_outlives_pod(member)
                && self.data_loss(member).is_none()
        };
        let fit = self.members().iter().filter(is_fit);
        let best = fit.clone().max_by_key(|member| (self.is_held(member), self.applied_index(member)));
        let Some(best) = best else {
            let running = self.members().iter().filter(|it| self.answer(it).is_some() && self.is_voter(it));
            let last_copy = running.max_by_key(|member| self.applied_index(member)).map(|member| {
                format!(". An EtcdBackup with `allowWithoutQuorum` can still save the data of {}", member.name)
            });
            return format!("restore a backup with an EtcdRestore{}", last_copy.unwrap_or_default());
        };
        let name = &best.name;
        let why = match (fit.clone().count(), fit.filter(|member| self.runs(member)).count()) {
            _ if self.is_held(best) => return format!("let the EtcdRestore that has stopped {name} finish"),
            (1, _) => "the only survivor",
            (_, 0) => "a survivor, though none says how advanced it is",
            (all, running) if running < all => "the most advanced survivor that answers",
            _ => "the most advanced survivor",
        };
        if self.make_quorum(best, |other| self.runs(other)) {
            return "restore a backup with an EtcdRestore".to_owned();
        }
        format!(
            "apply an EtcdRestore with `fromMember: {name}` ({why}), or with a backup if that is newer: see \
             docs/disaster-recovery.md"
        )
    }
}
