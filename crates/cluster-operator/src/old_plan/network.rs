//! Keeps strangers from the ports that neither TLS nor authentication protects.

use quorate_core::{
    api::Condition,
    reason::{Finding, Reason, condition::PROTECTED},
};

use super::{Planner, children::name_taken};
use crate::{
    objects::{ChildContent, Write},
    observe::Child,
    resources::network_policy,
};

impl Planner<'_> {
    fn wants_network_policy(&self) -> bool {
        let spec = &self.seen.cluster.spec;
        // etcd's authentication does not cover raft messages, so the peer port needs TLS of its own.
        let has_open_port = !spec.secures_peers() || !spec.secures_clients();
        spec.allow_from.is_some() || (self.defaults().network_policy && has_open_port)
    }

    pub(super) fn keep_network_policy(&mut self) -> Option<Finding> {
        let seen = self.seen;
        if !self.wants_network_policy() {
            if let Child::Present { object: seen, terminating: false, .. } = &seen.network_policy {
                self.writes.push(Write::DeleteNetworkPolicy(seen.clone()));
            }
            return None;
        }
        // A list that failed must not lock out a backup operator.
        if seen.backup_operators.is_none() && seen.network_policy.value().is_some() {
            return None;
        }
        let spec = &seen.cluster.spec;
        let is_restricted = true;
        let clients = is_restricted.then(|| {
            let backup_operators = seen.backup_operators.clone().unwrap_or_default();
            let allow_from = spec.allow_from.as_deref().unwrap_or_default();
            network_policy::clients(&seen.operator_namespace, &backup_operators, allow_from)
        });
        self.keep(&seen.network_policy, clients, ChildContent::NetworkPolicy)
            .then(|| name_taken("NetworkPolicy", &self.names.network_policy()))
    }

    /// New or restored data is not served until its policy exists.
    pub(super) fn awaits_network_policy(&self) -> bool {
        self.status.awaiting_admission && self.wants_network_policy() && self.seen.network_policy.value().is_none()
    }

    pub(super) fn protection(&self) -> Condition {
        let (spec, policy) = (&self.seen.cluster.spec, self.seen.network_policy.value());
        let in_force = [
            spec.secures_clients().then_some("Clients need a certificate."),
            self.has_auth().then_some("Clients must log in."),
            spec.secures_peers().then_some("Peers need a certificate."),
            policy
                .and_then(Option::as_ref)
                .map(|_| "A NetworkPolicy admits clients only from this namespace, the operators and spec.allowFrom."),
            policy.map(|_| "A NetworkPolicy admits only members as peers. It needs a network plugin that enforces it."),
        ];
        let in_force = in_force.into_iter().flatten().collect::<Vec<_>>().join(" ");
        let remedy = if self.wants_network_policy() {
            "The NetworkPolicy is not in place yet."
        } else {
            "Set `spec.allowFrom: []` to admit only this namespace and the operators, and list other clients there."
        };
        let finding = if !spec.secures_clients() && !self.has_auth() && policy.is_none_or(Option::is_none) {
            Reason::OpenToAll.because(format!("Every pod of every namespace can read and write the data. {remedy}"))
        } else if !spec.secures_peers() && policy.is_none() {
            Reason::PeerPortOpen.because(format!("{in_force} But every pod can send members raft messages. {remedy}"))
        } else {
            Reason::Protected.because(in_force)
        };
        finding.condition(PROTECTED, finding.reason == Reason::Protected)
    }
}
