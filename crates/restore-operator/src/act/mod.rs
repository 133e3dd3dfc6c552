//! Stage 5: carries out a step, and puts its result in the status. All I/O goes through [`Effects`].

mod effects;
mod inspect;
mod kube_effects;
mod source;

use std::time::Duration;

pub use effects::{DonorObject, Effects, Located};
use jiff::SignedDuration;
use kube::ResourceExt;
pub use kube_effects::KubeEffects;
use quorate_archive::UNKNOWN_TTL;
use quorate_core::{
    api::{DonorOffer, EtcdRestoreStatus, RestorePhase, SurvivorRequest},
    controller::Next,
    reason::{Finding, Reason},
    schedule::until,
};

use crate::{
    donor::{self, CheckError, Contents, Fetched, Health, PodInputs, Settings, tls},
    status::StatusBuilder,
    steps::{
        self, DonorRepair, FINALIZER, Step, behind, cached_failure, expiry, order,
        point::{self, Verdict},
        staging,
    },
    view::RestoreView,
};

/// Secrets, buckets and other restores are not watched, so a change to one is found by requeueing.
const REQUEUE: Next = Next::After(Duration::from_secs(3));
/// For a snapshot that cannot be used, and may never be.
const LATER: Next = Next::After(Duration::from_secs(10));
const SOON: Next = Next::After(Duration::from_millis(250));
const AT_ONCE: Next = Next::After(Duration::ZERO);
/// Timers stop while the machine is suspended, and a drill's slot may be weeks away.
const MAX_REQUEUE: Duration = Duration::from_mins(5);
const PROGRESS_PERIOD: SignedDuration = SignedDuration::from_secs(5);

/// Chooses one step and takes it. Returns the status, which the caller writes if it has changed.
pub async fn take_step<E: Effects>(
    view: &RestoreView,
    settings: &Settings,
    effects: &E,
) -> Result<(EtcdRestoreStatus, Next), E::Error> {
    let step = steps::next(view);
    let mut builder = StatusBuilder { status: view.status.clone(), now: view.now };
    // Writing the finalizers changes the resourceVersion, so a status write in the same reconcile would conflict.
    if !matches!(step, Step::SetFinalizer(_) | Step::Idle) && view.is_edited() {
        (builder.status.observed_generation, builder.status.retry) = (view.restore.metadata.generation, None);
    }
    builder.status.held_since = expiry::held_since(view, &step);
    let mut actor = Actor { view, settings, effects, builder };
    let next = actor.act(step).await?;
    Ok((actor.builder.status, next))
}

struct Actor<'a, E> {
    view: &'a RestoreView,
    settings: &'a Settings,
    effects: &'a E,
    builder: StatusBuilder,
}

