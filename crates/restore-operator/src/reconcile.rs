//! One pass over an EtcdRestore: observe, plan, act, report.

use std::time::Duration;

use futures::TryFutureExt;
use jiff::Timestamp;
use kube::{Api, Resource, ResourceExt, api::PostParams};
use quorate_core::{
    api::{Condition, DonorOffer, EtcdCluster, EtcdRestore, EtcdRestoreStatus},
    controller::{Next, Reconciler},
    runtime::Operator,
    schedule::until,
};

use crate::{
    donor::{self, Blueprint, Health, Image},
    fetch::Fetched,
    identity,
    inspect::{Unfit, inspect},
    note::Note,
    observe::{Target, World, observe},
    plan::{self, Step, Upkeep},
    refusal,
    report::{READY, Report},
    store,
};

/// Secrets, buckets and other restores are not watched, so a change to one is found by looking again.
const RECHECK: Next = Next::After(Duration::from_secs(3));
/// For an object that was refused, and may stay so for good.
const SELDOM: Next = Next::After(Duration::from_secs(10));
const SOON: Next = Next::After(Duration::from_millis(500));
const AT_ONCE: Next = Next::After(Duration::ZERO);

pub struct Restores {
    pub operator: Operator,
    pub image: Image,
}

impl Reconciler for Restores {
    type Object = EtcdRestore;
    type Error = kube::Error;
    const CONDITIONS: &'static [&'static str] = &[READY];

    async fn reconcile(&self, restore: EtcdRestore) -> Result<Next, kube::Error> {
        // The donor is owned by the EtcdRestore, and goes with it.
        if restore.metadata.deletion_timestamp.is_some() {
            return Ok(Next::OnChange);
        }
        let mut report = Report { status: restore.status.clone().unwrap_or_default(), now: Timestamp::now() };
        let mut next = Next::OnChange;
        if plan::is_inherited(&restore) {
            report.inherited();
        } else {
            report.status.observed_generation = restore.metadata.generation;
            match restore.spec.store() {
                Err(missing) => report.obstacle(missing.into()),
                Ok(store) if plan::is_final(&restore, &identity::of(&restore, &store)) => {}
                Ok(store) => {
                    let world = observe(&self.operator.client(), restore.clone(), store).await?;
                    next = self.act(plan::plan(&world, report.now), &world, &mut report).await?;
                }
            }
        }
        self.save(restore, report.status).await?;
        Ok(next)
    }
}

impl Restores {
    async fn act(&self, step: Step, world: &World, report: &mut Report) -> Result<Next, kube::Error> {
        let client = self.operator.client();
        match (step, &world.target) {
            (Step::Begin, _) => {
                world.donor.remove(&client).await?;
                report.begin(&world.id, plan::created(&world.restore));
                return Ok(AT_ONCE);
            }
            (Step::Queue(predecessors), _) => {
                report.status.predecessors = Some(predecessors);
                return Ok(AT_ONCE);
            }
            (Step::Withdraw, _) => {
                report.withdraw();
                return Ok(AT_ONCE);
            }
            (Step::Conclude(phase, note), _) => {
                world.donor.remove(&client).await?;
                report.conclude(phase, note);
                // The spec may have been given a new identity while this one ran.
                return Ok(AT_ONCE);
            }
            (Step::StandBy(note), _) => {
                world.donor.remove(&client).await?;
                report.stand_by(note);
            }
            (Step::Fail(note), Target::Present(cluster)) => self.fail(note, world, cluster, report).await?,
            (Step::Discard, _) => world.donor.remove_pod(&client).await?,
            (Step::BackOff { until: then }, _) => return Ok(Next::After(until(then, report.now))),
            (Step::Wait(note), _) => report.progress(note),
            (Step::Stage, Target::Present(cluster)) => return Ok(self.stage(world, cluster, report).await),
            (Step::Offer(fetched), Target::Present(cluster)) => {
                return self.offer(world, cluster, fetched, report).await;
            }
            (Step::Follow(mut note, upkeep), Target::Present(cluster)) => {
                if let Some(trouble) = self.keep_donor(upkeep, world, cluster, report).await? {
                    note.message = format!("{} ({}: {})", note.message, trouble.reason, trouble.message);
                }
                report.progress(note);
            }
            // Never planned without a cluster.
            (Step::Stage | Step::Fail(_) | Step::Offer(_) | Step::Follow(..), _) => {}
        }
        Ok(RECHECK)
    }

    async fn stage(&self, world: &World, cluster: &EtcdCluster, report: &mut Report) -> Next {
        let (client, donor) = (self.operator.client(), &world.donor);
        let etag = match store::check(&client, &donor.namespace, &world.store).await {
            Ok(etag) => etag,
            Err(note) => {
                report.stand_by(note);
                return RECHECK;
            }
        };
        let inputs = refusal::inputs(etag.as_deref(), &world.restore, cluster);
        if let Some(note) = refusal::standing(world.status.refusal.as_ref(), inputs) {
            report.stand_by(note);
            return SELDOM;
        }
        (report.status.etag, report.status.refusal) = (etag, None);
        match donor.create(&client, Blueprint { store: &world.store, cluster }.pod(donor, &self.image, None)).await {
            Ok(()) => report.staging(donor::staging(&donor.name)),
            Err(note) => report.fail(note),
        }
        RECHECK
    }

