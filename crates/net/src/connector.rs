//! Opens a connection for a URL: directly or through a proxy, and with TLS for `https`.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{HeaderValue, Uri};
use hyper_util::{
    client::{
        legacy::connect::{
            HttpConnector,
            dns::{GaiResolver, Name},
            proxy::{SocksV5, Tunnel},
        },
        proxy::matcher::Intercept,
    },
    rt::TokioIo,
};
use tower::{Service, ServiceExt};

pub use hyper_util::client::proxy::matcher::Matcher as Proxies;

use crate::{
    BoxError,
    stream::{Rejection, Stream},
    tls::Tls,
};

const KEEP_ALIVE: Duration = Duration::from_secs(15);

type Route = dyn Fn(&str, u16) -> Option<SocketAddr> + Send + Sync;

/// It uses no proxy unless it is told to.
#[derive(Clone)]
pub struct Connector {
    tls: Arc<Tls>,
    deadline: Duration,
    proxies: Option<Arc<Proxies>>,
    route: Option<Arc<Route>>,
    avoids_link_local: bool,
    resets_on_close: bool,
    rejection: Rejection,
}

impl Connector {
    /// `deadline` covers the lookup, the connection, the proxy and the handshake.
    pub fn new(tls: Tls, deadline: Duration) -> Self {
        Self {
            tls: Arc::new(tls),
            deadline,
            proxies: None,
            route: None,
            avoids_link_local: false,
            resets_on_close: false,
            rejection: Rejection::default(),
        }
    }

    pub fn with_proxies(self, proxies: Proxies) -> Self {
        Self { proxies: Some(Arc::new(proxies)), ..self }
    }

    /// Leaves out the [link-local](is_link_local) addresses of a server's name. A proxy may have one.
    pub fn avoiding_link_local(self) -> Self {
        Self { avoids_link_local: true, ..self }
    }

    /// Ends connections with a TCP reset, so that the server's very next write fails.
    pub fn resetting_on_close(self) -> Self {
        Self { resets_on_close: true, ..self }
    }

    /// `route` gives the address to dial for a host and a port, in place of DNS.
    pub fn with_route(self, route: impl Fn(&str, u16) -> Option<SocketAddr> + Send + Sync + 'static) -> Self {
        Self { route: Some(Arc::new(route)), ..self }
    }

    /// Why the server turned down the client's certificate on the latest connection, if it did. That happens once the
    /// connection is open, and hyper may then report only that it was closed.
    pub fn rejection(&self) -> Option<String> {
        self.rejection.get()
    }

    /// The `Proxy-Authorization` of a plain request. That of an encrypted one goes with its tunnel.
    pub fn proxy_authorization(&self, url: &Uri) -> Option<HeaderValue> {
        self.proxy(url).filter(|_| !is_https(url))?.basic_auth().cloned()
    }

    fn proxy(&self, url: &Uri) -> Option<Intercept> {
        self.proxies.as_ref()?.intercept(url)
    }

    async fn open(&self, url: Uri) -> Result<Stream, BoxError> {
        self.rejection.set(None);
        let stream = match self.proxy(&url) {
            Some(proxy) => self.through(&proxy, &url).await.map_err(|error| {
                format!(
                    "cannot reach {} through the proxy {}: {}",
                    server(&url),
                    server(proxy.uri()),
                    root_cause(&*error)
                )
            })?,
            None => self.dial(&url, self.avoids_link_local).await?,
        };
        Ok(self.secure(stream, &url, self.tls.server_name.as_deref().unwrap_or(host(&url))).await?)
    }

