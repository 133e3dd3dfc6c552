//! The Services, the join list, the disruption budget and the operator's Secrets.
//!
//! Each builder changes only what we need on whatever is there, so that a user's Service type, annotations and extra
//! ports survive. An object is intact if building on it changes nothing.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::{
        core::v1::{ConfigMap, Secret, Service, ServicePort},
        policy::v1::PodDisruptionBudget,
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};

use quorate_core::api::ServiceType;

use super::{
    from_spec,
    parent::{Parent, strings},
};
use crate::names::{CLIENT_PORT, PEER_PORT, label};

const TYPE: &str = "type";
const RANGES: &str = "loadBalancerSourceRanges";

impl Parent {
    pub fn client_service(&self, mut service: Service) -> Service {
        self.adopt(&mut service.metadata, &self.names.client_service());
        let spec = service.spec.get_or_insert_default();
        spec.selector = Some(self.selector());
        spec.publish_not_ready_addresses = None;
        if let Some(wanted) = &self.service {
            let fields = [(TYPE, wanted.type_.is_some()), (RANGES, !wanted.ranges.is_empty())];
            let fields = fields.into_iter().filter(|(_, is_set)| *is_set).map(|(field, _)| field.to_owned());
            let earlier = from_spec::apply(&mut service.metadata, &wanted.metadata, fields.collect());
            let was_set = |field: &str| earlier.iter().any(|earlier| earlier == field);
            if let Some(type_) = wanted.type_.or(was_set(TYPE).then_some(ServiceType::ClusterIP)) {
                spec.type_ = Some(type_.to_string());
            }
            if was_set(RANGES) || !wanted.ranges.is_empty() {
                // Otherwise the NetworkPolicy would see a node's address in place of the client's.
                spec.external_traffic_policy = (!wanted.ranges.is_empty()).then(|| "Local".to_owned());
                let is_balanced = wanted.type_ == Some(ServiceType::LoadBalancer) && !wanted.ranges.is_empty();
                spec.load_balancer_source_ranges = is_balanced.then(|| wanted.ranges.clone());
            }
        }
        set_port(spec.ports.get_or_insert_default(), "client", CLIENT_PORT);
        service
    }

    pub fn peer_service(&self, mut service: Service) -> Service {
        self.adopt(&mut service.metadata, &self.names.cluster);
        let spec = service.spec.get_or_insert_default();
        spec.selector = Some(self.selector());
        spec.cluster_ip = Some("None".to_owned());
        // Members must find each other before any of them is ready.
        spec.publish_not_ready_addresses = Some(true);
        set_port(spec.ports.get_or_insert_default(), "client", CLIENT_PORT);
        set_port(spec.ports.get_or_insert_default(), "peer", PEER_PORT);
        service
    }

    pub fn join_list(&self, mut list: ConfigMap, data: BTreeMap<String, String>) -> ConfigMap {
        self.adopt(&mut list.metadata, &self.names.join_list());
        list.data = Some(data);
        list
    }

    /// The garbage collector keeps it while any owner is left, so the CAs and the password last as long as the data.
    pub fn secret(&self, mut secret: Secret, name: &str, files: BTreeMap<String, Vec<u8>>) -> Secret {
        self.adopt(&mut secret.metadata, name);
        let owners = secret.metadata.owner_references.get_or_insert_default();
        owners.retain(|owner| owner.kind != "PersistentVolumeClaim");
        owners.extend(self.volumes.iter().cloned());
        secret.metadata.owner_references.take_if(|owners| owners.is_empty());
        if secret.type_.is_none() && files.contains_key("tls.crt") {
            secret.type_ = Some("kubernetes.io/tls".to_owned());
        }
        secret.data = Some(files.into_iter().map(|(key, content)| (key, ByteString(content))).collect());
        secret
    }

    /// A Secret's type cannot change, and this one's certificate may come and go.
    pub fn user_secret(&self, mut secret: Secret, user: &str, files: BTreeMap<String, Vec<u8>>) -> Secret {
        secret.type_.get_or_insert_with(|| "Opaque".to_owned());
        self.secret(secret, &self.names.user_secret(user), files)
    }

    pub fn budget(&self, mut budget: PodDisruptionBudget, min_available: i32) -> PodDisruptionBudget {
        self.adopt(&mut budget.metadata, &self.names.cluster);
        let spec = budget.spec.get_or_insert_default();
        let voters = strings([(label::PART_OF, &self.names.cluster), (label::VOTER, "true")]);
        spec.selector = Some(LabelSelector { match_labels: Some(voters), match_expressions: None });
        (spec.min_available, spec.max_unavailable) = (Some(IntOrString::Int(min_available)), None);
        budget
    }
}

fn set_port(ports: &mut Vec<ServicePort>, name: &str, number: u16) {
    let ours = ports.iter().position(|port| port.name.as_deref() == Some(name) || port.port == i32::from(number));
    let index = ours.unwrap_or_else(|| {
        ports.push(ServicePort::default());
        ports.len() - 1
    });
    let port = &mut ports[index];
    port.name = Some(name.to_owned());
    port.port = number.into();
    port.target_port = Some(IntOrString::Int(number.into()));
    port.protocol = Some("TCP".to_owned());
}
