//! What is read about the source. No Secret is among it.

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{ConfigMap, Service},
    networking::v1::NetworkPolicy,
    policy::v1::PodDisruptionBudget,
};
use quorate_core::api::{EtcdCluster, EtcdVersion};
use serde_json::Value;

use crate::{exit::Outcome, forward, session::Session};

/// The StatefulSet, and the objects of its namespace.
#[derive(Default)]
pub struct Observed {
    pub set: StatefulSet,
    pub services: Vec<Service>,
    pub budgets: Vec<PodDisruptionBudget>,
    pub policies: Vec<NetworkPolicy>,
    pub config_maps: Vec<ConfigMap>,
    pub clusters: Vec<EtcdCluster>,
}

/// What a running member says to anybody.
#[derive(Default)]
pub struct Answers {
    pub version: Option<EtcdVersion>,
    pub has_auth: Option<bool>,
}

pub async fn read(session: &Session, name: &str) -> Outcome<Observed> {
    let (set, services, budgets, policies, config_maps, clusters) = tokio::try_join!(
        session.get(name),
        session.readable(),
        session.readable(),
        session.readable(),
        session.readable(),
        session.readable(),
    )?;
    Ok(Observed { set, services, budgets, policies, config_maps, clusters })
}

/// An image's tag may be `latest`, and authentication is turned on at run time, so the spec shows neither for sure.
pub async fn ask(session: &Session, pod: &str, port: u16) -> Answers {
    let (version, read) = tokio::join!(
        forward::page(session, pod, port, "/version", None),
        forward::page(session, pod, port, "/v3/kv/range", Some(r#"{"key": "AA==", "count_only": true}"#)),
    );
    let version = version.ok().and_then(|(_, page)| serde_json::from_str::<Value>(&page).ok());
    let version = version.and_then(|page| page["etcdserver"].as_str().map(EtcdVersion::from));
    let has_auth = match read {
        Ok((200, _)) => Some(false),
        Ok((_, page)) if page.contains("user name is empty") => Some(true),
        _ => None,
    };
    Answers { version: version.filter(|version| version.release().is_some()), has_auth }
}
