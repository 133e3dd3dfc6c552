//! Carries out a step, and says in the status what came of it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use quorate_archive::UNKNOWN_TTL;
use quorate_core::{
    api::{DonorOffer, EtcdRestoreStatus, RestorePhase, SurvivorRequest},
    controller::Next,
    schedule::until,
};

use crate::{
    donor::{self, Health, Launch, Settings},
    effects::{Effects, Located},
    freeze::LEASES_EXPIRED,
    inside::Fetched,
    inspect::{Contents, Unfit},
    note::Note,
    observe::World,
    plan::{
        self, FINALIZER, Step, Upkeep, behind,
        point::{self, Verdict},
    },
    refusal,
    report::Report,
};

/// Secrets, buckets and other restores are not watched, so a change to one is found by looking again.
const RECHECK: Next = Next::After(Duration::from_secs(3));
/// For an object that was refused, and may stay so for good.
const SELDOM: Next = Next::After(Duration::from_secs(10));
const SOON: Next = Next::After(Duration::from_millis(250));
const AT_ONCE: Next = Next::After(Duration::ZERO);
/// A timer stands still while its machine is suspended, and a drill's slot may be weeks away.
const LONGEST_SLEEP: Duration = Duration::from_mins(5);
const PROGRESS_PERIOD: SignedDuration = SignedDuration::from_secs(5);

/// Plans one step and takes it. Returns the status, which the caller writes if it has changed.
pub async fn pass<E: Effects>(
    world: &World,
    now: Timestamp,
    settings: &Settings,
    effects: &E,
) -> Result<(EtcdRestoreStatus, Next), E::Error> {
    let step = plan::plan(world, now);
    let mut report = Report { status: world.status.clone(), now };
    // A write to the finalizers outdates the resourceVersion that the status would be written on.
    if !matches!(step, Step::Hold(_) | Step::Rest) && world.is_edited() {
        (report.status.observed_generation, report.status.retry) = (world.restore.metadata.generation, None);
    }
    report.status.held_since = plan::expiry::held_since(world, &step, now);
    let mut actor = Actor { world, settings, effects, report };
    let next = actor.act(step).await?;
    Ok((actor.report.status, next))
}

struct Actor<'a, E> {
    world: &'a World,
    settings: &'a Settings,
    effects: &'a E,
    report: Report,
}

