//! The client's side of a TLS handshake.

use std::{
    io,
    net::IpAddr,
    path::PathBuf,
    pin::Pin,
    sync::{Arc, LazyLock, OnceLock},
    time::SystemTime,
};

use openssl::{
    error::ErrorStack,
    ssl::{self, Ssl, SslContext, SslMethod, SslMode, SslOptions, SslVerifyMode, SslVersion},
    x509::X509StoreContext,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_openssl::SslStream;

use crate::{
    certificate::{Certificate, Identity, show},
    verify::{self, Role, SECURITY_LEVEL, reason},
};

/// It is slow to make, so all connections share it.
static CONTEXT: LazyLock<Result<SslContext, ErrorStack>> = LazyLock::new(context);
/// In DER, since OpenSSL would take a megabyte and a tenth of a second to parse them all.
static SYSTEM_ROOTS: LazyLock<Arc<[Vec<u8>]>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs.iter().map(|der| der.to_vec()).collect());

/// Who may vouch for a server.
#[derive(Clone, Default)]
pub enum Roots {
    /// The system's CAs, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
    #[default]
    System,
    Only(Vec<Certificate>),
    /// Read for each connection, because the kubelet replaces the file when the cluster's CA changes.
    File(PathBuf),
    /// No check at all, for a kubeconfig with `insecure-skip-tls-verify`.
    Unchecked,
}

impl Roots {
    /// In DER. `None` if nothing is checked.
    async fn load(&self) -> io::Result<Option<Arc<[Vec<u8>]>>> {
        let der = |roots: &[Certificate]| roots.iter().map(|root| root.der.clone()).collect();
        Ok(Some(match self {
            Self::Unchecked => return Ok(None),
            Self::System => SYSTEM_ROOTS.clone(),
            Self::Only(roots) => der(roots),
            Self::File(path) => {
                let failed = |problem: String| io::Error::other(format!("{} {problem}", path.display()));
                let file = tokio::fs::read(path).await.map_err(|error| failed(format!("cannot be read: {error}")))?;
                der(&Certificate::read_all(&file).map_err(|problem| failed(problem.to_string()))?)
            }
        }))
    }
}

#[derive(Clone, Default)]
pub struct Tls {
    pub roots: Roots,
    pub identity: Option<Identity>,
    /// The name that the server's certificate must hold, if not the URL's host.
    pub server_name: Option<String>,
    /// Asks for HTTP/2 in place of HTTP/1.1.
    pub http2: bool,
}

fn context() -> Result<SslContext, ErrorStack> {
    let mut context = SslContext::builder(SslMethod::tls_client())?;
    context.set_security_level(SECURITY_LEVEL.into());
    context.set_min_proto_version(Some(SslVersion::TLS1_2))?;
    // Go's suites for TLS 1.2.
    context.set_cipher_list("ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES+SHA1")?;
    context.set_options(SslOptions::NO_COMPRESSION | SslOptions::NO_RENEGOTIATION);
    let without_blocking = SslMode::AUTO_RETRY | SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE;
    context.set_mode(without_blocking | SslMode::RELEASE_BUFFERS | SslMode::NO_AUTO_CHAIN);
    context.set_read_ahead(true);
    Ok(context.build())
}

