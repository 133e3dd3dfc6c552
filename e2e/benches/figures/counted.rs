//! A store that counts its requests, and their bytes.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use futures::stream::BoxStream;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, Result, path::Path,
};

/// A listing counts once, so this is exact while no folder has over 1,000 objects.
#[derive(Debug)]
pub struct Counted {
    pub inner: Arc<dyn ObjectStore>,
    pub traffic: Arc<Traffic>,
}

#[derive(Debug, Default)]
pub struct Traffic {
    pub reads: AtomicUsize,
    pub listings: AtomicUsize,
    pub writes: AtomicUsize,
    pub deletes: AtomicUsize,
    pub bytes_read: AtomicUsize,
    pub bytes_written: AtomicUsize,
}

impl Traffic {
    /// The counts since the last call, in the order of the fields.
    pub fn take(&self) -> [usize; 6] {
        [&self.reads, &self.listings, &self.writes, &self.deletes, &self.bytes_read, &self.bytes_written]
            .map(|count| count.swap(0, Relaxed))
    }
}

impl Counted {
    fn counted(&self) -> &dyn ObjectStore {
        self.traffic.listings.fetch_add(1, Relaxed);
        &*self.inner
    }
}

impl fmt::Display for Counted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for Counted {
    async fn get_opts(&self, key: &Path, options: GetOptions) -> Result<GetResult> {
        self.traffic.reads.fetch_add(1, Relaxed);
        let (has_body, result) = (!options.head, self.inner.get_opts(key, options).await?);
        self.traffic
            .bytes_read
            .fetch_add(if has_body { (result.range.end - result.range.start) as usize } else { 0 }, Relaxed);
        Ok(result)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.counted().list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.counted().list_with_delimiter(prefix).await
    }

    async fn put_opts(&self, key: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.traffic.writes.fetch_add(1, Relaxed);
        self.traffic.bytes_written.fetch_add(payload.content_length(), Relaxed);
        self.inner.put_opts(key, payload, options).await
    }

    async fn put_multipart_opts(&self, key: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(key, options).await
    }

    fn delete_stream(&self, keys: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        // The archive deletes one key at a time.
        self.traffic.deletes.fetch_add(1, Relaxed);
        self.inner.delete_stream(keys)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}
