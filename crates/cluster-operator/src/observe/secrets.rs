//! Reads the Secrets that a cluster names, and the operator's own.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::Client;
use quorate_core::{
    api::{EtcdCluster, EtcdVersion, JoinPolicy, TlsPolicy},
    etcd::ClientTls,
    seed::volume::ROOT_FILES,
};
use quorate_net::Certificate;

use super::{
    kit::{self, Kit},
    secret_cache::{SecretCache, value},
    token_secret::{self, TokenSecret},
    user_secrets::{self, LONGEST_PASSWORD, UserSecret},
};
use crate::{
    names::{Names, ROOT},
    settings::{self, flags},
    tls::{
        Authority, Given,
        given::{self, Identity},
        keyring::{Keyring, STATE_KEY},
    },
};

const PASSWORD_KEY: &str = "password";
const PASSWORD_KEYS: [&str; 3] = [PASSWORD_KEY, "next-password", ROOT_FILES[0]];
const RESTORED_MEMBER_KEY: &str = ROOT_FILES[1];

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
    pub peer_authority: String,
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
    pub token: TokenSecret,
    pub users: BTreeMap<String, UserSecret>,
    pub kit: Kit,
    /// The CAs in `clientCASecret`.
    pub client_authority: Option<Authority>,
    /// For the etcd that `bootstrap.join` names.
    pub source_tls: Option<ClientTls>,
    pub source_password: Option<Password>,
    pub source_problem: Option<String>,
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

    /// What root's Secret starts with, so that making it changes no password that is in use.
    pub fn present_root_password(&self) -> Option<&String> {
        self.passwords.get(self.root.password.or(self.source_password)?.0)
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

/// `join` is given for as long as its source has to be asked.
pub(super) async fn read(
    client: &Client,
    names: &Names,
    cluster: &EtcdCluster,
    join: Option<&JoinPolicy>,
) -> Result<Secrets, kube::Error> {
    let (cache, mut secrets) = (&mut SecretCache::new(client, &names.namespace), Secrets::default());
    read_certificates(&mut secrets, cache, names, cluster).await?;
    secrets.users = user_secrets::read(cache, names, cluster, secrets.keyring.as_ref()).await?;
    read_root_passwords(&mut secrets, cache, names, cluster, join).await?;
    if let Some(join) = join {
        secrets.source_problem = read_source_secrets(&mut secrets, cache, join).await.err();
        // Root's Secret follows the source's password, or the end of the move would set an older one again.
        let in_use = secrets.present_root_password().cloned();
        if let Some((root, in_use)) = secrets.users.get_mut(ROOT).filter(|_| cluster.is_joined()).zip(in_use) {
            root.password = Some(in_use);
        }
    }
    let (token, problem) = token_secret::read(cache, names, cluster).await?;
    (secrets.token, secrets.problem) = (token, secrets.problem.or(problem));
    secrets.kit = kit::read(cache, names, cluster).await?;
    Ok(secrets)
}

async fn read_certificates(
    secrets: &mut Secrets,
    cache: &mut SecretCache,
    names: &Names,
    cluster: &EtcdCluster,
) -> Result<(), kube::Error> {
    let Some(tls) = cluster.spec.tls.as_ref().filter(|_| cluster.spec.uses_tls()) else {
        return Ok(());
    };
    secrets.keyring_secret = cache.get(&names.keyring()).await?;
    match value(&secrets.keyring_secret, STATE_KEY).map(Keyring::parse).transpose() {
        Ok(keyring) => secrets.keyring = keyring,
        Err(cause) => secrets.problem = Some(format!("Secret {:?}: {cause}", names.keyring())),
    }
    let Some(auto) = &tls.auto else {
        match given_certificates(cache, names, cluster, tls).await {
            Ok(given) => secrets.given = Some(given),
            Err(problem) => secrets.problem = Some(problem),
        }
        return Ok(());
    };
    secrets.client_secret = cache.get(&names.client_secret()).await?;
    if let Some(name) = &auto.client_ca_secret {
        match client_authority(cache, name).await {
            Ok(authority) => secrets.client_authority = Some(authority),
            Err(problem) => secrets.problem = Some(problem),
        }
    }
    Ok(())
}

async fn read_root_passwords(
    secrets: &mut Secrets,
    cache: &mut SecretCache,
    names: &Names,
    cluster: &EtcdCluster,
    join: Option<&JoinPolicy>,
) -> Result<(), kube::Error> {
    let (spec, status) = (&cluster.spec, cluster.status.as_ref());
    let restore = status.and_then(|status| status.restore.as_ref()).filter(|restore| !restore.is_over());
    // Without `auth` in the spec, authentication stays on, and we go on with the password that we have.
    let may_have_auth = status.is_none_or(|status| status.auth_secret.is_some() || status.awaiting_admission);
    if spec.auth.is_some() || may_have_auth || restore.is_some() || cluster.is_joined() {
        secrets.read_auth_secret(cache.get(&names.auth_secret()).await?);
    }
    // Until the source is out its own password holds, and trying another would only cost it a hash at each probe.
    let has_sources = join.is_some_and(|join| join.auth_secret.is_some());
    let Some(auth) = spec.auth.as_ref().filter(|_| !has_sources) else { return Ok(()) };
    if let Some(name) = &auth.root_secret {
        let secret = cache.named("spec.auth.rootSecret", name).await;
        match secret.and_then(|secret| secret.password().map_err(|error| error.to_string())) {
            Ok(password) => secrets.want(&password, name),
            Err(problem) => secrets.problem = Some(problem),
        }
    } else if let Some(password) = secrets.users.get(ROOT).and_then(|root| root.password.clone()) {
        secrets.wanted_password = Some(secrets.intern(&password));
    }
    Ok(())
}

async fn read_source_secrets(secrets: &mut Secrets, cache: &mut SecretCache, join: &JoinPolicy) -> Result<(), String> {
    if let Some(name) = &join.client_tls_secret {
        let secret = cache.named("spec.bootstrap.join.clientTLSSecret", name).await?;
        secrets.source_tls = Some(ClientTls::from_secret(&secret).map_err(|error| error.to_string())?);
    }
    if let Some(name) = &join.auth_secret {
        let secret = cache.named("spec.bootstrap.join.authSecret", name).await?;
        if secret.username().is_some_and(|user| user != ROOT) {
            return Err(format!(
                "{} is not root, the only user that the operator logs in as",
                secret.place("username")
            ));
        }
        secrets.source_password = Some(secrets.intern(&secret.password().map_err(|error| error.to_string())?));
    }
    Ok(())
}

async fn client_authority(cache: &mut SecretCache, name: &str) -> Result<Authority, String> {
    let secret = cache.named("spec.TLS.auto.clientCASecret", name).await?;
    let file = secret.require("ca.crt").map_err(|error| error.to_string())?;
    let all = Certificate::read_all(file).map_err(|problem| format!("{} {problem}", secret.place("ca.crt")))?;
    Ok(Authority::of_clients(all.iter().map(Certificate::pem).collect()))
}

async fn given_certificates(
    cache: &mut SecretCache,
    names: &Names,
    cluster: &EtcdCluster,
    tls: &TlsPolicy,
) -> Result<Given, String> {
    let peer = identity(cache, tls.peer_secret(), "spec.TLS.static.member.peerSecret", "peer").await?;
    let server = identity(cache, tls.server_secret(), "spec.TLS.static.member.serverSecret", "server").await?;
    let operator = identity(cache, tls.operator_secret(), "spec.TLS.static.operatorSecret", "etcd-client").await?;
    let peer_host = settings::peer_host(names, "member", cluster.spec.pod.as_ref());
    let settings = settings::from_spec(&cluster.spec, &cluster.defaults(), &EtcdVersion::default(), "");
    let checks_addresses = flags::checks_peer_addresses(&settings.value);
    given::check(peer, server.zip(operator), names, &peer_host, checks_addresses, Timestamp::now())
}

async fn identity(
    cache: &mut SecretCache,
    secret: Option<&str>,
    field: &'static str,
    stem: &str,
) -> Result<Option<Identity>, String> {
    let Some(name) = secret else { return Ok(None) };
    Identity::parse(&cache.named(field, name).await?, stem).map(Some)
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
