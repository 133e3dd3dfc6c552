//! Which snapshot and which part of the change log give a point, and the keys there.

use std::path::Path;

use jiff::Timestamp;
use quorate_archive::{Error, Moment, Point, Replay, ResolvedPoint, Revision, Window};
use quorate_history::{Change, Snapshot, State};

use super::reader::{Reader, blocking, snapshot_error};
use crate::{
    exit::{Failure, Outcome},
    output::{self, Progress, plain, relative},
    time,
};

#[derive(clap::Args)]
#[group(id = "point", multiple = false)]
pub struct To {
    /// The newest snapshot and all of the change log after it, as in a restore. The default for a schedule
    #[arg(long)]
    latest: bool,
    /// The last write by a time, such as "2026-03-01 14:05" or "10m ago"
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    to_time: Option<Timestamp>,
    /// This revision
    #[arg(long, value_name = "REVISION", value_parser = clap::value_parser!(i64).range(1..))]
    to_revision: Option<i64>,
}

#[derive(clap::Args)]
#[group(id = "start", multiple = false)]
pub struct Since {
    /// Begin after the last write by this time
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    from_time: Option<Timestamp>,
    /// Begin after this revision
    #[arg(long, value_name = "REVISION", value_parser = clap::value_parser!(i64).range(1..))]
    from_revision: Option<i64>,
}

impl To {
    /// Says how a time was understood.
    pub fn point(&self) -> Option<Point> {
        typed("--to-time", self.to_time, self.to_revision).or(self.latest.then_some(Point::Latest))
    }
}

impl Since {
    pub fn point(&self, to: Option<Point>) -> Outcome<Option<Point>> {
        let from = typed("--from-time", self.from_time, self.from_revision);
        match from.zip(to) {
            Some((Point::Revision(from), Point::Revision(to))) if from > to => {
                Err(Failure::usage("--from-revision is after --to-revision"))
            }
            Some((Point::Time(from), Point::Time(to))) if from > to => {
                Err(Failure::usage("--from-time is after --to-time"))
            }
            _ => Ok(from),
        }
    }
}

fn typed(flag: &str, time: Option<Timestamp>, revision: Option<i64>) -> Option<Point> {
    let Some(time) = time else { return revision.map(Point::Revision) };
    output::say(format!("{flag} is {}, {}.", time::show(time), relative(time, Timestamp::now())));
    Some(Point::Time(time))
}

pub struct Chosen {
    /// The snapshot.
    pub path: String,
    /// Whether an operator is known to have stored it.
    pub is_backup: bool,
    pub replay: Option<Replay>,
    /// The revision that was asked for, which may lie within the snapshot.
    pub revision: Option<i64>,
    /// The last moment that is known to have the snapshot's users, if the point is later.
    pub users_changed_after: Option<Moment>,
}

impl Chosen {
    pub fn alone(path: String, is_backup: bool) -> Self {
        Self { path, is_backup, replay: None, revision: None, users_changed_after: None }
    }

    /// Whether the point is the snapshot as it is.
    pub fn is_only(&self, snapshot: &Snapshot) -> bool {
        self.replay.as_ref().is_none_or(|replay| replay.revision <= snapshot.revision())
            && self.revision.is_none_or(|revision| revision == snapshot.revision())
    }
}

pub fn changes(revision: &Revision) -> impl Iterator<Item = Change<'_>> {
    revision.changes.iter().map(|change| Change {
        key: &change.key,
        value: change.value.as_deref(),
        lease: change.lease,
    })
}

