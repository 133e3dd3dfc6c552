//! A bad network between the operators and the testbed's MinIO.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Mutex, Notify, watch},
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::{Bucket, Testbed, eventually, holds};

/// A relay with one speed for all its connections together. It closes when dropped.
pub struct Link {
    url: String,
    shared: Arc<Shared>,
    _listener: JoinSet<()>,
}

/// What becomes of requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Replies {
    Delivered,
    /// The store carries the request out, and the connection closes in place of its reply.
    Lost,
    /// Each new connection gets a 503.
    Unavailable,
}

const UNAVAILABLE: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

struct Shared {
    replies: watch::Sender<Replies>,
    bytes_per_second: watch::Sender<u64>,
    free_at: Mutex<Instant>,
    carried: AtomicU64,
    reset: Notify,
}

impl Link {
    pub async fn open(testbed: &Testbed, bytes_per_second: u64) -> Result<Self> {
        let listener = TcpListener::bind((testbed.hub, 0)).await?;
        let (url, store) = (testbed.url(listener.local_addr()?.port()), SocketAddr::new(testbed.hub, 9000));
        let shared = Arc::new(Shared {
            replies: watch::Sender::new(Replies::Delivered),
            bytes_per_second: watch::Sender::new(bytes_per_second),
            free_at: Mutex::new(Instant::now()),
            carried: AtomicU64::new(0),
            reset: Notify::new(),
        });
        let (mut task, link) = (JoinSet::new(), shared.clone());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(link.clone().relay(client, store));
            }
        });
        Ok(Self { url, shared, _listener: task })
    }

    /// The same bucket, for specs that should reach it through this link.
    pub fn to(&self, bucket: &Bucket) -> Bucket {
        let mut behind = bucket.clone();
        behind.endpoint.clone_from(&self.url);
        behind
    }

    /// At 0, connections stay open and carry nothing.
    pub fn set_speed(&self, bytes_per_second: u64) {
        self.shared.bytes_per_second.send_replace(bytes_per_second);
    }

    pub fn set_replies(&self, replies: Replies) {
        self.shared.replies.send_replace(replies);
    }

    /// Breaks every open connection with a TCP reset.
    pub fn reset(&self) {
        self.shared.reset.notify_waiters();
    }

    /// Waits until this many more bytes have passed, in either direction.
    pub async fn carries(&self, bytes: u64) -> Result<()> {
        let carried = || self.shared.carried.load(Ordering::Relaxed);
        let start = carried();
        eventually(&format!("{bytes} bytes of traffic"), async || {
            holds!(carried() - start >= bytes, "{} have passed", carried() - start)
        })
        .await
    }
}

impl Shared {
    async fn relay(self: Arc<Self>, mut client: TcpStream, store: SocketAddr) -> std::io::Result<()> {
        if *self.replies.borrow() == Replies::Unavailable {
            // Closing with the request unread would reset the connection.
            client.readable().await?;
            client.write_all(UNAVAILABLE).await?;
            return tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop);
        }
        let mut server = TcpStream::connect(store).await?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        tokio::select! {
            ended = self.carry(from_client, to_server, false) => ended,
            ended = self.carry(from_server, to_client, true) => ended,
            () = self.reset.notified() => client.set_zero_linger(),
        }
    }

    async fn carry(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        is_reply: bool,
    ) -> std::io::Result<()> {
        let (mut buffer, mut speed) = (vec![0; 64 << 10], self.bytes_per_second.subscribe());
        loop {
            let length = from.read(&mut buffer).await?;
            if length == 0 || (is_reply && *self.replies.borrow() == Replies::Lost) {
                return Ok(());
            }
            let speed = *speed.wait_for(|speed| *speed > 0).await.map_err(std::io::Error::other)?;
            let turn = {
                // A little credit makes up for timers that fire late.
                let mut free_at = self.free_at.lock().await;
                *free_at = (*free_at).max(Instant::now() - Duration::from_millis(20))
                    + Duration::from_secs_f64(length as f64 / speed as f64);
                *free_at
            };
            sleep_until(turn).await;
            to.write_all(&buffer[..length]).await?;
            self.carried.fetch_add(length as u64, Ordering::Relaxed);
        }
    }
}