impl Tls {
    /// `name` is what the certificate must hold. The error is a sentence about `server`.
    pub(crate) async fn handshake<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        name: &str,
        server: &str,
    ) -> io::Result<SslStream<S>> {
        let unusable = |error| io::Error::other(format!("cannot set up TLS for {server}: {}", reason(&error)));
        let roots = self.roots.load().await?;
        let mut ssl = self.session(name).map_err(unusable)?;
        if let Some(identity) = &self.identity {
            present(&mut ssl, identity).map_err(|error| {
                io::Error::other(format!("{} cannot be used: {}", self.own_certificate(), reason(&error)))
            })?;
        }
        let verdict = Arc::new(OnceLock::new());
        if let Some(roots) = roots {
            let (verdict, name, index) =
                (verdict.clone(), name.to_owned(), X509StoreContext::ssl_idx().map_err(unusable)?);
            // The context trusts nobody, so OpenSSL always asks here, and our verdict is the only one.
            ssl.set_verify_callback(SslVerifyMode::PEER, move |_, context| {
                let check = || {
                    let shown = context.ex_data(index).and_then(|ssl| ssl.peer_cert_chain());
                    let chain: Vec<_> = shown.into_iter().flatten().collect();
                    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
                    verify::verify_with(&chain, roots.iter().map(Vec::as_slice), Role::Server(&name), now)
                };
                verdict.get_or_init(check).is_ok()
            });
        }
        let mut stream = SslStream::new(ssl, stream).map_err(unusable)?;
        match (Pin::new(&mut stream).connect().await, verdict.get()) {
            (_, Some(Err(refusal))) => Err(format!("{server} is not trusted: {refusal}")),
            (Err(error), _) => Err(self.rejection(&error, server).unwrap_or_else(|| failed_handshake(&error, server))),
            (Ok(()), None) if !matches!(self.roots, Roots::Unchecked) => Err(format!("{server} showed no certificate")),
            (Ok(()), _) => Ok(stream),
        }
        .map_err(io::Error::other)
    }

    fn session(&self, name: &str) -> Result<Ssl, ErrorStack> {
        let mut ssl = Ssl::new(CONTEXT.as_ref().map_err(Clone::clone)?)?;
        // The binding panics on a NUL, and an address is never sent as a name.
        if name.parse::<IpAddr>().is_err() && !name.contains('\0') {
            ssl.set_hostname(name.trim_end_matches('.'))?;
        }
        ssl.set_alpn_protos(if self.http2 { b"\x02h2" } else { b"\x08http/1.1" })?;
        Ok(ssl)
    }

    /// The sentence for an alert by which a server turns down the client's certificate.
    pub(crate) fn rejection(&self, error: &ssl::Error, server: &str) -> Option<String> {
        // OpenSSL's reason for an alert is its number in RFC 8446, plus 1000.
        let why = error.ssl_error()?.errors().iter().find_map(|error| match error.reason_code() - 1000 {
            42 | 43 | 46 | 116 => Some("check its CA, its dates and its usage \"client auth\""),
            44 => Some("it is revoked"),
            45 => Some("it has expired, or is not valid yet"),
            48 => Some("the server does not trust its CA"),
            _ => None,
        })?;
        Some(match self.identity {
            Some(_) => format!("{server} refused {}: {why}", self.own_certificate()),
            None => format!("{server} demands a client certificate"),
        })
    }

    pub(crate) fn own_certificate(&self) -> String {
        let leaf = self.identity.as_ref().and_then(|identity| identity.chain.first());
        format!("the client certificate {:?}", leaf.map(|leaf| show(leaf.x509.subject_name())).unwrap_or_default())
    }
}

fn present(ssl: &mut Ssl, identity: &Identity) -> Result<(), ErrorStack> {
    let mut chain = identity.chain.iter().map(|certificate| certificate.x509.clone());
    chain.next().map_or(Ok(()), |leaf| ssl.set_certificate(&leaf))?;
    ssl.set_private_key(&identity.key)?;
    chain.try_for_each(|above| ssl.add_chain_cert(above))
}

fn failed_handshake(error: &ssl::Error, server: &str) -> String {
    const ADVICE: &str = "write http:// in the endpoint";
    match error.ssl_error().map(reason).as_deref() {
        Some("wrong version number" | "packet length too long") => {
            format!("{server} does not answer in TLS; for plain HTTP, {ADVICE}")
        }
        None | Some("unexpected eof while reading") => {
            format!("{server} hung up during the TLS handshake; if it serves plain HTTP, {ADVICE}")
        }
        Some("unsupported protocol" | "tlsv1 alert protocol version") => format!("{server} lacks TLS 1.2 and 1.3"),
        Some(reason) => format!("the TLS handshake with {server} failed: {reason}"),
    }
}
