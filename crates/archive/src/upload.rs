//! Streams a snapshot into the store in bounded memory.

use std::{fmt::Display, pin::pin, time::Duration};

use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt};
use object_store::{MultipartUpload, ObjectMeta, ObjectStoreExt};
use ring::digest::{Context, SHA256};
use tokio::{
    sync::{Semaphore, SemaphorePermit, mpsc},
    task::JoinSet,
    time::Instant,
};

use crate::{
    Encoding, Error, Format,
    checksum::Verifier,
    fetch::fetch,
    store::{STALL, Store, WRITE_DEADLINE},
};

/// The least that S3 accepts. Parts are of equal size because some dialects insist.
const PART: usize = 5 << 20;
/// Scaleway's limit. Other stores allow 10,000 or more.
const MOST_PARTS: u64 = 1000;
/// For the buffers of one upload, whatever size etcd announces.
const MOST_MEMORY: usize = 32 << 20;
/// Part buffers are reused. Building each part from etcd's small chunks left the allocator holding twice their size.
const BUFFERS: usize = 2;
/// With two buffers, etcd, the hashes and a fast store wait for each other. So a fast upload may fill this much.
const FAST_MEMORY: usize = 24 << 20;
/// In bytes a second. Below it the link is the limit, and more parts at once would only take longer each.
const FAST: f64 = 20e6;
/// Only one upload at a time gets [`FAST_MEMORY`], since several keep the cores busy anyway.
static FAST_TURN: Semaphore = Semaphore::const_new(1);

fn buffers(part_size: usize, is_fast: bool) -> usize {
    let usual = BUFFERS.min(MOST_MEMORY / part_size);
    if is_fast { usual.max(FAST_MEMORY / part_size) } else { usual }
}

/// Leaves a hundredth for what zstd and age add to data that does not compress.
fn part_size(expected: u64) -> usize {
    let least = expected.saturating_add(expected / 100).div_ceil(MOST_PARTS);
    usize::try_from(least).unwrap_or(MOST_MEMORY).clamp(PART, MOST_MEMORY)
}

/// An object as it is in the store.
#[derive(Debug)]
pub(crate) struct Uploaded {
    pub size: u64,
    pub sha256: String,
    /// The size of the snapshot, if the object is encoded.
    pub decoded_size: Option<u64>,
}

/// The object appears, or is replaced, only if the whole stream arrived and matched its checksum.
pub(crate) async fn upload<E: Display>(
    store: &Store,
    key: &str,
    encoding: &Encoding,
    snapshot: impl Stream<Item = Result<Bytes, E>>,
) -> Result<Uploaded, Error> {
    let digest = (encoding.format() != Format::default()).then(|| Context::new(&SHA256));
    let mut upload = Upload::new(store, key, encoding.expected_size, digest);
    let result = upload.run(encoding, snapshot).await;
    if let Some(abort) = upload.abort() {
        abort.await;
    }
    result
}

/// Copies an object through this process, since stores differ in what they can copy by themselves.
pub(crate) async fn copy(store: &Store, from: &str, key: &str, size: u64) -> Result<(), Error> {
    copy_if(store, from, key, size, None, |_| std::future::ready(Ok(()))).await
}

/// Like [`copy`]. The object is replaced only if `check` passes, which is given the SHA-256 of what was read,
/// and if it is still as `before` describes it.
pub(crate) async fn copy_if<F: Future<Output = Result<(), Error>>>(
    store: &Store,
    from: &str,
    key: &str,
    size: u64,
    before: Option<&ObjectMeta>,
    check: impl FnOnce(String) -> F,
) -> Result<(), Error> {
    let mut upload = Upload::new(store, key, size, Some(Context::new(&SHA256)));
    let (sender, mut chunks) = mpsc::channel(1);
    let write = async {
        while let Some(chunk) = chunks.recv().await {
            upload.write(chunk).await?;
        }
        Ok(())
    };
    tokio::try_join!(fetch(store, from, sender, &|_, _| {}), write)?;
    check(upload.digest.take().map(|digest| hex::encode(digest.finish())).unwrap_or_default()).await?;
    upload.complete(before).await
}

