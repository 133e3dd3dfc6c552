//! Bounds the backups that run at once.
//!
//! A store may begin another upload only while it holds fewer places than are free. So it gets at most half of what
//! the others leave, and one that has stalled cannot keep them out. Among those who may begin, the first to ask does.

use std::{
    num::NonZeroUsize,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokio::sync::Notify;

pub struct Gate {
    places: usize,
    queue: Mutex<Queue>,
    changed: Notify,
}

#[derive(Default)]
struct Queue {
    issued: u64,
    /// Tickets with their stores.
    running: Vec<(u64, String)>,
    waiting: Vec<(u64, String)>,
}

/// A place, or a turn in the queue for one. Dropping it gives that up.
pub struct Ticket<'a>(&'a Gate, u64);

impl Gate {
    pub fn new(places: NonZeroUsize) -> Self {
        Self { places: places.get(), queue: Mutex::default(), changed: Notify::new() }
    }

    pub async fn enter(&self, store: String) -> Ticket<'_> {
        let mut number = 0;
        self.change(|queue| {
            queue.issued += 1;
            number = queue.issued;
            queue.waiting.push((number, store));
        });
        let ticket = Ticket(self, number);
        loop {
            let changed = self.changed.notified();
            if self.queue().running.iter().any(|(running, _)| *running == number) {
                return ticket;
            }
            changed.await;
        }
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue();
        change(&mut queue);
        let Queue { running, waiting, .. } = &mut *queue;
        while let Some(next) = waiting.iter().position(|(_, store)| {
            running.iter().filter(|(_, other)| other == store).count() < self.places - running.len()
        }) {
            running.push(waiting.remove(next));
            self.changed.notify_waiters();
        }
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.0.change(|queue| {
            queue.running.retain(|(number, _)| *number != self.1);
            queue.waiting.retain(|(number, _)| *number != self.1);
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn stalled_stores_leave_room_for_others_within_the_bound() {
        let gate = Gate::new(NonZeroUsize::new(10).unwrap());
        let mut held = Vec::new();
        let mut fill = |store: &str| {
            let before = held.len();
            held.extend(std::iter::from_fn(|| gate.enter(store.into()).now_or_never()));
            held.len() - before
        };
        assert_eq!(["a", "b", "c", "d", "e"].map(&mut fill), [5, 3, 1, 1, 0]);
    }

    #[test]
    fn places_go_in_the_order_of_asking_and_a_cancelled_wait_holds_none() {
        let gate = Gate::new(NonZeroUsize::MIN);
        let first = gate.enter("a".into()).now_or_never().unwrap();
        let [mut cancelled, mut second, mut third] = ["a", "b", "a"].map(|store| gate.enter(store.into()).boxed());
        assert!([&mut cancelled, &mut second, &mut third].iter_mut().all(|it| it.now_or_never().is_none()));
        drop((cancelled, first));
        assert!((&mut third).now_or_never().is_none());
        drop(second.now_or_never().unwrap());
        assert!(third.now_or_never().is_some());
    }
}
