//! The frame around each test: its turn on the testbed, its namespace, and what happens when it ends.

use std::{io::Write, panic::AssertUnwindSafe, time::Instant};

use anyhow::{Result, anyhow};
use futures::{FutureExt, future::try_join_all};

use crate::{
    Install, Namespace, Operator, Testbed,
    turn::{Needs, Turn},
};

/// Says what a test needs, so that those that can run side by side do.
///
/// ```no_run
/// # use quorate_e2e::{Journey, Operator};
/// Journey::using([Operator::Cluster]).run(async |ns| {
///     let etcd = ns.cluster("db", serde_json::json!({"size": 3})).await?;
///     let writer = etcd.writer().await?;
///     // Do something to the cluster.
///     etcd.check(&writer.stop().await?).await
/// });
/// ```
pub struct Journey {
    needs: Needs,
    has_user_range: bool,
}

impl Journey {
    fn new(needs: Needs) -> Self {
        Self { needs, has_user_range: false }
    }

    /// The test keeps to its namespace, and needs these operators undisturbed.
    pub fn using(operators: impl IntoIterator<Item = Operator>) -> Self {
        Self::new(Needs { alone: false, using: operators.into_iter().collect(), disturbing: Vec::new() })
    }

    /// The test also kills, scales or uninstalls this operator. Afterwards it has one replica again.
    pub fn disturbing(mut self, operator: Operator) -> Self {
        self.needs.disturbing.push(operator);
        self
    }

    /// The test may do anything to the [`Testbed`] and the operators. Afterwards all is put back.
    pub fn alone() -> Self {
        Self::new(Needs { alone: true, using: Vec::new(), disturbing: Operator::ALL.to_vec() })
    }

    /// The namespace is assigned a range of users, as on OpenShift, and refuses pods that name others.
    pub fn with_user_range(self) -> Self {
        Self { has_user_range: true, ..self }
    }

    /// Runs `test` in a fresh namespace. On an error or a panic, prints the namespace's state and keeps it.
    pub fn run(self, test: impl AsyncFnOnce(&Namespace) -> Result<()>) {
        let (_turn, start) = (Turn::wait(self.needs.clone()), Instant::now());
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        let name = std::thread::current().name().unwrap_or_default().to_owned();
        if let Err(error) = runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(self.frame(test))) {
            let words = format!("{error:#}");
            let line = format!("FAILED {name}: {:.3000}", words.split_whitespace().collect::<Vec<_>>().join(" "));
            // Once now and once at the very end, with no backtrace after it, so that a log that is cut still has it.
            let _ = writeln!(std::io::stderr(), "{line}");
            println!("{error:?}\n{line}");
            std::panic::resume_unwind(Box::new(line));
        }
        // Bypasses the runner's output capture. The runner's own timing would include the wait for the turn.
        let _ = writeln!(std::io::stderr(), "{:4} s  {name}", start.elapsed().as_secs());
    }

    async fn frame(&self, test: impl AsyncFnOnce(&Namespace) -> Result<()>) -> Result<()> {
        let testbed = Testbed::connect().await?;
        // The test runner names each thread after its test.
        let thread = std::thread::current();
        let namespace = Namespace::create_with(&testbed, thread.name().unwrap_or("test"), self.has_user_range).await?;
        let mut installs = Vec::new();
        for install in self.needs.disturbing.iter().map(|operator| operator.install(&testbed)) {
            if install.exists().await? {
                installs.push(install);
            }
        }
        let outcome = AssertUnwindSafe(test(&namespace)).catch_unwind().await;
        let outcome = outcome.unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(anyhow!("the test panicked: {}", message.unwrap_or_default()))
        });

        // The API must answer for the dump, and the dump must see the operators' pods before they are replaced.
        if self.needs.alone {
            testbed.thaw_api().await?;
        }
        if outcome.is_err() {
            println!("{}", namespace.dump().await);
        }
        let restored = self.restore(&testbed, &installs).await;
        outcome?;
        restored?;
        namespace.delete().await
    }

    async fn restore(&self, testbed: &Testbed, installs: &[Install]) -> Result<()> {
        if self.needs.alone {
            testbed.reset().await?;
        }
        try_join_all(installs.iter().map(Install::restore)).await.map(drop)
    }
}
