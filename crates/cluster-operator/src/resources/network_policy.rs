//! The NetworkPolicy that keeps strangers from a cluster's ports.

use std::{collections::BTreeSet, net::IpAddr};

use k8s_openapi::{
    api::networking::v1::{
        IPBlock, NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec,
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};

use super::parent::{Parent, strings};
use crate::names::{CLIENT_PORT, METRICS_PORT, PEER_PORT, host_of, label, pod_at};

/// Who may reach the client port. `None` is everybody.
pub type ClientPeers = Option<Vec<NetworkPolicyPeer>>;

impl Parent {
    pub fn network_policy(
        &self,
        mut policy: NetworkPolicy,
        clients: ClientPeers,
        operator_namespace: &str,
    ) -> NetworkPolicy {
        self.adopt(&mut policy.metadata, &self.names.network_policy());
        // This label is on a restore's seed too, which may serve the data before it is a member.
        let members = matching([(label::PART_OF, &self.names.cluster)]);
        let peers = NetworkPolicyPeer { pod_selector: members.clone(), ..NetworkPolicyPeer::default() };
        // It resets the members' streams.
        let named = matching([("app.kubernetes.io/name", "cluster-operator")]);
        let cluster_operator = NetworkPolicyPeer { pod_selector: named, ..pods_in(operator_namespace) };
        let sources = self.source_peers.iter().flat_map(|url| peers_at(host_of(url), &self.names.namespace));
        // The sidecars and tunnels of a service mesh listen on ports of their own.
        let higher_ports = NetworkPolicyPort { end_port: Some(u16::MAX.into()), ..port(METRICS_PORT + 1) };
        let rules = vec![
            NetworkPolicyIngressRule { from: clients, ports: Some(vec![port(CLIENT_PORT), higher_ports]) },
            NetworkPolicyIngressRule {
                from: Some([peers, cluster_operator].into_iter().chain(sources).collect()),
                ports: Some(vec![port(PEER_PORT)]),
            },
            NetworkPolicyIngressRule { from: None, ports: Some(vec![port(METRICS_PORT)]) },
        ];
        policy.spec = Some(NetworkPolicySpec {
            pod_selector: members,
            policy_types: Some(vec!["Ingress".to_owned()]),
            ingress: Some(rules),
            egress: None,
        });
        policy
    }
}

/// Admits a joined source's member. A pod's address changes, so its namespace is admitted. Of a name outside
/// Kubernetes, no address is known.
fn peers_at(host: &str, own_namespace: &str) -> Vec<NetworkPolicyPeer> {
    let block =
        |cidr: String| NetworkPolicyPeer { ip_block: Some(IPBlock { cidr, except: None }), ..Default::default() };
    if let Ok(address) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
        return vec![block(format!("{address}/{}", if address.is_ipv4() { 32 } else { 128 }))];
    }
    let anywhere = ["0.0.0.0/0", "::/0"].map(|cidr| block(cidr.to_owned()));
    let labels: Vec<_> = host.split('.').collect();
    let may_be_outside = labels.len() != 2 && !labels.contains(&"svc");
    let pods = pod_at(host, own_namespace).map(|(_, namespace)| pods_in(namespace));
    pods.into_iter().chain(anywhere.into_iter().filter(|_| may_be_outside)).collect()
}

/// Whom a stored policy admits to the client port.
pub fn clients_of(policy: &NetworkPolicy) -> ClientPeers {
    policy.spec.as_ref()?.ingress.as_ref()?.first()?.from.clone()
}

/// The cluster's namespace, the operators, and `allowFrom`.
///
/// This operator's namespace is admitted whole, because a Deployment of coreos/etcd-operator has labels of any kind.
pub fn clients(
    operator_namespace: &str,
    backup_operators: &BTreeSet<String>,
    allow_from: &[NetworkPolicyPeer],
) -> Vec<NetworkPolicyPeer> {
    let neighbours = NetworkPolicyPeer { pod_selector: Some(LabelSelector::default()), ..NetworkPolicyPeer::default() };
    let elsewhere = backup_operators.iter().filter(|namespace| *namespace != operator_namespace);
    [neighbours, pods_in(operator_namespace)]
        .into_iter()
        .chain(elsewhere.map(|namespace| operators_in(namespace)))
        .chain(allow_from.iter().cloned().map(as_stored))
        .collect()
}

fn pods_in(namespace: &str) -> NetworkPolicyPeer {
    NetworkPolicyPeer {
        namespace_selector: matching([("kubernetes.io/metadata.name", namespace)]),
        ..Default::default()
    }
}

fn operators_in(namespace: &str) -> NetworkPolicyPeer {
    NetworkPolicyPeer { pod_selector: matching([("app.kubernetes.io/part-of", "quorate")]), ..pods_in(namespace) }
}

/// The API server drops empty lists and maps, and the policy would then never seem to be up to date.
fn as_stored(mut peer: NetworkPolicyPeer) -> NetworkPolicyPeer {
    for selector in peer.namespace_selector.iter_mut().chain(&mut peer.pod_selector) {
        selector.match_labels.take_if(|labels| labels.is_empty());
        selector.match_expressions.take_if(|expressions| expressions.is_empty());
        for expression in selector.match_expressions.iter_mut().flatten() {
            expression.values.take_if(|values| values.is_empty());
        }
    }
    if let Some(block) = &mut peer.ip_block {
        block.except.take_if(|ranges| ranges.is_empty());
    }
    peer
}

fn matching<const N: usize>(labels: [(&str, &str); N]) -> Option<LabelSelector> {
    Some(LabelSelector { match_labels: Some(strings(labels)), match_expressions: None })
}

fn port(number: u16) -> NetworkPolicyPort {
    NetworkPolicyPort { port: Some(IntOrString::Int(number.into())), protocol: Some("TCP".to_owned()), end_port: None }
}
