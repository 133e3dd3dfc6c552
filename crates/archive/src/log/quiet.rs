//! Records that a cluster had written nothing new by some time. Otherwise it would look like a log that has stopped.

use serde::{Deserialize, Serialize};

use super::chain::Chain;
use crate::{Error, Moment, fetch::read_whole, versioned};

const FORMAT_VERSION: u64 = 1;
const MAX_BYTES: usize = 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mark {
    format_version: u64,
    #[serde(flatten)]
    at: Moment,
}

impl Chain {
    /// Records that the chain's last revision was still the cluster's at a later time.
    pub async fn mark_quiet(&self, at: Moment) -> Result<(), Error> {
        let json = serde_json::to_vec(&Mark { format_version: FORMAT_VERSION, at });
        self.store.put(&self.quiet_key(), json.map_err(|error| Error::Encode(error.into()))?).await
    }

    /// The latest such record. One that is damaged counts as none, since no data depends on it.
    pub async fn quiet(&self) -> Result<Option<Moment>, Error> {
        match read_whole(&self.store, &self.quiet_key(), MAX_BYTES).await {
            Ok(json) => Ok(versioned::parse(&json, FORMAT_VERSION).ok().map(|mark: Mark| mark.at)),
            Err(error @ Error::Store { .. }) => Err(error),
            Err(_) => Ok(None),
        }
    }

    pub(super) fn quiet_key(&self) -> String {
        format!("{}/quiet.json", self.folder)
    }
}
