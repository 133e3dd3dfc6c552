//! Reads an object's bytes, as they are stored.

use bytes::Bytes;
use futures::StreamExt;
use object_store::{GetOptions, GetRange, GetResultPayload};
use tokio::sync::mpsc::Sender;

use crate::{
    Error,
    decode::AGE_MAGIC,
    store::{STALL, Store},
};

/// Called with the number of bytes read so far and the object's size.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// For small objects.
pub(crate) async fn read_whole(store: &Store, key: &str, limit: usize) -> Result<Vec<u8>, Error> {
    let response = store.get(key, GetOptions::default()).await?;
    // As a stream, a file would cost a change of threads for every 8 KiB.
    if matches!(response.payload, GetResultPayload::File(..)) && response.meta.size <= limit as u64 {
        return Ok(store.call("read", key, STALL, response.bytes()).await?.into());
    }
    let (mut whole, mut body) =
        (Vec::with_capacity(response.meta.size.min(limit as u64) as usize), response.into_stream());
    while let Some(chunk) = store.call("read", key, STALL, async { body.next().await.transpose() }).await? {
        if whole.len() + chunk.len() > limit {
            return Err(Error::TooLarge { path: store.show(key), limit: limit as u64 });
        }
        whole.extend_from_slice(&chunk);
    }
    Ok(whole)
}

/// Reads only the start of the object.
pub(crate) async fn is_encrypted(store: &Store, key: &str) -> Result<bool, Error> {
    let response = store.get(key, GetOptions::default()).await?;
    let (mut start, mut body) = (Vec::new(), response.into_stream());
    while start.len() < AGE_MAGIC.len()
        && let Some(chunk) = store.call("read", key, STALL, async { body.next().await.transpose() }).await?
    {
        start.extend_from_slice(&chunk);
    }
    Ok(start.starts_with(AGE_MAGIC))
}

/// Sends the object's bytes until they end or the receiver is dropped.
pub(crate) async fn fetch(store: &Store, key: &str, sink: Sender<Bytes>, progress: Progress<'_>) -> Result<(), Error> {
    let mut download = Download { store, key, sink, progress, offset: 0, etag: None };
    // object_store resumes too, but only within a budget counted from the first request. Go on while there is progress.
    loop {
        let before = download.offset;
        match download.resume().await {
            Err(Error::Store { cause, .. }) if download.offset > before && download.etag.is_some() => {
                tracing::info!(cause, offset = download.offset, "resuming the download");
            }
            outcome => return outcome,
        }
    }
}

struct Download<'a> {
    store: &'a Store,
    key: &'a str,
    sink: Sender<Bytes>,
    progress: Progress<'a>,
    offset: u64,
    /// Ties a resumed request to the object that the first one saw.
    etag: Option<String>,
}

impl Download<'_> {
    async fn resume(&mut self) -> Result<(), Error> {
        let (store, key, offset) = (self.store, self.key, self.offset);
        let range = (offset > 0).then_some(GetRange::Offset(offset));
        let options = GetOptions { range, if_match: self.etag.clone(), ..GetOptions::default() };
        let response = store.get(key, options).await?;
        self.etag.clone_from(&response.meta.e_tag);
        let (size, mut body) = (response.meta.size, response.into_stream());
        while let Some(chunk) = store.call("read", key, STALL, async { body.next().await.transpose() }).await? {
            self.offset += chunk.len() as u64;
            (self.progress)(self.offset, size);
            if self.sink.send(chunk).await.is_err() {
                break;
            }
        }
        Ok(())
    }
}
