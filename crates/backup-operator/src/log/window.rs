//! Makes the window in status the one that the store holds.

use quorate_archive::Stretch;
use quorate_core::api::{ChangeLogStatus, LogChain, LogGap};

use super::record::{GAPS_SHOWN, point};

const UNKNOWN_CAUSE: &str = "the store has no snapshot and log for what follows";

/// Whether the segments that are written to `chain` from now on can be replayed from this stretch.
fn is_live(stretch: &Stretch, chain: Option<&LogChain>) -> bool {
    chain.is_some_and(|chain| chain.name == stretch.chain && stretch.to.revision >= chain.stored.revision)
}

/// The stretches that status has room for. `log` is from before the store was read.
pub fn shown(log: &ChangeLogStatus, mut stretches: Vec<Stretch>) -> Vec<Stretch> {
    // A later snapshot that the log has yet to reach is no gap.
    if let Some(live) = stretches.iter().position(|stretch| is_live(stretch, log.chain.as_ref())) {
        stretches.truncate(live + 1);
    }
    // An old snapshot that has outlived its log is not part of the window.
    stretches.retain(|stretch| stretch.from != stretch.to || is_live(stretch, log.chain.as_ref()));
    let has_open_gap = !stretches.last().is_some_and(|last| is_live(last, log.chain.as_ref()));
    stretches.split_off(stretches.len().saturating_sub(GAPS_SHOWN + usize::from(!has_open_gap)))
}

/// Takes the ends and the gaps from what [`shown`] gave. A chain with nothing to replay from wants a new snapshot.
pub fn adopt(log: &mut ChangeLogStatus, stretches: &[Stretch]) {
    let has_base = stretches.last().is_some_and(|last| is_live(last, log.chain.as_ref()));
    if let Some(chain) = &mut log.chain {
        // The pause is for a log that keeps breaking, and this one did not.
        if std::mem::replace(&mut chain.has_base, has_base) && !has_base {
            log.breaks = None;
        }
    }
    let gap_after = |(index, stretch): (usize, &Stretch)| {
        let before = stretches.get(index + 1).map(|next| point(next.from));
        let known = log.gaps.iter().rfind(|gap| gap.after.revision == stretch.to.revision || gap.before == before);
        let gap = match known {
            // The same point keeps its time, so that the gap is not announced again.
            Some(gap) if gap.after.revision == stretch.to.revision => LogGap { before, ..gap.clone() },
            Some(gap) => LogGap { after: point(stretch.to), before, cause: gap.cause.clone() },
            None => LogGap { after: point(stretch.to), before, cause: UNKNOWN_CAUSE.to_owned() },
        };
        (before.is_some() || !has_base).then_some(gap)
    };
    log.gaps = stretches.iter().enumerate().filter_map(gap_after).collect();
    log.from = stretches.first().map(|first| point(first.from));
    let end = stretches.last().map(|last| point(last.to));
    log.to = log.to.filter(|to| end.is_some_and(|end| end.revision == to.revision)).or(end);
}

#[cfg(test)]
mod tests {
    use quorate_archive::Moment;
    use quorate_core::api::ClusterId;

    use super::*;
    use crate::testing::at;

    fn moment(revision: i64) -> Moment {
        Moment { revision, time: at(revision) }
    }

    /// What status says after an audit, if it said "10 to 15, and 20 to 50" before.
    fn after_finding(found: &[(&str, i64, i64)]) -> String {
        let [from, after, before, stored] = [10, 15, 20, 50].map(|revision| point(moment(revision)));
        let mut log = ChangeLogStatus {
            from: Some(from),
            to: Some(stored),
            gaps: vec![LogGap { after, before: Some(before), cause: "compacted".into() }],
            chain: Some(LogChain {
                name: "b".into(),
                cluster_id: ClusterId(1),
                encoding: "e".into(),
                stored,
                has_base: true,
                users: Default::default(),
            }),
            ..ChangeLogStatus::default()
        };
        let stretch = |&(chain, from, to): &(&str, i64, i64)| Stretch {
            chain: chain.to_owned(),
            from: moment(from),
            to: moment(to),
            keys: Vec::new(),
        };
        let stretches = shown(&log, found.iter().map(stretch).collect());
        adopt(&mut log, &stretches);
        let ends: Vec<_> = log.from.iter().chain(&log.to).map(|end| end.revision).collect();
        let gaps = log.gaps.iter().map(|gap| format!(", gap at {} ({})", gap.after.revision, &gap.cause[..9]));
        let base = if log.chain.unwrap().has_base { "" } else { ", no base" };
        format!("{ends:?}{}{base}", gaps.collect::<String>())
    }

    #[test]
    fn the_window_is_what_the_store_holds() {
        for (found, expected) in [
            (&[("a", 10, 15), ("b", 20, 52), ("b", 53, 53)][..], "[10, 52], gap at 15 (compacted)"),
            (&[("a", 10, 10), ("b", 30, 50)], "[30, 50]"),
            (&[("old", 1, 5), ("a", 10, 15), ("b", 20, 50)], "[1, 50], gap at 5 (the store), gap at 15 (compacted)"),
            (&[("a", 10, 15), ("b", 20, 20)], "[10, 15], gap at 15 (compacted), no base"),
            (&[], "[], no base"),
        ] {
            assert_eq!(after_finding(found), expected);
        }
    }
}
