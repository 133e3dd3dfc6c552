//! Restores a backup into an EtcdCluster.
//!
//! This operator stages the backup in a donor, a private one-member etcd, and offers it through the EtcdRestore's
//! status. The cluster operator clones the donor and switches over. Nothing here touches the cluster itself.

mod donor;
mod fetch;
mod identity;
mod inspect;
pub mod leases;
mod note;
mod observe;
mod plan;
mod reconcile;
mod refusal;
pub mod replay;
mod report;
mod store;
#[cfg(test)]
mod testing;

use std::process::ExitCode;

pub use donor::Image;
pub use fetch::Fetch;
use prometheus_client::registry::Registry;
use quorate_core::{controller, runtime};

/// Runs the operator until it is told to stop.
pub fn run(args: &runtime::Args, image: &Image) -> ExitCode {
    runtime::run("restore-operator", args, Registry::default(), |operator| {
        let triggers = observe::triggers(&operator);
        controller::run(operator.clone(), reconcile::Restores { operator, image: image.clone() }, triggers)
    })
}
