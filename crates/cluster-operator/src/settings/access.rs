//! What a spec says of users, tokens and reach, and the checks of that.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use quorate_core::api::{
    Access, ClusterDefaults, EtcdClusterSpec, MemberSettings, ServiceType, TokenKind, UserPolicy, parse_duration,
};

use super::{
    flags,
    metadata::{Metadata, is_dns_name},
};

pub const DEFAULT_TOKEN_SECONDS: u64 = 600;
const SHORTEST_TOKEN: Duration = Duration::from_secs(10);

/// One permission of a role, as etcd stores it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grant {
    pub key: Vec<u8>,
    pub range_end: Vec<u8>,
    /// `None` for the permission to write without reading, which a spec cannot ask for.
    pub access: Option<Access>,
}

/// Of two permissions for one prefix, the wider counts.
pub fn grants(user: &UserPolicy) -> BTreeSet<Grant> {
    let mut widest = BTreeMap::new();
    for permission in &user.permissions {
        let access = widest.entry(permission.prefix.as_bytes()).or_insert(permission.access);
        *access = permission.access.max(*access);
    }
    let grant = |(prefix, access): (&[u8], Access)| {
        // No byte of UTF-8 is 0xff. To etcd, a zero byte at both ends is every key.
        let (key, range_end) = match prefix.split_last() {
            Some((last, start)) => (prefix.to_vec(), [start, &[last + 1]].concat()),
            None => (vec![0], vec![0]),
        };
        Grant { key, range_end, access: Some(access) }
    };
    widest.into_iter().map(grant).collect()
}

/// Whether the spec asks for JWT tokens in so many words.
pub fn names_jwt(spec: &EtcdClusterSpec) -> bool {
    spec.auth.as_ref().is_some_and(|auth| {
        auth.tokens == Some(TokenKind::Jwt) || auth.token_key_secret.is_some() || auth.token_lifetime.is_some()
    })
}

pub fn token_seconds(spec: &EtcdClusterSpec) -> Result<u64, String> {
    let Some(text) = spec.auth.as_ref().and_then(|auth| auth.token_lifetime.as_deref()) else {
        return Ok(DEFAULT_TOKEN_SECONDS);
    };
    let lifetime = parse_duration(text).ok().filter(|lifetime| *lifetime >= SHORTEST_TOKEN);
    lifetime.map(|lifetime| lifetime.as_secs()).ok_or_else(|| "spec.auth.tokenLifetime must be 10s or more".to_owned())
}

/// What the spec sets on the client Service.
#[derive(Clone, Debug, Default)]
pub struct ClientService {
    pub type_: Option<ServiceType>,
    /// The address ranges in `allowFrom`, if the type reaches outside.
    pub ranges: Vec<String>,
    pub metadata: Metadata,
}

pub fn client_service(spec: &EtcdClusterSpec, defaults: &ClusterDefaults) -> Result<ClientService, String> {
    let Some(service) = &spec.service else { return Ok(ClientService::default()) };
    let mut ranges: Vec<_> =
        spec.allow_from.iter().flatten().filter_map(|peer| Some(peer.ip_block.as_ref()?.cidr.clone())).collect();
    let admits_outsiders =
        !ranges.is_empty() || (spec.requires_client_certificates() && !spec.wants_network_policy(defaults));
    if let Some(type_) = service.type_.filter(|type_| *type_ != ServiceType::ClusterIP && !admits_outsiders) {
        return Err(format!(
            "spec.service.type: a {type_} is for clients outside Kubernetes, so say who they are, with an ipBlock in \
             spec.allowFrom"
        ));
    }
    let (labels, annotations) =
        (("spec.service.labels", &service.labels), ("spec.service.annotations", &service.annotations));
    ranges.retain(|_| service.type_.is_some_and(|type_| type_ != ServiceType::ClusterIP));
    Ok(ClientService { type_: service.type_, ranges, metadata: Metadata::checked(labels, annotations)? })
}

/// Whether a certificate can hold it.
pub fn is_host(name: &str) -> bool {
    name.parse::<IpAddr>().is_ok() || is_dns_name(name.strip_prefix("*.").unwrap_or(name))
}

pub(super) fn validate(spec: &EtcdClusterSpec, settings: &MemberSettings) -> Result<(), String> {
    token_seconds(spec)?;
    let names_kind = names_jwt(spec) || spec.auth.as_ref().is_some_and(|auth| auth.tokens.is_some());
    if names_kind && flags::sets_tokens(settings) {
        return Err("spec.auth says which tokens to use, and so does etcd's --auth-token: remove one".to_owned());
    }
    let (auto, is_mutual) = (spec.auto_tls(), spec.requires_client_certificates());
    if let Some(user) = spec.users().iter().find(|user| user.certificate_login && !(auto.is_some() && is_mutual)) {
        return Err(format!(
            "spec.auth.users: certificateLogin of {} needs spec.TLS.auto, with clientCertificates Required",
            user.name
        ));
    }
    let Some(auto) = auto else { return Ok(()) };
    if let Some(name) = auto.extra_names.iter().find(|name| !is_host(name)) {
        return Err(format!(
            "spec.TLS.auto.extraNames: {name:?} is neither an IP address nor a DNS name in lower case, with no \
             scheme or port"
        ));
    }
    match (is_mutual, &spec.auth, &auto.client_ca_secret) {
        (false, None, _) => Err("spec.TLS.auto.clientCertificates: Optional needs spec.auth".to_owned()),
        (false, _, Some(_)) => {
            Err("spec.TLS.auto.clientCASecret has no effect with clientCertificates Optional: remove one".to_owned())
        }
        _ => Ok(()),
    }
}
