//! Which points the snapshots and chains of a path can restore.

use super::Point;
use crate::Moment;

/// The points that one snapshot gives: itself, and from there to the end of its chain.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span<'a> {
    pub cluster: &'a str,
    /// Whether the cluster has started afresh since.
    pub is_lost: bool,
    /// Where the snapshot is known to be at most.
    pub from: Moment,
    /// `None` if the log does not carry on from it.
    pub to: Option<Moment>,
    /// Whether it is known to hold exactly `from`.
    pub is_exact: bool,
}

impl Span<'_> {
    fn end(&self) -> Moment {
        self.to.unwrap_or(self.from)
    }

    fn is_point(&self) -> bool {
        self.to.is_some() || self.is_exact
    }
}

/// The position of the newest span that holds the point, or why there is none. `spans` are oldest first.
pub(super) fn locate(spans: &[Span], point: Point) -> Result<usize, String> {
    let (wanted, measure): (i128, fn(Moment) -> i128) = match point {
        Point::Revision(revision) => (revision.into(), |it| it.revision.into()),
        Point::Time(time) => (time.as_nanosecond(), |it| it.time.as_nanosecond()),
        Point::Latest => return spans.len().checked_sub(1).ok_or_else(|| "there is no backup".to_owned()),
    };
    let holds = |span: &Span| span.is_point() && measure(span.from) <= wanted && wanted <= measure(span.end());
    if let Some(newest) = spans.iter().rposition(holds) {
        let Span { cluster, is_lost, .. } = spans[newest];
        return match spans.iter().find(|span| holds(span) && (span.cluster, span.is_lost) != (cluster, is_lost)) {
            Some(other) => Err(format!(
                "{point} exists in two histories, from {} and from {}. Choose by time",
                other.from, spans[newest].from
            )),
            None => Ok(newest),
        };
    }
    let ends = || spans.iter().filter(|span| span.is_point()).flat_map(|span| [span.from, span.end()]);
    let before = ends().filter(|it| measure(*it) < wanted).max_by_key(|it| measure(*it));
    let after = ends().filter(|it| measure(*it) > wanted).min_by_key(|it| measure(*it));
    Err(match (before, after) {
        (Some(before), Some(after)) => format!("{point} is in a gap. The nearest points are {before}, and {after}"),
        (Some(last), None) => format!("{point} is after the last point, which is {last}"),
        (None, Some(first)) => format!("{point} is before the first point, which is {first}"),
        (None, None) => format!("{point} cannot be reached: no backup has a change log or a known revision"),
    })
}