    async fn fail(
        &self,
        note: Note,
        world: &World,
        cluster: &EtcdCluster,
        report: &mut Report,
    ) -> Result<(), kube::Error> {
        world.donor.remove_pod(&self.operator.client()).await?;
        let inputs = refusal::inputs(world.status.etag.as_deref(), &world.restore, cluster);
        report.status.refusal = refusal::of(&note, inputs);
        report.fail(note);
        Ok(())
    }

    async fn offer(
        &self,
        world: &World,
        cluster: &EtcdCluster,
        fetched: Fetched,
        report: &mut Report,
    ) -> Result<Next, kube::Error> {
        let (client, donor) = (self.operator.client(), &world.donor);
        let Some(tls) = donor.client_tls() else {
            donor.remove(&client).await?;
            return Ok(SOON);
        };
        let revision = match inspect(&client, donor, &tls, cluster).await {
            Ok(revision) => revision,
            Err(Unfit::Silent(cause)) if donor.pod.as_ref().is_some_and(|pod| donor::is_overdue(pod, report.now)) => {
                let message = format!("donor pod {} runs, but does not answer the operator: {cause}", donor.name);
                self.fail(Note::new("DonorSilent", message), world, cluster, report).await?;
                return Ok(RECHECK);
            }
            Err(Unfit::Silent(cause)) => {
                report
                    .staging(Note::new("Staging", format!("waiting for donor pod {} to answer: {cause}", donor.name)));
                return Ok(SOON);
            }
            Err(Unfit::Blocked(note)) => {
                report.obstacle(note);
                return Ok(RECHECK);
            }
            Err(Unfit::Refused(note)) => {
                self.fail(note, world, cluster, report).await?;
                return Ok(RECHECK);
            }
        };
        match store::highest_revision(&client, &donor.namespace, &world.store).await {
            Ok(highest) => {
                let offer = DonorOffer {
                    endpoint: donor.endpoint(),
                    secret: donor.name.clone(),
                    revision,
                    highest_revision: highest.max(revision),
                    cluster_uid: cluster.uid().unwrap_or_default(),
                    from_member: None,
                };
                report.offer(offer, fetched, plan::offered(world, cluster));
            }
            Err(note) => report.obstacle(note),
        }
        Ok(RECHECK)
    }

    /// Returns what keeps a rebuilt donor from being cloned.
    async fn keep_donor(
        &self,
        upkeep: Upkeep,
        world: &World,
        cluster: &EtcdCluster,
        report: &mut Report,
    ) -> Result<Option<Note>, kube::Error> {
        let (client, donor) = (self.operator.client(), &world.donor);
        match upkeep {
            Upkeep::Publish => {
                let Some(tls) = donor.client_tls() else { return donor.remove(&client).await.map(|()| None) };
                return Ok(match inspect(&client, donor, &tls, cluster).await {
                    Ok(_) => donor.publish(&client).await.err(),
                    Err(Unfit::Silent(_)) => Some(donor::staging(&donor.name)),
                    Err(Unfit::Refused(note) | Unfit::Blocked(note)) => Some(note),
                });
            }
            Upkeep::Nothing => {}
            Upkeep::RemovePod => {
                if let Some(Health::Dead(note)) = donor.pod.as_ref().map(donor::health) {
                    self.operator.warn(&world.restore.object_ref(&()), &note.reason, &note.message).await;
                }
                donor.remove_pod(&client).await?;
            }
            Upkeep::CreatePod => {
                donor.unpublish(&client).await?;
                let sha256 = world.status.snapshot.as_ref().map(|snapshot| snapshot.sha256.as_str());
                let pod = Blueprint { store: &world.store, cluster }.pod(donor, &self.image, sha256);
                let check = store::check(&client, &donor.namespace, &world.store);
                if let Err(note) = check.and_then(|_| donor.start(&client, pod)).await {
                    self.operator.warn(&world.restore.object_ref(&()), &note.reason, &note.message).await;
                }
                report.back_off();
            }
        }
        Ok(None)
    }

    /// The write carries the resourceVersion that the pass began with, so a holder that was replaced offers nothing.
    async fn save(&self, restore: EtcdRestore, status: EtcdRestoreStatus) -> Result<(), kube::Error> {
        let before = restore.status.clone().unwrap_or_default();
        if before == status {
            return Ok(());
        }
        let api = Api::<EtcdRestore>::namespaced(self.operator.client(), &restore.namespace().unwrap_or_default());
        let restore = EtcdRestore { status: Some(status.clone()), ..restore };
        api.replace_status(&restore.name_any(), &PostParams::default(), &restore).await?;

        let [old, new] = [&before, &status].map(|status| Condition::find(&status.conditions, READY));
        match new.filter(|new| old.is_none_or(|old| old.reason != new.reason)) {
            Some(new) if new.is_true() || status.reason.is_empty() => {
                self.operator.note(&restore.object_ref(&()), &new.reason, &new.message).await;
            }
            Some(new) => self.operator.warn(&restore.object_ref(&()), &new.reason, &new.message).await,
            None => {}
        }
        Ok(())
    }
}
