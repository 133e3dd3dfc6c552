//! Groups backups by the keys that open them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use crate::{Error, Listed, Prefix};

/// What any one of some keys opens.
#[derive(Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct KeyUse {
    /// Their [IDs](crate::key_ids). `None` for objects that do not record them.
    pub recipients: Option<Vec<String>>,
    pub snapshots: usize,
    pub newest_snapshot: Option<Timestamp>,
    pub change_log: bool,
}

impl Prefix {
    /// Empty if nothing is encrypted.
    pub async fn keys_needed(&self, snapshots: &[Listed]) -> Result<Vec<KeyUse>, Error> {
        let mut uses = BTreeMap::<Option<Vec<String>>, KeyUse>::new();
        for listed in snapshots.iter().filter(|listed| !listed.missing) {
            let recipients = match &listed.manifest {
                Some(manifest) => manifest.origin.known_recipients(),
                None => (!self.may_be_encrypted(listed).await?).then(Vec::new),
            };
            let entry = uses.entry(recipients).or_default();
            entry.snapshots += 1;
            entry.newest_snapshot = entry.newest_snapshot.max(listed.time);
        }
        // A log is read only from a snapshot, and a change of recipients is followed by one.
        let is_encrypted = uses.keys().any(|recipients| !recipients.as_ref().is_some_and(Vec::is_empty));
        for chain in if is_encrypted { self.chains(snapshots).await? } else { Vec::new() } {
            for recipients in chain.sample_recipients().await? {
                uses.entry(recipients).or_default().change_log = true;
            }
        }
        uses.remove(&Some(Vec::new()));
        Ok(uses.into_iter().map(|(recipients, found)| KeyUse { recipients, ..found }).collect())
    }
}
