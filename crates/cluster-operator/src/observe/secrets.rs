//! Reads the Secrets that a cluster names, and the operator's own.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use quorate_core::{
    api::{EtcdCluster, EtcdVersion, TlsPolicy},
    secret::SecretData,
    seed::volume::ROOT_FILES,
};

use crate::{
    names::Names,
    settings::{self, flags},
    tls::{
        Given,
        given::{self, Identity},
        keyring::{Keyring, STATE_KEY},
    },
};

const PASSWORD_KEY: &str = "password";
const PASSWORD_KEYS: [&str; 3] = [PASSWORD_KEY, "next-password", ROOT_FILES[0]];
const RESTORED_MEMBER_KEY: &str = ROOT_FILES[1];
/// bcrypt's limit. A current etcd refuses a longer password, and an older one ignores the rest.
const LONGEST_PASSWORD: usize = 72;

/// Stands for a password within one reconcile. It tells only which are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Password(pub usize);

/// The operator's own record of root's password.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RootPasswords {
    /// The last one seen to work.
    pub password: Option<Password>,
    /// The one that etcd is being given.
    pub next: Option<Password>,
    pub restored: Option<RestoredPassword>,
}

/// Root's password in the data of a restore.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RestoredPassword {
    pub password: Password,
    /// The member that receives the data. It makes each attempt a new write, which no late write can then undo.
    pub member: String,
}

/// The IDs of the user's CAs, and of the certificates that they have signed.
#[derive(Clone, Debug, PartialEq)]
pub struct GivenCertificates {
    pub authority: String,
    pub made_from: String,
}

/// The values. Decisions see only hashes, dates and which passwords are equal.
#[derive(Default)]
pub struct Secrets {
    /// What is wrong with a Secret that the spec names.
    pub problem: Option<String>,
    pub given: Option<Given>,
    pub keyring_secret: Option<Secret>,
    pub keyring: Option<Keyring>,
    pub client_secret: Option<Secret>,
    pub auth_secret: Option<Secret>,
    pub root: RootPasswords,
    pub wanted_password: Option<Password>,
    /// Indexed by [`Password`], in the order in which they are tried.
    pub passwords: Vec<String>,
}

impl Secrets {
    fn intern(&mut self, password: &str) -> Password {
        if !self.passwords.iter().any(|known| known == password) {
            self.passwords.push(password.to_owned());
        }
        Password(self.passwords.iter().position(|known| known == password).unwrap_or_default())
    }

    fn intern_key(&mut self, secret: &Option<Secret>, key: &str) -> Option<Password> {
        Some(self.intern(str::from_utf8(value(secret, key)?).ok()?))
    }

    fn can_be_set(&self, password: Password) -> bool {
        self.passwords.get(password.0).is_some_and(|password| password.len() <= LONGEST_PASSWORD)
    }

    fn read_auth_secret(&mut self, stored: Option<Secret>) {
        let [password, next, restored] = PASSWORD_KEYS.map(|key| self.intern_key(&stored, key));
        let member = value(&stored, RESTORED_MEMBER_KEY).map(|name| String::from_utf8_lossy(name).into_owned());
        // One that etcd is certain to refuse gives way to the spec's.
        let next = next.filter(|next| self.can_be_set(*next));
        let restored = restored.zip(member).map(|(password, member)| RestoredPassword { password, member });
        (self.root, self.auth_secret) = (RootPasswords { password, next, restored }, stored);
    }

    fn want(&mut self, password: &str, secret: &str) {
        let password = self.intern(password);
        if self.can_be_set(password) || self.root.password == Some(password) {
            self.wanted_password = Some(password);
        } else {
            self.problem = Some(format!(
                "spec.auth.rootSecret: Secret {secret:?} has a password of more than {LONGEST_PASSWORD} bytes, which \
                 etcd does not take"
            ));
        }
    }

    pub fn auth_files(&self, root: &RootPasswords) -> BTreeMap<String, Vec<u8>> {
        let file = |(key, password): (&str, Option<Password>)| {
            Some((key.to_owned(), self.passwords.get(password?.0)?.clone().into()))
        };
        let (restored, member) = root.restored.clone().map(|restored| (restored.password, restored.member)).unzip();
        let passwords = PASSWORD_KEYS.into_iter().zip([root.password, root.next, restored]).filter_map(file);
        passwords.chain(member.map(|member| (RESTORED_MEMBER_KEY.to_owned(), member.into()))).collect()
    }
}

fn value<'a>(secret: &'a Option<Secret>, key: &str) -> Option<&'a [u8]> {
    Some(&secret.as_ref()?.data.as_ref()?.get(key)?.0)
}

