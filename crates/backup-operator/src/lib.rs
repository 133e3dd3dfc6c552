//! Backs up etcd to object stores.
