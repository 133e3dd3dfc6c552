//! Bounds how much work runs at once, so that work which has stalled cannot keep the rest out.

use std::{
    num::NonZeroUsize,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{
    sync::{Notify, Semaphore},
    time::timeout,
};

/// Work that takes longer is waiting for something, such as a silent member or a webhook.
const HELD_AT_MOST: Duration = Duration::from_secs(1);

/// Runs `work` once it has a permit, and releases that after a second at the latest.
///
/// The future is only created then, so that a long queue takes little memory.
pub(crate) async fn start_in_turn<F: Future>(permits: &Semaphore, work: impl FnOnce() -> F) -> F::Output {
    let permit = permits.acquire().await;
    let mut work = Box::pin(work());
    if let Ok(outcome) = timeout(HELD_AT_MOST, &mut work).await {
        return outcome;
    }
    drop(permit);
    work.await
}

/// A semaphore for long work, in which a server gets at most half of what the others leave, and a namespace two thirds.
///
/// Among those that may take a permit, the first to ask does.
pub struct Limiter {
    permits: usize,
    queue: Mutex<Queue>,
    changed: Notify,
}

/// Whom a permit counts against.
pub struct Share {
    pub server: String,
    pub namespace: String,
}

#[derive(Default)]
struct Queue {
    issued: u64,
    /// Each permit's number and share.
    running: Vec<(u64, Share)>,
    waiting: Vec<(u64, Share)>,
}

/// Dropping it releases the permit, or leaves the queue.
pub struct Permit<'a>(&'a Limiter, u64);

impl Limiter {
    pub fn new(permits: NonZeroUsize) -> Self {
        Self { permits: permits.get(), queue: Mutex::default(), changed: Notify::new() }
    }

    pub async fn acquire(&self, share: Share) -> Permit<'_> {
        let mut number = 0;
        self.change(|queue| {
            queue.issued += 1;
            number = queue.issued;
            queue.waiting.push((number, share));
        });
        let permit = Permit(self, number);
        loop {
            let changed = self.changed.notified();
            if self.queue().running.iter().any(|(running, _)| *running == number) {
                return permit;
            }
            changed.await;
        }
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue();
        change(&mut queue);
        let Queue { running, waiting, .. } = &mut *queue;
        while let Some(next) = waiting.iter().position(|(_, share)| {
            let (free, held) = (self.permits - running.len(), || running.iter().map(|(_, other)| other));
            // A namespace gets more than a server, so that one stalled server leaves it room for its others.
            held().filter(|other| other.server == share.server).count() < free
                && held().filter(|other| other.namespace == share.namespace).count() < 2 * free
        }) {
            running.push(waiting.remove(next));
            self.changed.notify_waiters();
        }
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.change(|queue| {
            queue.running.retain(|(number, _)| *number != self.1);
            queue.waiting.retain(|(number, _)| *number != self.1);
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::join_all};
    use tokio::time::{Instant, sleep};

    use super::*;

    fn share(server: &str, namespace: &str) -> Share {
        Share { server: server.into(), namespace: namespace.into() }
    }

    #[test]
    fn stalled_servers_and_namespaces_leave_room_for_others_within_the_bound() {
        for (namespaces, expected) in
            [(["1", "2", "3", "4", "5"], [5, 3, 1, 1, 0]), (["1", "1", "1", "1", "2"], [5, 2, 0, 0, 2])]
        {
            let (limiter, mut held) = (Limiter::new(NonZeroUsize::new(10).unwrap()), Vec::new());
            let fill = |(server, namespace)| {
                let before = held.len();
                held.extend(std::iter::from_fn(|| limiter.acquire(share(server, namespace)).now_or_never()));
                held.len() - before
            };
            assert_eq!(["a", "b", "c", "d", "e"].into_iter().zip(namespaces).map(fill).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn permits_go_in_the_order_of_asking_and_a_cancelled_wait_holds_none() {
        let limiter = Limiter::new(NonZeroUsize::MIN);
        let first = limiter.acquire(share("a", "")).now_or_never().unwrap();
        let [mut cancelled, mut second, mut third] =
            ["a", "b", "a"].map(|server| limiter.acquire(share(server, "")).boxed());
        assert!([&mut cancelled, &mut second, &mut third].iter_mut().all(|waiting| waiting.now_or_never().is_none()));
        drop((cancelled, first));
        assert!((&mut third).now_or_never().is_none());
        drop(second.now_or_never().unwrap());
        assert!(third.now_or_never().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn work_takes_turns_and_what_is_slow_releases_its_permit() {
        let (permits, start) = (Semaphore::new(2), Instant::now());
        let work = |millis| {
            start_in_turn(&permits, move || async move {
                let began = start.elapsed().as_millis();
                sleep(Duration::from_millis(millis)).await;
                began
            })
        };
        assert_eq!(join_all([60_000, 100, 60_000, 100].map(work)).await, [0, 0, 100, 1000]);
    }
}
