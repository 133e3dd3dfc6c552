//! Runs etcd clusters on Kubernetes.
