//! The Secret of each declared user, with all that its clients need.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use quorate_core::api::{EtcdCluster, UserPolicy};

use super::secret_cache::{SecretCache, data_of, value};
use crate::{
    names::{CLIENT_PORT, Names, ROOT, label},
    tls::{Pair, keyring::Keyring},
};

/// bcrypt's limit. A current etcd refuses a longer password, and an older one ignores the rest.
pub(super) const LONGEST_PASSWORD: usize = 72;

#[derive(Clone, Default)]
pub struct UserSecret {
    pub stored: Option<Secret>,
    /// False for the Secret of a user that has left the spec.
    pub is_wanted: bool,
    /// What is wrong with the password that the user gave. The stored one stands meanwhile.
    pub problem: Option<String>,
    /// The given one, or else the stored one. `None` if one has to be made.
    pub password: Option<String>,
    pub wants_login: bool,
    /// The stored certificate that logs it in, if that is current.
    pub login: Option<Pair>,
}

impl UserSecret {
    /// `None` until it has its password and its certificates.
    pub fn files(
        &self,
        user: &str,
        cluster: &EtcdCluster,
        ring: Option<&Keyring>,
    ) -> Option<BTreeMap<String, Vec<u8>>> {
        let names = Names { cluster: cluster.name_any(), namespace: cluster.namespace()? };
        let (scheme, service) = (cluster.spec.client_scheme(), names.client_service());
        let endpoints = format!("{scheme}://{service}.{}.svc:{CLIENT_PORT}", names.namespace);
        let mut files = vec![
            ("username", user.into()),
            ("password", self.password.clone()?.into()),
            ("endpoints", endpoints.into()),
        ];
        if cluster.spec.secures_clients() {
            let tls = ring?.client_tls();
            files.push(("ca.crt", tls.ca));
            if self.wants_login {
                let login = self.login.clone()?;
                files.extend([("tls.crt", login.certificate.into()), ("tls.key", login.key.into())]);
            } else if ring?.has_own_authority() {
                // One from the user's CA may have a common name, and so log in as root.
                files.extend([("tls.crt", tls.certificate), ("tls.key", tls.key)]);
            }
        }
        Some(files.into_iter().map(|(key, content)| (key.to_owned(), content)).collect())
    }

    /// The password that its clients have been given.
    pub fn published(&self) -> Option<&String> {
        self.password.as_ref().filter(|password| value(&self.stored, "password") == Some(password.as_bytes()))
    }
}

pub(super) async fn read(
    cache: &mut SecretCache,
    names: &Names,
    cluster: &EtcdCluster,
    ring: Option<&Keyring>,
) -> Result<BTreeMap<String, UserSecret>, kube::Error> {
    let (spec, root) = (&cluster.spec, UserPolicy { name: ROOT.to_owned(), ..UserPolicy::default() });
    let recorded = cluster.status.as_ref().map_or(&[][..], |status| &status.users);
    // Authentication stays on without `auth`, so root's password stays too.
    let has_root = match &spec.auth {
        Some(auth) => auth.root_secret.as_ref().is_none_or(|given| *given == names.user_secret(ROOT)),
        None => recorded.contains(&root.name),
    };
    let mut secrets = BTreeMap::new();
    for user in spec.users().iter().chain(has_root.then_some(&root)) {
        secrets.insert(user.name.clone(), declared(cache, names, user, ring).await?);
    }
    for user in recorded {
        let name = names.user_secret(user);
        let is_named = spec.users().iter().any(|other| other.password_secret.as_ref() == Some(&name));
        if !secrets.contains_key(user) && !is_named {
            secrets.insert(user.clone(), UserSecret { stored: cache.get(&name).await?, ..UserSecret::default() });
        }
    }
    Ok(secrets)
}

async fn declared(
    cache: &mut SecretCache,
    names: &Names,
    user: &UserPolicy,
    ring: Option<&Keyring>,
) -> Result<UserSecret, kube::Error> {
    let stored = cache.get(&names.user_secret(&user.name)).await?;
    let ours = stored.clone().filter(|secret| secret.labels().get(label::CLUSTER) == Some(&names.cluster));
    let kept = ours.as_ref().filter(|_| value(&ours, "password").is_some()).map(|secret| data_of("spec.auth", secret));
    let given = match &user.password_secret {
        Some(name) => Some(cache.named("spec.auth.users.passwordSecret", name).await),
        None => None,
    };
    let [given, kept] = [given, kept.map(Ok)].map(|secret| {
        secret.map(|secret| match secret.as_ref().map(|secret| (secret.password(), secret.place("password")))? {
            (Ok(password), _) if password.len() <= LONGEST_PASSWORD => Ok(password),
            (Ok(_), place) => Err(format!("{place} has more than {LONGEST_PASSWORD} bytes, which etcd does not take")),
            (Err(error), _) => Err(error.to_string()),
        })
    });
    let text = |key| Some(str::from_utf8(value(&ours, key)?).ok()?.to_owned());
    let login = text("tls.crt").zip(text("tls.key")).map(|(certificate, key)| Pair { certificate, key });
    let wants_login = user.certificate_login && ring.is_some_and(Keyring::has_own_authority);
    Ok(UserSecret {
        stored,
        is_wanted: true,
        problem: given.clone().or(kept.clone()).and_then(Result::err),
        password: given.into_iter().chain(kept).find_map(Result::ok),
        wants_login,
        login: login.filter(|login| wants_login && ring.is_some_and(|ring| ring.is_current_login(login))),
    })
}
