//! Tests of Quorate against real Kubernetes, etcd and object stores.