impl Reader {
    /// Whether SOURCE is one snapshot, and not a schedule. A folder becomes the one schedule in it.
    pub async fn is_lone(&mut self) -> Outcome<bool> {
        if let Some(backup) = &self.place.backup {
            return Ok(!backup.object.spec.is_scheduled() && self.place.history.is_none());
        }
        if self.place.is_folder() {
            let paths = self.place.schedules().await?;
            match &paths[..] {
                [only] => (self.place.typed, self.place.path) = (self.place.url(only), only.clone()),
                [] if !self.place.is_local() && !self.place.path.trim_end_matches('/').contains('/') => {
                    return Err(Failure::usage("no schedule has a backup in this bucket: name a snapshot"));
                }
                [] => {}
                _ => {
                    let urls: Vec<_> = paths.iter().map(|path| self.place.url(path)).collect();
                    return Err(Failure::usage(format!("name one of the schedules {}", urls.join(", "))));
                }
            }
            return Ok(false);
        }
        if self.place.history.is_some() {
            return Ok(false);
        }
        if self.place.is_local() {
            return Ok(Path::new(&self.place.path).exists());
        }
        match self.place.archive(&self.place.path)?.probe().await {
            Ok(_) => Ok(true),
            Err(Error::MissingObject { .. }) => Ok(false),
            // S3 also says so of an object that does not exist, to keys that may list only some prefixes.
            Err(Error::Denied { .. }) if self.resolve(Point::Latest).await.is_ok() => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    pub async fn choose(&mut self, point: Option<Point>) -> Outcome<Chosen> {
        let is_lone = self.is_lone().await?;
        // A one-shot and a schedule may have one path, and these two flags are then about the schedule.
        let may_be_both = self.place.backup.is_none() && matches!(point, Some(Point::Latest | Point::Time(_)));
        if is_lone && !may_be_both {
            return self.choose_in_lone(point).await;
        }
        let wanted = point.unwrap_or(Point::Latest);
        let ResolvedPoint { path, replay, possibly_stale, users_changed_after, .. } = match self.resolve(wanted).await {
            Ok(resolved) => resolved,
            Err(Unresolved::Archive(Error::NoBackup { .. } | Error::Denied { .. })) if is_lone => {
                return self.choose_in_lone(point).await;
            }
            Err(Unresolved::Archive(Error::NoBackup { path })) if self.place.backup.is_none() => {
                return Err(Failure::new(format!("{path:?} does not exist, and no schedule has a backup there")));
            }
            Err(Unresolved::Archive(error)) => return Err(error.into()),
            Err(Unresolved::Place(failure)) => return Err(failure),
        };
        if possibly_stale {
            output::warn("this snapshot was taken without quorum, and may lack writes");
        }
        let revision = if let Point::Revision(revision) = wanted { Some(revision) } else { None };
        Ok(Chosen { path, is_backup: true, replay, revision, users_changed_after })
    }

    async fn resolve(&self, point: Point) -> Result<ResolvedPoint, Unresolved> {
        let (archive, owner) = (self.place.archive(&self.place.path).map_err(Unresolved::Place)?, self.place.owner());
        let _spinner = Progress::new();
        let owner = owner.as_ref().map(|(namespace, name)| (namespace.as_str(), name.as_str()));
        archive.resolve_among(owner, self.place.history.as_deref(), point).await.map_err(Unresolved::Archive)
    }

    pub async fn choose_in_lone(&self, point: Option<Point>) -> Outcome<Chosen> {
        // Keys that may not list can still read the snapshot that they name.
        if let Some(window) = self.log_after().await.ok().flatten().filter(|log| log.to.revision > log.from.revision) {
            let (schedule, end) = (self.place.url(&window.path), window.to);
            let words = output::command([&schedule, "--to-time", &end.time.to_string()]);
            let advice =
                format!("this snapshot's change log goes on to revision {}. For that, name {words}", end.revision);
            match point {
                Some(Point::Latest | Point::Time(_)) => return Err(Failure::usage(advice)),
                _ => output::warn(&advice),
            }
        }
        let revision = match point {
            Some(Point::Time(_)) => return Err(Failure::usage("a snapshot holds no times: use --to-revision")),
            Some(Point::Revision(revision)) => Some(revision),
            _ => None,
        };
        Ok(Chosen { revision, ..Chosen::alone(self.place.path.clone(), self.place.backup.is_some()) })
    }

    /// If SOURCE is one of a schedule's snapshots, the range of the log that carries on from it.
    async fn log_after(&self) -> Outcome<Option<Window>> {
        let name = self.place.path.rsplit('/').next().unwrap_or_default();
        if self.place.backup.is_some() || !name.contains("_v") {
            return Ok(None);
        }
        Ok(self.place.listing().await?.windows.into_iter().next())
    }

    /// The `wanted` keys at the point. `seen` gets each change that the log adds to the snapshot.
    pub async fn state(
        &self,
        (chosen, snapshot): (&Chosen, Snapshot),
        wanted: impl Fn(&[u8]) -> bool + Send + 'static,
        mut seen: impl FnMut(Change),
    ) -> Outcome<State> {
        let (own, scratch, fail) = (snapshot.revision(), self.scratch.clone(), snapshot_error(&chosen.path));
        if let Some(replay) = &chosen.replay
            && !(replay.base_at_least..=replay.base_at_most.unwrap_or(i64::MAX)).contains(&own)
        {
            let path = &chosen.path;
            return Err(Failure::bad_news(format!("{path:?} holds revision {own}, which its manifest rules out")));
        }
        let start = chosen.revision.filter(|_| chosen.replay.is_none()).unwrap_or(own);
        let mut state = blocking(move || State::at(snapshot, start, wanted, &scratch).map_err(fail)).await?;
        let (fail, mut last) = (snapshot_error(&chosen.path), None);
        if let Some(replay) = &chosen.replay {
            let apply = |segment: &quorate_archive::Segment| {
                segment.leases.iter().for_each(|(&id, &ttl)| state.note_lease(id, ttl));
                for revision in &segment.revisions {
                    state.apply(revision.number, changes(revision)).map_err(&fail)?;
                    changes(revision).for_each(&mut seen);
                    last = Some(revision.moment().time);
                }
                Ok(true)
            };
            self.segments((replay, start), &Progress::new(), apply).await?;
        }
        let log = last.map(|last| format!(" and its change log, up to {}", time::show(last))).unwrap_or_default();
        output::say(format!("Revision {}, from {}{log}.", state.revision(), plain(&self.place.url(&chosen.path))));
        Ok(state)
    }

    /// Also returns the snapshot's path.
    pub async fn load(
        &mut self,
        point: Option<Point>,
        wanted: impl Fn(&[u8]) -> bool + Send + 'static,
    ) -> Outcome<(State, String)> {
        let chosen = self.choose(point).await?;
        let snapshot = self.snapshot(&chosen.path, chosen.is_backup).await?;
        Ok((self.state((&chosen, snapshot), wanted, |_| {}).await?, chosen.path))
    }
}

enum Unresolved {
    Place(Failure),
    Archive(Error),
}

/// The older users would give access back to anyone who has lost it since.
pub fn check_users(changed_after: Option<Moment>, accept_older: bool) -> Outcome<()> {
    let Some(last) = changed_after.filter(|_| !accept_older) else { return Ok(()) };
    Err(Failure::new(format!(
        "users, roles or passwords may have changed after {last}, and no snapshot up to the point has the change. \
         Pass --accept-older-users to get every key with the earlier users, then repeat the change"
    )))
}
