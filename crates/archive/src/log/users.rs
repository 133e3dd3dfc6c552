//! Records when users, roles or passwords changed. The log cannot replay such changes; only a snapshot holds them.
//!
//! ```text
//! <chain>/users/<auth version>_<revision>_<milliseconds>
//! ```
//!
//! Each key holds the new auth version, and the last moment at which the previous version was still in effect.

use futures::{TryStreamExt, future::ready};
use jiff::Timestamp;

use super::chain::Chain;
use crate::{AuthVersion, Error, Moment, Origin, Point, location::file_name};

impl Chain {
    /// Records that the cluster came to `version` at some time after `after`.
    pub async fn mark_users(&self, version: AuthVersion, after: Moment) -> Result<(), Error> {
        let note = format!("Users, roles or passwords changed after {after}.\n");
        self.store.create(&self.auth_change_key(version, after), note).await.map(drop)
    }

    /// If users may have changed between this snapshot and `point`, the last moment at which they had not.
    pub(crate) async fn users_changed_before(
        &self,
        point: Point,
        snapshot: &Origin,
        end: Moment,
    ) -> Result<Option<Moment>, Error> {
        let own = snapshot.at_most.unwrap_or(Moment { revision: snapshot.revision, time: snapshot.started_at });
        let later =
            self.auth_changes().await?.into_iter().filter(|(version, _)| Some(*version) > snapshot.auth_version);
        let undetectable =
            (snapshot.auth_version == Some(AuthVersion::UNKNOWN) && end.revision > own.revision).then_some(own);
        let Some(after) = later.map(|(_, after)| after).chain(undetectable).min_by_key(|after| after.time) else {
            return Ok(None);
        };
        let last = Moment { revision: after.revision.max(own.revision), time: after.time.max(own.time) };
        let is_later = match point {
            Point::Latest => true,
            Point::Revision(revision) => revision > last.revision,
            Point::Time(time) => time > last.time,
        };
        Ok(is_later.then_some(last))
    }

    /// Deletes the records that no snapshot from `revision` on needs, or all of them for `None`.
    pub(super) async fn trim_auth_changes(&self, revision: Option<i64>) -> Result<(), Error> {
        let mut changes = self.auth_changes().await?;
        if let Some(revision) = revision {
            // Keep the last record from before `revision`: its change may have come after the snapshot.
            changes.truncate(changes.iter().rposition(|(_, after)| after.revision < revision).unwrap_or(0));
        }
        for (version, after) in changes {
            self.store.delete(&self.auth_change_key(version, after)).await?;
        }
        Ok(())
    }

    /// In the order of their versions.
    async fn auth_changes(&self) -> Result<Vec<(AuthVersion, Moment)>, Error> {
        let parse = |key: &str| {
            let numbers: Vec<i64> = file_name(key).split('_').map(|word| word.parse().ok()).collect::<Option<_>>()?;
            let [version, revision, time] = numbers[..] else { return None };
            Some((AuthVersion(version), Moment { revision, time: Timestamp::from_millisecond(time).ok()? }))
        };
        let records = self.store.objects(&format!("{}/users", self.folder), None);
        records.try_filter_map(|object| ready(Ok(parse(&object.key)))).try_collect().await
    }

    fn auth_change_key(&self, version: AuthVersion, after: Moment) -> String {
        format!("{}/users/{:020}_{}_{}", self.folder, version.0, after.revision, after.time.as_millisecond())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{at, keys, memory, origin};

    fn moment(revision: i64) -> Moment {
        Moment { revision, time: at(revision) }
    }

    #[tokio::test]
    async fn a_point_after_a_change_that_its_snapshot_lacks_is_told() {
        let store = memory();
        let chain = Chain::new(store.clone(), "log".into());
        for (version, after) in [(5, 8), (7, 20), (9, 30)] {
            chain.mark_users(AuthVersion(version), moment(after)).await.unwrap();
        }
        let last_unchanged = async |version: Option<i64>, point| {
            let snapshot =
                Origin { auth_version: version.map(AuthVersion), at_most: Some(moment(10)), ..origin(10, 10) };
            chain.users_changed_before(point, &snapshot, moment(40)).await.unwrap().map(|last| last.revision)
        };
        for (version, point, expected) in [
            (Some(5), Point::Revision(20), None),
            (Some(5), Point::Revision(21), Some(20)),
            (Some(5), Point::Time(at(20)), None),
            (Some(5), Point::Time(at(21)), Some(20)),
            (Some(8), Point::Latest, Some(30)),
            (Some(9), Point::Latest, None),
            (None, Point::Revision(10), None),
            (None, Point::Revision(11), Some(10)),
        ] {
            assert_eq!(last_unchanged(version, point).await, expected, "{version:?} {point}");
        }
        chain.trim(Some(25)).await.unwrap();
        assert_eq!((keys(&store).await.len(), last_unchanged(Some(5), Point::Latest).await), (2, Some(20)));
        chain.trim(None).await.unwrap();
        assert_eq!(keys(&store).await, [""; 0]);
        assert_eq!(
            (last_unchanged(None, Point::Latest).await, last_unchanged(Some(1), Point::Latest).await),
            (None, Some(10))
        );
    }
}
