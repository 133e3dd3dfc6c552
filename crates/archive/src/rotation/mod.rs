//! Which keys the objects in a bucket need, and moving those objects to other keys.

mod needed;
mod reencrypt;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use futures::TryStreamExt;
pub use needed::KeyUse;
pub use reencrypt::{Reencrypted, Rotation};

use crate::{Chain, Error, Listed, Prefix, names};

impl Prefix {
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
