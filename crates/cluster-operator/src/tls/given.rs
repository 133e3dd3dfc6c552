//! Checks the certificates that the user provides, before any member sees them.

use jiff::Timestamp;
use quorate_core::secret::SecretData;
use quorate_net::{Certificate, Fault, Refusal, Role};

use super::material::{Authority, Given, Leaves, Pair};
use crate::names::{Names, hash};

/// The certificates under one key of a Secret.
struct Certificates {
    /// The field, the Secret and the key, for errors.
    place: String,
    all: Vec<Certificate>,
}

/// One Secret, parsed.
pub struct Identity {
    chain: Certificates,
    /// In PEM.
    key: String,
    ca: Certificates,
    expires: Timestamp,
}

impl Certificates {
    fn parse(place: String, file: &[u8]) -> Result<Self, String> {
        let all = Certificate::read_all(file).map_err(|problem| format!("{place} {problem}"))?;
        Ok(Self { place, all })
    }

    fn pem(&self) -> String {
        self.all.iter().map(Certificate::pem).collect()
    }
}

impl Identity {
    /// Reads the keys `<stem>.crt`, `<stem>.key` and `<stem>-ca.crt`, or those of a `kubernetes.io/tls` Secret.
    pub fn parse(secret: &SecretData, stem: &str) -> Result<Self, String> {
        let [chain, key, ca] = secret.tls_keys(stem).map(|key| {
            secret.require(&key).map(|value| (secret.place(&key), value)).map_err(|error| error.to_string())
        });
        let ((chain_place, chain), (key_place, key), (ca_place, ca)) = (chain?, key?, ca?);
        let (chain, ca) = (Certificates::parse(chain_place, chain)?, Certificates::parse(ca_place, ca)?);
        let own = quorate_net::Identity::new(chain.all.clone(), key);
        let key = own.map_err(|problem| format!("{key_place} {problem}"))?.key_pem();
        let expires = chain.all.first().and_then(|leaf| Timestamp::from_second(leaf.expires()?).ok());
        let expires = expires.ok_or(format!("{} cannot be read", chain.place))?;
        Ok(Self { chain, key, ca, expires })
    }

    fn pair(&self) -> Pair {
        Pair { certificate: self.chain.pem(), key: self.key.clone() }
    }

    /// etcd holds a caller's address against its certificate by reverse lookup, which gives the name with the domain.
    fn has_full_name(&self, names: &Names) -> Result<(), String> {
        let start = format!("{}.", names.short_host("*"));
        let has_one =
            self.chain.all.iter().take(1).flat_map(Certificate::dns_names).any(|name| name.starts_with(&start));
        if has_one { Ok(()) } else { Err(format!("{} lacks the name {start}<cluster domain>", self.chain.place)) }
    }

    fn verify(&self, ca: &Certificates, role: Role, now: Timestamp) -> Result<(), String> {
        let place = &self.chain.place;
        quorate_net::verify(&self.chain.all, &ca.all, role, now.as_second()).map_err(|refusal| match refusal {
            Refusal { fault: Fault::Issuer(_), .. } => format!("{place} is not signed by a CA in {}", ca.place),
            Refusal { fault: Fault::Name(host), .. } => {
                format!("{place} lacks the name *.{}", host.split_once('.').map_or("", |(_, domain)| domain))
            }
            Refusal { fault, is_above: false, .. } => format!("{place} {fault}"),
            above => format!("{place} cannot be used: {above}"),
        })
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
        peer.verify(&peer.ca, Role::Server(peer_host), now)?;
        peer.verify(&peer.ca, Role::Client, now)?;
        if checks_addresses {
            peer.has_full_name(names)?;
        }
        (authority.peer.certificate, leaves.peer, leaves.expires) = (peer.ca.pem(), peer.pair(), peer.expires);
    }
    if let Some((server, client)) = sides {
        server.verify(&client.ca, Role::Server(&names.short_host("member")), now)?;
        client.verify(&server.ca, Role::Client, now)?;
        (authority.client.certificate, authority.server_ca) = (server.ca.pem(), client.ca.pem());
        (leaves.server, leaves.client) = (server.pair(), client.pair());
        leaves.expires = leaves.expires.min(server.expires).min(client.expires);
    }
    leaves.made_from = hash(&[&leaves.peer.certificate, &leaves.server.certificate, &leaves.client.certificate]);
    Ok(Given { authority, leaves })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use quorate_fuzz::{Allowance, fuzz, fuzz_text};
    use quorate_net::testing::{KEYS, Made};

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
        assert_eq!(read(LEGACY, |text| format!("# Ours\n  {}", text.replace('\n', "\n  "))), clean);
    }

    #[test]
    fn every_kind_of_key_that_etcd_takes_is_taken_as_is_a_client_with_no_extensions() {
        for key in KEYS {
            let ca = Made::self_signed("ca", key);
            let secret = |made: Made| {
                let data =
                    LEGACY.map(str::to_owned).into_iter().zip([made.certificate, made.key, ca.certificate.clone()]);
                let data = data.map(|(key, value)| (key, value.into_bytes())).collect();
                Identity::parse(&SecretData::new("spec", "mine", data), "peer").unwrap()
            };
            let (server, client) =
                (ca.sign("server", key, "subjectAltName=DNS:*.db.ns.svc", ""), ca.sign("me", key, "", ""));
            let sides = Some((secret(server), secret(client.clone())));
            let given = check(None, sides, &names(), "", true, Timestamp::now()).unwrap().leaves.client;
            assert_eq!((given.certificate, given.key), (client.certificate, client.key));
        }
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
            fuzz(&[block.contents()], Allowance::USUAL, |der| passes(&pem::encode(&pem::Pem::new(block.tag(), der))));
        }
    }
}
