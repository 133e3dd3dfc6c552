//! A client that keeps writing while a test injects faults.

use std::{collections::VecDeque, time::Duration};

use anyhow::{Context, Result};
use etcd_client::{Client, PutResponse};
use jiff::Timestamp;
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use crate::{Etcd, PATIENCE};

const PACE: Duration = Duration::from_millis(50);

/// Writes numbered keys, one at a time. After an error it tries the same key on the next member.
pub struct Writer {
    task: JoinHandle<()>,
    written: watch::Receiver<Written>,
}

/// What etcd acknowledged.
#[derive(Clone, Debug, Default)]
pub struct Written {
    pub prefix: String,
    /// The revision of each acknowledgement, by the key's number.
    pub revisions: Vec<i64>,
    /// When each came.
    pub times: Vec<Timestamp>,
    /// The longest time between two acknowledgements. It includes the writer's own pace.
    pub longest_pause: Duration,
    /// For a writer that reconnects: the requests that no member acknowledged.
    pub failed: usize,
    pub last_error: Option<String>,
}

impl Written {
    fn pair(&self, number: usize) -> (String, String) {
        (format!("{}{number:08}", self.prefix), number.to_string())
    }

    fn add(&mut self, response: &PutResponse) {
        self.revisions.push(response.header().map_or(0, |header| header.revision()));
        self.times.push(Timestamp::now());
    }

    /// Each acknowledged key, with its value.
    pub fn keys(&self) -> impl Iterator<Item = (String, String)> {
        (0..self.revisions.len()).map(|number| self.pair(number))
    }
}

impl Writer {
    /// Returns after the first acknowledgement. A member that takes longer than `attempt` is given up for the next.
    pub async fn start(etcd: Etcd, attempt: Duration) -> Result<Self> {
        Self::spawn(|log| write(etcd, attempt, PACE, None, log)).await
    }

    /// Keeps one connection to the client Service, as an application does, and opens another after an error.
    pub async fn through_service(etcd: Etcd, attempt: Duration) -> Result<Self> {
        // A login takes bcrypt's time.
        Self::spawn(|log| write(etcd, attempt, PACE, Some(attempt * 4), log)).await
    }

    /// The same, with this much time after each write, and no more time for a login than for a write.
    pub async fn through_service_at(etcd: Etcd, attempt: Duration, pace: Duration) -> Result<Self> {
        Self::spawn(|log| write(etcd, attempt, pace, Some(attempt), log)).await
    }

    /// Opens a new connection for each attempt, so that it notices a certificate that has expired or is not trusted.
    pub async fn reconnecting(etcd: Etcd) -> Result<Self> {
        Self::spawn(|log| write_reconnecting(etcd, log)).await
    }

    async fn spawn<F: Future<Output = ()> + Send + 'static>(
        write: impl FnOnce(watch::Sender<Written>) -> F,
    ) -> Result<Self> {
        let prefix = format!("/writer/{:08x}/", rand::random::<u32>());
        let (log, written) = watch::channel(Written { prefix, ..Default::default() });
        let writer = Self { task: tokio::spawn(write(log)), written };
        writer.progress().await?;
        Ok(writer)
    }

    /// What has been acknowledged so far.
    pub fn written(&self) -> Written {
        self.written.borrow().clone()
    }

    /// Waits for the acknowledgement of a write that begins after this call.
    pub async fn progress(&self) -> Result<()> {
        let mut written = self.written.clone();
        let wanted = written.borrow().revisions.len() + 2;
        let waited = timeout(PATIENCE, written.wait_for(|written| written.revisions.len() >= wanted)).await;
        waited.with_context(|| format!("no write is acknowledged: {:?}", self.written.borrow().last_error))??;
        Ok(())
    }

    /// Stops after some more [`progress`](Self::progress), so that a pause that is still going on is counted.
    pub async fn stop(self) -> Result<Written> {
        self.progress().await?;
        Ok(self.written())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// With a deadline for its `login` it goes through the client Service, and otherwise to each member in turn.
async fn write(etcd: Etcd, attempt: Duration, pace: Duration, login: Option<Duration>, log: watch::Sender<Written>) {
    let mut members = Vec::new();
    let mut untried = VecDeque::<Client>::new();
    let mut acknowledged: Option<Instant> = None;
    loop {
        let Some(client) = untried.front_mut() else {
            if let Some(login) = login {
                match timeout(login, etcd.client()).await {
                    Ok(Ok(client)) => untried.push_back(client),
                    Ok(Err(error)) => log.send_modify(|written| written.last_error = Some(format!("{error:#}"))),
                    Err(_) => {}
                }
                sleep(PACE).await;
                continue;
            }
            // While the API server is down, use the last known members.
            if let Ok(Ok(now)) = timeout(attempt, etcd.members()).await {
                members = now;
            }
            for member in &members {
                untried.extend(etcd.connect(member).await);
            }
            sleep(PACE).await;
            continue;
        };
        let (key, value) = {
            let written = log.borrow();
            written.pair(written.revisions.len())
        };
        let put = async { anyhow::Ok(timeout(attempt, client.put(key, value, None)).await??) };
        match put.await {
            Ok(response) => {
                let pause = acknowledged.replace(Instant::now()).map(|last| last.elapsed()).unwrap_or_default();
                log.send_modify(|written| {
                    written.add(&response);
                    written.longest_pause = written.longest_pause.max(pause);
                });
                sleep(pace).await;
            }
            Err(error) => {
                log.send_modify(|written| written.last_error = Some(format!("{error:#}")));
                untried.pop_front();
            }
        }
    }
}

async fn write_reconnecting(etcd: Etcd, log: watch::Sender<Written>) {
    loop {
        let mut written = log.borrow().clone();
        let ((key, value), before) = (written.pair(written.revisions.len()), written.revisions.len());
        for member in etcd.members().await.unwrap_or_default() {
            let put = async { anyhow::Ok(etcd.connect(&member).await?.put(key.as_str(), value.as_str(), None).await?) };
            match timeout(Duration::from_secs(1), put).await.map_err(Into::into).flatten() {
                Ok(response) => {
                    written.add(&response);
                    break;
                }
                Err(error) => written.last_error = Some(format!("{error:#}")),
            }
        }
        written.failed += usize::from(written.revisions.len() == before);
        log.send_replace(written);
        sleep(PACE).await;
    }
}
