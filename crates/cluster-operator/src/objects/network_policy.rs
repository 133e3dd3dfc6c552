//! Keeps strangers from a cluster that TLS does not protect on both ports.

use quorate_core::reason::Finding;

use super::{
    child,
    write::{ChildContent, Write},
};
use crate::{observe::Child, resources::network_policy, settings::access, view::Cluster};

pub(super) fn keep(cluster: &Cluster, writes: &mut Vec<Write>) -> Option<Finding> {
    let (observed, spec) = (cluster.observed, cluster.spec());
    if !cluster.wants_network_policy() {
        // A Service whose spec is refused stays as it is, perhaps as a load balancer, and so must what guards it.
        access::client_service(spec, &cluster.defaults()).ok()?;
        if let Child::Present { object, terminating: false, .. } = &observed.network_policy {
            writes.push(Write::DeleteNetworkPolicy(object.clone()));
        }
        return None;
    }
    // A list that failed must not lock out a backup operator.
    if observed.backup_operators.is_none() && observed.network_policy.value().is_some() {
        return None;
    }
    // Policies add up, so a rule that admitted everyone would undo the namespace's own default-deny.
    let backup_operators = observed.backup_operators.clone().unwrap_or_default();
    let allow_from = spec.allow_from.as_deref().unwrap_or_default();
    let clients = Some(network_policy::clients(&observed.operator_namespace, &backup_operators, allow_from));
    let taken = child::keep(&observed.network_policy, clients, ChildContent::NetworkPolicy, writes)?;
    Some(taken.of("NetworkPolicy", &cluster.names.network_policy()))
}
