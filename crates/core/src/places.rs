//! Bounds how many passes are at work, without letting those that wait for something hold up the rest.

use std::time::Duration;

use tokio::{sync::Semaphore, time::timeout};

/// A pass that takes longer is waiting, for a silent member or a webhook.
const HELD_AT_MOST: Duration = Duration::from_secs(1);

pub(crate) struct Places(Semaphore);

impl Places {
    pub fn new(most: usize) -> Self {
        Self(Semaphore::new(most.min(Semaphore::MAX_PERMITS)))
    }

    /// In order of arrival. The work is only made once it has a place, so that the line takes little memory.
    pub async fn run<F: Future>(&self, work: impl FnOnce() -> F) -> F::Output {
        let place = self.0.acquire().await;
        let mut work = Box::pin(work());
        if let Ok(outcome) = timeout(HELD_AT_MOST, &mut work).await {
            return outcome;
        }
        drop(place);
        work.await
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn work_takes_turns_and_what_is_slow_gives_up_its_place() {
        let (places, start) = (Places::new(2), Instant::now());
        let work = |millis| {
            places.run(move || async move {
                let began = start.elapsed().as_millis();
                sleep(Duration::from_millis(millis)).await;
                began
            })
        };
        assert_eq!(join_all([60_000, 100, 60_000, 100].map(work)).await, [0, 0, 100, 1000]);
    }
}
