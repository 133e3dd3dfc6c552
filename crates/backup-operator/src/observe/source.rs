//! The etcd side of a backup: its endpoints and credentials, and the stream of a snapshot.

use std::time::Duration;

use bytes::Bytes;
use etcd_client::Client;
use futures::{
    StreamExt,
    future::{ready, try_join_all},
    stream::{self, BoxStream},
};
use kube::ResourceExt;
use quorate_archive::Moment;
use quorate_core::{
    api::{ClusterId, EtcdBackup, EtcdBackupSpec},
    etcd::{self, ClientTls},
    quorum::{self, Login, Selection, WithoutQuorum},
    reason::{Finding, Reason},
    runtime::Operator,
    secret::{self, SecretData},
};
use url::{Host, Url};

use super::objects::{Source, check_owner, cluster_source};
use crate::{clock, log::Connection};

const CALL_DEADLINE: Duration = Duration::from_secs(10);
const FIRST_CHUNK_DEADLINE: Duration = Duration::from_secs(30);

impl Source {
    fn from_spec(spec: &EtcdBackupSpec) -> Result<Self, Finding> {
        let tls_secret = spec.client_tls_secret.clone().filter(|name| !name.is_empty());
        Ok(Self {
            field: "spec.etcdEndpoints",
            endpoints: endpoints(&spec.etcd_endpoints, tls_secret.is_some())?,
            tls_secret: tls_secret.map(|name| (name, "spec.clientTLSSecret")),
            auth_secret: spec.auth_secret.clone().map(|name| (name, "spec.authSecret")),
        })
    }

    fn explain(&self, error: &quorum::Error, login: Option<&Login>) -> Finding {
        let (reason, field) = match (error, &self.auth_secret) {
            (quorum::Error::Refused(_), Some((_, field))) => (Reason::AuthFailed, *field),
            (quorum::Error::Refused(_), None) => (Reason::AuthFailed, self.field),
            (quorum::Error::NoQuorum(_), _) => (Reason::NoQuorum, self.field),
            (quorum::Error::MixedClusters(..), _) => (Reason::MixedClusters, self.field),
            _ => (Reason::EtcdUnavailable, self.field),
        };
        match login.and_then(|login| secret::oddity(&login.password)).filter(|_| reason == Reason::AuthFailed) {
            Some(oddity) => reason.because(format!("{field}: {error}. The Secret's password {oddity}")),
            None => reason.because(format!("{field}: {error}")),
        }
    }

    async fn credentials(
        &self,
        client: &kube::Client,
        namespace: &str,
    ) -> Result<(Option<ClientTls>, Option<Login>), Finding> {
        let (mut tls, mut user) = (None, None);
        if let Some((name, field)) = &self.tls_secret {
            tls = Some(ClientTls::from_secret(&SecretData::read(client, namespace, name, field).await?)?);
        }
        if let Some((name, field)) = &self.auth_secret {
            user = Some(login(&SecretData::read(client, namespace, name, field).await?)?);
        }
        Ok((tls, user))
    }
}

/// The members that a backup can be taken from.
pub async fn select(
    operator: &Operator,
    backup: &EtcdBackup,
    without_quorum: WithoutQuorum,
) -> Result<Selection, Finding> {
    let (client, namespace) = (&operator.client(), backup.namespace().unwrap_or_default());
    let source = match &backup.spec.etcd_cluster {
        Some(reference) => cluster_source(client, &namespace, &reference.name).await?,
        None if client.default_namespace() == namespace => Source::from_spec(&backup.spec)?,
        None => {
            let typed = Source::from_spec(&backup.spec)?;
            Source { endpoints: typed.endpoints.into_iter().map(|url| qualified(url, &namespace)).collect(), ..typed }
        }
    };
    if let Some(secret) = &backup.spec.auth_secret {
        super::password::check_destination(client, &namespace, secret, &source.endpoints).await?;
    }
    let (tls, login) = source.credentials(client, &namespace).await?;
    let selection = quorum::select(&source.endpoints, tls.as_ref(), login.as_ref(), without_quorum).await;
    let selection = selection.map_err(|error| source.explain(&error, login.as_ref()))?;
    // Whoever may create objects in the operator's own namespace is an administrator.
    if backup.spec.etcd_cluster.is_none() && tls.is_none() && operator.namespace() != namespace {
        let checks = selection.members.iter().map(|member| check_owner(client, &namespace, member, login.as_ref()));
        try_join_all(checks).await?;
    }
    Ok(selection)
}

/// A bare Service name means one of the EtcdBackup's namespace, which is where coreos/etcd-operator always ran.
fn qualified(endpoint: String, namespace: &str) -> String {
    match Url::parse(&endpoint).ok().as_ref().and_then(Url::host) {
        Some(Host::Domain(name)) if !name.contains('.') && name != "localhost" => {
            endpoint.replacen(&format!("://{name}"), &format!("://{name}.{namespace}.svc"), 1)
        }
        _ => endpoint,
    }
}

fn login(secret: &SecretData) -> Result<Login, secret::Error> {
    Ok(Login { user: secret.username().unwrap_or_else(|| "root".to_owned()), password: secret.password()? })
}

