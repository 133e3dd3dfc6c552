//! Asks the restore operator what a restore would do, through an EtcdRestore with `keys.dryRun`.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use kube::{ResourceExt, api::DeleteParams};
use quorate_core::{
    api::{EtcdRestore, KeysMode, RestoreKeys, RestorePhase},
    reason::Reason,
};
use tokio::{runtime::Handle, task::block_in_place};

use crate::{
    conditions,
    exit::{Failure, Outcome},
    output::{self, Progress},
    session::Session,
    wait,
};

/// How long an answer that the restore can do without may wait for the operator, or for its pod to start.
const STALL: Duration = Duration::from_secs(20);
/// A signal must still end the program soon.
const DELETE_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Question {
    /// Whether the store has the point.
    Point,
    /// What a restore of all the data would change.
    Everything,
    /// What the restore's own `keys` would change.
    Keys,
}

pub enum Answer {
    Found(Box<EtcdRestore>),
    /// With the operator's words, which name the nearest points.
    Unreachable(String),
}

/// `patience` is how long the change log may take to reach the point.
pub async fn ask(session: &Session, restore: &EtcdRestore, question: Question, patience: Duration) -> Outcome<Answer> {
    let everything = RestoreKeys { globs: vec!["*".to_owned()], mode: Some(KeysMode::Exact), dry_run: true };
    let mut dry_run = restore.clone();
    dry_run.spec.keys = Some(RestoreKeys { dry_run: true, ..restore.spec.keys.clone().unwrap_or(everything) });
    let name = format!("{}-dry-run-{:x}", restore.name_any(), Timestamp::now().subsec_microsecond());
    dry_run.metadata.name = Some(name.clone());
    validate(session, &dry_run).await?;
    // Set up first, since the reply to the creation may be lost.
    let _temporary = Temporary { session: Session { deadline: DELETE_DEADLINE, ..session.clone() }, name };
    let created = session.create(&dry_run, false).await?;

    let (asked, mut moved) = (Instant::now(), Instant::now());
    let look = |dry_run: EtcdRestore, progress: &mut Progress| {
        let status = dry_run.status.clone().unwrap_or_default();
        let ready = conditions::ready(&status.conditions);
        let is_final = status.phase.is_some_and(RestorePhase::is_final);
        let why = match ready.reason.is_empty() {
            true => "the restore operator has not answered".to_owned(),
            false => conditions::describe(&ready),
        };
        match ready.known_reason() {
            Some(Reason::PointUnreachable) if is_final || status.source.is_some() || asked.elapsed() >= patience => {
                return Some(Ok(Answer::Unreachable(ready.message)));
            }
            Some(Reason::PointUnreachable) => progress.step("Waiting for the change log to reach the point"),
            _ if status.phase == Some(RestorePhase::Succeeded)
                || (question == Question::Point && status.source.is_some()) =>
            {
                return Some(Ok(Answer::Found(Box::new(dry_run))));
            }
            _ if is_final || !status.reason.is_empty() => return Some(Err(Failure::bad_news(why))),
            None | Some(Reason::DonorPending) if moved.elapsed() < STALL => {}
            None | Some(Reason::DonorPending) if question == Question::Keys => {
                progress.step(&format!("Waiting: {why}"))
            }
            None | Some(Reason::DonorPending) => return Some(Err(Failure::new(why))),
            Some(_) => moved = Instant::now(),
        }
        None
    };
    let mut progress = Progress::new();
    progress.step(match question {
        Question::Point => "Looking for the point",
        Question::Everything | Question::Keys => "Comparing the backup with the cluster, which --yes leaves out",
    });
    wait::until(session, &created, &mut progress, look).await?
}

/// Has the API check the object, and store nothing. It must come before the object is created.
pub async fn validate(session: &Session, restore: &EtcdRestore) -> Outcome<()> {
    let spec = session.create(restore, true).await?.spec;
    // An older CRD drops these fields. Without `keys`, even a dry run would replace all the data.
    if (&spec.keys, spec.leases, spec.users) != (&restore.spec.keys, restore.spec.leases, restore.spec.users) {
        return Err(Failure::new(
            "the EtcdRestore CRD lacks spec.keys, spec.leases or spec.users: upgrade the restore operator",
        ));
    }
    if spec.history != restore.spec.history {
        return Err(Failure::new("the EtcdRestore CRD lacks spec.history: upgrade the restore operator"));
    }
    Ok(())
}

/// Deletes an EtcdRestore when it is dropped, which a signal and a timeout also do.
struct Temporary {
    session: Session,
    name: String,
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let (api, params) = (self.session.api::<EtcdRestore>(), DeleteParams::background());
        let action = format!("delete the EtcdRestore {}, which changes nothing", self.name);
        let delete = self.session.call(&action, api.delete(&self.name, &params));
        if let Err(failure) = block_in_place(|| Handle::current().block_on(delete)) {
            output::warn(&failure.message);
        }
    }
}
