//! Servers for tests: their ports, and their certificates, made with the `openssl` program as users make them.
#![allow(clippy::unwrap_used, reason = "only tests call this")]

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    pin::Pin,
    process::Command,
};

use openssl::{
    pkey::PKey,
    ssl::{Ssl, SslContext, SslContextBuilder, SslMethod, SslVerifyMode},
    x509::X509,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpSocket},
};
use tokio_openssl::SslStream;

pub const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
/// What `openssl req -newkey` takes for each kind of key that Go knows.
pub const KEYS: [&str; 6] = [
    "rsa:1024",
    "rsa:2048",
    P256,
    "ec -pkeyopt ec_paramgen_curve:P-384",
    "ec -pkeyopt ec_paramgen_curve:P-521",
    "ed25519",
];
pub const LOOPBACK: &str = "subjectAltName=DNS:localhost,IP:127.0.0.1";

/// An address for a server that another program starts.
///
/// The port stays bound until this process ends, so Linux gives it to no other test or connection. Go's and Node's
/// servers can still listen on it, because they set `SO_REUSEADDR` too.
pub fn reserve(ip: impl Into<IpAddr>) -> SocketAddr {
    let ip = ip.into();
    let socket = if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((ip, 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    std::mem::forget(socket);
    address
}

/// A certificate and its key, in PEM.
#[derive(Clone)]
pub struct Made {
    pub certificate: String,
    pub key: String,
}

impl Made {
    /// By `openssl req -x509`, which marks it as a CA. It holds the names of loopback.
    pub fn self_signed(name: &str, key: &str) -> Self {
        Self::by(
            &[],
            &[format!("req -x509 -newkey {key} -nodes -keyout key -out crt -subj /CN={name} -addext {LOOPBACK}")],
        )
    }

    /// By `openssl x509 -req`. With no extensions, OpenSSL before 3.2 makes it of version 1.
    pub fn sign(&self, name: &str, key: &str, extensions: &str, flags: &str) -> Self {
        let with = if extensions.is_empty() { "" } else { "-extfile extensions" };
        Self::by(
            &[("ca.crt", &self.certificate), ("ca.key", &self.key), ("extensions", extensions)],
            &[
                format!("req -newkey {key} -nodes -keyout key -out request -subj /CN={name}"),
                format!("x509 -req -in request -CA ca.crt -CAkey ca.key -CAcreateserial -out crt {with} {flags}"),
            ],
        )
    }

    /// By `openssl ca`, which alone takes dates in the past.
    pub fn sign_expired(&self, name: &str, extensions: &str) -> Self {
        let config = "[it]\ndatabase=index\nnew_certs_dir=.\nserial=serial\ndefault_md=sha256\npolicy=any\n[any]\ncommonName=supplied";
        let files = [("config", config), ("index", ""), ("extensions", extensions)];
        let dates = "-startdate 20200101000000Z -enddate 20210101000000Z";
        Self::by(
            &[&files[..], &[("ca.crt", &self.certificate), ("ca.key", &self.key)]].concat(),
            &[
                format!("req -newkey {P256} -nodes -keyout key -out request -subj /CN={name}"),
                format!(
                    "ca -batch -config config -name it -rand_serial -cert ca.crt -keyfile ca.key -in request -out crt -extfile extensions {dates}"
                ),
            ],
        )
    }

    fn by(files: &[(&str, &str)], commands: &[String]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        for command in commands {
            let ran = Command::new("openssl").args(command.split_whitespace()).current_dir(&folder).output().unwrap();
            assert!(ran.status.success(), "openssl {command}: {}", String::from_utf8_lossy(&ran.stderr));
        }
        let [certificate, key] = ["crt", "key"].map(|name| fs::read_to_string(folder.path().join(name)).unwrap());
        Self { certificate, key }
    }

    /// Answers each request with its own head, and returns the port. With `clients`, it demands a certificate of that CA.
    pub async fn serve(&self, clients: Option<&Self>) -> u16 {
        self.serve_with(|context| {
            if let Some(ca) = clients {
                context.cert_store_mut().add_cert(X509::from_pem(ca.certificate.as_bytes()).unwrap()).unwrap();
                context.set_verify(SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT);
            }
        })
        .await
    }

    pub(crate) async fn serve_with(&self, adjust: impl FnOnce(&mut SslContextBuilder)) -> u16 {
        let mut context = SslContext::builder(SslMethod::tls_server()).unwrap();
        // It shows whatever it is given.
        context.set_security_level(0);
        let mut chain = X509::stack_from_pem(self.certificate.as_bytes()).unwrap().into_iter();
        context.set_certificate(&chain.next().unwrap()).unwrap();
        chain.for_each(|above| context.add_extra_chain_cert(above).unwrap());
        context.set_private_key(&PKey::private_key_from_pem(self.key.as_bytes()).unwrap()).unwrap();
        adjust(&mut context);
        let (context, listener) = (context.build(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let mut stream = SslStream::new(Ssl::new(&context).unwrap(), socket).unwrap();
                if Pin::new(&mut stream).accept().await.is_ok() {
                    let (mut stream, mut head) = (BufReader::new(stream), String::new());
                    while stream.read_line(&mut head).await.is_ok_and(|length| length > 2) {}
                    let _ = stream.write_all(answer(&head).as_bytes()).await;
                }
            }
        });
        port
    }
}

pub(crate) fn answer(body: &str) -> String {
    format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}