/// Checks the spec's endpoints and gives each a scheme. A bad one is not quoted, since it may hold a password.
fn endpoints(typed: &[String], has_tls: bool) -> Result<Vec<String>, Finding> {
    let invalid = |index, problem| Reason::InvalidSpec.because(format!("spec.etcdEndpoints[{index}] {problem}"));
    if typed.is_empty() {
        return Err(invalid(0, "is required"));
    }
    typed
        .iter()
        .enumerate()
        .map(|(index, text)| endpoint(text.trim(), has_tls).map_err(|problem| invalid(index, problem)))
        .collect()
}

fn endpoint(text: &str, has_tls: bool) -> Result<String, &'static str> {
    const NOT_A_URL: &str = "must be one URL of the form http://host:port or https://host:port";
    let scheme = if has_tls { "https" } else { "http" };
    let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("{scheme}://{text}")) };
    let url = url.map_err(|_| NOT_A_URL)?;
    let origin = url.origin().ascii_serialization();
    match url.scheme() {
        _ if url.as_str().trim_end_matches('/') != origin || origin.contains(',') => Err(NOT_A_URL),
        given if given == scheme => Ok(origin),
        "http" => Err("is plain HTTP, but spec.clientTLSSecret is set"),
        "https" => Err("is HTTPS, which needs spec.clientTLSSecret"),
        _ => Err(NOT_A_URL),
    }
}

/// Reads the revision with a quorum. It also shows that a member that qualified a while ago still does.
pub async fn revision(client: &impl Connection) -> Result<i64, etcd::Error> {
    Ok(client.linearizable_read(CALL_DEADLINE).await?.revision())
}

pub struct Snapshot {
    /// It holds no later revision.
    pub at_most: Moment,
    /// As etcd announces it.
    pub size: u64,
    /// Its bytes, which end with etcd's checksum. The archive puts a deadline on each chunk.
    pub chunks: BoxStream<'static, Result<Bytes, etcd::Error>>,
}

pub async fn snapshot(client: Client, cluster_id: ClusterId) -> Result<Snapshot, etcd::Error> {
    let begin = |mut client: Client| async move {
        let mut messages = client.snapshot().await?;
        Ok((messages.message().await?, messages))
    };
    let (first, messages) = etcd::logged_in(&client, FIRST_CHUNK_DEADLINE, begin).await?;
    // etcd has fixed the snapshot's content by the time that it sends any of it.
    let status = etcd::logged_in(&client, CALL_DEADLINE, |mut client| async move { client.status().await }).await?;
    let header = status.header().ok_or_else(|| etcd::Error::Failed("the answer had no header".to_owned()))?;
    // The client connects again by itself, and the address may lead elsewhere by now.
    if header.cluster_id() != cluster_id.0 {
        return Err(etcd::Error::Failed(format!("the endpoint no longer leads to cluster {cluster_id}")));
    }
    let at_most = Moment { revision: header.revision(), time: clock::now() };
    let rest = stream::try_unfold(messages, |mut messages| async {
        Ok(messages.message().await?.map(|message| (message.0.blob.into(), messages)))
    });
    let (first, remaining) = first.map(|message| (message.0.blob, message.0.remaining_bytes)).unwrap_or_default();
    let size = remaining.saturating_add(first.len() as u64);
    Ok(Snapshot { at_most, size, chunks: stream::once(ready(Ok(first.into()))).chain(rest).boxed() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_without_a_scheme_follows_the_tls_setting() {
        for (typed, has_tls, meant) in [
            ("db-client:2379", false, "http://db-client:2379"),
            ("db-client:2379", true, "https://db-client:2379"),
            (" http://[::1]:2379/\n", false, "http://[::1]:2379"),
        ] {
            assert_eq!(endpoints(&[typed.to_owned()], has_tls).unwrap(), [meant]);
        }
    }

    #[test]
    fn only_a_bare_service_name_gets_the_namespace() {
        assert_eq!(qualified("https://http:2379".into(), "prod"), "https://http.prod.svc:2379");
        for whole in ["http://db-client.other:2379", "http://localhost:2379", "http://[::1]:2379"] {
            assert_eq!(qualified(whole.into(), "prod"), whole);
        }
    }

    #[test]
    fn the_user_is_root_unless_the_secret_names_another() {
        let read = |keys: &[(&str, &str)]| {
            let data = keys.iter().map(|&(key, value)| (key.to_owned(), value.into())).collect();
            login(&SecretData::new("spec.authSecret", "s", data))
                .map(|login| format!("{}:{}", login.user, login.password))
        };
        assert_eq!(read(&[("password", "p\n")]).unwrap(), "root:p");
        assert_eq!(read(&[("password", "p"), ("username", "admin\r\n")]).unwrap(), "admin:p");
        assert_eq!(read(&[("username", "admin")]).unwrap_err().reason(), Reason::SecretKeyMissing);
    }

    #[test]
    fn a_bad_endpoint_is_named_by_its_position() {
        for (typed, has_tls, cause) in [
            ("http://a:2379", true, "clientTLSSecret is set"),
            ("https://a:2379", false, "needs spec.clientTLSSecret"),
            ("http://a:2379,http://b:2379", false, "one URL"),
            ("http://root:hunter2@a:2379", false, "one URL"),
            ("unix:///run/etcd.sock", false, "one URL"),
        ] {
            let message = endpoints(&["good:2379".to_owned(), typed.to_owned()], has_tls).unwrap_err().message;
            assert!(message.starts_with("spec.etcdEndpoints[1]") && message.contains(cause), "{message}");
            assert!(!message.contains("hunter2"));
        }
    }
}
