//! A client that holds a lease and a watch through the client Service, and resumes both after an error.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use etcd_client::{Client, PutOptions, WatchOptions};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{Etcd, Written, eventually, holds};

const KEY: &str = "/holder";
const TTL: i64 = 20;
const PAUSE: Duration = Duration::from_millis(500);

pub struct Holder {
    etcd: Etcd,
    lease: i64,
    watched: Arc<Mutex<BTreeSet<i64>>>,
    _tasks: JoinSet<()>,
}

impl Holder {
    pub async fn start(etcd: Etcd) -> Result<Self> {
        let mut client = etcd.client().await?;
        let lease = client.lease_grant(TTL, None).await?.id();
        let put = client.put(KEY, "", Some(PutOptions::new().with_lease(lease))).await?;
        let watched = Arc::new(Mutex::new(BTreeSet::from([put.header().context("no header")?.revision()])));
        let mut tasks = JoinSet::new();
        let (renewing, watching, seen) = (etcd.clone(), etcd.clone(), watched.clone());
        tasks.spawn(async move {
            loop {
                if let Ok(Ok(mut client)) = timeout(PAUSE * 6, renewing.client()).await {
                    while matches!(timeout(PAUSE * 4, client.lease_keep_alive(lease)).await, Ok(Ok(_))) {
                        sleep(PAUSE).await;
                    }
                }
                sleep(PAUSE).await;
            }
        });
        tasks.spawn(async move {
            loop {
                if let Ok(client) = watching.client().await {
                    let _ = watch(client, &seen).await;
                }
                sleep(PAUSE).await;
            }
        });
        Ok(Self { etcd, lease, watched, _tasks: tasks })
    }

    /// The lease still has its key, and the watch has seen each acknowledged write.
    pub async fn check(&self, written: &Written) -> Result<()> {
        let found = eventually("a read", async || Ok(self.etcd.client().await?.get(KEY, None).await?)).await?;
        ensure!(found.kvs().first().map(|pair| pair.lease()) == Some(self.lease), "the lease is lost");
        eventually("the watch to see every write", async || {
            let watched = self.watched.lock().map_err(|_| anyhow::anyhow!("the watch panicked"))?;
            let missed: Vec<_> = written.revisions.iter().filter(|revision| !watched.contains(revision)).collect();
            holds!(missed.is_empty(), "it missed the revisions {missed:?}")
        })
        .await
    }
}

async fn watch(mut client: Client, seen: &Mutex<BTreeSet<i64>>) -> Option<()> {
    let next = seen.lock().ok()?.last()? + 1;
    let mut stream =
        client.watch("/writer/", Some(WatchOptions::new().with_prefix().with_start_revision(next))).await.ok()?;
    loop {
        let response =
            timeout(PAUSE * 10, stream.message()).await.ok()?.ok()?.filter(|response| !response.canceled())?;
        seen.lock().ok()?.extend(response.events().iter().filter_map(|event| Some(event.kv()?.mod_revision())));
    }
}
