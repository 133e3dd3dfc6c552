//! Passwords and certificates, without their values.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Stands for a password within one pass. It tells only which are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Password(pub usize);

/// The operator's own record of root's password.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vault {
    /// The last one seen to work.
    pub password: Option<Password>,
    /// The one that etcd is being given.
    pub next: Option<Password>,
    /// The one in a restore's data, and the member that receives it. With the name in it, each attempt is a new write,
    /// which a late write of an earlier operator cannot undo.
    pub restored: Option<(Password, String)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GivenCertificates {
    pub authority: String,
    pub recipe: String,
}

/// The keyring without its keys. An authority is the set of CAs that belong together, and goes by an ID.
#[derive(Clone, Debug, PartialEq)]
pub struct KeyringView {
    /// The authority of the certificates in use.
    pub installed: String,
    pub authority_expires: Option<Timestamp>,
    /// The request for a rotation that it was made under.
    pub request: Option<String>,
    pub stage: Stage,
    pub since: Timestamp,
    /// A hash of the certificates in use, what they were made from, and when the first expires.
    pub leaves: String,
    pub recipe: String,
    pub expires: Timestamp,
    /// When the one expires without which the members themselves fail.
    pub fails: Timestamp,
    /// The sets of authorities that a pod can mount.
    pub trusts: BTreeSet<String>,
}

/// How far a change of authority has come, with the one that is trusted beside the installed one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    Steady,
    Introducing(String),
    Retiring(String),
}

impl KeyringView {
    /// Sorted, so that switching the certificates between two authorities restarts nothing.
    pub fn trust(&self) -> String {
        match &self.stage {
            Stage::Steady => self.installed.clone(),
            Stage::Introducing(other) | Stage::Retiring(other) => {
                format!("{}-{}", other.min(&self.installed), other.max(&self.installed))
            }
        }
    }
}

pub fn is_own_authority(id: &str) -> bool {
    id.starts_with('a')
}
