//! Finds the schedules in a bucket, for somebody who does not know their paths.

use std::collections::VecDeque;

use crate::{Archive, Error, names, store::STALL};

const MOST_FOLDERS: usize = 200;

impl Archive {
    /// The `<bucket>/<key>` of each schedule in the folder of this path, or below it.
    pub async fn schedules_in_folder(&self) -> Result<Vec<String>, Error> {
        let (store, top) = (&self.store, self.location.key.rsplit_once('/').map_or("", |(folder, _)| folder));
        let (mut waiting, mut schedules) = (VecDeque::from([store.path(top)?]), Vec::new());
        for _ in 0..MOST_FOLDERS {
            let Some(folder) = waiting.pop_front() else { break };
            let listing = store.call("list", folder.as_ref(), STALL, store.client.list_with_delimiter(Some(&folder)));
            let mut below = listing.await?.common_prefixes;
            let keys = below.iter().filter_map(|path| path.as_ref().strip_suffix(&names::manifests("")));
            let keys: Vec<_> = keys.map(str::to_owned).collect();
            let is_own =
                |path: &str, key: &str| path == names::manifests(key) || format!("{path}/") == names::log(key, "");
            below.retain(|path| !keys.iter().any(|key| is_own(path.as_ref(), key)));
            waiting.extend(below);
            schedules.extend(keys.iter().map(|key| store.show(key)));
        }
        if !waiting.is_empty() {
            return Err(Error::Path { path: store.show(top), problem: "has too many folders to search: name one" });
        }
        schedules.sort();
        Ok(schedules)
    }
}
