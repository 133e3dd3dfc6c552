//! The operator's own Secret with a cluster's certificates.
//!
//! Members mount this and never the user's Secrets, which the kubelet would hand to etcd unchecked. It is one object,
//! so that each step of a rotation is one write.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use quorate_core::etcd::ClientTls;
use quorate_net::{Certificate, Role};
use serde::{Deserialize, Serialize};

use super::{
    issue,
    material::{Authority, CertificateSpec, Given, Leaves, Pair},
    summary::{KeyringView, Stage},
};
use crate::names::{hash, is_own_authority};

pub const STATE_KEY: &str = "keyring.json";
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Keyring {
    format_version: u32,
    authorities: BTreeMap<String, Authority>,
    /// The authority of the leaves.
    installed: String,
    leaves: Leaves,
    stage: Stage,
    since: Timestamp,
    /// The sets of authorities that pods trust, each as IDs joined by `-`.
    trusts: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    client_authority: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot issue a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    #[error("the keyring does not hold what this step needs")]
    Inconsistent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyringStep {
    /// A new authority and its certificates, at once.
    Start,
    Renew,
    Introduce,
    Install,
    /// Trust the installed authority alone.
    Settle,
    /// Trust the CAs in `clientCASecret` as they are now.
    TrustClients,
    Tidy,
}

/// Where new authorities and leaves come from.
pub enum Source<'a> {
    Given(&'a Given),
    Own(&'a CertificateSpec),
}

impl Source<'_> {
    fn authority(&self, now: Timestamp) -> Result<Authority, Error> {
        match self {
            Self::Given(given) => Ok(given.authority.clone()),
            Self::Own(spec) => Ok(issue::authority(spec, now)?),
        }
    }

    fn leaves(&self, authority: &Authority, now: Timestamp) -> Result<Leaves, Error> {
        match self {
            Self::Given(given) if given.authority.id() == authority.id() => Ok(given.leaves.clone()),
            Self::Own(spec) if is_own_authority(&authority.id()) => Ok(issue::leaves(authority, spec, now)?),
            _ => Err(Error::Inconsistent),
        }
    }
}

impl Keyring {
    /// The error never quotes the content.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Version {
            format_version: u64,
        }
        let unreadable = |error: serde_json::Error| {
            format!("{STATE_KEY} is {}", if error.is_data() { "damaged" } else { "not JSON" })
        };
        match serde_json::from_slice::<Version>(json).map_err(unreadable)?.format_version {
            version if version > FORMAT_VERSION.into() => {
                Err(format!("{STATE_KEY} has format version {version}, which needs a newer operator"))
            }
            _ => serde_json::from_slice(json).map_err(unreadable),
        }
    }

    /// The keyring after one step. It keeps the authorities of `trusts`, and forgets any others that it can.
    pub fn after(
        old: Option<&Self>,
        step: KeyringStep,
        source: Option<Source>,
        mut trusts: BTreeSet<String>,
        now: Timestamp,
    ) -> Result<Self, Error> {
        let source = source.ok_or(Error::Inconsistent);
        let mut ring = match step {
            KeyringStep::Start => Self::start(old, &source?, now)?,
            _ => {
                let mut ring = old.cloned().ok_or(Error::Inconsistent)?;
                ring.advance(step, source, now)?;
                ring
            }
        };
        trusts.insert(ring.view().trust());
        trusts.retain(|trust| trust.split('-').all(|id| ring.authorities.contains_key(id)));
        ring.authorities.retain(|id, _| trusts.iter().any(|trust| trust.contains(id.as_str())));
        ring.trusts = trusts;
        Ok(ring)
    }

    /// The keyring with other CAs for clients. The next step drops the earlier ones, once no pod trusts them.
    pub fn trusting_clients(mut self, authority: Option<&Authority>) -> Self {
        self.client_authority = authority.map(Authority::id);
        self.authorities.extend(authority.map(|authority| (authority.id(), authority.clone())));
        self.trusts.insert(self.view().trust());
        self
    }

    fn start(old: Option<&Self>, source: &Source, now: Timestamp) -> Result<Self, Error> {
        let authority = source.authority(now)?;
        let (installed, leaves) = (authority.id(), source.leaves(&authority, now)?);
        let mut authorities = old.map(|old| old.authorities.clone()).unwrap_or_default();
        authorities.insert(installed.clone(), authority);
        let (format_version, stage, trusts) = (FORMAT_VERSION, Stage::Steady, BTreeSet::new());
        let client_authority = old.and_then(|old| old.client_authority.clone());
        Ok(Self { format_version, authorities, installed, leaves, stage, since: now, trusts, client_authority })
    }

    fn advance(&mut self, step: KeyringStep, source: Result<Source, Error>, now: Timestamp) -> Result<(), Error> {
        let authority = |id: &String| self.authorities.get(id).ok_or(Error::Inconsistent);
        let stage = match (step, self.stage.clone()) {
            (KeyringStep::Tidy | KeyringStep::TrustClients, _) => return Ok(()),
            (KeyringStep::Renew, _) => {
                self.leaves = source?.leaves(authority(&self.installed)?, now)?;
                return Ok(());
            }
            (KeyringStep::Introduce, _) => {
                let next = source?.authority(now)?;
                let id = next.id();
                self.authorities.insert(id.clone(), next);
                Stage::Introducing(id)
            }
            (KeyringStep::Install, Stage::Introducing(next)) => {
                self.leaves = source?.leaves(authority(&next)?, now)?;
                Stage::Retiring(std::mem::replace(&mut self.installed, next))
            }
            (KeyringStep::Settle, _) => Stage::Steady,
            (KeyringStep::Install | KeyringStep::Start, _) => return Err(Error::Inconsistent),
        };
        (self.stage, self.since) = (stage, now);
        Ok(())
    }

    pub fn view(&self) -> KeyringView {
        let installed = self.authorities.get(&self.installed);
        KeyringView {
            installed: self.installed.clone(),
            peer_authority: installed.map(Authority::peer_id).unwrap_or_default(),
            authority_expires: installed.and_then(|authority| authority.expires),
            request: installed.and_then(|authority| authority.request.clone()),
            stage: self.stage.clone(),
            since: self.since,
            leaves: hash(&(&self.leaves.peer.certificate, &self.leaves.server.certificate)),
            made_from: self.leaves.made_from.clone(),
            expires: self.leaves.expires,
            fails: self.leaves.fail,
            trusts: self.trusts.clone(),
            client_authority: self.client_authority.clone(),
        }
    }

    fn bundle(&self, trust: &str, ca: impl Fn(&Authority) -> &String) -> String {
        trust.split('-').filter_map(|id| self.authorities.get(id)).map(|authority| ca(authority).as_str()).collect()
    }

    /// The certificate with which the operators reach the members.
    pub fn client_tls(&self) -> ClientTls {
        let Pair { certificate, key } = self.leaves.client.clone();
        let ca = self.bundle(&self.view().trust(), |authority| &authority.server_ca);
        ClientTls { certificate: certificate.into(), key: key.into(), ca: ca.into() }
    }

    /// The certificate with which the members reach each other.
    pub fn peer_tls(&self) -> ClientTls {
        let Pair { certificate, key } = self.leaves.peer.clone();
        let ca = self.bundle(&self.view().trust(), |authority| &authority.peer.certificate);
        ClientTls { certificate: certificate.into(), key: key.into(), ca: ca.into() }
    }

    pub fn has_own_authority(&self) -> bool {
        is_own_authority(&self.installed)
    }

    /// A certificate that logs the user in. It expires with the others, and so is renewed with them.
    pub fn issue_login(&self, user: &str, now: Timestamp) -> Result<Pair, Error> {
        let authority = self.authorities.get(&self.installed).ok_or(Error::Inconsistent)?;
        Ok(issue::user(authority, user, now, self.leaves.expires)?)
    }

    /// Whether [`Self::issue_login`] made it under the present certificates.
    pub fn is_current_login(&self, login: &Pair) -> bool {
        let read = |pem: &String| Certificate::read_all(pem.as_bytes()).unwrap_or_default();
        let (chain, expires) = (read(&login.certificate), self.leaves.expires.as_second());
        let ca = self.authorities.get(&self.installed).map(|authority| read(&authority.client.certificate));
        login.certificate != self.leaves.client.certificate
            && chain.first().and_then(Certificate::expires) == Some(expires)
            && quorate_net::verify(
                &chain,
                &ca.unwrap_or_default(),
                Role::Client,
                Timestamp::now().as_second().min(expires - 1),
            )
            .is_ok()
    }

    /// What `TLS.auto` publishes for clients.
    pub fn client_secret(&self) -> BTreeMap<String, Vec<u8>> {
        let tls = self.client_tls();
        let usual = [("tls.crt", &tls.certificate), ("tls.key", &tls.key), ("ca.crt", &tls.ca)];
        let legacy =
            [("etcd-client.crt", &tls.certificate), ("etcd-client.key", &tls.key), ("etcd-client-ca.crt", &tls.ca)];
        usual.into_iter().chain(legacy).map(|(key, value)| (key.to_owned(), value.clone())).collect()
    }

    /// The Secret's content: the state, and the files that follow from it.
    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let mut files = self.client_secret();
        files.retain(|key, _| key.starts_with("etcd-client"));
        for (side, pair) in [("peer", &self.leaves.peer), ("server", &self.leaves.server)] {
            files.insert(format!("{side}.crt"), pair.certificate.clone().into());
            files.insert(format!("{side}.key"), pair.key.clone().into());
        }
        // etcd reads its CAs only at start. With the trust in the file's name, a pod has exactly the one it is said to.
        for trust in &self.trusts {
            files.insert(trust_key(trust, "peer"), self.bundle(trust, |authority| &authority.peer.certificate).into());
            files.insert(
                trust_key(trust, "server"),
                self.bundle(trust, |authority| &authority.client.certificate).into(),
            );
        }
        files.retain(|_, content| !content.is_empty());
        files.insert(STATE_KEY.to_owned(), serde_json::to_vec(self).unwrap_or_default());
        files
    }
}

