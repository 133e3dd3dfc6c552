//! One process of the operator, and what can go wrong with its requests.

use std::{
    fmt,
    future::pending,
    sync::{Arc, OnceLock},
    time::Duration,
};

use rand::RngExt;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::world::{Fault, Shared, World};

/// How long a process that has woken up goes on before it notices that the lease is lost.
const UNAWARE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Process {
    pub world: Shared,
    pub lease_lost: CancellationToken,
    pub stopped: CancellationToken,
    frozen_until: Arc<OnceLock<Instant>>,
}

impl Process {
    pub fn new(world: Shared) -> Self {
        world.lock().note("a process takes the lease");
        Self { world, lease_lost: Default::default(), stopped: Default::default(), frozen_until: Arc::default() }
    }

    /// Every request takes a little time, in which others may act.
    pub async fn round_trip(&self) {
        let latency = self.world.lock().rng.random_range(1..60);
        sleep(Duration::from_millis(latency)).await;
        if let Some(thaw) = self.frozen_until.get() {
            sleep_until(*thaw).await;
        }
        if self.stopped.is_cancelled() {
            pending().await
        }
    }

    /// Sends a write. `None` is an error, which does not tell whether the write took effect.
    pub async fn write<T: Send + 'static>(
        &self,
        name: String,
        apply: impl Fn(&mut World) -> T + Send + 'static,
    ) -> Option<T> {
        self.round_trip().await;
        let fault = self.world.lock().next_fault(&name, self.lease_lost.is_cancelled());
        let world = self.world.clone();
        let apply = move || apply(&mut world.lock());
        match fault {
            None => return Some(apply()),
            Some(Fault::Refused) => return None,
            Some(Fault::LostReply) => return Some(apply()).filter(|_| false),
            Some(Fault::Repeated) => {
                apply();
                return Some(apply());
            }
            Some(Fault::Late(seconds)) => return self.freeze(Duration::from_secs(seconds), name, apply).await,
            Some(Fault::CrashBefore) => {}
            Some(Fault::CrashAfter) => drop(apply()),
        }
        self.lease_lost.cancel();
        self.stopped.cancel();
        pending().await
    }

    /// The write arrives at the end of the pause, even if its sender has timed out by then.
    async fn freeze<T: Send + 'static>(
        &self,
        pause: Duration,
        name: String,
        apply: impl Fn() -> T + Send + 'static,
    ) -> Option<T> {
        let thaw = *self.frozen_until.get_or_init(|| Instant::now() + pause);
        let (world, stopped) = (self.world.clone(), self.stopped.clone());
        let last_thaw = world.lock().last_thaw;
        world.lock().last_thaw = last_thaw.max(thaw);
        self.lease_lost.cancel();
        tokio::spawn(async move {
            sleep_until(thaw + UNAWARE).await;
            stopped.cancel();
        });
        let arrival = tokio::spawn(async move {
            sleep_until(thaw).await;
            world.lock().note(format!("arrives late: {name}"));
            apply()
        });
        arrival.await.ok()
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the simulator's store")
    }
}

impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
