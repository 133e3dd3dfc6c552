//! Decides which journeys run side by side.
//!
//! The test runner starts them all, and they wait here. In the runner's own order, a journey that needs the testbed to
//! itself would leave the other threads idle until all earlier journeys had ended.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::Operator;

const AT_ONCE: usize = 4;

static QUEUE: Mutex<Queue> = Mutex::new(Queue { issued: 0, waiting: Vec::new(), running: Vec::new() });
static CHANGED: Condvar = Condvar::new();

#[derive(Clone)]
pub(crate) struct Needs {
    pub alone: bool,
    pub using: Vec<Operator>,
    pub disturbing: Vec<Operator>,
}

impl Needs {
    fn upsets(&self, other: &Self) -> bool {
        self.alone
            || self
                .disturbing
                .iter()
                .any(|operator| other.using.contains(operator) || other.disturbing.contains(operator))
    }

    /// Journeys that exclude some others go first, so that the rest can run beside them. Exclusive ones go last.
    fn rank(&self) -> u8 {
        match (self.alone, self.disturbing.is_empty()) {
            (false, false) => 0,
            (false, true) => 1,
            (true, _) => 2,
        }
    }
}

struct Queue {
    issued: usize,
    waiting: Vec<(usize, Needs)>,
    running: Vec<(usize, Needs)>,
}

impl Queue {
    fn admit(&mut self) {
        self.waiting.sort_by_key(|(number, needs)| (needs.rank(), *number));
        while self.running.len() < AT_ONCE
            && let Some(next) = self.waiting.iter().position(|(_, needs)| {
                self.running.iter().all(|(_, other)| !needs.upsets(other) && !other.upsets(needs))
            })
        {
            self.running.push(self.waiting.remove(next));
        }
        CHANGED.notify_all();
    }
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A journey's turn, which ends when this is dropped.
pub(crate) struct Turn(usize);

impl Turn {
    pub fn wait(needs: Needs) -> Self {
        let mut queue = queue();
        queue.issued += 1;
        let number = queue.issued;
        queue.waiting.push((number, needs));
        queue.admit();
        drop(CHANGED.wait_while(queue, |queue| queue.running.iter().all(|(running, _)| *running != number)));
        Self(number)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut queue = queue();
        queue.running.retain(|(number, _)| *number != self.0);
        queue.admit();
    }
}
