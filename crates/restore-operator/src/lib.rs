//! Restores a backup, or a surviving member's data, into an EtcdCluster, and rehearses that.
//!
//! This operator stages the data in a donor, a private one-member etcd, and offers it through the EtcdRestore's
//! status. The cluster operator clones the donor and switches over. Nothing here touches the cluster itself.
//!
//! Data flows down this list, and no module imports one below it.

// What the stages share: a restore's identity, what is done to a donor's etcd, and how a donor is laid out.
mod identity;

pub mod freeze;
pub mod leases;
pub mod replay;

mod donor;

// The stages of a reconcile. Only the first and the last do I/O.
mod observe;

mod view;

mod steps;

mod status;

mod act;

// The process around them, and the one that runs in a donor's pod.
mod metrics;

mod controller;
mod in_pod;
mod own_image;
mod testing;

use std::process::ExitCode;

pub use donor::Job;
use donor::{AMBIENT_ENDPOINTS, Settings};
pub use in_pod::run_job;
pub use own_image::OwnImage;
use prometheus_client::registry::Registry;
use quorate_core::{api::EtcdRestore, metrics::ObjectGauges, runtime};

const PROGRAM: runtime::Program = runtime::Program {
    name: "restore-operator",
    old_name: "etcd-restore-operator",
    old_port: Some(19999),
    rules: include_str!("../../../charts/restore-operator/rules.yaml"),
    crd: quorate_core::api::crd::<EtcdRestore>,
};

/// What the simulator needs to run this operator's reconciles against a model. It is not a stable interface.
#[doc(hidden)]
pub mod simulation {
    pub use crate::{
        act::{DonorObject, Effects, Located, take_step},
        donor::{CheckError, Contents, Donor, DonorProgress, Settings},
        identity::of as identity,
        observe::{Observed, Target},
        steps::is_final,
        testing::{restore, restore_of, running_pod},
        view::RestoreView,
    };
}

/// Runs the operator until it is told to stop.
pub fn run(args: &runtime::Args, image: &OwnImage, ambient_credentials: bool) -> ExitCode {
    let mut registry = Registry::default();
    let metrics = ObjectGauges::register(&mut registry);
    runtime::run(&PROGRAM, args, registry, async |operator| {
        let (image, pull_policy) = image.find(&operator, &PROGRAM).await;
        let ambient_endpoints = std::env::var(AMBIENT_ENDPOINTS).ok();
        let settings = Settings { image, pull_policy, ambient_credentials, ambient_endpoints };
        let (triggers, metrics) = (observe::triggers(&operator), metrics.clone());
        let restores = controller::Restores { operator: operator.clone(), settings, metrics };
        quorate_core::controller::run(operator, restores, triggers).await;
    })
}
