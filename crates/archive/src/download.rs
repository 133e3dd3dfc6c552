//! Streams a snapshot out of the store and checks it.

use futures::StreamExt;
use object_store::{GetOptions, GetRange};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::{
    Error, Verified,
    checksum::Verifier,
    store::{STALL, Store},
};

pub(crate) async fn download(store: &Store, key: &str, sink: impl AsyncWrite + Unpin) -> Result<Verified, Error> {
    let mut download = Download { store, key, sink, verifier: Verifier::new(), etag: None };
    // object_store resumes too, but only within a budget counted from the first request. Go on while there is progress.
    loop {
        let before = download.verifier.size();
        match download.resume().await {
            Ok(()) => break,
            Err(Error::Store { cause, .. }) if download.verifier.size() > before && download.etag.is_some() => {
                tracing::info!(cause, offset = download.verifier.size(), "resuming the download");
            }
            Err(error) => return Err(error),
        }
    }
    download.sink.flush().await.map_err(Error::Write)?;
    download.verifier.finish().map_err(|problem| Error::Damaged { path: store.show(key), problem })
}

struct Download<'a, W> {
    store: &'a Store,
    key: &'a str,
    sink: W,
    verifier: Verifier,
    /// Ties a resumed request to the object that the first one saw.
    etag: Option<String>,
}

impl<W: AsyncWrite + Unpin> Download<'_, W> {
    async fn resume(&mut self) -> Result<(), Error> {
        let (store, key, offset) = (self.store, self.key, self.verifier.size());
        let range = (offset > 0).then_some(GetRange::Offset(offset));
        let options = GetOptions { range, if_match: self.etag.clone(), ..GetOptions::default() };
        let response = store.call("read", key, STALL, store.client.get_opts(&store.path(key)?, options)).await?;
        self.etag.clone_from(&response.meta.e_tag);
        let mut body = response.into_stream();
        while let Some(chunk) = store.call("read", key, STALL, async { body.next().await.transpose() }).await? {
            self.verifier.update(&chunk);
            self.sink.write_all(&chunk).await.map_err(Error::Write)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, BufReader};

    use super::*;
    use crate::testing::{memory, s3_at, snapshot, write};

    #[tokio::test]
    async fn damage_is_reported_with_the_objects_name() {
        let store = memory();
        write(&store, "k", snapshot(1024).slice(..600)).await;
        assert_eq!(
            download(&store, "k", Vec::new()).await.unwrap_err().to_string(),
            "object \"bucket/k\" is not an intact etcd snapshot: it ends after 600 bytes without etcd's checksum"
        );
    }

    #[tokio::test]
    async fn a_download_survives_more_resets_than_the_clients_retry_budget() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let store = s3_at(&format!("http://{}", listener.local_addr().unwrap()));
        let file = snapshot(1024);
        tokio::spawn(async move {
            // Hangs up after 200 bytes of every response.
            loop {
                let mut socket = BufReader::new(listener.accept().await.unwrap().0);
                let mut head = String::new();
                while !head.ends_with("\r\n\r\n") {
                    socket.read_line(&mut head).await.unwrap();
                }
                let from = head.split_once("range: bytes=").map(|(_, rest)| rest.split('-').next().unwrap());
                let (status, from) = from.map_or((200, 0), |from| (206, from.parse().unwrap()));
                let head = format!(
                    "HTTP/1.1 {status} OK\r\netag: e\r\nlast-modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n\
                     connection: close\r\ncontent-length: {}\r\ncontent-range: bytes {from}-1055/1056\r\n\r\n",
                    1056 - from
                );
                socket.write_all(&[head.as_bytes(), &file[from..1056.min(from + 200)]].concat()).await.unwrap();
            }
        });
        let mut received = Vec::new();
        download(&store, "k", &mut received).await.unwrap();
        assert_eq!(received, snapshot(1024));
    }
}
