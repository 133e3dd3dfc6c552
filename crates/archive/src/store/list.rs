//! Listings, as streams that hold one page at a time.

use futures::{
    StreamExt, TryStreamExt,
    future::ready,
    stream::{self, BoxStream},
};
use object_store::{ListResult, ObjectMeta, list::PaginatedListOptions};

use super::{Api, STALL, Store};
use crate::Error;

/// Ends a listing that a store makes up as it goes. A page has up to 1,000 keys, or 5,000 on Azure.
const MOST_PAGES: usize = 50_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Object {
    pub key: String,
    pub size: u64,
}

type Listing<T> = BoxStream<'static, Result<T, Error>>;

#[derive(Clone)]
struct Query {
    prefix: String,
    after: Option<String>,
    is_recursive: bool,
}

/// How far a listing has come.
#[derive(Default)]
struct Cursor {
    pages: usize,
    token: Option<String>,
    /// The token after the last page whose number is a power of two. A store that goes in a circle comes back to it.
    landmark: Option<String>,
}

impl Store {
    /// Every object below `folder` whose whole key sorts after `after`, in the order of the keys.
    pub fn objects(&self, folder: &str, after: Option<&str>) -> Listing<Object> {
        let after = after.map(str::to_owned);
        let query = Query { prefix: inside(folder), after: after.clone(), is_recursive: true };
        // Azurite ignores the offset.
        objects(self.pages(query), move |key| Some(key) > after.as_deref())
    }

    /// The objects whose keys start with `start` and that lie in its own folder, in order.
    pub fn beside(&self, start: &str) -> Listing<Object> {
        // On Azure, object_store drops a name that equals the prefix.
        let is_azure = self.remote.as_ref().is_some_and(|remote| remote.api == Api::Azure);
        let prefix = start.strip_suffix(|last| is_azure && last != '/').unwrap_or(start).to_owned();
        let (pages, start) = (self.pages(Query { prefix, after: None, is_recursive: false }), start.to_owned());
        objects(pages, move |key| key.strip_prefix(&start).is_some_and(|rest| !rest.contains('/')))
    }

    /// Whether any key starts with `start`.
    pub async fn has_any(&self, start: &str) -> Result<bool, Error> {
        let pages = self.pages(Query { prefix: start.to_owned(), after: None, is_recursive: true });
        pages.try_any(|page| ready(!page.objects.is_empty())).await
    }

    /// The whole path of each folder in `folder`, without a slash at its end.
    pub fn folders(&self, folder: &str) -> Listing<String> {
        let pages = self.pages(Query { prefix: inside(folder), after: None, is_recursive: false });
        pages.map_ok(|page| stream::iter(page.common_prefixes).map(|path| Ok(path.into()))).try_flatten().boxed()
    }

    /// Each page has its own deadline. In a bucket with versions, a run of delete markers gives empty ones.
    fn pages(&self, query: Query) -> Listing<ListResult> {
        let store = self.clone();
        let Some(remote) = self.remote.clone() else {
            return stream::once(async move { store.only_page(query).await }).boxed();
        };
        let next = move |cursor: Cursor| {
            let (store, remote, Query { prefix, after, is_recursive }) = (store.clone(), remote.clone(), query.clone());
            async move {
                if cursor.pages > 0 && cursor.token.is_none() {
                    return Ok(None);
                }
                let shown = prefix.trim_end_matches('/');
                if cursor.pages == MOST_PAGES {
                    return Err(Error::TooMany { path: store.show(shown), what: "pages of keys", limit: MOST_PAGES });
                }
                let options = PaginatedListOptions {
                    offset: after,
                    delimiter: (!is_recursive).then_some("/".into()),
                    page_token: cursor.token,
                    ..PaginatedListOptions::default()
                };
                let request = remote.pages.list_paginated(Some(&*prefix).filter(|prefix| !prefix.is_empty()), options);
                let page = store.call("list", shown, STALL, request).await?;
                let (pages, token) = (cursor.pages + 1, page.page_token.filter(|token| !token.is_empty()));
                if token.is_some() && token == cursor.landmark {
                    let cause = "the store repeats a page".to_owned();
                    return Err(Error::Store { action: "list", path: store.show(shown), cause });
                }
                let landmark = if pages.is_power_of_two() { token.clone() } else { cursor.landmark };
                Ok(Some((page.result, Cursor { pages, token, landmark })))
            }
        };
        stream::try_unfold(Cursor::default(), next).boxed()
    }

    /// A store on disk or in memory has no pages, and lists in any order.
    async fn only_page(&self, query: Query) -> Result<ListResult, Error> {
        let folder = query.prefix.rsplit_once('/').map_or("", |(folder, _)| folder);
        let path = self.path(folder)?;
        let mut page = ListResult { common_prefixes: Vec::new(), objects: Vec::new(), extensions: Default::default() };
        if query.is_recursive {
            let mut listing = self.client.list(Some(&path));
            while let Some(meta) = self.call("list", folder, STALL, listing.try_next()).await? {
                page.objects.push(meta);
            }
        } else {
            page = self.call("list", folder, STALL, self.client.list_with_delimiter(Some(&path))).await?;
        }
        page.objects.sort_by(|a, b| a.location.as_ref().cmp(b.location.as_ref()));
        page.common_prefixes.sort();
        Ok(page)
    }
}

fn inside(folder: &str) -> String {
    if folder.is_empty() { String::new() } else { format!("{}/", folder.trim_end_matches('/')) }
}

fn objects(pages: Listing<ListResult>, is_wanted: impl Fn(&str) -> bool + Send + 'static) -> Listing<Object> {
    let object = |meta: ObjectMeta| Ok(Object { key: meta.location.into(), size: meta.size });
    let all = pages.map_ok(move |page| stream::iter(page.objects).map(object)).try_flatten();
    all.try_filter(move |object| ready(is_wanted(&object.key))).boxed()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use object_store::list::{PaginatedListResult, PaginatedListStore};

    use super::*;
    use crate::testing::{memory, s3_at, write};

    /// Gives empty pages, slowly, and one object once the function gives no next token.
    struct Markers(fn(usize) -> Option<usize>);

    #[async_trait::async_trait]
    impl PaginatedListStore for Markers {
        async fn list_paginated(
            &self,
            _: Option<&str>,
            options: PaginatedListOptions,
        ) -> object_store::Result<PaginatedListResult> {
            tokio::time::sleep(STALL / 2).await;
            let (next, page) = (self.0(options.page_token.map_or(0, |token| token.parse().unwrap())), memory());
            if next.is_none() {
                write(&page, "k", "x".into()).await;
            }
            let result = page.client.list_with_delimiter(None).await?;
            Ok(PaginatedListResult { result, page_token: next.map(|next| next.to_string()) })
        }
    }

    async fn list(next: fn(usize) -> Option<usize>) -> Result<Vec<String>, Error> {
        let mut store = s3_at("http://127.0.0.1:1");
        Arc::get_mut(store.remote.as_mut().unwrap()).unwrap().pages = Arc::new(Markers(next));
        store.list("").await
    }

    #[tokio::test(start_paused = true)]
    async fn an_empty_page_is_progress() {
        assert_eq!(list(|page| (page < 100).then_some(page + 1)).await.unwrap(), ["k"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_listing_that_goes_in_a_circle_or_on_for_ever_ends() {
        assert!(list(|page| Some(page % 7 + 1)).await.unwrap_err().to_string().ends_with("repeats a page"));
        assert!(list(|page| Some(page + 1)).await.unwrap_err().to_string().contains("more than 50000 pages"));
    }
}
