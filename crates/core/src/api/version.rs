//! Versions of etcd, and what each can do.

use std::{cmp::Ordering, fmt};

use schemars::JsonSchema;
use semver::Version;
use serde::{Deserialize, Serialize};

/// The etcd version of a new cluster that names none.
pub const DEFAULT_VERSION: &str = "3.6.14";
/// Stands in for an etcd that is too old for a drill.
pub const STAND_IN_VERSION: &str = "3.5.30";

/// A version as a spec or a member spelt it, without a leading `v`. It is empty while it is unknown.
// The text is kept, because image tags and the hash of a member's settings are made from it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct EtcdVersion(String);

impl EtcdVersion {
    pub fn for_new_clusters() -> Self {
        DEFAULT_VERSION.into()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Without any suffix, which images use for their own builds, as in `3.5.21-0`. `None` if it is no version.
    pub fn release(&self) -> Option<Version> {
        Version::parse(&self.0).ok().map(|version| Version::new(version.major, version.minor, version.patch))
    }

    /// Whether it is spelt as Kubernetes tags its own builds of etcd, as in `3.5.21-0`.
    pub fn has_build_number(&self) -> bool {
        self.0.rsplit_once('-').is_some_and(|(_, build)| build.parse::<u32>().is_ok())
    }

    pub fn minor(&self) -> Option<u64> {
        self.release().map(|release| release.minor)
    }

    /// Whether it is known to be older than `3.minor.patch`.
    pub fn is_before(&self, minor: u64, patch: u64) -> bool {
        self.release().is_some_and(|release| release < Version::new(3, minor, patch))
    }

    /// An older etcd would add a voter when it is asked for a learner.
    pub fn has_learners(&self) -> bool {
        !self.is_before(4, 0)
    }

    /// An older leader hands over by itself as it stops.
    pub fn can_move_leader(&self) -> bool {
        !self.is_before(3, 0)
    }

    pub fn has_metrics_port(&self) -> bool {
        !self.is_before(3, 0)
    }

    /// Whether it serves `/readyz` and `/livez`.
    pub fn has_readyz(&self) -> bool {
        !self.is_before(5, 11) || (self.minor() == Some(4) && !self.is_before(4, 29))
    }

    /// The program that restores a snapshot. Some images of 3.5 have no `etcdutl`.
    pub fn restore_tool(&self) -> &'static str {
        if self.is_before(6, 0) { "etcdctl" } else { "etcdutl" }
    }

    /// Whether a restore can read and write its snapshots.
    pub fn has_known_storage(&self) -> bool {
        self.is_before(8, 0)
    }

    /// Whether it takes `--feature-gates`, and the flags that were `--experimental-` without that prefix.
    pub fn has_feature_gates(&self) -> bool {
        !self.is_before(6, 0)
    }
}

impl From<&str> for EtcdVersion {
    fn from(text: &str) -> Self {
        Self(text.trim_start_matches('v').to_owned())
    }
}

impl fmt::Display for EtcdVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl PartialEq<&str> for EtcdVersion {
    fn eq(&self, other: &&str) -> bool {
        self.0 == *other
    }
}

/// By release, with unknown versions first.
impl Ord for EtcdVersion {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.release(), &self.0).cmp(&(other.release(), &other.0))
    }
}

impl PartialOrd for EtcdVersion {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number_and_without_their_suffix() {
        let versions = ["", "3.4.28", "v3.4.29", "3.5.9", "3.5.11-0", "3.6.0"].map(EtcdVersion::from);
        assert!(versions.is_sorted());
        assert_eq!(versions.each_ref().map(EtcdVersion::has_readyz), [true, false, true, false, true, true]);
    }
}
