//! Reads the Secrets that a cluster names, and the operator's own.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use quorate_core::{
    api::{SwitchPhase, TlsPolicy},
    secret::SecretData,
};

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

const PASSWORD_KEY: &str = "password";
const VAULT_KEYS: [&str; 3] = [PASSWORD_KEY, "next-password", "restored-password"];
const RESTORED_MEMBER_KEY: &str = "restored-member";
/// bcrypt's limit. A current etcd refuses a longer password, and an older one ignores the rest.
const LONGEST_PASSWORD: usize = 72;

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
    pub donor_password: Option<Password>,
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

    fn read_vault(&mut self, stored: Option<Secret>) {
        let [password, next, restored] = VAULT_KEYS.map(|key| self.intern_key(&stored, key));
        let member = value(&stored, RESTORED_MEMBER_KEY).map(|name| String::from_utf8_lossy(name).into_owned());
        // One that etcd is certain to refuse gives way to the spec's.
        let next = next.filter(|next| self.can_be_set(*next));
        (self.vault, self.vault_secret) = (Vault { password, next, restored: restored.zip(member) }, stored);
    }

    fn want(&mut self, password: &str, secret: &str) {
        let password = self.intern(password);
        if self.can_be_set(password) || self.vault.password == Some(password) {
            self.wanted_password = Some(password);
        } else {
            self.problem = Some(format!(
                "spec.auth.rootSecret: Secret {secret:?} has a password of more than {LONGEST_PASSWORD} bytes, which \
                 etcd does not take"
            ));
        }
    }

    pub fn vault_files(&self, vault: &Vault) -> BTreeMap<String, Vec<u8>> {
        let file = |(key, password): (&str, Option<Password>)| {
            Some((key.to_owned(), self.passwords.get(password?.0)?.clone().into()))
        };
        let (restored, member) = vault.restored.clone().unzip();
        let passwords = VAULT_KEYS.into_iter().zip([vault.password, vault.next, restored]).filter_map(file);
        passwords.chain(member.map(|member| (RESTORED_MEMBER_KEY.to_owned(), member.into()))).collect()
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
        let status = self.cluster.status.as_ref();
        let restore =
            status.and_then(|status| status.restore.as_ref()).filter(|restore| restore.phase != SwitchPhase::Done);
        // Without `auth` in the spec, authentication stays on, and we go on with the password that we have.
        let may_have_auth = status.is_none_or(|status| status.auth_secret.is_some() || status.awaiting_admission);
        if spec.auth.is_some() || may_have_auth || restore.is_some() {
            secrets.read_vault(api.get_opt(&names.vault()).await?);
        }
        if let Some(auth) = &spec.auth {
            let secret = self.secret(&auth.root_secret, "spec.auth.rootSecret").await;
            match secret.and_then(|secret| secret.password().map_err(|error| error.to_string())) {
                Ok(password) => secrets.want(&password, &auth.root_secret),
                Err(problem) => secrets.problem = Some(problem),
            }
        }
        if let Some(restore) = restore {
            secrets.donor_password = secrets.intern_key(&api.get_opt(&restore.donor.secret).await?, PASSWORD_KEY);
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
        let settings = settings::from_spec(&self.cluster.spec, &self.cluster.defaults(), "", "");
        let checks_addresses = flags::checks_peer_addresses(&settings.value);
        given::check(peer?, server?.zip(client?), names, &peer_host, checks_addresses, Timestamp::now())
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;

    fn read(vault: &[(&str, &str)], wanted: &str) -> Secrets {
        let data = vault.iter().map(|(key, value)| (key.to_string(), ByteString(value.as_bytes().into())));
        let mut secrets = Secrets::default();
        secrets.read_vault(Some(Secret { data: Some(data.collect()), ..Secret::default() }));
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
        assert_eq!((secrets.vault.next, &secrets.problem), (None, &None));
        assert_eq!(secrets.passwords[secrets.wanted_password.unwrap().0], "new");
    }

    #[test]
    fn a_long_password_that_an_older_etcd_took_stays() {
        let long = "x".repeat(128);
        assert_eq!(read(&[("password", &long)], &long).problem, None);
    }
}
