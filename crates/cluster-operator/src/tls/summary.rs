//! What decisions may know of the keyring: IDs and dates, and no key.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// An authority is the set of CAs that belong together, and goes by an ID. A leaf is a certificate that one has signed.
#[derive(Clone, Debug, PartialEq)]
pub struct KeyringView {
    /// The authority of the certificates in use.
    pub installed: String,
    /// Its CAs for peers.
    pub peer_authority: String,
    pub authority_expires: Option<Timestamp>,
    /// The request for a rotation that it was made under.
    pub request: Option<String>,
    pub stage: Stage,
    pub since: Timestamp,
    /// A hash of the certificates in use, what they were made from, and when the first expires.
    pub leaves: String,
    pub made_from: String,
    pub expires: Timestamp,
    /// When the one expires without which the members themselves fail.
    pub fails: Timestamp,
    /// The sets of authorities that a pod can mount.
    pub trusts: BTreeSet<String>,
    /// The authority from `clientCASecret`, which is trusted beside the others.
    pub client_authority: Option<String>,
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
        let own = match &self.stage {
            Stage::Steady => self.installed.clone(),
            Stage::Introducing(other) | Stage::Retiring(other) => {
                format!("{}-{}", other.min(&self.installed), other.max(&self.installed))
            }
        };
        self.client_authority.iter().fold(own, |own, other| format!("{own}-{other}"))
    }
}