struct Upload<'a> {
    store: &'a Store,
    key: &'a str,
    part_size: usize,
    buffer: BytesMut,
    /// Set while the store holds parts that are neither completed nor aborted.
    multipart: Option<Box<dyn MultipartUpload>>,
    /// The parts in flight. Each task returns its buffer for reuse.
    parts: JoinSet<Result<Bytes, Error>>,
    size: u64,
    /// The digest of an encoded object. For a plain one, the verifier's digest is used.
    digest: Option<Context>,
    began: Instant,
    fast_turn: Option<SemaphorePermit<'static>>,
}

impl<'a> Upload<'a> {
    fn new(store: &'a Store, key: &'a str, expected_size: u64, digest: Option<Context>) -> Self {
        let (part_size, buffer) = (part_size(expected_size), BytesMut::new());
        Self {
            store,
            key,
            part_size,
            buffer,
            multipart: None,
            parts: JoinSet::new(),
            size: 0,
            digest,
            began: Instant::now(),
            fast_turn: None,
        }
    }

    /// A larger part gets more time, so that it needs no faster link.
    fn deadline(&self) -> Duration {
        WRITE_DEADLINE.mul_f64(self.part_size as f64 / PART as f64)
    }

    async fn run<E: Display>(
        &mut self,
        encoding: &Encoding,
        snapshot: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<Uploaded, Error> {
        let mut encoder = encoding.encoder()?;
        let mut snapshot = pin!(snapshot);
        let mut verifier = Verifier::new();
        loop {
            let problem = match tokio::time::timeout(STALL, snapshot.next()).await {
                Ok(None) => break,
                Ok(Some(Ok(chunk))) => {
                    verifier.update(&chunk);
                    self.write(encoder.push(chunk)?).await?;
                    continue;
                }
                Ok(Some(Err(error))) => format!("broke after {} bytes: {error}", verifier.size()),
                Err(_) => format!("stalled for {} s after {} bytes", STALL.as_secs(), verifier.size()),
            };
            return Err(Error::Snapshot { problem });
        }
        let verified = verifier.finish().map_err(|problem| Error::Snapshot { problem })?;
        self.write(encoder.finish()?).await?;
        self.complete(None).await?;
        let encoded = self.digest.take().map(|digest| hex::encode(digest.finish()));
        let decoded_size = encoded.is_some().then_some(verified.size);
        Ok(Uploaded { size: self.size, sha256: encoded.unwrap_or(verified.sha256), decoded_size })
    }

    async fn write(&mut self, mut chunk: Bytes) -> Result<(), Error> {
        self.size += chunk.len() as u64;
        if let Some(digest) = &mut self.digest {
            digest.update(&chunk);
        }
        while !chunk.is_empty() {
            if self.buffer.len() == self.part_size {
                self.send_part().await?;
                let sent = self.wait_until_in_flight(buffers(self.part_size, self.fast_turn.is_some()) - 1).await?;
                if sent.is_some() && self.size as f64 > FAST * self.began.elapsed().as_secs_f64() {
                    self.fast_turn = self.fast_turn.take().or_else(|| FAST_TURN.try_acquire().ok());
                }
                self.buffer = sent.and_then(|sent| sent.try_into_mut().ok()).unwrap_or_default();
                self.buffer.clear();
            }
            let room = self.part_size - self.buffer.len();
            self.buffer.reserve(room);
            self.buffer.extend_from_slice(&chunk.split_to(chunk.len().min(room)));
        }
        Ok(())
    }

    async fn send_part(&mut self) -> Result<(), Error> {
        let (store, key, deadline) = (self.store.clone(), self.key.to_owned(), self.deadline());
        let multipart = match self.multipart.take() {
            Some(multipart) => multipart,
            None => store.call("write", &key, STALL, store.client.put_multipart(&store.path(&key)?)).await?,
        };
        let content = std::mem::take(&mut self.buffer).freeze();
        let part = self.multipart.insert(multipart).put_part(content.clone().into());
        self.parts.spawn(async move { store.call("write", &key, deadline, part).await.map(|()| content) });
        Ok(())
    }

    /// Returns the buffer of a part that it waited for.
    async fn wait_until_in_flight(&mut self, most: usize) -> Result<Option<Bytes>, Error> {
        let mut sent = None;
        while self.parts.len() > most
            && let Some(joined) = self.parts.join_next().await
        {
            sent = Some(joined.map_err(|error| Error::Store {
                action: "write",
                path: self.store.show(self.key),
                cause: error.to_string(),
            })??);
        }
        Ok(sent)
    }

    async fn complete(&mut self, before: Option<&ObjectMeta>) -> Result<(), Error> {
        let (store, key) = (self.store, self.key);
        if self.multipart.is_some() {
            self.send_part().await?;
            self.wait_until_in_flight(0).await?;
        }
        let whole = std::mem::take(&mut self.buffer).freeze();
        match (&mut self.multipart, before) {
            (Some(multipart), _) => {
                // object_store cannot complete an upload on a condition, so look as late as possible.
                if let Some(before) = before {
                    store.check_unchanged(key, before).await?;
                }
                store.call("write", key, WRITE_DEADLINE, multipart.complete()).await?;
            }
            (None, Some(before)) => drop(store.replace(key, whole, before).await?),
            (None, None) => {
                store.call("write", key, self.deadline(), store.client.put(&store.path(key)?, whole.into())).await?;
            }
        }
        self.multipart = None;
        Ok(())
    }

    fn abort(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let mut multipart = self.multipart.take()?;
        let mut parts = std::mem::take(&mut self.parts);
        let (store, key) = (self.store.clone(), self.key.to_owned());
        Some(async move {
            parts.shutdown().await;
            if let Err(error) = store.call("abort the upload of", &key, STALL, multipart.abort()).await {
                tracing::warn!(%error, "the parts of an unfinished upload stay in the store");
            }
        })
    }
}

impl Drop for Upload<'_> {
    /// S3 keeps, and bills, the parts of an upload that is merely dropped.
    fn drop(&mut self) {
        if let (Some(abort), Ok(runtime)) = (self.abort(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(abort);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    };

    use axum::{extract::Request, http::Method, response::IntoResponse};
    use futures::stream;
    use object_store::throttle::{ThrottleConfig, ThrottledStore};

    use super::*;
    use crate::testing::{chunks, memory, read, s3_at, serve, snapshot};

    async fn upload(
        store: &Store,
        key: &str,
        snapshot: impl Stream<Item = Result<Bytes, String>>,
    ) -> Result<Uploaded, Error> {
        super::upload(store, key, &Encoding::default(), snapshot).await
    }

    #[tokio::test]
    async fn snapshots_around_the_part_size_arrive_whole() {
        for database in [512, PART - 512, PART, 3 * PART] {
            let store = memory();
            let file = snapshot(database);
            assert_eq!(upload(&store, "k", chunks(file.clone())).await.unwrap().size, file.len() as u64);
            assert!(read(&store, "k").await.unwrap() == file);
        }
    }

    #[tokio::test]
    async fn a_cut_stream_leaves_the_previous_object_in_place() {
        let store = memory();
        upload(&store, "k", chunks(snapshot(512))).await.unwrap();
        let file = snapshot(2 * PART);
        for cut in [0, PART + 32, file.len() - 32] {
            let error = upload(&store, "k", chunks(file.slice(..cut))).await.unwrap_err();
            assert_eq!(error.reason(), "SnapshotFailed");
            assert_eq!(read(&store, "k").await.unwrap(), snapshot(512));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_stream_fails_and_a_slow_one_does_not() {
        let store = memory();
        let error = upload(&store, "k", chunks(snapshot(512)).chain(stream::pending())).await.unwrap_err();
        assert_eq!(error.to_string(), "the snapshot from etcd stalled for 30 s after 544 bytes");
        let slow = chunks(snapshot(1 << 20)).then(|chunk| async {
            tokio::time::sleep(STALL / 2).await;
            chunk
        });
        upload(&store, "k", slow).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_store_holds_back_the_stream() {
        let slow = ThrottleConfig { wait_put_per_call: Duration::from_secs(60), ..ThrottleConfig::default() };
        let store = Store::new(Arc::new(ThrottledStore::new(memory().client, slow)), "bucket", vec![]);
        let taken = AtomicUsize::new(0);
        let endless = stream::repeat(Ok::<_, String>(Bytes::from(vec![0; 1 << 20]))).take(100).inspect(|_| {
            taken.fetch_add(1, Ordering::Relaxed);
        });
        tokio::time::timeout(Duration::from_secs(10), upload(&store, "k", endless)).await.unwrap_err();
        assert_eq!(taken.into_inner(), 11, "MiB read: two parts in flight, and one chunk");
    }

    #[test]
    fn a_fast_upload_fills_about_the_same_memory_whatever_its_size() {
        let counts = |size: u64| [false, true].map(|is_fast| buffers(part_size(size), is_fast));
        assert_eq!([1e9, 8e9, 15e9, 30e9].map(|size| counts(size as u64)), [[2, 4], [2, 3], [2, 2], [1, 1]]);
    }

    #[tokio::test]
    async fn a_copy_in_one_part_or_in_several_spares_an_object_that_has_changed() {
        for size in [512, 7 * PART] {
            let (store, file) = (memory(), snapshot(size));
            store.put("from", file.clone()).await.unwrap();
            store.put("k", "old").await.unwrap();
            let before = store.meta("k").await.unwrap();
            let outcome = copy_if(&store, "from", "k", 0, Some(&before), |_| store.put("k", "newer")).await;
            assert_eq!(outcome.unwrap_err().reason(), "ObjectChanged");
            assert_eq!(read(&store, "k").await.unwrap(), "newer");

            let before = store.meta("k").await.unwrap();
            copy_if(&store, "from", "k", 0, Some(&before), async |_| Ok(())).await.unwrap();
            assert!(read(&store, "k").await.unwrap() == file);
        }
    }

    /// An S3 that accepts parts and reports the method of each request.
    async fn recording_s3() -> (Store, mpsc::UnboundedReceiver<Method>) {
        let (methods, requests) = mpsc::unbounded_channel();
        let handler = move |request: Request| async move {
            let method = request.method().clone();
            let _ = axum::body::to_bytes(request.into_body(), usize::MAX).await;
            methods.send(method).unwrap();
            ([("etag", "e")], "<R><UploadId>1</UploadId><ETag>e</ETag></R>").into_response()
        };
        (s3_at(&serve(axum::Router::new().fallback(handler)).await), requests)
    }

    #[tokio::test]
    async fn parts_grow_with_the_announced_size_so_that_a_thousand_are_enough() {
        for size in [0, 5 << 30, 8 << 30, 30 << 30] {
            // What zstd and age add at worst.
            let stored: u64 = size + size / 256 + size / 4096 + (64 << 10);
            assert!(stored.div_ceil(part_size(size) as u64) <= 1000, "{size}");
        }
        for (announced, puts) in [(4 << 30, 4), (8 << 30, 3), (17 << 30, 2), (u64::MAX, 1)] {
            let (store, mut requests) = recording_s3().await;
            let encoding = Encoding::default().for_size(announced);
            super::upload(&store, "k", &encoding, chunks(snapshot(19 << 20))).await.unwrap();
            let sent = std::iter::from_fn(|| requests.try_recv().ok()).filter(|method| method == Method::PUT);
            assert_eq!(sent.count(), puts, "{announced}");
        }
    }

    #[tokio::test]
    async fn a_broken_stream_aborts_the_upload() {
        let (store, mut requests) = recording_s3().await;
        let broken = chunks(snapshot(PART)).chain(stream::iter([Err("reset".to_owned())]));
        upload(&store, "k", broken).await.unwrap_err();
        let methods: Vec<_> = std::iter::from_fn(|| requests.try_recv().ok()).filter(|m| m != Method::PUT).collect();
        assert_eq!(methods, [Method::POST, Method::DELETE]);
    }

    #[tokio::test]
    async fn cancelling_aborts_the_upload() {
        let (store, mut requests) = recording_s3().await;
        tokio::select! {
            _ = upload(&store, "k", chunks(snapshot(PART)).chain(stream::pending())) => panic!("ended by itself"),
            () = async { while requests.recv().await != Some(Method::PUT) {} } => {}
        }
        assert_eq!(tokio::time::timeout(STALL, requests.recv()).await.unwrap(), Some(Method::DELETE));
    }
}