pub fn trust_key(trust: &str, side: &str) -> String {
    format!("{trust}.{side}-ca.crt")
}

#[cfg(test)]
mod tests {
    use quorate_fuzz::{Allowance, fuzz, peak};
    use std::time::Duration;

    use super::*;

    fn step(ring: Option<&Keyring>, step: KeyringStep, trusts: &[&str]) -> Keyring {
        let spec = CertificateSpec {
            lifetime: Duration::from_hours(1),
            member_hosts: vec!["*.db".into()],
            service_hosts: vec![],
            request: None,
        };
        let trusts = trusts.iter().map(|trust| trust.to_string()).collect();
        let ring = Keyring::after(ring, step, Some(Source::Own(&spec)), trusts, Timestamp::now()).unwrap();
        Keyring::parse(&ring.files()[STATE_KEY]).unwrap()
    }

    #[test]
    fn a_rotation_keeps_each_ca_exactly_as_long_as_a_pod_trusts_it() {
        let cas = |ring: &Keyring, trust: &str| {
            ring.files().get(&trust_key(trust, "peer")).map(|pem| String::from_utf8_lossy(pem).matches("BEGIN").count())
        };
        let first = step(None, KeyringStep::Start, &[]);
        let old = first.view().trust();
        let introduced = step(Some(&first), KeyringStep::Introduce, &[&old]);
        let both = introduced.view().trust();
        assert_eq!((cas(&introduced, &old), cas(&introduced, &both)), (Some(1), Some(2)));
        assert_eq!(introduced.view().leaves, first.view().leaves);

        let installed = step(Some(&introduced), KeyringStep::Install, &[&both]);
        assert_eq!((installed.view().trust(), cas(&installed, &old)), (both.clone(), None));
        assert_ne!(installed.view().leaves, first.view().leaves);

        let settled = step(Some(&installed), KeyringStep::Settle, &[&both]);
        assert_eq!((cas(&settled, &both), settled.authorities.len()), (Some(2), 2));
        assert_eq!(step(Some(&settled), KeyringStep::Tidy, &[]).authorities.len(), 1);
    }

