//! What decisions may know of the token key, the users and the recovery kit.

use std::collections::BTreeMap;

use quorate_core::api::EtcdCluster;

use super::{
    object::{Child, child},
    secrets::Secrets,
    users::EtcdUsers,
};
use crate::resources::Parent;

#[derive(Clone, Debug, Default)]
pub struct Credentials {
    /// The ID of the key, or nothing if it cannot be read. It is not intact while another key is due.
    pub token_key: Child<String>,
    /// By user.
    pub user_secrets: BTreeMap<String, UserSecretView>,
    /// `None` if no member could be asked.
    pub etcd_users: Option<Result<EtcdUsers, String>>,
    /// The ID of the encrypted Secrets.
    pub kit: Child<String>,
    pub kit_can_be_made: bool,
    /// The ID of the CAs in `clientCASecret`, if they passed the checks.
    pub client_authority: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct UserSecretView {
    pub secret: Child<()>,
    pub is_wanted: bool,
    pub has_password: bool,
    pub problem: Option<String>,
}

pub(super) fn of(parent: &Parent, cluster: &EtcdCluster, secrets: &Secrets) -> Credentials {
    let Secrets { token, users, kit, keyring, client_authority, .. } = secrets;
    let names = &parent.names;
    let user_secrets = users.iter().map(|(name, user)| {
        let files = user.files(name, cluster, keyring.as_ref());
        // With no files it is never intact.
        let secret = child(
            parent,
            &user.stored,
            |_| (),
            |secret| parent.user_secret(secret, name, files.clone().unwrap_or_default()),
        );
        let view = UserSecretView {
            secret,
            is_wanted: user.is_wanted,
            has_password: user.password.is_some(),
            problem: user.problem.clone(),
        };
        (name.clone(), view)
    });
    Credentials {
        token_key: child(
            parent,
            &token.stored,
            |_| token.stored_id.clone(),
            |secret| parent.secret(secret, &names.token_secret(), token.files(token.wanted.as_ref())),
        ),
        user_secrets: user_secrets.collect(),
        etcd_users: None,
        kit: child(
            parent,
            &kit.stored,
            |_| kit.id(),
            |secret| parent.secret(secret, &names.kit_secret(), kit.files(kit.encrypted())),
        ),
        kit_can_be_made: kit.plaintext.is_some(),
        client_authority: client_authority.as_ref().map(|authority| authority.id()),
    }
}
