//! Issues a cluster's own CAs and certificates.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, Error, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};

use super::material::{Authority, CertificateSpec, Leaves, Pair};

/// A CA lives this many times as long as its certificates.
const AUTHORITY_LIFETIMES: u32 = 10;
/// So that a node whose clock is behind accepts a certificate at once.
const BACKDATE: Duration = Duration::from_mins(5);

fn params(
    hosts: &[String],
    name: (DnType, String),
    now: Timestamp,
    life: Duration,
) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(name.0, name.1);
    params.not_before = (SystemTime::from(now) - BACKDATE).into();
    params.not_after = (SystemTime::from(now) + life).into();
    Ok(params)
}

fn later(now: Timestamp, by: Duration) -> Timestamp {
    now.checked_add(by).unwrap_or(Timestamp::MAX)
}

/// Peers and clients get a CA each, so that a client's certificate cannot pose as a member.
pub fn authority(spec: &CertificateSpec, now: Timestamp) -> Result<Authority, Error> {
    let life = spec.lifetime * AUTHORITY_LIFETIMES;
    let ca = |role: &str| {
        // Unique, because the old CA and the new are trusted side by side.
        let name = format!("etcd {role} CA {:016x}", rand::random::<u64>());
        let mut params = params(&[], (DnType::CommonName, name), now, life)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate()?;
        Ok::<_, Error>(Pair { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    };
    let (peer, client) = (ca("peer")?, ca("client")?);
    let (expires, request) = (Some(later(now, life)), spec.request.clone());
    Ok(Authority { peer, server_ca: client.certificate.clone(), client, expires, request })
}

fn leaf(ca: &Pair, mut params: CertificateParams, usages: &[ExtendedKeyUsagePurpose]) -> Result<Pair, Error> {
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = usages.to_vec();
    params.use_authority_key_identifier_extension = true;
    let (issuer, key) = (Issuer::from_ca_cert_pem(&ca.certificate, KeyPair::from_pem(&ca.key)?)?, KeyPair::generate()?);
    Ok(Pair { certificate: params.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
}

/// A client certificate that etcd takes as a login of this user.
pub fn user(authority: &Authority, name: &str, now: Timestamp, expires: Timestamp) -> Result<Pair, Error> {
    let mut params = params(&[], (DnType::CommonName, name.to_owned()), now, Duration::ZERO)?;
    params.not_after = SystemTime::from(expires).into();
    leaf(&authority.client, params, &[ExtendedKeyUsagePurpose::ClientAuth])
}

pub fn leaves(authority: &Authority, spec: &CertificateSpec, now: Timestamp) -> Result<Leaves, Error> {
    use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
    let leaf = |ca: &Pair, hosts: &[String], name, usages: &[ExtendedKeyUsagePurpose]| {
        leaf(ca, params(hosts, name, now, spec.lifetime)?, usages)
    };
    // With authentication on, etcd takes a common name for a user. These have none, and so no permissions of their own.
    let name = |role: &str| (DnType::OrganizationName, format!("etcd {role}"));
    let served: Vec<_> = spec.member_hosts.iter().chain(&spec.service_hosts).cloned().collect();
    Ok(Leaves {
        // A member also dials its peers, and its own client port, with the certificate that it serves.
        peer: leaf(&authority.peer, &spec.member_hosts, name("peer"), &[ServerAuth, ClientAuth])?,
        server: leaf(&authority.client, &served, name("server"), &[ServerAuth, ClientAuth])?,
        client: leaf(&authority.client, &[], name("client"), &[ClientAuth])?,
        expires: later(now, spec.lifetime),
        fail: later(now, spec.lifetime),
        made_from: spec.id(),
    })
}