    #[test]
    fn the_keyrings_of_release_19acc0c_give_the_files_that_its_members_mount() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../e2e/fixtures/19acc0c/objects/secrets.json");
        let secrets = std::fs::read(path).unwrap();
        let secrets: Vec<k8s_openapi::api::core::v1::Secret> = serde_json::from_slice(&secrets).unwrap();
        let stored = secrets.into_iter().filter_map(|secret| secret.data).filter(|data| data.contains_key(STATE_KEY));
        let stored: Vec<_> = stored.collect();
        assert_eq!(stored.len(), 2, "one with our own CAs, and one with the user's");
        for data in stored {
            let files = Keyring::parse(&data[STATE_KEY].0).unwrap().files();
            for (name, content) in data {
                assert!(files.get(&name) == Some(&content.0), "{name} differs");
            }
        }
    }

    #[test]
    fn a_newer_format_is_refused_by_name_and_damage_is_not_quoted() {
        assert!(Keyring::parse(br#"{"formatVersion": 2}"#).err().unwrap().contains("format version 2"));
        assert_eq!(Keyring::parse(br#"{"formatVersion": "secret"}"#).err().unwrap(), "keyring.json is damaged");
    }

    #[test]
    fn a_fuzzed_keyring_is_used_or_refused() {
        let ring = step(Some(&step(None, KeyringStep::Start, &[])), KeyringStep::Introduce, &[]);
        fuzz(&[&ring.files()[STATE_KEY]], Allowance::USUAL.plus(64 << 10), |json| {
            let Ok(ring) = Keyring::parse(json) else { return false };
            let settled = Keyring::after(Some(&ring), KeyringStep::Settle, None, ring.view().trusts, Timestamp::now());
            settled.is_ok_and(|ring| ring.files().contains_key("peer.crt"))
        });
    }

    #[test]
    fn a_keyring_as_large_as_a_secret_is_not_built_into_a_tree() {
        let json = format!(r#"{{"a": [{}0]}}"#, r#"{"":0},"#.repeat(140_000));
        let (outcome, held) = peak(|| Keyring::parse(json.as_bytes()).map(drop));
        assert!(outcome == Err("keyring.json is damaged".to_owned()) && held < 1 << 20, "{held}");
    }
}
