//! Stage 6: carries out a step, and puts its result in the status. All I/O goes through [`Effects`].

mod effects;
mod kube_effects;
mod source;

use std::time::Duration;

pub use effects::Effects;
use jiff::SignedDuration;
use kube::ResourceExt;
pub use kube_effects::KubeEffects;
use quorate_archive::UNKNOWN_TTL;
use quorate_core::{
    api::{EtcdRestoreStatus, REQUESTED_BY_ANNOTATION, RestorePhase, StagedSnapshot, SurvivorRequest, SwitchPhase},
    controller::Next,
    reason::{Finding, Reason},
    schedule::until,
};

use crate::{
    capacity::Capacity,
    objects::{self, Inputs, Settings},
    status::StatusBuilder,
    steps::{
        self, FINALIZER, Step, behind, cached_failure, expiry, order,
        point::{self, Verdict},
    },
    view::RestoreView,
};

/// Secrets, buckets and other restores are not watched, so a change to one is found by requeueing.
const REQUEUE: Next = Next::After(Duration::from_secs(3));
/// For a snapshot that cannot be used, and may never be.
const LATER: Next = Next::After(Duration::from_secs(10));
const AT_ONCE: Next = Next::After(Duration::ZERO);
/// Timers stop while the machine is suspended, and a drill's slot may be weeks away.
const MAX_REQUEUE: Duration = Duration::from_mins(5);
/// How soon a drill notices that its EtcdBackup has other recipients.
const RECIPIENTS_PERIOD: Duration = Duration::from_secs(20);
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
    if let Some(switch) = view.own_switch().filter(|switch| switch.phase != SwitchPhase::Seeding)
        && !matches!(step, Step::SetFinalizer(_) | Step::Idle)
    {
        builder.status.replaced = switch.replaces;
    }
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
        use Step::*;
        let (view, now) = (self.view, self.builder.now);
        // A pod with a result stays until the next reconcile, so that a crash in between does not repeat its work.
        if let (
            Some(pod),
            Begin | Finish(..) | Postpone(_) | AwaitDrill(_) | StartDrill | Fail(_) | DeletePod | SetFinalizer(false),
        ) = (&view.pod, &step)
        {
            self.effects.delete(pod).await?;
        }
        let is_waiting =
            matches!(step, Postpone(_) | Wait(_) | Watch(_) | FollowSwitch(_) | AwaitCluster | Fail(_) | DeletePod);
        match step {
            Begin => self.begin(),
            RecordPredecessors(predecessors) => self.builder.status.predecessors = Some(predecessors),
            AskForSurvivor => self.ask_for_survivor(),
            ReleaseSurvivor => self.builder.status.survivor = None,
            RecordRevision => return Ok(self.record_revision().await),
            Resolve => return Ok(self.resolve().await),
            Offer | CreatePod => return Ok(self.start(step == Offer).await),
            Withdraw => self.builder.withdraw(),
            AwaitCluster | DeletePod => {}
            Watch(finding) => self.watch(finding).await,
            Fail(finding) => {
                self.builder.status.refusal = cached_failure::record(view, &finding);
                self.builder.fail(finding);
            }
            BackOff(then) => return Ok(Next::After(until(then, now))),
            SetFinalizer(is_wanted) => self.set_finalizer(is_wanted).await?,
            RecordStaged(staged) => self.record_staged(staged).await,
            Wait(finding) | FollowSwitch(finding) => self.builder.progress(finding),
            Postpone(finding) => self.builder.postpone(finding),
            Finish(phase, finding) => self.builder.finish(phase, finding),
            FinishKeys(result) => self.builder.finish_keys(*result, view.restore.spec.is_dry_run()),
            Idle => return Ok(Next::OnChange),
            StartDrill => self.builder.start_drill(view),
            PassDrill(staged) => self.builder.pass_drill(staged, view),
            FailDrill(staged, finding) => self.builder.fail_drill(*staged, finding),
            AwaitDrill(next) => {
                self.builder.await_drill(next, view);
                let longest = if view.backup.is_some() { RECIPIENTS_PERIOD } else { MAX_REQUEUE };
                return Ok(Next::After(next.map_or(longest, |next| until(next, now).min(longest))));
            }
        }
        Ok(if is_waiting { REQUEUE } else { AT_ONCE })
    }

    fn begin(&mut self) {
        let (restore, created) = (&self.view.restore, order::created(&self.view.restore));
        self.builder.begin(&self.view.id, created);
        // Somebody else may have made an edit.
        let by = restore.annotations().get(REQUESTED_BY_ANNOTATION).filter(|_| created.is_some());
        self.builder.status.requested_by = by.map(|name| name.chars().take(253).collect());
    }

    fn ask_for_survivor(&mut self) {
        let member = self.view.restore.spec.from_member.clone().unwrap_or_default();
        self.builder
            .staging(Reason::StoppingSurvivor.because(format!("waiting for the cluster operator to stop {member}")));
        let cluster_uid = self.view.cluster().and_then(ResourceExt::uid).unwrap_or_default();
        self.builder.status.survivor = Some(SurvivorRequest { member, cluster_uid });
    }

    async fn set_finalizer(&self, is_wanted: bool) -> Result<(), E::Error> {
        let others = self.view.restore.finalizers().iter().filter(|name| *name != FINALIZER).cloned();
        let all = others.chain(is_wanted.then(|| FINALIZER.to_owned())).collect();
        self.effects.set_finalizers(&self.view.restore, all).await
    }

    async fn record_revision(&mut self) -> Next {
        let Some(cluster) = self.view.cluster() else { return REQUEUE };
        match self.effects.revision(cluster).await {
            Ok(start) => self.builder.status.keys = Some(start),
            Err(finding) => return self.postpone(finding, REQUEUE),
        }
        AT_ONCE
    }

    async fn resolve(&mut self) -> Next {
        let restore = &self.view.restore;
        match point::judge(self.view, self.effects.resolve(restore).await) {
            Verdict::Use(source) => {
                if source.possibly_stale {
                    let message = format!("{} was taken without quorum, and may lack acknowledged writes", source.path);
                    self.effects.warn(restore, &Reason::PossiblyStale.because(message)).await;
                }
                self.builder.resolved(*source);
            }
            Verdict::RetrySoon(finding) => return self.postpone(finding, REQUEUE),
            Verdict::RetryLater(finding) => return self.postpone(finding, LATER),
            Verdict::Fail(finding) if restore.spec.drill.is_some() => self.builder.fail(finding),
            Verdict::Fail(finding) => self.builder.finish(RestorePhase::Failed, finding),
        }
        AT_ONCE
    }

    fn postpone(&mut self, finding: Finding, requeue: Next) -> Next {
        self.builder.postpone(finding);
        requeue
    }

    /// Makes the offer, or creates our own pod.
    async fn start(&mut self, is_offer: bool) -> Next {
        let view = self.view;
        let inputs = match self.effects.inputs(view).await {
            Ok(inputs) => inputs,
            // Retention may have taken the snapshot meanwhile. If its manifest is left, the same one is found again.
            Err(finding) if finding.reason == Reason::ObjectNotFound => {
                self.builder.lose_source(finding);
                return REQUEUE;
            }
            Err(finding) => return self.postpone(finding, REQUEUE),
        };
        if let Some(finding) = known_failure(view, &inputs) {
            return self.postpone(finding, LATER);
        }
        (self.builder.status.etag, self.builder.status.refusal) = (inputs.etag.clone(), None);
        let (offer, policy) = (objects::offer(view, self.settings, &inputs), inputs.policy(view));
        if is_offer {
            self.builder.offer(offer);
        } else if let Err(cause) = self.effects.create(objects::pod(view, &offer, &policy), &policy).await {
            self.builder.fail(Reason::DonorRefused.because(format!("cannot create the pod: {cause}")));
        } else {
            self.builder.set_progress(0, None);
            self.builder.staging(Reason::Staging.because("the pod is starting"));
        }
        REQUEUE
    }

    async fn watch(&mut self, finding: Finding) {
        let (view, last) = (self.view, self.view.status.progress);
        if last.is_none_or(|last| view.now.duration_since(last.updated_at) >= PROGRESS_PERIOD)
            && let Some(pod) = view.pod.as_ref().or(view.seed.as_ref())
            && let Some(new) = self.effects.progress(pod).await
            // The later containers have nothing to report.
            && last.is_none_or(|last| (last.bytes, last.revision) < (new.bytes, new.revision))
        {
            self.builder.set_progress(new.bytes, new.revision);
        }
        self.builder.staging(finding);
    }

    async fn record_staged(&mut self, staged: StagedSnapshot) {
        let (view, unknown_ttls) = (self.view, staged.unknown_ttls);
        self.builder.status.revisions_behind = behind::revisions(view, staged.revision);
        self.builder.staged(staged);
        if let Some(message) = behind::describe(&self.builder.status) {
            self.effects.warn(&view.restore, &Reason::BehindCluster.because(message)).await;
        }
        if unknown_ttls > 0 {
            let message = format!(
                "the change log lacks the TTLs of {unknown_ttls} leases, so they get {UNKNOWN_TTL} s and keep their \
                 keys. Revoke those that nobody holds"
            );
            self.effects.warn(&view.restore, &Reason::UnknownTTL.because(message)).await;
        }
    }
}

/// How a pod would fail, if that is known without one.
fn known_failure(view: &RestoreView, inputs: &Inputs) -> Option<Finding> {
    let scratch = Capacity::of_pod(inputs.policy(view).resources.as_ref());
    let size = view.status.source.as_ref().and_then(|source| source.size).filter(|size| !scratch.holds(*size));
    size.map(|size| scratch.too_large(Some(size))).or_else(|| cached_failure::find(view, inputs.etag.as_deref()))
}
