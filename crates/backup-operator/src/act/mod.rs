//! Stage 5: carries out the step, audits the store, and writes status and events.

mod back_up;
mod clients;
mod followers;
mod kit;
mod run;

use std::time::Duration;

pub use clients::{Clients, Live};
use jiff::Timestamp;
use quorate_core::{
    api::{EtcdBackup, EtcdBackupStatus},
    controller::{Next, ObjectKey},
    schedule::until,
    status::StatusWriter,
};
pub use run::Context;
use run::{Reconcile, Run, Stop};

use crate::{
    clock,
    observe::{audit, demands::Demands},
    settings, status,
    steps::Step,
    view::hibernation,
};

/// Secrets, buckets and endpoints are not watched, so only another try finds that one has been fixed.
const RECHECK: Duration = Duration::from_secs(5);
/// How often the log's progress is reported while the cluster waits for it.
const WHILE_AWAITED: Duration = Duration::from_millis(500);
/// Timers run on the monotonic clock and slots on the wall clock, which can jump.
const LONGEST_REQUEUE: Duration = Duration::from_secs(60);

/// Fails only if status cannot be written. Any other failure is reported in `Ready`.
pub async fn apply<C: Clients>(
    context: &Context<C>,
    backup: &EtcdBackup,
    demands: Demands,
    step: Step,
    status: EtcdBackupStatus,
) -> Result<Next, kube::Error> {
    let before = backup.status.clone().unwrap_or_default();
    context.metrics.show(backup, &before);
    // Now, because an upload may take long. A new chain is not followed until it is in the stored status.
    context.followers.sync(backup, &status);

    context.followers.set_awaited(&ObjectKey::of(backup), demands.log_up_to.is_some());
    let writer = StatusWriter::new(context.clients.kube(), backup.clone());
    let reconcile = &mut Reconcile { context, backup, demands, writer, status };
    let keeps_kit = matches!(step, Step::Wait { .. } | Step::Check { .. } | Step::Hibernated);
    let mut next = match step {
        Step::Inherited | Step::Finished => Next::OnChange,
        // A schedule that takes no backups is still audited.
        Step::Invalid(_) | Step::Suspended | Step::Hibernated => Next::After(LONGEST_REQUEUE),
        Step::Wait { until } => requeue_at(until),
        Step::Check { next } => check(reconcile, next).await,
        Step::Run { slot } => back_up(reconcile, slot).await?,
    };
    // Boxed, so that an idle schedule's reconcile stays small.
    if keeps_kit
        && !Box::pin(kit::refresh(reconcile)).await
        && let Next::After(pause) = &mut next
    {
        *pause = RECHECK.min(*pause);
    }
    refresh_log(reconcile);
    if audit(reconcile, &before).await? {
        next = Next::After(Duration::ZERO);
    }
    reconcile.write_status().await?;
    let chain = reconcile.status.continuous.as_ref().and_then(|log| log.chain.as_ref());
    if let Next::After(delay) = &mut next
        && chain.is_some_and(|chain| Some(chain.stored.revision) < demands.log_up_to)
        && context.followers.report(&ObjectKey::of(backup)).is_some_and(|report| report.health.is_sound())
    {
        *delay = WHILE_AWAITED.min(*delay);
    }
    context.followers.sync(backup, &reconcile.status);
    context.metrics.show(backup, &reconcile.status);
    for event in status::events(&before, &reconcile.status) {
        context.clients.publish(backup, event).await;
    }
    Ok(next)
}

/// Tries whether the store and etcd can be reached as the spec says. It writes to neither.
async fn check<C: Clients>(reconcile: &mut Reconcile<'_, C>, next: Timestamp) -> Next {
    let outcome = async {
        let run = Run::open(reconcile, Some(next)).await?;
        run.find().await?;
        if let Some(slot) = reconcile.status.last_backup.as_ref().and_then(|stored| stored.slot) {
            run.series.check_listed(slot).await.map_err(|error| run.explain(&error))?;
        }
        run.select().await.map(drop)
    };
    match outcome.await {
        Ok(()) => {
            status::show_last_success(&mut reconcile.status, clock::now());
            requeue_at(next)
        }
        Err(finding) if hibernation::excuses(&reconcile.status, &finding, clock::now()) => Next::After(RECHECK),
        Err(finding) => {
            status::not_ready(&mut reconcile.status, &finding, clock::now());
            Next::After(RECHECK.min(until(next, clock::now())))
        }
    }
}

