//! Checks the certificates that the user provides, before any member sees them.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use quorate_core::secret::SecretData;
use rustls::{
    CertificateError, Error, RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::WebPkiClientVerifier,
    sign::CertifiedKey,
};

use x509_parser::extensions::GeneralName;

use super::material::{Authority, Given, Leaves, Pair};
use crate::names::{Names, hash};

/// The certificates under one key of a Secret.
struct Certificates {
    /// The field, the Secret and the key, for errors.
    place: String,
    der: Vec<CertificateDer<'static>>,
}

/// One Secret, parsed.
pub struct Identity {
    chain: Certificates,
    key: PrivateKeyDer<'static>,
    ca: Certificates,
    expires: Timestamp,
}

impl Certificates {
    fn parse(place: String, text: &[u8]) -> Result<Self, String> {
        match CertificateDer::pem_slice_iter(without_mark(text)).collect::<Result<Vec<_>, _>>() {
            Ok(der) if !der.is_empty() => Ok(Self { place, der }),
            _ => Err(format!("{place} holds no certificate in PEM")),
        }
    }

    fn pem(&self) -> String {
        self.der.iter().map(|der| pem("CERTIFICATE", der)).collect()
    }

    fn roots(&self) -> Result<Arc<RootCertStore>, String> {
        let mut roots = RootCertStore::empty();
        for der in &self.der {
            roots.add(der.clone()).map_err(|_| format!("{} holds a certificate that cannot be read", self.place))?;
        }
        Ok(Arc::new(roots))
    }
}

fn provider() -> Result<Arc<CryptoProvider>, &'static str> {
    CryptoProvider::get_default().cloned().ok_or("no cryptography is installed")
}

fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