impl<E: Effects> Actor<'_, E> {
    async fn act(&mut self, step: Step) -> Result<Next, E::Error> {
        let (view, now) = (self.view, self.builder.now);
        if matches!(step, Step::Begin | Step::Finish(..) | Step::Postpone(_) | Step::AwaitDrill(_)) {
            self.delete_donor().await?;
        }
        let is_waiting =
            matches!(step, Step::Postpone(_) | Step::Wait(_) | Step::WatchDonor(_) | Step::FollowSwitch(..));
        let next = if is_waiting || matches!(step, Step::FailDonor(_) | Step::DeletePod) { REQUEUE } else { AT_ONCE };
        match step {
            Step::Begin => self.builder.begin(&view.id, order::created(&view.restore)),
            Step::RecordPredecessors(predecessors) => self.builder.status.predecessors = Some(predecessors),
            Step::Withdraw => self.builder.withdraw(),
            Step::Finish(phase, finding) => self.builder.finish(phase, finding),
            Step::Postpone(finding) => self.builder.postpone(finding),
            Step::FailDonor(finding) => self.fail(finding).await?,
            Step::DeletePod => self.delete_pod().await?,
            Step::BackOff(then) => return Ok(Next::After(until(then, now))),
            Step::AskForSurvivor => self.ask_for_survivor(),
            Step::ReleaseSurvivor => self.builder.status.survivor = None,
            Step::Resolve => return Ok(self.resolve().await),
            Step::CreateDonor => return Ok(self.create_donor().await),
            Step::WatchDonor(finding) => self.watch(finding).await,
            Step::SetFinalizer(is_wanted) => self.set_finalizer(is_wanted).await?,
            Step::Offer(fetched) => return self.offer(fetched).await,
            Step::Wait(finding) => self.builder.progress(finding),
            Step::FollowSwitch(mut finding, repair) => {
                if let Some(problem) = self.repair_donor(repair).await? {
                    finding.message = format!("{} ({}: {})", finding.message, problem.reason, problem.message);
                }
                self.builder.progress(finding);
            }
            Step::Idle => return Ok(Next::OnChange),
            Step::StartDrill => self.builder.start_drill(),
            Step::FinishDrill(fetched) => match self.inspect().await? {
                // The next reconcile deletes the donor, so that a crash in between does not repeat the drill.
                Ok(contents) => self.builder.pass_drill(fetched, contents),
                Err(next) => return Ok(next),
            },
            Step::AwaitDrill(next) => {
                self.builder.await_drill(next);
                return Ok(Next::After(next.map_or(MAX_REQUEUE, |next| until(next, now).min(MAX_REQUEUE))));
            }
        }
        Ok(next)
    }

    fn cluster_uid(&self) -> String {
        self.view.cluster().and_then(ResourceExt::uid).unwrap_or_default()
    }

    fn ask_for_survivor(&mut self) {
        let member = self.view.restore.spec.from_member.clone().unwrap_or_default();
        self.builder
            .staging(Reason::StoppingSurvivor.because(format!("waiting for the cluster operator to stop {member}")));
        self.builder.status.survivor = Some(SurvivorRequest { member, cluster_uid: self.cluster_uid() });
    }

    async fn set_finalizer(&self, is_wanted: bool) -> Result<(), E::Error> {
        let others = self.view.restore.finalizers().iter().filter(|name| *name != FINALIZER).cloned();
        let all = others.chain(is_wanted.then(|| FINALIZER.to_owned())).collect();
        self.effects.set_finalizers(&self.view.restore, all).await
    }

    async fn resolve(&mut self) -> Next {
        let restore = &self.view.restore;
        match point::judge(self.view, self.effects.resolve(restore).await) {
            Verdict::Use(source) => {
                if source.possibly_stale {
                    let message = format!("{} was taken without quorum, and may lack acknowledged writes", source.path);
                    self.effects.warn(restore, &Reason::PossiblyStale.because(message)).await;
                }
                self.builder.status.source = Some(source);
                AT_ONCE
            }
            Verdict::RetrySoon(finding) => self.postpone(finding, REQUEUE),
            Verdict::RetryLater(finding) => self.postpone(finding, LATER),
            Verdict::Fail(finding) => {
                self.builder.finish(RestorePhase::Failed, finding);
                AT_ONCE
            }
        }
    }

    fn postpone(&mut self, finding: Finding, requeue: Next) -> Next {
        self.builder.postpone(finding);
        requeue
    }

    async fn locate(&self) -> Result<Option<Located>, Finding> {
        let Some(source) = &self.view.status.source else { return Ok(None) };
        self.effects.locate(&self.view.restore, source).await.map(Some)
    }

    async fn create_donor(&mut self) -> Next {
        let (view, donor) = (self.view, &self.view.donor);
        let located = match self.locate().await {
            Ok(located) => located,
            // Retention may have taken the snapshot meanwhile. If its manifest is left, the same one is found again.
            Err(finding) if finding.reason == Reason::ObjectNotFound => {
                self.builder.status.source = None;
                self.builder.fail(finding);
                return REQUEUE;
            }
            Err(finding) => return self.postpone(finding, REQUEUE),
        };
        let etag = located.as_ref().and_then(|located| located.etag.clone());
        let (capacity, size) =
            (view.donor_spec().capacity(), view.status.source.as_ref().and_then(|source| source.size));
        let too_large = size.filter(|size| !capacity.holds(*size)).map(|size| capacity.too_large(Some(size)));
        let cached = cached_failure::find(view, etag.as_deref());
        if let Some(finding) = too_large.or(cached) {
            return self.postpone(finding, LATER);
        }
        (self.builder.status.etag, self.builder.status.refusal) = (etag, None);
        let create = async {
            self.create_service().await?;
            self.create_pod(located.as_ref(), None).await
        };
        match create.await {
            Ok(()) => {
                self.builder.donor_progress(0, None);
                self.builder.staging(donor::staging(&donor.name));
            }
            Err(finding) => self.builder.fail(finding),
        }
        REQUEUE
    }

    async fn watch(&mut self, finding: Finding) {
        let last = self.view.status.progress;
        if last.is_none_or(|last| self.builder.now.duration_since(last.updated_at) >= PROGRESS_PERIOD)
            && let Some(progress) = self.effects.progress(self.view).await
        {
            // Each of the donor's containers reports only its own part: the bytes or the revision.
            let bytes = self.view.status.source.as_ref().and_then(|source| source.size).or(last.map(|last| last.bytes));
            let bytes = progress.bytes.or(bytes).unwrap_or(0);
            if last.is_none_or(|last| (last.bytes, last.revision) != (bytes, progress.revision)) {
                self.builder.donor_progress(bytes, progress.revision);
            }
        }
        self.builder.staging(finding);
    }

    async fn fail(&mut self, finding: Finding) -> Result<(), E::Error> {
        self.delete_donor().await?;
        self.builder.status.refusal = cached_failure::record(self.view, &finding);
        self.builder.fail(finding);
        Ok(())
    }

    /// Checks the donor's data. If it cannot be used yet, reports why, and the inner error says when to requeue.
    async fn inspect(&mut self) -> Result<Result<Contents, Next>, E::Error> {
        let donor = &self.view.donor;
        match self.effects.inspect(self.view).await {
            Ok(contents) => return Ok(Ok(contents)),
            Err(CheckError::NoAnswer(cause))
                if donor.pod.as_ref().is_some_and(|pod| donor::is_overdue(pod, self.builder.now)) =>
            {
                let message = format!("donor pod {} runs, but does not answer the operator: {cause}", donor.name);
                self.fail(Reason::DonorSilent.because(message)).await?;
            }
            Err(CheckError::NoAnswer(cause)) => {
                let message = format!("waiting for donor pod {} to answer: {cause}", donor.name);
                self.builder.staging(Reason::Staging.because(message));
                return Ok(Err(SOON));
            }
            Err(CheckError::Blocked(finding)) => self.builder.blocked(finding),
            Err(CheckError::Rejected(finding)) => self.fail(finding).await?,
        }
        Ok(Err(REQUEUE))
    }

    async fn offer(&mut self, fetched: Fetched) -> Result<Next, E::Error> {
        let view = self.view;
        // This step is only chosen when the cluster exists.
        let Some(cluster) = view.cluster() else { return Ok(REQUEUE) };
        let revision = match self.inspect().await? {
            Ok(contents) => contents.revision,
            Err(next) => return Ok(next),
        };
        let offer = DonorOffer {
            endpoint: view.donor.endpoint(),
            secret: view.donor.name.clone(),
            pod_uid: view.donor.pod.as_ref().and_then(ResourceExt::uid).unwrap_or_default(),
            revision,
            highest_revision: view.status.source.as_ref().map_or(0, |source| source.highest_revision).max(revision),
            cluster_uid: self.cluster_uid(),
            from_member: view.restore.spec.from_member.clone(),
        };
        self.builder.status.revisions_behind = behind::revisions(view, cluster, revision);
        self.builder.offer(offer, fetched, staging::offered(view, cluster));
        self.warn_of_losses().await;
        Ok(REQUEUE)
    }

    async fn warn_of_losses(&self) {
        let (view, effects) = (self.view, self.effects);
        if let Some(message) = behind::describe(&self.builder.status) {
            effects.warn(&view.restore, &Reason::BehindCluster.because(message)).await;
        }
        if view.status.source.as_ref().is_some_and(|source| source.replay.is_some())
            && let Some(count @ 1..) = effects.progress(view).await.map(|progress| progress.unknown_ttls)
        {
            let message = format!(
                "the change log lacks the TTLs of {count} leases, so they get {UNKNOWN_TTL} s and keep their keys. \
                 Revoke those that nobody holds"
            );
            effects.warn(&view.restore, &Reason::UnknownTTL.because(message)).await;
        }
    }

    /// Returns the reason why the cluster cannot clone the donor yet, if there is one.
    async fn repair_donor(&mut self, repair: DonorRepair) -> Result<Option<Finding>, E::Error> {
        let (view, donor, effects) = (self.view, &self.view.donor, self.effects);
        let staged = view.status.snapshot.as_ref();
        match repair {
            DonorRepair::Nothing => {}
            DonorRepair::Publish => {
                return Ok(match effects.inspect(view).await {
                    Ok(found) if staged.is_some_and(|staged| staged.revision != found.revision) => {
                        self.delete_pod().await?;
                        let message = "the rebuilt donor does not have the revision that was offered";
                        Some(Reason::DonorFailed.because(message))
                    }
                    Ok(_) => self.create_service().await.err(),
                    Err(CheckError::NoAnswer(_)) => Some(donor::staging(&donor.name)),
                    Err(CheckError::Rejected(finding)) if finding.reason == Reason::LeasesExpired => {
                        self.delete_pod().await?;
                        Some(finding)
                    }
                    Err(CheckError::Rejected(finding) | CheckError::Blocked(finding)) => Some(finding),
                });
            }
            DonorRepair::DeletePod => {
                if let Some(Health::Dead(finding)) = donor.pod.as_ref().map(donor::health) {
                    effects.warn(&view.restore, &finding).await;
                }
                self.delete_pod().await?;
            }
            DonorRepair::CreatePod => {
                self.delete_service().await?;
                let sha256 = staged.map(|staged| staged.sha256.as_str());
                self.builder.back_off();
                if let Err(finding) = async { self.create_pod(self.locate().await?.as_ref(), sha256).await }.await {
                    effects.warn(&view.restore, &finding).await;
                    return Ok(Some(finding));
                }
            }
        }
        Ok(None)
    }

    /// Also creates the pod's Secret if that is missing.
    async fn create_pod(&self, located: Option<&Located>, sha256: Option<&str>) -> Result<(), Finding> {
        let (view, donor) = (self.view, &self.view.donor);
        if donor.secret.is_none() {
            let secret = tls::secret(donor.metadata(), &donor.host());
            let secret = secret.map_err(|error| self.not_created("Secret", error))?;
            self.create("Secret", DonorObject::Secret(secret)).await?;
        }
        let store = located.map(|located| &located.store);
        let inputs = PodInputs { donor, settings: self.settings, store, claim: view.survivor_claim(), sha256 };
        self.create("pod", DonorObject::Pod(view.donor_spec().pod(&inputs))).await
    }

    async fn create_service(&self) -> Result<(), Finding> {
        let donor = &self.view.donor;
        if donor.service.is_some() {
            Ok(())
        } else {
            self.create("Service", DonorObject::Service(donor.new_service())).await
        }
    }

    async fn create(&self, kind: &str, object: DonorObject) -> Result<(), Finding> {
        self.effects.create(object).await.map_err(|cause| self.not_created(kind, cause))
    }

    fn not_created(&self, kind: &str, cause: impl std::fmt::Display) -> Finding {
        Reason::DonorRefused.because(format!("cannot create the donor's {kind} {}: {cause}", self.view.donor.name))
    }

    async fn delete_donor(&self) -> Result<(), E::Error> {
        self.delete_pod().await?;
        self.delete_service().await?;
        self.delete(self.view.donor.secret.clone().map(DonorObject::Secret)).await
    }

    async fn delete_pod(&self) -> Result<(), E::Error> {
        self.delete(self.view.donor.pod.clone().map(DonorObject::Pod)).await
    }

    async fn delete_service(&self) -> Result<(), E::Error> {
        self.delete(self.view.donor.service.clone().map(DonorObject::Service)).await
    }

    async fn delete(&self, object: Option<DonorObject>) -> Result<(), E::Error> {
        let Some(object) = object else { return Ok(()) };
        self.effects.delete(object).await
    }
}
