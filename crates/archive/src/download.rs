//! Streams a snapshot out of the store and checks it.

use std::{
    io::{self, Read},
    path::Path,
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use ring::digest::{Context, SHA256};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    sync::mpsc::{self, Receiver, Sender},
};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use crate::{
    Error, Format, Keys, Verified,
    checksum::Verifier,
    decode::{decoded, undecodable},
    fetch::{Progress, fetch},
    store::Store,
    upload::Uploaded,
};

const CHUNK: u64 = 512 << 10;
/// Chunks that may wait between the network, the decoder and the sink.
const QUEUE: usize = 4;

pub(crate) async fn download(
    store: &Store,
    key: &str,
    sink: impl AsyncWrite + Unpin,
    keys: &Keys,
) -> Result<Verified, Error> {
    pipe(store.show(key), |decoder| fetch(store, key, decoder, &|_, _| {}), sink, keys).await
}

pub(crate) async fn download_as_stored(
    store: &Store,
    key: &str,
    sink: impl AsyncWrite + Unpin,
    progress: Progress<'_>,
) -> Result<(), Error> {
    let (sender, chunks) = mpsc::channel(QUEUE);
    tokio::try_join!(fetch(store, key, sender, progress), drain(chunks, sink)).map(drop)
}

/// Like [`Archive::download`](crate::Archive::download), for a local file or pipe.
pub async fn decode_file(
    path: &Path,
    sink: impl AsyncWrite + Unpin,
    keys: &Keys,
    progress: Progress<'_>,
) -> Result<Verified, Error> {
    let shown = path.display().to_string();
    let unreadable = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => Error::MissingObject { path: shown.clone() },
        _ => Error::Store { action: "read", path: shown.clone(), cause: error.to_string() },
    };
    let file = tokio::fs::File::open(path).await.map_err(unreadable)?;
    let size = file.metadata().await.map_err(unreadable)?.len();
    let read = |decoder: Sender<Bytes>| async move {
        let (mut chunks, mut done) = (ReaderStream::with_capacity(file, CHUNK as usize), 0);
        while let Some(chunk) = chunks.next().await.transpose().map_err(unreadable)? {
            done += chunk.len() as u64;
            progress(done, size.max(done));
            if decoder.send(chunk).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    pipe(shown.clone(), read, sink, keys).await
}

/// Decodes and checks what `source` sends.
pub(crate) async fn pipe<F: Future<Output = Result<(), Error>>>(
    shown: String,
    source: impl FnOnce(Sender<Bytes>) -> F,
    mut sink: impl AsyncWrite + Unpin,
    keys: &Keys,
) -> Result<Verified, Error> {
    let ((to_decoder, mut fetched), (to_sink, plain)) = (mpsc::channel(QUEUE), mpsc::channel::<Bytes>(QUEUE));
    let object = stream::poll_fn(move |context| fetched.poll_recv(context)).map(io::Result::<Bytes>::Ok);
    let (object, path, keys) = (SyncIoBridge::new(StreamReader::new(object)), shown.clone(), keys.clone());
    // The thread ends when either channel closes, and so with this future.
    let decoder = tokio::task::spawn_blocking(move || decode(&path, object, &keys, &to_sink));
    let write = async {
        // The sink stays open until the verdict, or its reader would take damage for the end.
        drain(plain, &mut sink).await?;
        decoder.await.map_err(|error| undecodable(&shown, &error))?
    };
    // `try_join` polls the source first, so a failed fetch is not reported as a truncated object.
    Ok(tokio::try_join!(source(to_decoder), write)?.1)
}

async fn drain(mut chunks: Receiver<Bytes>, mut sink: impl AsyncWrite + Unpin) -> Result<(), Error> {
    while let Some(chunk) = chunks.recv().await {
        sink.write_all(&chunk).await.map_err(Error::Write)?;
    }
    sink.flush().await.map_err(Error::Write)
}

fn decode(path: &str, object: impl io::BufRead, keys: &Keys, sink: &Sender<Bytes>) -> Result<Verified, Error> {
    let (mut plain, mut verifier) = (decoded(path, object, keys)?, Verifier::new());
    loop {
        let mut chunk = Vec::with_capacity(CHUNK as usize);
        plain.by_ref().take(CHUNK).read_to_end(&mut chunk).map_err(|error| undecodable(path, &error))?;
        if let Some(format) = packing(&chunk).filter(|_| verifier.size() == 0) {
            return Err(Error::Packed { path: path.to_owned(), format });
        }
        verifier.update(&chunk);
        if chunk.is_empty() || sink.blocking_send(chunk.into()).is_err() {
            return verifier.finish().map_err(|problem| Error::Damaged { path: path.to_owned(), problem });
        }
    }
}

/// Recognises the archive formats in which other tools wrap snapshots.
fn packing(head: &[u8]) -> Option<&'static str> {
    match head {
        [0x1f, 0x8b, ..] => Some("gzip"),
        [b'P', b'K', 3, 4, ..] => Some("zip"),
        _ => head.get(257..)?.starts_with(b"ustar").then_some("tar"),
    }
}

