//! A donor's throwaway certificates. The CA's key is never stored, so nobody can issue another.

use k8s_openapi::{ByteString, api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use quorate_core::etcd::ClientTls;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};

pub const CA: &str = "ca.crt";
pub const SERVER_CERTIFICATE: &str = "server.crt";
pub const SERVER_KEY: &str = "server.key";
pub const CLIENT_CERTIFICATE: &str = "tls.crt";
pub const CLIENT_KEY: &str = "tls.key";

/// The certificates do not expire: they are deleted with the Secret, and must stay valid however long a restore waits.
pub fn secret(metadata: ObjectMeta, host: &str) -> Result<Secret, rcgen::Error> {
    let mut authority = parameters("Quorate donor CA", &[])?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let issuer = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let issue = |name, hosts: &[String], usages: &[ExtendedKeyUsagePurpose]| {
        let (mut leaf, key) = (parameters(name, hosts)?, KeyPair::generate()?);
        leaf.extended_key_usages = usages.to_vec();
        Ok::<_, rcgen::Error>((leaf.signed_by(&key, &issuer)?.pem(), key.serialize_pem()))
    };
    use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
    // etcd's own gateway dials it with the server's certificate.
    let server = issue("quorate-donor", &[host.to_owned()], &[ServerAuth, ClientAuth])?;
    // etcd takes the common name as the user, so this is its root whatever password the snapshot has.
    let client = issue("root", &[], &[ClientAuth])?;
    let data = [
        (CA, issuer.pem()),
        (SERVER_CERTIFICATE, server.0),
        (SERVER_KEY, server.1),
        (CLIENT_CERTIFICATE, client.0),
        (CLIENT_KEY, client.1),
    ];
    let data = data.into_iter().map(|(key, pem)| (key.to_owned(), ByteString(pem.into_bytes()))).collect();
    // Not immutable: a kubelet stops watching such a Secret, and would give the next donor of this name the old one.
    Ok(Secret { metadata, data: Some(data), ..Secret::default() })
}

pub fn client(secret: &Secret) -> Option<ClientTls> {
    let pem = |key: &str| Some(secret.data.as_ref()?.get(key)?.0.clone());
    Some(ClientTls { certificate: pem(CLIENT_CERTIFICATE)?, key: pem(CLIENT_KEY)?, ca: pem(CA)? })
}

fn parameters(name: &str, hosts: &[String]) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    Ok(parameters)
}
