//! Restores a backup, or a surviving member's data, into an EtcdCluster, and rehearses that.
//!
//! For a whole restore this operator offers a container through the EtcdRestore's status. The cluster operator runs it
//! in a seed pod and switches over. A drill, and a restore of some keys, run in a pod of this operator's own.
//!
//! Data flows down this list, and no module imports one below it.

// What the stages share: a restore's identity, and what its pod is told.
mod capacity;
mod identity;

mod job;

// The stages of a reconcile. Only the first and the last do I/O.
mod observe;

mod view;

mod steps;

mod objects;

mod status;

mod act;

// The process around them, and the one that runs in a restore's pod.
mod metrics;

mod controller;
mod in_pod;
mod own_image;
mod testing;

use std::process::ExitCode;

pub use in_pod::{Task, run_task};
use objects::Settings;
pub use own_image::OwnImage;
use prometheus_client::registry::Registry;
use quorate_core::{api::EtcdRestore, metrics::ObjectGauges, runtime};

const PROGRAM: runtime::Program = runtime::Program {
    name: "restore-operator",
    old_name: "etcd-restore-operator",
    old_port: Some(19999),
    rules: include_str!("../../../charts/restore-operator/rules.yaml"),
    crd: runtime::Crd::of::<EtcdRestore>(),
};

/// What the simulator needs to run this operator's reconciles against a model. It is not a stable interface.
#[doc(hidden)]
pub mod simulation {
    pub use crate::{
        act::{Effects, take_step},
        identity::of as identity,
        job::Progress,
        objects::{Inputs, Settings},
        observe::{Observed, Target},
        steps::{is_final, point::Unresolved},
        testing::{restore, restore_of},
        view::RestoreView,
    };
}

/// Runs the operator until it is told to stop.
pub fn run(args: &runtime::Args, image: &OwnImage, ambient_credentials: bool) -> ExitCode {
    let mut registry = Registry::default();
    let metrics = ObjectGauges::register(&mut registry);
    runtime::run(&PROGRAM, args, registry, async |operator| {
        let (image, pull_policy) = image.find(&operator, &PROGRAM).await;
        let settings = Settings::new(image, pull_policy, ambient_credentials, |name| std::env::var(name).ok());
        let (triggers, metrics) = (observe::triggers(&operator), metrics.clone());
        let restores = controller::Restores { operator: operator.clone(), settings, metrics };
        quorate_core::controller::run(operator, restores, triggers).await;
    })
}
