//! Why following ended.

use quorate_core::etcd;

#[derive(Debug)]
pub enum End {
    /// The chain cannot go on. A new one needs a new snapshot.
    Broken(String),
    Etcd(etcd::Error),
    Store(quorate_archive::Error),
    /// Another holder of the lease has written to the chain. Go on from its end.
    Overtaken,
}