fn pem(label: &str, der: &[u8]) -> String {
    pem::encode_config(&pem::Pem::new(label, der), pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}

impl Identity {
    /// Reads the keys `<stem>.crt`, `<stem>.key` and `<stem>-ca.crt`, or those of a `kubernetes.io/tls` Secret.
    pub fn parse(secret: &SecretData, stem: &str) -> Result<Self, String> {
        let [chain, key, ca] = secret.tls_keys(stem).map(|key| {
            secret.require(&key).map(|value| (secret.place(&key), value)).map_err(|error| error.to_string())
        });
        let ((chain_place, chain), (key_place, key), (ca_place, ca)) = (chain?, key?, ca?);
        let (chain, ca) = (Certificates::parse(chain_place, chain)?, Certificates::parse(ca_place, ca)?);
        let key = PrivateKeyDer::from_pem_slice(without_mark(key))
            .map_err(|_| format!("{key_place} holds no unencrypted private key in PEM"))?;
        let provider = provider()?;
        CertifiedKey::from_der(chain.der.clone(), key.clone_key(), &provider).map_err(|error| match error {
            Error::InconsistentKeys(_) => format!("{key_place} is not the key of its certificate"),
            Error::InvalidCertificate(cause) => format!("{} cannot be used: {cause}", chain.place),
            error => format!("{key_place} cannot be used: {error}"),
        })?;
        let expiry = |der: &CertificateDer| {
            let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
            Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()
        };
        let expires = chain.der.first().and_then(expiry).ok_or(format!("{} cannot be read", chain.place))?;
        Ok(Self { chain, key, ca, expires })
    }

    fn pair(&self) -> Pair {
        let label = match self.key {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        Pair { certificate: self.chain.pem(), key: pem(label, self.key.secret_der()) }
    }

    /// etcd holds a caller's address against its certificate by reverse lookup, which gives the name with the domain.
    fn has_full_name(&self, names: &Names) -> Result<(), String> {
        let start = format!("{}.", names.short_host("*"));
        let is_full = |name: &GeneralName| matches!(name, GeneralName::DNSName(name) if name.starts_with(&start));
        let leaf = self.chain.der.first().and_then(|der| x509_parser::parse_x509_certificate(der).ok());
        let has_one = leaf.is_some_and(|(_, leaf)| {
            leaf.subject_alternative_name()
                .ok()
                .flatten()
                .is_some_and(|names| names.value.general_names.iter().any(is_full))
        });
        if has_one { Ok(()) } else { Err(format!("{} lacks the name {start}<cluster domain>", self.chain.place)) }
    }

    /// As a server for `host` if one is given, and otherwise as a client.
    fn verify(&self, ca: &Certificates, host: Option<&str>, now: Timestamp) -> Result<(), String> {
        let now = UnixTime::since_unix_epoch(Duration::from_secs(now.as_second().unsigned_abs()));
        let (leaf, rest) = self.chain.der.split_first().ok_or("there is no certificate")?;
        let unusable = |error: rustls::server::VerifierBuilderError| format!("{}: {error}", ca.place);
        let outcome = match host {
            Some(host) => {
                let name = ServerName::try_from(host).map_err(|_| format!("{host} is no host name"))?;
                let verifier =
                    WebPkiServerVerifier::builder_with_provider(ca.roots()?, provider()?).build().map_err(unusable)?;
                verifier.verify_server_cert(leaf, rest, &name, &[], now).map(drop)
            }
            None => {
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(ca.roots()?, provider()?).build().map_err(unusable)?;
                verifier.verify_client_cert(leaf, rest, now).map(drop)
            }
        };
        outcome.map_err(|error| format!("{} {}", self.chain.place, explain(&error, ca, host)))
    }
}

/// rustls' own words hold the present time, which would change status in every reconcile.
fn explain(error: &Error, ca: &Certificates, host: Option<&str>) -> String {
    use CertificateError as E;
    let Error::InvalidCertificate(cause) = error else { return format!("cannot be used: {error}") };
    match cause {
        E::Expired | E::ExpiredContext { .. } => "has expired".to_owned(),
        E::NotValidYet | E::NotValidYetContext { .. } => "is not valid yet".to_owned(),
        E::NotValidForName | E::NotValidForNameContext { .. } => {
            let domain = host.and_then(|host| host.split_once('.')).map_or("", |(_, domain)| domain);
            format!("lacks the name *.{domain}")
        }
        E::UnknownIssuer | E::BadSignature => format!("is not signed by a CA in {}", ca.place),
        E::InvalidPurpose | E::InvalidPurposeContext { .. } => {
            format!("lacks the usage \"{} auth\"", if host.is_some() { "server" } else { "client" })
        }
        cause => format!("cannot be used: {cause}"),
    }
}

/// Checks each certificate as the other side will. `sides` is the server's and the operator's.
pub fn check(
    peer: Option<Identity>,
    sides: Option<(Identity, Identity)>,
    names: &Names,
    peer_host: &str,
    checks_addresses: bool,
    now: Timestamp,
) -> Result<Given, String> {
    let mut authority = Authority::default();
    let none = Pair::default;
    let mut leaves = Leaves {
        peer: none(),
        server: none(),
        client: none(),
        expires: Timestamp::MAX,
        fail: Timestamp::MAX,
        made_from: String::new(),
    };
    leaves.fail = peer
        .as_ref()
        .or(sides.as_ref().map(|(server, _)| server))
        .map_or(Timestamp::MAX, |certificate| certificate.expires);
    if let Some(peer) = peer {
        peer.verify(&peer.ca, Some(peer_host), now)?;
        peer.verify(&peer.ca, None, now)?;
        if checks_addresses {
            peer.has_full_name(names)?;
        }
        (authority.peer.certificate, leaves.peer, leaves.expires) = (peer.ca.pem(), peer.pair(), peer.expires);
    }
    if let Some((server, client)) = sides {
        server.verify(&client.ca, Some(&names.short_host("member")), now)?;
        client.verify(&server.ca, None, now)?;
        (authority.client.certificate, authority.server_ca) = (server.ca.pem(), client.ca.pem());
        (leaves.server, leaves.client) = (server.pair(), client.pair());
        leaves.expires = leaves.expires.min(server.expires).min(client.expires);
    }
    leaves.made_from = hash(&[&leaves.peer.certificate, &leaves.server.certificate, &leaves.client.certificate]);
    Ok(Given { authority, leaves })
}

#[cfg(test)]
mod tests {
    use quorate_fuzz::{Allowance, fuzz, fuzz_text};

    use super::*;
    use crate::tls::{CertificateSpec, issue};

    const DAY: Duration = Duration::from_hours(24);

    fn names() -> Names {
        Names { cluster: "db".into(), namespace: "ns".into() }
    }

    fn issued(hosts: &str) -> (Authority, Leaves) {
        let spec = CertificateSpec {
            lifetime: DAY,
            member_hosts: hosts.split(' ').map(Into::into).collect(),
            service_hosts: vec![],
            request: None,
        };
        let authority = issue::authority(&spec, Timestamp::now()).unwrap();
        let leaves = issue::leaves(&authority, &spec, Timestamp::now()).unwrap();
        (authority, leaves)
    }

    fn check_peer(keys: [&str; 3], values: [&str; 3], after: Duration) -> Result<Given, String> {
        quorate_core::runtime::install_crypto_provider();
        let data = keys.into_iter().zip(values).map(|(key, value)| (key.to_owned(), value.as_bytes().to_vec()));
        let peer = Identity::parse(&SecretData::new("spec.peer", "mine", data.collect()), "peer")?;
        check(Some(peer), None, &names(), "db-a.db.ns.svc", true, Timestamp::now() + after)
    }

    const LEGACY: [&str; 3] = ["peer.crt", "peer.key", "peer-ca.crt"];

    #[test]
    fn the_way_that_a_secret_is_written_changes_nothing() {
        let (Authority { peer: ca, .. }, Leaves { peer, .. }) = issued("*.db.ns.svc *.db.ns.svc.cluster.local");
        let read = |keys, dress: fn(&str) -> String| {
            let [chain, key, ca] = [&peer.certificate, &peer.key, &ca.certificate].map(|text| dress(text));
            let given = check_peer(keys, [&chain, &key, &ca], Duration::ZERO).unwrap();
            (given.authority.id(), given.leaves.peer.certificate, given.leaves.peer.key)
        };
        let clean = read(LEGACY, str::to_owned);
        assert_eq!(read(["tls.crt", "tls.key", "ca.crt"], str::to_owned), clean);
        assert_eq!(read(LEGACY, |text| text.replace('\n', "\r\n")), clean);
        assert_eq!(read(LEGACY, |text| format!("Bag Attributes\n  subject=/O=etcd\n{text}\nthe end")), clean);
        assert_eq!(read(LEGACY, |text| format!("\u{feff}{}", text.trim_end())), clean);
    }

    #[test]
    fn what_would_break_a_member_is_named_with_its_secret_and_key() {
        let (Authority { peer: ca, client: other_ca, .. }, leaves) = issued("*.db.ns.svc *.db.ns.svc.cluster.local");
        let (elsewhere_ca, elsewhere) = issued("*.db.other.svc");
        let (chain, key, ca) = (&*leaves.peer.certificate, &*leaves.peer.key, &*ca.certificate);
        let elsewhere = [&*elsewhere.peer.certificate, &elsewhere.peer.key, &elsewhere_ca.peer.certificate];
        let (short_ca, short) = issued("*.db.ns.svc");
        let short = [&*short.peer.certificate, &short.peer.key, &short_ca.peer.certificate];
        for (values, after, complaint) in [
            (short, 0, r#"key "peer.crt" lacks the name *.db.ns.svc.<cluster domain>"#),
            ([chain, &leaves.server.key, ca], 0, r#"key "peer.key" is not the key of its certificate"#),
            ([chain, key, ca], 2, r#"key "peer.crt" has expired"#),
            ([chain, key, &other_ca.certificate], 0, r#"key "peer.crt" is not signed by a CA in"#),
            (elsewhere, 0, r#"key "peer.crt" lacks the name *.db.ns.svc"#),
            ([key, key, ca], 0, r#"key "peer.crt" holds no certificate"#),
            ([chain, chain, ca], 0, r#"key "peer.key" holds no unencrypted private key"#),
        ] {
            let error = check_peer(LEGACY, values, DAY * after).err().unwrap();
            assert!(error.starts_with(&format!(r#"spec.peer: Secret "mine", {complaint}"#)), "{error}");
        }
    }

    #[test]
    fn fuzzed_certificates_and_keys_are_checked_or_refused() {
        let (Authority { peer: ca, .. }, Leaves { peer, .. }) = issued("*.db.ns.svc *.db.ns.svc.cluster.local");
        let sound = [peer.certificate.as_str(), &peer.key, &ca.certificate];
        for (index, text) in sound.into_iter().enumerate() {
            let passes = |damaged: &str| {
                let mut values = sound;
                values[index] = damaged;
                check_peer(LEGACY, values, Duration::ZERO).is_ok()
            };
            fuzz_text(&[text], Allowance::USUAL, passes);
            // Damage to the text seldom gets past base64.
            let block = pem::parse(text).unwrap();
            fuzz(&[block.contents()], Allowance::USUAL, |der| passes(&pem(block.tag(), der)));
        }
    }
}
