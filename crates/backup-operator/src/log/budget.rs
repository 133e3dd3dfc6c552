//! Bounds the memory that all change logs hold together.
//!
//! Each log has a small allowance of its own, so one whose store hangs can make the others write smaller segments,
//! but cannot stop them.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use quorate_archive::Merger;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

const SHARED: usize = 32 << 20;
/// Only for a change that is larger than the allowance, and for one such change of each log.
const RESERVE: usize = 8 << 20;
const ALLOWANCE: usize = 64 << 10;

#[derive(Clone)]
pub struct Budget {
    shared: Arc<Semaphore>,
    /// A merge can always wait, and never takes what a log needs to keep up.
    pub(super) merging: Arc<Semaphore>,
}

impl Default for Budget {
    fn default() -> Self {
        Self { shared: Arc::new(Semaphore::new(SHARED)), merging: Arc::new(Semaphore::new(Merger::MEMORY)) }
    }
}

/// One log's use of the budget.
pub(super) struct Share {
    shared: Arc<Semaphore>,
    account: Arc<Account>,
}

#[derive(Default)]
struct Account {
    held: AtomicUsize,
    released: Notify,
}

/// Gives its bytes back when it is dropped.
pub(super) struct Hold {
    bytes: usize,
    permit: Option<OwnedSemaphorePermit>,
    account: Arc<Account>,
}

impl Share {
    pub fn of(budget: &Budget) -> Self {
        Self { shared: budget.shared.clone(), account: Arc::default() }
    }

    pub fn try_hold(&self, bytes: usize) -> Option<Hold> {
        let held = self.account.held.load(Relaxed);
        if held + bytes <= ALLOWANCE {
            return Some(self.charge(bytes, None));
        }
        // No log takes more than it leaves for the others.
        if self.shared.available_permits() < bytes + held.max(RESERVE) {
            return None;
        }
        Some(self.charge(bytes, Some(self.shared.clone().try_acquire_many_owned(bytes as u32).ok()?)))
    }

    /// Waits for room. `make_room` is told what the log holds, and must see to it that some of that is released.
    pub async fn hold(&self, bytes: usize, make_room: impl Fn(usize)) -> Hold {
        loop {
            if let Some(hold) = self.try_hold(bytes) {
                return hold;
            }
            match self.account.held.load(Relaxed) {
                // Only a log that holds nothing waits for the others, so no two wait for each other.
                0 => {
                    return self
                        .charge(bytes, self.shared.clone().acquire_many_owned(bytes.min(SHARED) as u32).await.ok());
                }
                held => make_room(held),
            }
            self.account.released.notified().await;
        }
    }

    fn charge(&self, bytes: usize, permit: Option<OwnedSemaphorePermit>) -> Hold {
        self.account.held.fetch_add(bytes, Relaxed);
        Hold { bytes, permit, account: self.account.clone() }
    }
}

impl Hold {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
        match (&mut self.permit, other.permit.take()) {
            (Some(own), Some(more)) => own.merge(more),
            (own @ None, more) => *own = more,
            (Some(_), None) => {}
        }
    }

    /// Moves all that it holds to a new one.
    pub fn take(&mut self) -> Self {
        Self { bytes: std::mem::take(&mut self.bytes), permit: self.permit.take(), account: self.account.clone() }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.account.held.fetch_sub(self.bytes, Relaxed);
            self.account.released.notify_one();
        }
    }
}
