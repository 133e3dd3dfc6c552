//! Finds the schedules in a bucket, for somebody who does not know their paths.

use std::collections::VecDeque;

use futures::{StreamExt, TryStreamExt};

use crate::{Archive, Error, names};

const MOST_FOLDERS: usize = 200;
const MOST_FOUND: usize = 20_000;

impl Archive {
    /// The `<bucket>/<key>` of each schedule in the folder of this path, or below it.
    pub async fn schedules_in_folder(&self) -> Result<Vec<String>, Error> {
        let (store, top) = (&self.store, self.location.key.rsplit_once('/').map_or("", |(folder, _)| folder));
        let (mut waiting, mut schedules) = (VecDeque::from([top.to_owned()]), Vec::new());
        let too_many = || Error::Path { path: store.show(top), problem: "has too many folders to search: name one" };
        for _ in 0..MOST_FOLDERS {
            let Some(folder) = waiting.pop_front() else { break };
            let mut below: Vec<_> = store.folders(&folder).take(MOST_FOUND + 1).try_collect().await?;
            if below.len() + waiting.len() + schedules.len() > MOST_FOUND {
                return Err(too_many());
            }
            let keys = below.iter().filter_map(|path| path.strip_suffix(&names::manifests("")));
            let keys: Vec<_> = keys.map(str::to_owned).collect();
            let is_own = |path: &str, key: &str| {
                path == names::manifests(key)
                    || [names::log(key, ""), names::kits(key, "")].contains(&format!("{path}/"))
            };
            below.retain(|path| !keys.iter().any(|key| is_own(path, key)));
            waiting.extend(below);
            schedules.extend(keys.iter().map(|key| store.show(key)));
        }
        if !waiting.is_empty() {
            return Err(too_many());
        }
        schedules.sort();
        Ok(schedules)
    }
}
