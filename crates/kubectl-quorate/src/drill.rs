//! `drill`: asks a drill to run now.

use clap_complete::ArgValueCandidates;
use jiff::Timestamp;
use kube::ResourceExt;
use quorate_core::{
    api::{DrillRun, EtcdRestore, RUN_NOW_ANNOTATION},
    reason::Reason,
};
use serde_json::json;

use crate::{
    complete, conditions,
    exit::{Code, Failure, Outcome},
    lease,
    output::{self, Format, Progress, plain, relative},
    session::Session,
    wait::{self, WaitOptions},
};

#[derive(clap::Args)]
pub struct Args {
    /// An EtcdRestore with spec.drill
    #[arg(add = ArgValueCandidates::new(complete::names::<EtcdRestore>))]
    name: String,
    #[command(flatten)]
    waiting: WaitOptions,
}

pub async fn run(session: &Session, Args { name, waiting }: Args, format: Format) -> Outcome {
    let drill: EtcdRestore = session.get(&name).await?;
    if drill.spec.drill.is_none() {
        return Err(Failure::usage(format!("EtcdRestore {name:?} is no drill: it has no spec.drill")));
    }
    lease::warn_if_stopped(session, "restore", drill.status.as_ref().and_then(|status| status.managed_by.as_deref()))
        .await;
    let request = Timestamp::now().to_string();
    let asked = session.run_now(&drill, &request).await?;
    if waiting.no_wait {
        format.print(&json!({"name": name, "request": request}), |_| format!("Asked {name} to run."))?;
        return Ok(Code::DONE);
    }
    let mut progress = Progress::new();
    let follow = wait::until(session, &asked, &mut progress, |now, progress| look(&asked, now, progress));
    let run = waiting.limit(&format!("The request to {name} stands."), follow).await??;
    drop(progress);
    format.print(&run, |run| {
        let age = run.data_time.map(|time| format!(" The data is of {}.", relative(time, Timestamp::now())));
        plain(&format!("{}: {}.{}", run.reason, run.message, age.unwrap_or_default()))
    })?;
    Ok(if run.passed { Code::DONE } else { Code::BAD_NEWS })
}

fn look(asked: &EtcdRestore, now: EtcdRestore, progress: &mut Progress) -> Option<Outcome<DrillRun>> {
    // A later request replaces ours. Its run begins after ours was made, so it satisfies ours too.
    let [ours, latest] = [asked, &now].map(|drill| drill.annotations().get(RUN_NOW_ANNOTATION).cloned());
    let is_ours = |request: &Option<String>| request.is_some() && [&ours, &latest].contains(&request);
    let status = now.status.unwrap_or_default();
    let ready = conditions::ready(&status.conditions);
    if let Some(run) = status.drill.iter().flat_map(|drill| &drill.results).find(|run| is_ours(&run.request)) {
        if ready.known_reason() == Some(Reason::RecipientsChanged) {
            output::warn(&ready.message);
        }
        return Some(Ok(run.clone()));
    }
    match status.drill.filter(|drill| drill.running_since.is_some()) {
        Some(drill) if is_ours(&drill.request) => progress.step("Restoring the newest backup"),
        _ if latest.is_none() => return Some(Err(Failure::new("somebody removed the request"))),
        Some(_) => progress.step("Waiting for a drill that is under way"),
        None if ready.known_reason() == Some(Reason::InvalidSpec)
            && status.observed_generation == now.metadata.generation =>
        {
            return Some(Err(Failure::bad_news(conditions::describe(&ready))));
        }
        None => progress.step("Waiting for the restore operator"),
    }
    None
}
