//! Reads the Secrets that a cluster names, and the operator's own.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use quorate_core::{api::TlsPolicy, secret::SecretData};

use super::Live;
use crate::{
    observed::{Password, Vault},
    resources::flags,
    settings,
    tls::{
        given::{self, Identity},
        keyring::{Given, Keyring, STATE_KEY},
    },
};

const VAULT_KEYS: [&str; 2] = ["password", "next-password"];

/// Secret values stay here. The planner sees only hashes, dates and which passwords are equal.
#[derive(Default)]
pub(super) struct Secrets {
    /// What is wrong with a Secret that the spec names.
    pub problem: Option<String>,
    pub given: Option<Given>,
    pub keyring_secret: Option<Secret>,
    pub keyring: Option<Keyring>,
    pub published: Option<Secret>,
    pub vault_secret: Option<Secret>,
    pub vault: Vault,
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

    pub fn vault_files(&self, vault: Vault) -> BTreeMap<String, Vec<u8>> {
        let file = |(key, password): (&str, Option<Password>)| {
            Some((key.to_owned(), self.passwords.get(password?.0)?.clone().into()))
        };
        VAULT_KEYS.into_iter().zip([vault.password, vault.next]).filter_map(file).collect()
    }
}

fn value<'a>(secret: &'a Option<Secret>, key: &str) -> Option<&'a [u8]> {
    Some(&secret.as_ref()?.data.as_ref()?.get(key)?.0)
}

impl Live<'_> {
    pub(super) async fn read_secrets(&self) -> Result<Secrets, kube::Error> {
        let (spec, names, api) = (&self.cluster.spec, &self.parent.names, self.api::<Secret>());
        let mut secrets = Secrets::default();
        if let Some(tls) = spec.tls.as_ref().filter(|tls| tls.secures_peers() || tls.secures_clients()) {
            secrets.keyring_secret = api.get_opt(&names.keyring()).await?;
            match value(&secrets.keyring_secret, STATE_KEY).map(Keyring::parse).transpose() {
                Ok(keyring) => secrets.keyring = keyring,
                Err(cause) => secrets.problem = Some(format!("Secret {:?}: {cause}", names.keyring())),
            }
            match tls.auto {
                Some(_) => secrets.published = api.get_opt(&names.published()).await?,
                None => match self.given_certificates(tls).await {
                    Ok(given) => secrets.given = Some(given),
                    Err(problem) => secrets.problem = Some(problem),
                },
            }
        }
        // Without `auth` in the spec, authentication stays on, and we go on with the password that we have.
        if spec.auth.is_some() || self.cluster.status.as_ref().is_some_and(|status| status.auth_secret.is_some()) {
            let stored = api.get_opt(&names.vault()).await?;
            let [password, next] =
                VAULT_KEYS.map(|key| Some(secrets.intern(str::from_utf8(value(&stored, key)?).ok()?)));
            (secrets.vault, secrets.vault_secret) = (Vault { password, next }, stored);
        }
        if let Some(auth) = &spec.auth {
            let secret = self.secret(&auth.root_secret, "spec.auth.rootSecret").await;
            match secret.and_then(|secret| secret.password().map_err(|error| error.to_string())) {
                Ok(password) => secrets.wanted_password = Some(secrets.intern(&password)),
                Err(problem) => secrets.problem = Some(problem),
            }
        }
        Ok(secrets)
    }

    async fn secret(&self, name: &str, field: &'static str) -> Result<SecretData, String> {
        let secret = SecretData::read(&self.operator.client(), &self.parent.names.namespace, name, field).await;
        secret.map_err(|error| error.to_string())
    }

    async fn identity(&self, name: Option<&str>, field: &'static str, stem: &str) -> Result<Option<Identity>, String> {
        let Some(name) = name else { return Ok(None) };
        Identity::parse(&self.secret(name, field).await?, stem).map(Some)
    }

    async fn given_certificates(&self, tls: &TlsPolicy) -> Result<Given, String> {
        let (peer, server, client) = tokio::join!(
            self.identity(tls.peer_secret(), "spec.TLS.static.member.peerSecret", "peer"),
            self.identity(tls.server_secret(), "spec.TLS.static.member.serverSecret", "server"),
            self.identity(tls.operator_secret(), "spec.TLS.static.operatorSecret", "etcd-client"),
        );
        let names = &self.parent.names;
        let peer_host = settings::peer_host(names, "member", self.cluster.spec.pod.as_ref());
        let checks_addresses = flags::checks_peer_addresses(&settings::from_spec(&self.cluster.spec, "", "").value);
        given::check(peer?, server?.zip(client?), names, &peer_host, checks_addresses, Timestamp::now())
    }
}
