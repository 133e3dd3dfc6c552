//! Connections and certificates. etcd, kubectl and most stores are written in Go, so TLS here takes what Go's takes.
//!
//! That is why it is OpenSSL: rustls refuses certificates of X.509 version 1, and one that is its own CA.

mod certificate;
mod client;
mod connector;
mod stream;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod tls;
mod verify;

pub use certificate::{Certificate, Identity, Unusable, clean_pem};
pub use client::{Client, never_connected};
pub use connector::{Connector, Proxies, is_link_local, root_cause};
pub use tls::{Roots, Tls};
pub use verify::{Fault, Refusal, Role, verify};

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
