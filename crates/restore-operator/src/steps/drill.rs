//! Drills: a donor that is checked and deleted, on a schedule.

use quorate_core::{api::Drill, reason::Reason, schedule::Schedule};

use super::{
    staging::{back_off, running_donor},
    step::Step,
};
use crate::{donor::is_stuck, view::RestoreView};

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
        Some(status) if status.running_since.is_some() => match running_donor(view) {
            Ok(fetched) => Step::FinishDrill(fetched),
            Err(Step::WatchDonor(finding)) if view.donor.pod.as_ref().is_some_and(|pod| is_stuck(pod, view.now)) => {
                let cause = format!("donor pod {} has not started; see its events", view.donor.name);
                Step::FailDonor(if finding.reason == Reason::DonorPending {
                    finding
                } else {
                    Reason::DonorPending.because(cause)
                })
            }
            Err(step) => step,
        },
        Some(status) if status.passed == Some(true) && schedule.due(&status.schedule, view.now).is_none() => {
            Step::AwaitDrill(Some(schedule.next(&status.schedule)))
        }
        _ => back_off(view).unwrap_or(Step::StartDrill),
    }
}
