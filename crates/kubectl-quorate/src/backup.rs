//! `backup`: asks an EtcdBackup to run now.

use std::time::{Duration, Instant};

use clap_complete::ArgValueCandidates;
use jiff::Timestamp;
use kube::ResourceExt;
use quorate_core::{
    api::{Condition, ConditionStatus, EtcdBackup, EtcdCluster, RUN_NOW_ANNOTATION},
    reason::{
        Reason,
        condition::{DEGRADED, READY},
    },
};
use serde_json::json;

use crate::{
    complete, conditions,
    exit::{Code, Failure, Outcome},
    lease,
    output::{self, Format, Progress, bytes, or_dash},
    session::Session,
    sources,
    wait::{self, WaitOptions},
};

/// A repeated failure does not change status. If an old one is still shown after this long, the new attempt failed too.
const REPEAT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Args {
    /// An EtcdBackup, or an EtcdCluster that has one schedule
    #[arg(add = ArgValueCandidates::new(complete::names::<EtcdBackup>))]
    name: String,
    #[command(flatten)]
    waiting: WaitOptions,
}

#[derive(Debug, PartialEq)]
enum State {
    Done,
    Withdrawn,
    Working(String),
    Failing { message: String, is_new: bool },
}

pub async fn run(session: &Session, Args { name, waiting }: Args, format: Format) -> Outcome {
    let backup = choose(session, &name).await?;
    let (name, request) = (backup.name_any(), Timestamp::now().to_string());
    if backup.status.as_ref().is_some_and(|status| status.is_hibernated()) {
        return Err(Failure::new(format!("the cluster of {name} hibernates. Raise its spec.size to wake it first")));
    }
    lease::warn_if_stopped(session, "backup", backup.status.as_ref().and_then(|status| status.managed_by.as_deref()))
        .await;
    let asked = session.run_now(&backup, &request).await?;
    if waiting.no_wait {
        format.print(&json!({"name": name, "request": request}), |_| format!("Asked {name} for a backup."))?;
        return Ok(Code::DONE);
    }
    let done = waiting.limit(&format!("The request to {name} stands."), follow(session, &asked)).await?;
    let status = done.status.unwrap_or_default();
    if let Some(degraded) = conditions::holding(&status.conditions, DEGRADED) {
        output::warn(&conditions::describe(degraded));
    }
    let (revision, stored) = (status.etcd_revision, status.last_backup);
    let result = json!({"name": name, "request": request, "revision": revision, "backup": stored});
    format.print(&result, |_| {
        let (path, size) = stored.as_ref().map(|stored| (&stored.path, bytes(stored.size))).unzip();
        format!("Revision {} is in {} ({}).", or_dash(revision), or_dash(path), or_dash(size))
    })?;
    Ok(Code::DONE)
}

async fn choose(session: &Session, name: &str) -> Outcome<EtcdBackup> {
    if let Some(backup) = session.find(name).await? {
        return Ok(backup);
    }
    match session.find::<EtcdCluster>(name).await? {
        Some(cluster) => sources::only_schedule(session.readable().await?, &cluster),
        None => Err(session.missing("EtcdBackup or EtcdCluster", name)),
    }
}

async fn follow(session: &Session, asked: &EtcdBackup) -> Outcome<EtcdBackup> {
    let mut failing_since = None;
    let look = |backup: EtcdBackup, progress: &mut Progress| match state(asked, &backup) {
        State::Done => Some(Ok(backup)),
        State::Withdrawn => Some(Err(Failure::new("somebody removed the request"))),
        State::Working(step) => {
            failing_since = None;
            progress.step(&step);
            None
        }
        State::Failing { message, is_new } => (is_new
            || failing_since.get_or_insert_with(Instant::now).elapsed() > REPEAT)
            .then(|| Err(Failure::bad_news(format!("the backup failed, and the operator keeps trying: {message}")))),
    };
    wait::until(session, asked, &mut Progress::new(), look).await?
}

fn state(asked: &EtcdBackup, now: &EtcdBackup) -> State {
    let status = now.status.clone().unwrap_or_default();
    // A later request replaces ours. Its backup begins after ours was made, so it satisfies ours too.
    let [ours, latest] = [asked, now].map(|backup| backup.annotations().get(RUN_NOW_ANNOTATION));
    if status.last_request.is_some() && [ours, latest].contains(&status.last_request.as_ref()) {
        return State::Done;
    }
    if latest.is_none() {
        return State::Withdrawn;
    }
    let is_taken_up = status.request.as_ref().map(|request| &request.value) == latest;
    let ready = Condition::find(&status.conditions, READY).filter(|ready| ready.status == ConditionStatus::False);
    match (&status.attempt, ready) {
        _ if status.is_hibernated() => State::Working("Waiting for the cluster to wake".into()),
        (Some(_), _) if !is_taken_up => State::Working("Waiting for a backup that is under way".into()),
        _ if !is_taken_up => State::Working("Waiting for the backup operator".into()),
        (Some(attempt), _) => State::Working(format!("Uploading a snapshot of {}", attempt.member.name)),
        (None, Some(ready)) if ready.reason == Reason::Defragmenting.name() => {
            State::Working(format!("Waiting: {}", ready.message))
        }
        (None, Some(ready)) if ready.reason != Reason::Suspended.name() => State::Failing {
            message: conditions::describe(ready),
            is_new: status.last_failure != asked.status.as_ref().and_then(|status| status.last_failure.clone()),
        },
        _ => State::Working("Waiting for a turn to upload".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{NOW, backup, condition};

    #[test]
    fn only_a_backup_that_began_after_the_request_answers_it() {
        let with = |value: &str, status| {
            backup(json!({"metadata": {"annotations": {RUN_NOW_ANNOTATION: value}}, "status": status}))
        };
        let asked = with("ours", json!({"lastRequest": "older"}));
        assert!(matches!(state(&asked, &asked), State::Working(_)));
        assert!(matches!(state(&asked, &with("later", json!({"lastRequest": "older"}))), State::Working(_)));
        for (value, served) in [("ours", "ours"), ("later", "later"), ("later", "ours")] {
            assert_eq!(state(&asked, &with(value, json!({"lastRequest": served}))), State::Done);
        }
        assert_eq!(state(&asked, &backup(json!({}))), State::Withdrawn);

        let mut status = json!({"conditions": [condition("Ready", "False", "AccessDenied")]});
        assert!(matches!(state(&asked, &with("ours", status.clone())), State::Working(_)), "it failed before");
        status["request"] = json!({"value": "ours", "slot": NOW});
        assert!(matches!(state(&asked, &with("ours", status.clone())), State::Failing { is_new: false, .. }));
        status["lastFailure"] = json!({"time": NOW, "reason": "AccessDenied", "message": "words"});
        let failing = State::Failing { message: "AccessDenied: words".into(), is_new: true };
        assert_eq!(state(&asked, &with("ours", status)), failing);
    }
}
