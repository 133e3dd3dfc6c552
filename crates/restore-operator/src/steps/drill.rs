//! Drills: a seed that is proven and deleted, on a schedule.

use kube::ResourceExt;
use quorate_core::{
    api::Drill,
    reason::Reason,
    schedule::Schedule,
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
            Ok(Outcome::Staged(staged)) => Step::PassDrill(staged),
            Ok(_) => Step::DeletePod,
            Err(Step::Watch(finding)) if let Some(pod) = view.pod.as_ref().filter(|pod| is_stuck(pod, view.now)) => {
                let silent =
                    Reason::DonorPending.because(format!("pod {} has not started; see its events", pod.name_any()));
                Step::Fail(if finding.reason == Reason::DonorPending { finding } else { silent })
            }
            Err(step) => step,
        },
        Some(status) if status.passed == Some(true) && schedule.due(&status.schedule, view.now).is_none() => {
            Step::AwaitDrill(Some(schedule.next(&status.schedule)))
        }
        _ => back_off(view).unwrap_or(Step::StartDrill),
    }
}
