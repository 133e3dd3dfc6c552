//! Which keys the objects in a bucket need, and moving those objects to other keys.

mod needed;
mod reencrypt;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use futures::TryStreamExt;
pub use needed::KeyUse;
pub use reencrypt::{Reencrypted, Rotation};

use crate::{Chain, Error, Listed, Prefix, fetch::is_encrypted, location::file_name, names};

/// Appended to a snapshot's key, for its copy until that has been verified.
const STAGED: &str = ".reencrypting";

impl Listed {
    /// Whether the backup at `path`, which is in the same folder, wrote it. Other backups' paths may start with that.
    pub fn is_at(&self, path: &str) -> bool {
        let (own, wanted) = (file_name(self.path.strip_suffix(STAGED).unwrap_or(&self.path)), file_name(path));
        own == wanted
            || names::schedule_path(own) == Some(wanted)
            || (self.manifest.is_none() && own.rsplit_once("_replaced_").is_some_and(|(of, _)| of == wanted))
    }
}

impl Prefix {
    /// For an object with no manifest. A one-shot's name does not tell, and one that cannot be read may be encrypted.
    async fn may_be_encrypted(&self, listed: &Listed) -> Result<bool, Error> {
        let key = self.key_of(listed);
        if key.ends_with(".age") || key.ends_with(STAGED) || names::parse_snapshot(key).is_some() {
            return Ok(key.ends_with(".age"));
        }
        match is_encrypted(&self.store, key).await {
            Err(Error::MissingObject { .. }) => Ok(false),
            Err(error @ Error::Store { .. }) => Err(error),
            outcome => Ok(outcome.unwrap_or(true)),
        }
    }

    /// The chains of the schedules that wrote these snapshots. A prefix that names one snapshot covers no log.
    async fn chains(&self, snapshots: &[Listed]) -> Result<Vec<Chain>, Error> {
        let schedules: BTreeSet<_> = snapshots.iter().filter_map(|listed| self.schedule_of(listed)).collect();
        let mut chains = Vec::new();
        for (key, owner) in schedules.into_iter().filter(|(key, _)| key.starts_with(&self.key)) {
            let folders: Vec<_> = self.store.folders(&names::log(key, owner)).try_collect().await?;
            chains.extend(folders.into_iter().map(|folder| Chain::new(self.store.clone(), folder)));
        }
        Ok(chains)
    }
}
