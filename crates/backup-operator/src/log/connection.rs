//! The calls that the change log makes to etcd.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use etcd_client::{Client, GetOptions, ResponseHeader, WatchOptions};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use quorate_archive::AuthVersion;
use quorate_core::{
    etcd::{self, Metrics},
    quorum,
};

pub(super) const CALL_DEADLINE: Duration = Duration::from_secs(5);

/// The gRPC messages of a watch, in chunks of any size.
pub type Events = BoxStream<'static, Result<Bytes, etcd::Error>>;

/// Where a member is in the raft log.
#[derive(Clone, Copy, Debug)]
pub struct RaftStatus {
    /// etcd reads it before the indexes.
    pub revision: i64,
    pub committed: i64,
    pub applied: i64,
}

/// One member of etcd, or the simulator's model of it.
#[async_trait]
pub trait Connection: Clone + Send + Sync + 'static {
    async fn linearizable_read(&self, deadline: Duration) -> Result<ResponseHeader, etcd::Error>;
    async fn watch_all(&self, from_revision: i64, in_fragments: bool) -> Result<Events, etcd::Error>;
    /// The TTL of the lease that `key` was written with, or `None` if the lease has ended.
    async fn granted_ttl(&self, lease: i64, key: Vec<u8>) -> Result<Option<i64>, etcd::Error>;
    async fn raft_status(&self) -> Result<RaftStatus, etcd::Error>;

    /// It is too low, and never too high, if the metrics cannot be read.
    async fn auth_version(&self, metrics: &Metrics, known: Option<AuthVersion>) -> Result<AuthVersion, etcd::Error>;
}

#[async_trait]
impl Connection for Client {
    async fn linearizable_read(&self, deadline: Duration) -> Result<ResponseHeader, etcd::Error> {
        etcd::linearizable_read(&mut self.clone(), deadline).await
    }

    async fn watch_all(&self, from_revision: i64, in_fragments: bool) -> Result<Events, etcd::Error> {
        let options = WatchOptions::new().with_all_keys().with_start_revision(from_revision);
        let options = if in_fragments { options.with_fragment() } else { options };
        Ok(etcd::within(CALL_DEADLINE, etcd::raw_watch(self, options)).await?.err_into().boxed())
    }

    async fn granted_ttl(&self, lease: i64, key: Vec<u8>) -> Result<Option<i64>, etcd::Error> {
        let ask = |mut client: Self| async move { client.lease_time_to_live(lease, None).await };
        let ttl = etcd::logged_in(self, CALL_DEADLINE, ask).await?.granted_ttl();
        if ttl > 0 {
            return Ok(Some(ttl));
        }
        // The raft leader answers, and in etcd 3.4 it does so even before it has applied the grant.
        let key = key.as_slice();
        let get = |mut client: Self| async move { client.get(key, Some(GetOptions::new().with_keys_only())).await };
        let found = etcd::logged_in(self, CALL_DEADLINE, get).await?;
        if found.kvs().iter().any(|pair| pair.lease() == lease) {
            return Err(etcd::Error::Failed(format!("lease {lease:x} has a key, and is not known to the raft leader")));
        }
        Ok(None)
    }

    async fn raft_status(&self) -> Result<RaftStatus, etcd::Error> {
        let status = etcd::logged_in(self, CALL_DEADLINE, |mut client| async move { client.status().await }).await?;
        let header = status.header().ok_or_else(|| etcd::Error::Failed("the answer had no header".to_owned()))?;
        let [committed, applied] = [status.raft_index(), status.raft_applied_index()].map(u64::cast_signed);
        Ok(RaftStatus { revision: header.revision(), committed, applied })
    }

    // The call AuthStatus has the auth revision too, but goes through the raft log, where it costs a write on every
    // member and crashes those on etcd 3.4 during an upgrade.
    async fn auth_version(&self, metrics: &Metrics, known: Option<AuthVersion>) -> Result<AuthVersion, etcd::Error> {
        let revision = metrics.count("etcd_debugging_auth_revision").await.unwrap_or_else(|error| {
            tracing::warn!(%error, "changes of users cannot be seen");
            0
        });
        // Turning authentication off would have raised the revision. Skip the login, which etcd logs as a failure.
        if known == Some(AuthVersion::new(revision, true)) {
            return Ok(AuthVersion::new(revision, true));
        }
        let login = etcd::within(CALL_DEADLINE, self.auth_client().authenticate(String::new(), String::new())).await;
        let is_enabled = match login {
            Err(error) if error.to_string().contains("authentication is not enabled") => false,
            Err(error) if !quorum::is_refusal(&error.to_string()) => return Err(error),
            _ => true,
        };
        Ok(AuthVersion::new(revision, is_enabled))
    }
}
