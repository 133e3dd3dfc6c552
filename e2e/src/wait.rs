//! Waiting on conditions.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// Long enough for a loaded machine: a deadline is there to end a broken test, not to measure speed.
pub const PATIENCE: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(250);

/// [`within`] the usual [`PATIENCE`].
pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    within(PATIENCE, what, check).await
}

/// Repeats `check` until it succeeds. At the deadline, fails with its last error, which should say what it saw.
pub async fn within<T>(limit: Duration, what: &str, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + limit;
    let mut last = anyhow!("the check never returned");
    while Instant::now() < deadline {
        match timeout_at(deadline, check()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => last = error,
            Err(_) => break,
        }
        sleep(POLL).await;
    }
    Err(last.context(format!("waited {limit:?} for {what}")))
}

/// Repeats `check` for all of `span`, and fails as soon as it does.
pub async fn throughout(span: Duration, what: &str, mut check: impl AsyncFnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    loop {
        let outcome = timeout(PATIENCE, check()).await.unwrap_or_else(|_| Err(anyhow!("the check never returned")));
        outcome.with_context(|| format!("expected {what} for {span:?}, but after {:.1?}", start.elapsed()))?;
        if start.elapsed() >= span {
            return Ok(());
        }
        sleep(POLL).await;
    }
}

/// `ensure!` as an expression, for a check that is one condition.
#[macro_export]
macro_rules! holds {
    ($condition:expr, $($complaint:tt)+) => {
        if $condition { Ok(()) } else { Err(anyhow::anyhow!($($complaint)+)) }
    };
}
