//! Drills: a seed that is proven and deleted, on a schedule.

use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use quorate_core::{
    api::{Drill, DrillStatus, ResolvedSource, StagedSnapshot, parse_duration},
    reason::{Finding, Reason},
    schedule::{Schedule, until},
    seed::{Outcome, is_stuck},
};

use super::{
    staging::{back_off, own_pod},
    step::Step,
};
use crate::view::RestoreView;

pub(super) fn next(view: &RestoreView, drill: &Drill) -> Step {
    if !view.has_begun() {
        return Step::Begin;
    }
    let schedule = match Schedule::parse(&drill.schedule, drill.time_zone.as_deref()) {
        Ok(schedule) => schedule,
        Err(error) => {
            let invalid = Step::Postpone(Reason::InvalidSpec.because(format!("spec.drill.{error}")));
            return back_off(view).unwrap_or(invalid);
        }
    };
    match &view.status.drill {
        Some(status) if status.running_since.is_some() => match own_pod(view) {
            Ok(Outcome::Staged(staged)) => match unmet(view, status, &staged) {
                Some(finding) => Step::FailDrill(Box::new(staged), finding),
                None => Step::PassDrill(staged),
            },
            Ok(_) => Step::DeletePod,
            Err(Step::Watch(finding)) if let Some(pod) = view.pod.as_ref().filter(|pod| is_stuck(pod, view.now)) => {
                let silent =
                    Reason::DonorPending.because(format!("pod {} has not started; see its events", pod.name_any()));
                Step::Fail(if finding.reason == Reason::DonorPending { finding } else { silent })
            }
            Err(step) => step,
        },
        Some(status) if view.request().is_some_and(|request| status.request != Some(request)) => Step::StartDrill,
        // A run that found too little is over, since another try would find the same.
        Some(status)
            if view.status.retry.is_none()
                && !view.is_edited()
                && schedule.due(&status.schedule, view.now).is_none()
                && !can_prove_new_recipients(view, status) =>
        {
            Step::AwaitDrill(Some(schedule.next(&status.schedule)))
        }
        _ => back_off(view).unwrap_or(Step::StartDrill),
    }
}

/// Whether there is a snapshot for other recipients than the last success had, and no drill has met it yet.
fn can_prove_new_recipients(view: &RestoreView, status: &DrillStatus) -> bool {
    let Some((wanted, newest)) = view.recipients().zip(view.newest_backup()) else { return false };
    let proven = status.last_success.as_ref().and_then(|success| success.recipients.as_ref());
    proven.is_some_and(|proven| *proven != wanted)
        && newest.recipients == wanted
        && status.newest_backup.as_ref() != Some(&newest.path)
}

/// What `drill.expect` asks for, and the data lacks.
fn unmet(view: &RestoreView, status: &DrillStatus, staged: &StagedSnapshot) -> Option<Finding> {
    let (expected, mut lacks) = (view.expectation(), Vec::new());
    match (expected.min_keys, staged.keys) {
        (Some(least), Some(keys)) if keys < least => {
            lacks.push(format!("minKeys is {least}, and there are {keys} keys"))
        }
        (Some(_), None) => lacks.push("minKeys is set, and this etcd's keys cannot be counted".to_owned()),
        _ => {}
    }
    if let Some(most) = &expected.max_age {
        let time = view.status.source.as_ref().and_then(ResolvedSource::data_time);
        match (parse_duration(most), time) {
            (Err(error), _) => lacks.push(format!("maxAge: {error}")),
            (_, None) => lacks.push("maxAge is set, and the backup has no manifest to tell its age".to_owned()),
            (Ok(limit), Some(time)) if age(view, time, status.running_since.unwrap_or(view.now)) > limit => {
                lacks.push(format!("maxAge is {most}, and the data is of {time:.0}"));
            }
            _ => {}
        }
    }
    let unmatched = (0..).zip(&expected.keys).filter(|(position, _)| staged.unmatched.contains(position));
    lacks.extend(unmatched.map(|(_, glob)| format!("no key matches {glob:?}")));
    let message = format!("revision {} does not meet spec.drill.expect: {}", staged.revision, lacks.join("; "));
    (!lacks.is_empty()).then(|| Reason::ExpectationFailed.because(message))
}

/// A cluster writes nothing while it hibernates, so that time does not count.
fn age(view: &RestoreView, data: Timestamp, now: Timestamp) -> Duration {
    let hibernation = view.backup.as_ref().and_then(|backup| backup.status.as_ref()?.hibernation);
    let asleep = hibernation.map(|span| until(span.until.unwrap_or(now), span.since.max(data)));
    until(now, data).saturating_sub(asleep.unwrap_or_default())
}
