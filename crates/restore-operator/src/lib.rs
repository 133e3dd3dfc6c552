//! Restores a backup, or a surviving member's data, into an EtcdCluster, and rehearses that.
//!
//! This operator stages the data in a donor, a private one-member etcd, and offers it through the EtcdRestore's
//! status. The cluster operator clones the donor and switches over. Nothing here touches the cluster itself.

mod act;
mod capacity;
mod donor;
mod effects;
pub mod freeze;
mod identity;
mod inside;
mod inspect;
pub mod leases;
mod live;
mod metrics;
mod note;
mod observe;
mod own_image;
mod plan;
mod reconcile;
mod refusal;
pub mod replay;
mod report;
mod source;
mod survivor;
mod testing;

use std::process::ExitCode;

pub use donor::{AMBIENT_ENDPOINTS, Settings};
pub use inside::Job;
use kube::CustomResourceExt;
pub use own_image::OwnImage;
use prometheus_client::registry::Registry;
use quorate_core::{api::EtcdRestore, controller, metrics::ObjectGauges, runtime};

const PROGRAM: runtime::Program = runtime::Program {
    name: "restore-operator",
    old_name: "etcd-restore-operator",
    old_port: Some(19999),
    rules: include_str!("../../../charts/restore-operator/rules.yaml"),
    crd: EtcdRestore::crd,
};

/// What a simulator needs to run this operator's passes against a world of its own. It is no stable interface.
#[doc(hidden)]
pub mod simulation {
    pub use crate::{
        act::pass,
        donor::{Blueprint, Donor, FINGERPRINT, Health, Settings, health},
        effects::{Effects, Located, Part},
        identity::of as identity,
        inside::{Fetched, Figures, Outcome},
        inspect::{Contents, Unfit},
        note::Note,
        observe::{Target, World},
        plan::{FINALIZER, Step, Upkeep, is_final, plan},
        report::Report,
        testing::{at, cluster, restore, restore_of, running_pod},
    };
}

/// Runs the operator until it is told to stop.
pub fn run(args: &runtime::Args, image: &OwnImage, ambient_credentials: bool) -> ExitCode {
    let mut registry = Registry::default();
    let metrics = ObjectGauges::register(&mut registry);
    runtime::run(&PROGRAM, args, registry, async |operator| {
        let (image, pull_policy) = image.find(&operator).await;
        let ambient_endpoints = std::env::var(AMBIENT_ENDPOINTS).ok();
        let settings = Settings { image, pull_policy, ambient_credentials, ambient_endpoints };
        let (triggers, metrics) = (observe::triggers(&operator), metrics.clone());
        controller::run(operator.clone(), reconcile::Restores { operator, settings, metrics }, triggers).await;
    })
}
