//! Verified etcd snapshots in object stores.
