//! CAs, certificates and their keys.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::names::hash;

pub const DEFAULT_LIFETIME: Duration = Duration::from_hours(365 * 24);

/// A certificate chain and its key, in PEM. Both are empty where that side does not use TLS.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

/// The CAs that belong together. Only our own have keys.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Authority {
    /// Verifies peers.
    pub peer: Pair,
    /// Verifies clients.
    pub client: Pair,
    /// Verifies servers.
    pub server_ca: String,
    /// For our own: when they expire, and the value of the annotation that asked for them.
    pub expires: Option<Timestamp>,
    pub request: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Leaves {
    pub peer: Pair,
    pub server: Pair,
    pub client: Pair,
    /// When the first of them expires.
    pub expires: Timestamp,
    /// When the members can no longer reach each other or, without peer TLS, be reached.
    pub fail: Timestamp,
    /// What they were made from. New ones are due when it changes.
    #[serde(rename = "recipe")]
    pub made_from: String,
}

/// What the user's Secrets hold, once checked.
#[derive(Clone)]
pub struct Given {
    pub authority: Authority,
    pub leaves: Leaves,
}

impl Authority {
    /// More CAs whose clients are let in.
    pub fn of_clients(certificate: String) -> Self {
        Self { client: Pair { certificate, key: String::new() }, ..Self::default() }
    }

    /// Starts with `a` for one of our own, with `s` for the user's, and with `c` for one that only vouches for clients.
    pub fn id(&self) -> String {
        let kind = match (&*self.peer.key, &*self.peer.certificate, &*self.server_ca) {
            ("", "", "") => 'c',
            ("", ..) => 's',
            _ => 'a',
        };
        format!("{kind}{}", hash(&(&self.peer.certificate, &self.client.certificate, &self.server_ca)))
    }

    /// Tells apart only the CAs that verify peers.
    pub fn peer_id(&self) -> String {
        hash(&self.peer.certificate)
    }
}

/// What `TLS.auto` issues.
#[derive(Clone, Debug)]
pub struct CertificateSpec {
    pub lifetime: Duration,
    pub member_hosts: Vec<String>,
    pub service_hosts: Vec<String>,
    pub request: Option<String>,
}

impl CertificateSpec {
    pub fn id(&self) -> String {
        hash(&(self.lifetime.as_secs(), &self.member_hosts, &self.service_hosts))
    }
}