    async fn through(&self, proxy: &Intercept, url: &Uri) -> Result<Stream, BoxError> {
        let address = proxy.uri();
        let stream = self.secure(self.dial(address, false).await?, address, host(address)).await?;
        let mut stream = match address.scheme_str() {
            Some("http" | "https") if !is_https(url) => return Ok(Stream { is_forwarded: true, ..stream }),
            _ => Some(TokioIo::new(stream)),
        };
        let take = move |_: Uri| std::future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)));
        let opened = tower::service_fn(take);
        let target = url.clone();
        let tunnel = match address.scheme_str() {
            Some("http" | "https") => {
                let tunnel = Tunnel::new(address.clone(), opened);
                proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth).oneshot(target).await?
            }
            Some("socks5" | "socks5h") => {
                let mut socks = SocksV5::new(address.clone(), opened);
                if let Some((user, password)) = proxy.raw_auth() {
                    socks = socks.with_auth(user.to_owned(), password.to_owned());
                }
                socks.oneshot(target).await.map_err(|error| error.to_string())?
            }
            _ => return Err("it must start with http://, https:// or socks5://".into()),
        };
        Ok(tunnel.into_inner())
    }

    async fn dial(&self, url: &Uri, avoids_link_local: bool) -> Result<Stream, BoxError> {
        let routed = self.route.as_ref().and_then(|route| route(host(url), port(url)));
        let address = routed.map_or_else(|| server(url), |address| address.to_string());
        let resolver = tower::service_fn(move |name: Name| async move {
            let found = GaiResolver::new().oneshot(name).await?.collect();
            if avoids_link_local { routable(found) } else { Ok(found) }.map(Vec::into_iter)
        });
        let mut tcp = HttpConnector::new_with_resolver(resolver);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEP_ALIVE));
        tcp.set_keepalive_interval(Some(KEEP_ALIVE));
        // Shared among a name's addresses, so that a silent one leaves time for the next.
        tcp.set_connect_timeout(Some(self.deadline));
        let io = tcp.oneshot(format!("http://{address}").parse()?).await?.into_inner();
        if self.resets_on_close {
            io.set_zero_linger()?;
        }
        Ok(Stream { io: Box::new(io), server: server(url), tls: None, is_forwarded: false, has_answered: false })
    }

    async fn secure(&self, stream: Stream, url: &Uri, name: &str) -> io::Result<Stream> {
        if !is_https(url) {
            return Ok(stream);
        }
        let server = server(url);
        let io = Box::new(self.tls.handshake(stream.io, name, &server).await?);
        Ok(Stream {
            io,
            server,
            tls: Some((self.tls.clone(), self.rejection.clone())),
            is_forwarded: false,
            has_answered: false,
        })
    }
}

impl Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move {
            let late = format!("no connection to {} within {} s", server(&url), connector.deadline.as_secs());
            let opened = tokio::time::timeout(connector.deadline, connector.open(url)).await;
            opened.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, late))?.map(TokioIo::new)
        })
    }
}

/// Whether the address is link-local, or is Alibaba's or AWS's metadata address outside those ranges.
pub fn is_link_local(address: IpAddr) -> bool {
    const ALIBABA: Ipv4Addr = Ipv4Addr::new(100, 100, 100, 200);
    const AWS: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_link_local() || address == ALIBABA,
        IpAddr::V6(address) => address.is_unicast_link_local() || address == AWS,
    }
}

fn routable(mut addresses: Vec<SocketAddr>) -> io::Result<Vec<SocketAddr>> {
    addresses.retain(|address| !is_link_local(address.ip()));
    if addresses.is_empty() { Err(io::Error::other("the name has only link-local addresses")) } else { Ok(addresses) }
}

fn is_https(url: &Uri) -> bool {
    url.scheme_str() == Some("https")
}

/// Without the brackets of an IPv6 address.
fn host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn port(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(match url.scheme_str() {
        Some("https") => 443,
        Some("socks5" | "socks5h") => 1080,
        _ => 80,
    })
}

fn server(url: &Uri) -> String {
    format!("{}:{}", url.host().unwrap_or_default(), port(url))
}

/// The words of the innermost error.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn link_local_addresses_of_a_name_are_left_out() {
        let all = ["169.254.7.7:80", "[fe80::7]:80", "[::ffff:169.254.7.7]:80", "127.0.0.1:80"]
            .map(|text| text.parse().unwrap());
        assert_eq!(routable(all.to_vec()).unwrap(), all[3..]);
        assert!(routable(all[..3].to_vec()).unwrap_err().to_string().contains("link-local"));
    }
}
