//! Reads a page that a member serves. Its image is the user's choice, so the answer is not trusted.

use std::time::Duration;

use reqwest::{ClientBuilder, redirect::Policy};

/// etcd's metrics take a few hundred KiB.
const LIMIT: usize = 4 << 20;

pub(super) async fn get(client: ClientBuilder, url: String, deadline: Duration) -> Option<Vec<u8>> {
    let client = client.no_proxy().redirect(Policy::none()).timeout(deadline).build().ok()?;
    let (mut answer, mut page) = (client.get(url).send().await.ok()?, Vec::new());
    while let Some(chunk) = answer.chunk().await.ok()? {
        if page.len() + chunk.len() > LIMIT {
            return None;
        }
        page.extend_from_slice(&chunk);
    }
    Some(page)
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
    };

    use super::*;

    /// Answers one request on loopback, and returns its URL.
    async fn serve(status: String, size: usize) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(async move {
            let (mut socket, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
            while socket.read_line(&mut head).await.unwrap() > 2 {}
            let answer = format!("HTTP/1.1 {status}\r\ncontent-length: {size}\r\n\r\n{}", "#".repeat(size));
            // The client may hang up first.
            let _ = socket.write_all(answer.as_bytes()).await;
        });
        url
    }

    #[tokio::test]
    async fn a_member_can_neither_fill_the_operators_memory_nor_send_it_elsewhere() {
        quorate_core::runtime::install_crypto_provider();
        let size_of = async |url| {
            let page = get(ClientBuilder::new().tls_certs_only([]), url, Duration::from_mins(5)).await;
            page.map(|page| page.len())
        };
        assert_eq!(size_of(serve("200 OK".into(), LIMIT).await).await, Some(LIMIT));
        assert_eq!(size_of(serve("200 OK".into(), LIMIT + 1).await).await, None);
        let elsewhere = serve("200 OK".into(), 5).await;
        assert_eq!(size_of(serve(format!("302 Found\r\nlocation: {elsewhere}"), 0).await).await, Some(0));
    }
}
