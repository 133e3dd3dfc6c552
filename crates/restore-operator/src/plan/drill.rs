//! Drills: a donor that is checked and deleted, on a schedule.

use jiff::Timestamp;
use quorate_core::{api::Drill, cron::Cron};

use super::{
    Step,
    staging::{back_off, stage},
};
use crate::{donor::is_stuck, note::Note, observe::World};

pub(super) fn plan(world: &World, drill: &Drill, now: Timestamp) -> Step {
    if world.status.id.as_ref() != Some(&world.id) {
        return Step::Begin;
    }
    let cron = match Cron::new(&drill.schedule, drill.time_zone.as_deref()) {
        Ok(cron) => cron,
        Err(error) => {
            let invalid = Step::StandBy(Note::new("InvalidSpec", format!("spec.drill.{error}")));
            return back_off(world, now).unwrap_or(invalid);
        }
    };
    match &world.status.drill {
        Some(status) if status.running_since.is_some() => match stage(world, now) {
            Ok(fetched) => Step::FinishDrill(fetched),
            Err(Step::Watch(note)) if world.donor.pod.as_ref().is_some_and(|pod| is_stuck(pod, now)) => {
                let cause = format!("donor pod {} has not started; see its events", world.donor.name);
                Step::Fail(if note.reason == "DonorPending" { note } else { Note::new("DonorPending", cause) })
            }
            Err(step) => step,
        },
        Some(status) if status.passed == Some(true) && cron.due(&status.schedule, now).is_none() => {
            Step::AwaitDrill { next: cron.after(now) }
        }
        _ => back_off(world, now).unwrap_or(Step::StartDrill),
    }
}
