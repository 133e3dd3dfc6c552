//! Turns the events of a watch into whole revisions.

use std::{collections::HashSet, mem};

use quorate_archive::{Change, Revision, Segment};

/// A larger revision, such as the deletion of a million keys, is cheaper to cover with a new snapshot.
pub const LARGEST_REVISION: usize = 32 << 20;

pub struct Assembler {
    /// The last revision that is whole.
    pub received: i64,
    /// The memory that the whole revisions take.
    pub size: usize,
    /// The revisions up to this one were committed during an outage.
    pub missed: i64,
    whole: Vec<Revision>,
    /// etcd may split a revision over several responses.
    partial: Option<(Revision, usize)>,
}

impl Assembler {
    pub fn after(received: i64) -> Self {
        Self { received, size: 0, missed: 0, whole: Vec::new(), partial: None }
    }

    /// The error says why the log cannot go on.
    pub fn push(&mut self, number: i64, change: Change, now_ms: i64) -> Result<(), String> {
        if self.partial.as_ref().is_some_and(|(partial, _)| partial.number != number) {
            self.close()?;
        }
        if number <= self.received {
            return Ok(());
        }
        if number != self.received + 1 {
            return Err(format!("etcd went from revision {} to {number}", self.received));
        }
        let is_caught_up = number <= self.missed;
        let (revision, size) = self
            .partial
            .get_or_insert_with(|| (Revision { number, seen_at: now_ms, changes: Vec::new(), is_caught_up }, 0));
        *size += size_of::<Change>() + change.key.len() + change.value.as_ref().map_or(0, Vec::len);
        revision.changes.push(change);
        if *size > LARGEST_REVISION {
            return Err(format!("revision {number} changes more than {} MiB", LARGEST_REVISION >> 20));
        }
        Ok(())
    }

    /// Call it after a response that is not a fragment.
    pub fn close(&mut self) -> Result<(), String> {
        if let Some((revision, size)) = self.partial.take() {
            // etcd lets a few such transactions through, but would refuse the flat one that replays them.
            let mut keys = HashSet::new();
            if !revision.changes.iter().all(|change| keys.insert(&change.key)) {
                return Err(format!("revision {} changes one key twice", revision.number));
            }
            (self.received, self.size) = (revision.number, self.size + size);
            self.whole.push(revision);
        }
        Ok(())
    }

    /// The whole revisions, if there are any.
    pub fn take(&mut self) -> Option<Segment> {
        self.size = 0;
        (!self.whole.is_empty()).then(|| Segment { revisions: mem::take(&mut self.whole), ..Segment::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(size: usize) -> Change {
        Change { key: vec![0; size], value: None, lease: 0 }
    }

    fn shape(assembler: &mut Assembler) -> Vec<(i64, usize)> {
        let revisions = assembler.take().unwrap_or_default().revisions;
        revisions.iter().map(|revision| (revision.number, revision.changes.len())).collect()
    }

    #[test]
    fn a_revision_that_spans_fragments_is_held_back_until_it_is_whole() {
        let mut assembler = Assembler::after(4);
        [4, 5, 6].into_iter().for_each(|number| assembler.push(number, change(1), 0).unwrap());
        assert_eq!(shape(&mut assembler), [(5, 1)]);
        assembler.push(6, change(2), 0).unwrap();
        assembler.close().unwrap();
        assert_eq!(shape(&mut assembler), [(6, 2)]);
    }

    #[test]
    fn a_jump_a_repeated_key_or_a_huge_revision_ends_the_chain() {
        let mut twice = Assembler::after(4);
        (0..2).for_each(|_| twice.push(5, change(1), 0).unwrap());
        assert_eq!(twice.close().unwrap_err(), "revision 5 changes one key twice");
        assert_eq!(Assembler::after(4).push(6, change(1), 0).unwrap_err(), "etcd went from revision 4 to 6");
        let mut assembler = Assembler::after(4);
        assert!(assembler.push(5, change(LARGEST_REVISION), 0).unwrap_err().contains("32 MiB"));
        assert_eq!(shape(&mut assembler), []);
    }
}
