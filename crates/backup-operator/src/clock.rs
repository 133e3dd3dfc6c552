//! The wall clock.

use jiff::Timestamp;

#[cfg(test)]
thread_local! {
    /// Once the simulator has set this, the wall clock follows tokio's paused one.
    pub static SIMULATION_START: std::cell::Cell<Option<(Timestamp, tokio::time::Instant)>> = Default::default();
}

pub fn now() -> Timestamp {
    #[cfg(test)]
    if let Some((time, instant)) = SIMULATION_START.get() {
        return time + instant.elapsed();
    }
    Timestamp::now()
}
