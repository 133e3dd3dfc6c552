//! Multipart uploads that a killed process left. A store keeps, and bills, their parts.

use http::Method;
use serde::Deserialize;

use super::{Api, STALL, Store};
use crate::Error;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    #[serde(default)]
    upload: Vec<Upload>,
    #[serde(default)]
    is_truncated: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Upload {
    key: String,
    upload_id: String,
}

impl Store {
    /// Aborts every unfinished upload of exactly this key, one that is still running included. Returns how many.
    ///
    /// Azure has nothing to abort: it drops uncommitted blocks after a week.
    pub async fn abort_uploads(&self, key: &str) -> Result<usize, Error> {
        let Some(remote) = self.remote.as_ref().filter(|remote| remote.api != Api::Azure) else { return Ok(0) };
        let mut aborted = std::collections::BTreeSet::new();
        loop {
            // MinIO finds nothing by a shorter prefix. Elsewhere the key sorts before all others that start with it.
            let list = async {
                let xml = remote.send(Method::GET, "", &[("prefix", key), ("uploads", "")]).await?;
                quick_xml::de::from_reader::<_, Page>(xml.as_slice())
                    .map_err(|error| object_store::Error::Generic { store: "XML", source: error.into() })
            };
            let page = self.call("list the unfinished uploads of", key, STALL, list).await?;
            let before = aborted.len();
            for Upload { upload_id, .. } in page.upload.into_iter().filter(|upload| upload.key == key) {
                let query = [("uploadId", upload_id.as_str())];
                match self.call("abort the upload of", key, STALL, remote.send(Method::DELETE, key, &query)).await {
                    Err(Error::Store { cause, .. }) if cause.starts_with("404") => {}
                    other => drop(other?),
                }
                aborted.insert(upload_id);
            }
            if !page.is_truncated || aborted.len() == before {
                return Ok(aborted.len());
            }
        }
    }
}
