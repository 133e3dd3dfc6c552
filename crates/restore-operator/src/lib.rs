//! Restores etcd backups into running clusters.
