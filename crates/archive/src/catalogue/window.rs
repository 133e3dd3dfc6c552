//! Which points the snapshots and chains of a path can restore.

use crate::{Moment, Point};

/// The points that one snapshot can restore: its own, and those up to the end of its chain.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span<'a> {
    pub cluster: &'a str,
    /// Whether the cluster has since lost this data and started empty.
    pub is_lost: bool,
    /// The upper bound of the snapshot's revision.
    pub from: Moment,
    /// The end of the log. `None` if the log does not continue from the snapshot.
    pub to: Option<Moment>,
    /// Whether it is known to hold exactly `from`.
    pub is_exact: bool,
}

impl Span<'_> {
    fn end(&self) -> Moment {
        self.to.unwrap_or(self.from)
    }

    fn is_restorable(&self) -> bool {
        self.to.is_some() || self.is_exact
    }
}

/// Why no span holds a point.
pub(super) struct Miss {
    pub problem: String,
    pub is_after_all: bool,
}

impl From<String> for Miss {
    fn from(problem: String) -> Self {
        Self { problem, is_after_all: false }
    }
}

/// The position of the newest span that holds the point, or why there is none. `spans` are oldest first.
pub(super) fn locate(spans: &[Span], point: Point) -> Result<usize, Miss> {
    let (wanted, measure): (i128, fn(Moment) -> i128) = match point {
        Point::Revision(revision) => (revision.into(), |moment| moment.revision.into()),
        Point::Time(time) => (time.as_nanosecond(), |moment| moment.time.as_nanosecond()),
        Point::Latest => return spans.len().checked_sub(1).ok_or_else(|| "there is no backup".to_owned().into()),
    };
    let holds = |span: &Span| span.is_restorable() && measure(span.from) <= wanted && wanted <= measure(span.end());
    if let Some(newest) = spans.iter().rposition(holds) {
        let Span { cluster, is_lost, .. } = spans[newest];
        return match spans.iter().find(|span| holds(span) && (span.cluster, span.is_lost) != (cluster, is_lost)) {
            Some(other) => Err(format!(
                "{point} exists in two histories, from {} and from {}. Choose by time",
                other.from, spans[newest].from
            )
            .into()),
            None => Ok(newest),
        };
    }
    let ends = || spans.iter().filter(|span| span.is_restorable()).flat_map(|span| [span.from, span.end()]);
    let before = ends().filter(|moment| measure(*moment) < wanted).max_by_key(|moment| measure(*moment));
    let after = ends().filter(|moment| measure(*moment) > wanted).min_by_key(|moment| measure(*moment));
    let problem = match (before, after) {
        (Some(before), Some(after)) => format!("{point} is in a gap. The nearest points are {before}, and {after}"),
        (Some(last), None) => format!("{point} is after the last point, which is {last}"),
        (None, Some(first)) => format!("{point} is before the first point, which is {first}"),
        (None, None) => format!("{point} cannot be reached: no backup has a change log or a known revision"),
    };
    Err(Miss { problem, is_after_all: before.is_some() && after.is_none() })
}