impl<E: Effects> Actor<'_, E> {
    async fn act(&mut self, step: Step) -> Result<Next, E::Error> {
        let (world, now) = (self.world, self.report.now);
        if matches!(step, Step::Begin | Step::Conclude(..) | Step::StandBy(_) | Step::AwaitDrill { .. }) {
            world.donor.remove(self.effects).await?;
        }
        let next = match step {
            Step::StandBy(_) | Step::Fail(_) | Step::Discard | Step::Wait(_) | Step::Watch(_) | Step::Follow(..) => {
                RECHECK
            }
            _ => AT_ONCE,
        };
        match step {
            Step::Begin => self.report.begin(&world.id, plan::created(&world.restore)),
            Step::Queue(predecessors) => self.report.status.predecessors = Some(predecessors),
            Step::Withdraw => self.report.withdraw(),
            Step::Conclude(phase, note) => self.report.conclude(phase, note),
            Step::StandBy(note) => self.report.stand_by(note),
            Step::Fail(note) => self.fail(note).await?,
            Step::Discard => world.donor.remove_pod(self.effects).await?,
            Step::BackOff { until: then } => return Ok(Next::After(until(then, now))),
            Step::AskForSurvivor => self.ask_for_survivor(),
            Step::ReleaseSurvivor => self.report.status.survivor = None,
            Step::Resolve => return Ok(self.resolve().await),
            Step::Stage => return Ok(self.stage().await),
            Step::Watch(note) => self.watch(note).await,
            Step::Hold(is_held) => self.hold(is_held).await?,
            Step::Offer(fetched) => return self.offer(fetched).await,
            Step::Wait(note) => self.report.progress(note),
            Step::Follow(mut note, upkeep) => {
                if let Some(trouble) = self.keep_donor(upkeep).await? {
                    note.message = format!("{} ({}: {})", note.message, trouble.reason, trouble.message);
                }
                self.report.progress(note);
            }
            Step::Rest => return Ok(Next::OnChange),
            Step::StartDrill => self.report.start_drill(),
            Step::FinishDrill(fetched) => match self.inspect().await? {
                // The next pass removes the donor, so that a crash in between does not repeat the drill.
                Ok(contents) => self.report.pass_drill(fetched, contents),
                Err(next) => return Ok(next),
            },
            Step::AwaitDrill { next } => {
                self.report.await_drill(next);
                return Ok(Next::After(next.map_or(LONGEST_SLEEP, |next| until(next, now).min(LONGEST_SLEEP))));
            }
        }
        Ok(next)
    }

    fn cluster_uid(&self) -> String {
        self.world.cluster().and_then(ResourceExt::uid).unwrap_or_default()
    }

    fn ask_for_survivor(&mut self) {
        let member = self.world.restore.spec.from_member.clone().unwrap_or_default();
        self.report
            .staging(Note::new("StoppingSurvivor", format!("waiting for the cluster operator to stop {member}")));
        self.report.status.survivor = Some(SurvivorRequest { member, cluster_uid: self.cluster_uid() });
    }

    async fn hold(&self, is_held: bool) -> Result<(), E::Error> {
        let others = self.world.restore.finalizers().iter().filter(|it| *it != FINALIZER).cloned();
        let all = others.chain(is_held.then(|| FINALIZER.to_owned())).collect();
        self.effects.set_finalizers(&self.world.restore, all).await
    }

    async fn resolve(&mut self) -> Next {
        let restore = &self.world.restore;
        match point::judge(self.world, self.effects.resolve(restore).await, self.report.now) {
            Verdict::Use(source) => {
                if source.possibly_stale {
                    let message = format!("{} was taken without quorum, and may lack acknowledged writes", source.path);
                    self.effects.warn(restore, &Note::new("PossiblyStale", message)).await;
                }
                self.report.status.source = Some(source);
                AT_ONCE
            }
            Verdict::LookSoon(note) => {
                self.report.stand_by(note);
                RECHECK
            }
            Verdict::LookSeldom(note) => {
                self.report.stand_by(note);
                SELDOM
            }
            Verdict::Never(note) => {
                self.report.conclude(RestorePhase::Failed, note);
                AT_ONCE
            }
        }
    }

    async fn locate(&self) -> Result<Option<Located>, Note> {
        let Some(source) = &self.world.status.source else { return Ok(None) };
        self.effects.locate(&self.world.restore, source).await.map(Some)
    }

    async fn start(&self, located: Option<&Located>, sha256: Option<&str>) -> Result<(), Note> {
        let (donor, settings) = (&self.world.donor, self.settings);
        let launch =
            Launch { donor, settings, store: located.map(|it| &it.store), claim: plan::claim(self.world), sha256 };
        donor.start(self.effects, self.world.blueprint().pod(&launch)).await
    }

    async fn stage(&mut self) -> Next {
        let (world, donor) = (self.world, &self.world.donor);
        let located = match self.locate().await {
            Ok(located) => located,
            // Retention may have taken the snapshot meanwhile. If its manifest is left, the same one is found again.
            Err(note) if note.reason == "ObjectNotFound" => {
                self.report.status.source = None;
                self.report.fail(note);
                return RECHECK;
            }
            Err(note) => {
                self.report.stand_by(note);
                return RECHECK;
            }
        };
        let etag = located.as_ref().and_then(|it| it.etag.clone());
        let (capacity, size) = (world.blueprint().capacity(), world.status.source.as_ref().and_then(|it| it.size));
        let too_large = size.filter(|size| !capacity.holds(*size)).map(|size| capacity.refusal(Some(size)));
        let standing = refusal::standing(world.status.refusal.as_ref(), refusal::inputs(etag.as_deref(), world));
        if let Some(note) = too_large.or(standing) {
            self.report.stand_by(note);
            return SELDOM;
        }
        (self.report.status.etag, self.report.status.refusal) = (etag, None);
        let create = async {
            donor.publish(self.effects).await?;
            self.start(located.as_ref(), None).await
        };
        match create.await {
            Ok(()) => {
                self.report.figures(0, None);
                self.report.staging(donor::staging(&donor.name));
            }
            Err(note) => self.report.fail(note),
        }
        RECHECK
    }

    async fn watch(&mut self, note: Note) {
        let last = self.world.status.progress;
        if last.is_none_or(|it| self.report.now.duration_since(it.updated_at) >= PROGRESS_PERIOD)
            && let Some(figures) = self.effects.figures(self.world).await
        {
            // Each of the donor's containers knows only its own figure.
            let bytes = self.world.status.source.as_ref().and_then(|it| it.size).or(last.map(|it| it.bytes));
            let bytes = figures.bytes.or(bytes).unwrap_or(0);
            if last.is_none_or(|it| (it.bytes, it.revision) != (bytes, figures.revision)) {
                self.report.figures(bytes, figures.revision);
            }
        }
        self.report.staging(note);
    }

    async fn fail(&mut self, note: Note) -> Result<(), E::Error> {
        let world = self.world;
        world.donor.remove(self.effects).await?;
        self.report.status.refusal = refusal::of(&note, refusal::inputs(world.status.etag.as_deref(), world));
        self.report.fail(note);
        Ok(())
    }

    /// What a fit donor holds. For any other, reports why not, and gives the time to look again.
    async fn inspect(&mut self) -> Result<Result<Contents, Next>, E::Error> {
        let donor = &self.world.donor;
        match self.effects.inspect(self.world).await {
            Ok(contents) => return Ok(Ok(contents)),
            Err(Unfit::Silent(cause))
                if donor.pod.as_ref().is_some_and(|it| donor::is_overdue(it, self.report.now)) =>
            {
                let message = format!("donor pod {} runs, but does not answer the operator: {cause}", donor.name);
                self.fail(Note::new("DonorSilent", message)).await?;
            }
            Err(Unfit::Silent(cause)) => {
                let message = format!("waiting for donor pod {} to answer: {cause}", donor.name);
                self.report.staging(Note::new("Staging", message));
                return Ok(Err(SOON));
            }
            Err(Unfit::Blocked(note)) => self.report.obstacle(note),
            Err(Unfit::Refused(note)) => self.fail(note).await?,
        }
        Ok(Err(RECHECK))
    }

    async fn offer(&mut self, fetched: Fetched) -> Result<Next, E::Error> {
        let world = self.world;
        // Never planned without a cluster.
        let Some(cluster) = world.cluster() else { return Ok(RECHECK) };
        let revision = match self.inspect().await? {
            Ok(contents) => contents.revision,
            Err(next) => return Ok(next),
        };
        let offer = DonorOffer {
            endpoint: world.donor.endpoint(),
            secret: world.donor.name.clone(),
            pod_uid: world.donor.pod.as_ref().and_then(ResourceExt::uid).unwrap_or_default(),
            revision,
            highest_revision: world.status.source.as_ref().map_or(0, |it| it.highest_revision).max(revision),
            cluster_uid: self.cluster_uid(),
            from_member: world.restore.spec.from_member.clone(),
        };
        self.report.status.revisions_behind = behind::revisions(world, cluster, revision);
        self.report.offer(offer, fetched, plan::offered(world, cluster));
        self.warn_of_losses().await;
        Ok(RECHECK)
    }

    async fn warn_of_losses(&self) {
        let (world, effects) = (self.world, self.effects);
        if let Some(message) = behind::describe(&self.report.status) {
            effects.warn(&world.restore, &Note::new("BehindCluster", message)).await;
        }
        if world.status.source.as_ref().is_some_and(|source| source.replay.is_some())
            && let Some(count @ 1..) = effects.figures(world).await.map(|figures| figures.unknown_ttls)
        {
            let message = format!(
                "the change log lacks the TTLs of {count} leases, so they get {UNKNOWN_TTL} s and keep their keys. \
                 Revoke those that nobody holds"
            );
            effects.warn(&world.restore, &Note::new("UnknownTTL", message)).await;
        }
    }

    /// Returns what keeps a rebuilt donor from being cloned.
    async fn keep_donor(&mut self, upkeep: Upkeep) -> Result<Option<Note>, E::Error> {
        let (world, donor, effects) = (self.world, &self.world.donor, self.effects);
        match upkeep {
            Upkeep::Nothing => {}
            Upkeep::Publish => {
                return Ok(match effects.inspect(world).await {
                    Ok(found) if world.status.snapshot.as_ref().is_some_and(|it| it.revision != found.revision) => {
                        donor.remove_pod(effects).await?;
                        Some(Note::new("DonorFailed", "the rebuilt donor does not have the revision that was offered"))
                    }
                    Ok(_) => donor.publish(effects).await.err(),
                    Err(Unfit::Silent(_)) => Some(donor::staging(&donor.name)),
                    Err(Unfit::Refused(note)) if note.reason == LEASES_EXPIRED => {
                        donor.remove_pod(effects).await?;
                        Some(note)
                    }
                    Err(Unfit::Refused(note) | Unfit::Blocked(note)) => Some(note),
                });
            }
            Upkeep::RemovePod => {
                if let Some(Health::Dead(note)) = donor.pod.as_ref().map(donor::health) {
                    effects.warn(&world.restore, &note).await;
                }
                donor.remove_pod(effects).await?;
            }
            Upkeep::CreatePod => {
                donor.unpublish(effects).await?;
                let sha256 = world.status.snapshot.as_ref().map(|snapshot| snapshot.sha256.as_str());
                self.report.back_off();
                if let Err(note) = async { self.start(self.locate().await?.as_ref(), sha256).await }.await {
                    effects.warn(&world.restore, &note).await;
                    return Ok(Some(note));
                }
            }
        }
        Ok(None)
    }
}