pub(super) async fn read(client: &Client, names: &Names, cluster: &EtcdCluster) -> Result<Secrets, kube::Error> {
    let (spec, status) = (&cluster.spec, cluster.status.as_ref());
    let (api, mut secrets) = (Api::<Secret>::namespaced(client.clone(), &names.namespace), Secrets::default());
    if let Some(tls) = spec.tls.as_ref().filter(|tls| tls.secures_peers() || tls.secures_clients()) {
        secrets.keyring_secret = api.get_opt(&names.keyring()).await?;
        match value(&secrets.keyring_secret, STATE_KEY).map(Keyring::parse).transpose() {
            Ok(keyring) => secrets.keyring = keyring,
            Err(cause) => secrets.problem = Some(format!("Secret {:?}: {cause}", names.keyring())),
        }
        match tls.auto {
            Some(_) => secrets.client_secret = api.get_opt(&names.client_secret()).await?,
            None => match given_certificates(client, names, cluster, tls).await {
                Ok(given) => secrets.given = Some(given),
                Err(problem) => secrets.problem = Some(problem),
            },
        }
    }
    let restore = status.and_then(|status| status.restore.as_ref()).filter(|restore| !restore.is_over());
    // Without `auth` in the spec, authentication stays on, and we go on with the password that we have.
    let may_have_auth = status.is_none_or(|status| status.auth_secret.is_some() || status.awaiting_admission);
    if spec.auth.is_some() || may_have_auth || restore.is_some() {
        secrets.read_auth_secret(api.get_opt(&names.auth_secret()).await?);
    }
    if let Some(name) = spec.auth.as_ref().and_then(|auth| auth.root_secret.as_ref()) {
        let secret = SecretData::read(client, &names.namespace, name, "spec.auth.rootSecret").await;
        match secret.and_then(|secret| secret.password()) {
            Ok(password) => secrets.want(&password, name),
            Err(problem) => secrets.problem = Some(problem.to_string()),
        }
    }
    Ok(secrets)
}

async fn given_certificates(
    client: &Client,
    names: &Names,
    cluster: &EtcdCluster,
    tls: &TlsPolicy,
) -> Result<Given, String> {
    let (peer, server, operator) = tokio::join!(
        identity(client, names, tls.peer_secret(), "spec.TLS.static.member.peerSecret", "peer"),
        identity(client, names, tls.server_secret(), "spec.TLS.static.member.serverSecret", "server"),
        identity(client, names, tls.operator_secret(), "spec.TLS.static.operatorSecret", "etcd-client"),
    );
    let peer_host = settings::peer_host(names, "member", cluster.spec.pod.as_ref());
    let settings = settings::from_spec(&cluster.spec, &cluster.defaults(), &EtcdVersion::default(), "");
    let checks_addresses = flags::checks_peer_addresses(&settings.value);
    given::check(peer?, server?.zip(operator?), names, &peer_host, checks_addresses, Timestamp::now())
}

async fn identity(
    client: &Client,
    names: &Names,
    secret: Option<&str>,
    field: &'static str,
    stem: &str,
) -> Result<Option<Identity>, String> {
    let Some(name) = secret else { return Ok(None) };
    let secret = SecretData::read(client, &names.namespace, name, field).await.map_err(|error| error.to_string())?;
    Identity::parse(&secret, stem).map(Some)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;

    fn read(root: &[(&str, &str)], wanted: &str) -> Secrets {
        let data = root.iter().map(|(key, value)| (key.to_string(), ByteString(value.as_bytes().into())));
        let mut secrets = Secrets::default();
        secrets.read_auth_secret(Some(Secret { data: Some(data.collect()), ..Secret::default() }));
        secrets.want(wanted, "root");
        secrets
    }

    #[test]
    fn a_password_that_etcd_refuses_is_never_asked_for() {
        let secrets = read(&[("password", "old")], &"é".repeat(37));
        assert_eq!(secrets.wanted_password, None);
        assert!(
            secrets.problem.unwrap().contains("spec.auth.rootSecret: Secret \"root\" has a password of more than 72")
        );
        assert!(read(&[("password", "old")], &"x".repeat(72)).wanted_password.is_some());
    }

    #[test]
    fn a_recorded_password_that_etcd_refuses_gives_way_to_the_corrected_one() {
        let secrets = read(&[("password", "old"), ("next-password", &"x".repeat(128))], "new");
        assert_eq!((secrets.root.next, &secrets.problem), (None, &None));
        assert_eq!(secrets.passwords[secrets.wanted_password.unwrap().0], "new");
    }

    #[test]
    fn a_long_password_that_an_older_etcd_took_stays() {
        let long = "x".repeat(128);
        assert_eq!(read(&[("password", &long)], &long).problem, None);
    }
}