async fn back_up<C: Clients>(reconcile: &mut Reconcile<'_, C>, slot: Option<Timestamp>) -> Result<Next, kube::Error> {
    let outcome = back_up::run(reconcile, slot).await;
    if let (Err(Stop::Failed(finding)), None) = (&outcome, &reconcile.status.attempt)
        && hibernation::excuses(&reconcile.status, finding, clock::now())
    {
        return Ok(Next::After(RECHECK));
    }
    reconcile.context.metrics.count_attempt(outcome.is_ok());
    let (policy, status) = (settings::policy(&reconcile.backup.spec), &mut reconcile.status);
    match outcome {
        Ok(success) => {
            status::succeeded(status, success, &policy, clock::now());
            // A request or the change log may need another backup.
            Ok(Next::After(Duration::ZERO))
        }
        Err(Stop::Failed(finding)) => {
            status::failed(status, &finding, &policy, clock::now());
            Ok(status.next_run.map_or(Next::After(RECHECK), requeue_at))
        }
        Err(Stop::StatusNotWritten(error)) => Err(error),
    }
}

/// Compares status with the store, if that is due. Returns whether a backup has to be taken again.
async fn audit<C: Clients>(reconcile: &mut Reconcile<'_, C>, before: &EtcdBackupStatus) -> Result<bool, kube::Error> {
    let (context, backup) = (reconcile.context, reconcile.backup);
    let Some(slot) = reconcile.status.last_backup.as_ref().and_then(|stored| stored.slot) else { return Ok(false) };
    let Some(known) = context.audits.begin(backup, slot) else { return Ok(false) };
    // The store may hang, so write what is known. After a new backup, wait to learn what retention left of the window.
    if reconcile.status.last_backup == before.last_backup {
        reconcile.write_status().await?;
    }
    let read = async {
        let run = Run::open(reconcile, Some(slot)).await.map_err(|finding| finding.message)?;
        match Box::pin(neighbours(&run, slot)).await {
            Ok(neighbours) => status::shares_path(&mut reconcile.status, &neighbours, clock::now()),
            Err(error) => tracing::debug!(%error, "cannot check who else writes to the path"),
        }
        audit::read(&run.series, slot, &reconcile.status, &known).await.map_err(|error| error.to_string())
    };
    let read = read.await.inspect_err(|cause| tracing::debug!(cause, "cannot check what the store holds"));
    let Ok(contents) = read else { return Ok(false) };
    let needs_backup = status::audited(&mut reconcile.status, &contents, &settings::policy(&backup.spec), clock::now());
    context.audits.remember(backup, contents.ranges);
    refresh_log(reconcile);
    Ok(needs_backup)
}

async fn neighbours<C: Clients>(
    run: &Run<'_, C>,
    slot: Timestamp,
) -> Result<Vec<quorate_archive::Neighbour>, quorate_archive::Error> {
    let mut found = run.series.neighbours(slot).await?;
    // After a restore, another schedule of the same cluster may have been the first to back it up.
    if !found.is_empty()
        && let Ok(selection) = run.select().await
    {
        let is_ours = |id: &str| selection.members.iter().any(|member| member.cluster_id.to_string() == id);
        found.retain(|other| !is_ours(&other.newest.cluster_id));
    }
    Ok(found)
}

/// The follower goes on while a reconcile waits for I/O.
fn refresh_log<C: Clients>(reconcile: &mut Reconcile<'_, C>) {
    let report = reconcile.context.followers.report(&ObjectKey::of(reconcile.backup));
    status::log::refresh(&mut reconcile.status, &reconcile.backup.spec, report, clock::now());
}

fn requeue_at(time: Timestamp) -> Next {
    Next::After(until(time, clock::now()).min(LONGEST_REQUEUE))
}