/// Reads the size and checksum of an object whose upload was interrupted before it returned them.
///
/// An encrypted object cannot be verified here. It is trusted, because an upload completes only after etcd's checksum
/// has matched.
pub(crate) async fn examine(store: &Store, key: &str, format: Format) -> Result<Uploaded, Error> {
    let mut decoded_size = None;
    if !format.encrypted {
        let Verified { size, sha256 } = download(store, key, tokio::io::sink(), &Keys::default()).await?;
        if !format.compressed {
            return Ok(Uploaded { size, sha256, decoded_size });
        }
        decoded_size = Some(size);
    }
    let (sender, fetched) = mpsc::channel(QUEUE);
    let ((), (size, sha256)) =
        tokio::try_join!(fetch(store, key, sender, &|_, _| {}), async { Ok(measure(fetched).await) })?;
    Ok(Uploaded { size, sha256, decoded_size })
}

async fn measure(mut chunks: Receiver<Bytes>) -> (u64, String) {
    let (mut size, mut digest) = (0, Context::new(&SHA256));
    while let Some(chunk) = chunks.recv().await {
        size += chunk.len() as u64;
        digest.update(&chunk);
    }
    (size, hex::encode(digest.finish()))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, BufReader};

    use super::*;
    use crate::{
        testing::{chunks, encodings, memory, private_keys, read, s3_at, snapshot, write},
        upload::upload,
    };

    #[tokio::test]
    async fn every_encoding_comes_back_whole_and_is_not_taken_if_cut() {
        let (store, file, keys) = (memory(), snapshot(200 * 512), private_keys());
        for encoding in encodings() {
            let uploaded = upload(&store, "k", &encoding, chunks(file.clone())).await.unwrap();
            let object = read(&store, "k").await.unwrap();
            assert_eq!(uploaded.sha256, hex::encode(ring::digest::digest(&SHA256, &object)));
            assert_eq!(object.len() < file.len(), encoding.format().compressed);
            let mut received = Vec::new();
            download(&store, "k", &mut received, &keys).await.unwrap();
            assert!(received == file);

            for cut in [0, 3, object.len() / 2, object.len() - 1] {
                write(&store, "k", object.slice(..cut)).await;
                assert_eq!(download(&store, "k", Vec::new(), &keys).await.unwrap_err().reason(), "ObjectDamaged");
            }
        }
    }

    #[tokio::test]
    async fn a_missing_or_wrong_key_is_named() {
        let store = memory();
        upload(&store, "k", &encodings()[3], chunks(snapshot(512))).await.unwrap();
        let other = age::secrecy::ExposeSecret::expose_secret(&age::pq::Identity::generate().to_string()).into();
        let wrong = Keys::read(&[("key".to_owned(), other)].into()).unwrap();
        for (keys, words) in [(Keys::default(), "no key"), (wrong, "none of the keys")] {
            let mut received = Vec::new();
            let message = download(&store, "k", &mut received, &keys).await.unwrap_err().to_string();
            assert!(message.contains(words) && received.is_empty(), "{message}");
        }
    }

    #[tokio::test]
    async fn damage_is_reported_with_the_objects_name() {
        let store = memory();
        write(&store, "k", snapshot(1024).slice(..600)).await;
        assert_eq!(
            download(&store, "k", Vec::new(), &Keys::default()).await.unwrap_err().to_string(),
            "object \"bucket/k\" is damaged: it ends after 600 bytes without etcd's checksum"
        );
    }

    #[tokio::test]
    async fn what_another_tool_has_packed_is_not_called_damaged() {
        let (store, tar) = (memory(), [&[0; 257][..], b"ustar"].concat());
        for (head, format) in [(&b"\x1f\x8b\x08"[..], "gzip"), (b"PK\x03\x04", "zip"), (&tar, "tar")] {
            write(&store, "k", head.to_vec().into()).await;
            let message = download(&store, "k", Vec::new(), &Keys::default()).await.unwrap_err().to_string();
            assert!(message.contains(&format!("is in {format} format")), "{message}");
        }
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
        download(&store, "k", &mut received, &Keys::default()).await.unwrap();
        assert_eq!(received, snapshot(1024));
    }
}
