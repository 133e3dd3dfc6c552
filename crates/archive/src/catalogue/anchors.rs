//! Finds, from the snapshots' names, the times around which manifests decide a restore.
//!
//! Between two anchors the revision only rises, by less than a restore adds, so the backups there hold no surprise.

use super::index::Name;
use crate::{Point, lineage::is_restored_past};

/// Each name with the one after it, once among all and once among those that were taken with quorum.
fn neighbours(names: &[Name]) -> impl Iterator<Item = (&Name, Option<&Name>)> {
    let among = move |with_stale: bool| {
        let chosen = names.iter().filter(move |name| with_stale || !name.is_stale);
        chosen.clone().zip(chosen.skip(1).map(Some).chain([None]))
    };
    among(true).chain(among(false))
}

fn is_by(point: Point, name: &Name) -> bool {
    match point {
        Point::Latest => true,
        Point::Revision(revision) => name.revision <= revision,
        Point::Time(time) => name.second <= time.as_second(),
    }
}

/// The last snapshot that is not past the point, in each history that has one.
pub(super) fn bases(names: &[Name], point: Point) -> impl Iterator<Item = i64> {
    let is_last = move |name: &Name, next: &Name| {
        !is_by(point, next) || (matches!(point, Point::Revision(_)) && next.revision < name.revision)
    };
    neighbours(names)
        .filter(move |(name, next)| is_by(point, name) && next.is_none_or(|next| is_last(name, next)))
        .map(|(name, _)| name.second)
}

/// The snapshots after which the revision dropped, with no restore since.
pub(super) fn before_losses(names: &[Name]) -> impl Iterator<Item = &Name> {
    let current = names.last().map_or(0, |name| name.revision);
    let drops = neighbours(names)
        .filter(|(name, next)| next.is_some_and(|next| !next.is_stale && next.revision < name.revision));
    drops.map(|(name, _)| name).filter(move |name| !is_restored_past(name.revision, current))
}

/// In seconds and in order.
pub(super) fn all(names: &[Name], point: Point) -> Vec<i64> {
    let mut anchors = vec![i64::MIN, i64::MAX];
    if let Point::Time(time) = point {
        anchors.push(time.as_second());
    }
    anchors.extend(names.first().map(|first| first.second));
    anchors.extend(bases(names, point).chain(bases(names, Point::Latest)));
    for (name, next) in neighbours(names).filter_map(|(name, next)| Some((name, next?))) {
        if next.revision < name.revision || is_restored_past(name.revision, next.revision) {
            anchors.extend([name.second, next.second]);
        }
    }
    anchors.sort_unstable();
    anchors.dedup();
    anchors
}
