//! A certificate authority for tests.

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use serde_json::{Value, json};

use crate::Namespace;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate, its key and its authority's certificate, as PEM.
#[derive(Clone)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
    pub authority: String,
}

impl Authority {
    pub fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "test authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(Self(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?))
    }

    /// A certificate for both ends of a connection: etcd also dials itself and its peers with its own.
    pub fn issue(&self, common_name: &str, hosts: &[String]) -> Result<Identity> {
        let mut params = CertificateParams::new(hosts)?;
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.0)?.pem();
        Ok(Identity { certificate, key: key.serialize_pem(), authority: self.0.pem() })
    }

    /// Creates `<cluster>-peer-tls`, `<cluster>-server-tls` and `<cluster>-client-tls`, with only the keys and names
    /// that coreos/etcd-operator asked for. Returns the value for `spec.TLS`.
    pub async fn secrets(&self, namespace: &Namespace, cluster: &str) -> Result<Value> {
        let members = format!("*.{cluster}.{}.svc", namespace.name);
        let service = format!("{cluster}-client.{}.svc", namespace.name);
        let [server, client] = ["server", "client"].map(|role| format!("{cluster}-{role}-tls"));
        let peer = self.peer_secret(namespace, cluster).await?;
        self.issue("server", &[members, service, "localhost".into()])?.store(namespace, &server, "server").await?;
        self.issue("client", &[])?.store(namespace, &client, "etcd-client").await?;
        Ok(json!({"static": {"member": {"peerSecret": peer, "serverSecret": server}, "operatorSecret": client}}))
    }

    /// Only the first of [`Self::secrets`]. Returns its name.
    pub async fn peer_secret(&self, namespace: &Namespace, cluster: &str) -> Result<String> {
        let (name, members) = (format!("{cluster}-peer-tls"), format!("*.{cluster}.{}.svc", namespace.name));
        let in_domain = format!("{members}.{}", namespace.testbed.domain);
        self.issue("peer", &[members, in_domain])?.store(namespace, &name, "peer").await?;
        Ok(name)
    }
}

impl Identity {
    /// Writes a Secret with the keys `<stem>.crt`, `<stem>.key` and `<stem>-ca.crt`.
    pub async fn store(&self, namespace: &Namespace, secret: &str, stem: &str) -> Result<()> {
        let [certificate, key, authority] = [".crt", ".key", "-ca.crt"].map(|ending| format!("{stem}{ending}"));
        namespace
            .secret(secret, &[(&certificate, &self.certificate), (&key, &self.key), (&authority, &self.authority)])
            .await
    }
}
