//! A store in memory with an archive tier, which counts the manifests that are read.

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use async_trait::async_trait;
use futures::{future::BoxFuture, stream::BoxStream};
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, Result, memory::InMemory, path::Path,
};

use crate::store::Store;

type Rule = Box<dyn Fn(&str) -> bool + Send>;

#[derive(Default)]
pub struct Tiered {
    objects: InMemory,
    rule: Mutex<Option<Rule>>,
    denied: Mutex<Option<&'static str>>,
    manifests_read: AtomicUsize,
    writes_left: Mutex<Option<usize>>,
    race: Mutex<Option<(String, BoxFuture<'static, ()>)>>,
}

impl Tiered {
    pub fn store() -> (Arc<Self>, Store) {
        let tiers = Arc::<Self>::default();
        (tiers.clone(), Store::new(tiers, "bucket", Vec::new()))
    }

    /// From now on, exactly these keys are archived.
    pub fn archive(&self, rule: impl Fn(&str) -> bool + Send + 'static) {
        *self.rule.lock().unwrap() = Some(Box::new(rule));
    }

    /// From now on, no key with this ending may be read, whether it exists or not.
    pub fn deny(&self, ending: &'static str) {
        *self.denied.lock().unwrap() = Some(ending);
    }

    /// The writes after this many more fail. `None` ends that.
    pub fn fail_after(&self, writes: Option<usize>) {
        *self.writes_left.lock().unwrap() = writes;
    }

    /// `other` runs once, when the next write to `key` has been sent and has not arrived.
    pub fn race(&self, key: &str, other: impl Future<Output = ()> + Send + 'static) {
        *self.race.lock().unwrap() = Some((key.to_owned(), Box::pin(other)));
    }

    pub fn manifests_read(&self) -> usize {
        self.manifests_read.load(Ordering::Relaxed)
    }
}

impl fmt::Debug for Tiered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tiered")
    }
}

impl fmt::Display for Tiered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

#[async_trait]
impl ObjectStore for Tiered {
    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let (key, is_read) = (location.as_ref(), !options.head);
        self.manifests_read.fetch_add(usize::from(is_read && key.contains(".manifests/")), Ordering::Relaxed);
        if self.denied.lock().unwrap().is_some_and(|ending| key.ends_with(ending)) {
            let source = "status code: 403 Forbidden: <Error><Code>AccessDenied</Code></Error>".into();
            return Err(object_store::Error::PermissionDenied { path: key.to_owned(), source });
        }
        let found = self.objects.get_opts(location, options).await?;
        if is_read && self.rule.lock().unwrap().as_ref().is_some_and(|is_archived| is_archived(key)) {
            let source = "status code: 403 Forbidden: <Error><Code>InvalidObjectState</Code></Error>".into();
            return Err(object_store::Error::PermissionDenied { path: key.to_owned(), source });
        }
        Ok(found)
    }

    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        if let Some(left) = self.writes_left.lock().unwrap().as_mut() {
            *left = left
                .checked_sub(1)
                .ok_or_else(|| object_store::Error::Generic { store: "Tiered", source: "cut off".into() })?;
        }
        let race = self.race.lock().unwrap().take_if(|(key, _)| key == location.as_ref());
        if let Some((_, other)) = race {
            other.await;
        }
        self.objects.put_opts(location, payload, options).await
    }

    async fn put_multipart_opts(&self, at: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.objects.put_multipart_opts(at, options).await
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.objects.delete_stream(locations)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.objects.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.objects.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.objects.copy_opts(from, to, options).await
    }
}
