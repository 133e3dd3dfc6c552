//! What `status` reads beside the clusters, and the form of a problem.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;
use quorate_core::{
    Guarded,
    api::{EtcdBackup, EtcdCluster, EtcdRestore},
};
use serde::Serialize;

use crate::{
    exit::Outcome,
    lease::{self, Liveness},
    session::{Kind, Session},
};

/// The backups, restores and operator Leases that were read.
#[derive(Default)]
pub(super) struct Survey {
    pub backups: Vec<EtcdBackup>,
    pub restores: Vec<EtcdRestore>,
    /// By `status.managedBy`.
    pub operators: BTreeMap<String, Liveness>,
    /// What could not be read, with the namespace if it is about one.
    pub read_errors: Vec<(Option<String>, Concern)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Worth knowing. It does not change the exit code.
    Note,
    Warning,
    Critical,
}

#[derive(Clone, Debug, Serialize)]
pub struct Concern {
    pub severity: Severity,
    /// `<kind>/<name>`.
    pub object: String,
    pub reason: String,
    pub message: String,
}

impl Concern {
    pub fn new(severity: Severity, object: &str, reason: &str, message: impl Into<String>) -> Self {
        Self { severity, object: object.to_owned(), reason: reason.to_owned(), message: message.into() }
    }
}

impl Survey {
    pub(super) fn has_stopped(&self, install: &Option<String>) -> bool {
        matches!(install.as_ref().and_then(|install| self.operators.get(install)), Some(Liveness::Stopped(_)))
    }

    pub(super) async fn take(session: &Session, everywhere: bool, clusters: &[Guarded<EtcdCluster>]) -> Self {
        let mut survey = Self::default();
        let (backups, restores) = tokio::join!(session.list(everywhere), session.list(everywhere));
        (survey.backups, survey.restores) = (survey.keep_parsed(backups), survey.keep_parsed(restores));
        let clusters =
            clusters.iter().filter_map(|cluster| cluster.0.as_ref().ok()?.status.as_ref()?.managed_by.clone());
        let backups = survey.backups.iter().filter_map(|backup| backup.status.as_ref()?.managed_by.clone());
        let restores = survey.restores.iter().filter_map(|restore| restore.status.as_ref()?.managed_by.clone());
        for install in clusters.chain(backups).chain(restores).collect::<BTreeSet<_>>() {
            let liveness = lease::liveness(session, &install).await;
            survey.operators.insert(install, liveness);
        }
        survey
    }

    pub(super) fn keep_parsed<K: Kind>(&mut self, list: Outcome<Option<Vec<Guarded<K>>>>) -> Vec<K> {
        let kind = K::kind(&());
        let list = list.unwrap_or_else(|failure| {
            self.read_errors.push((None, Concern::new(Severity::Warning, &kind, "Unreadable", failure.message)));
            None
        });
        let mut sound = Vec::new();
        for guard in list.into_iter().flatten() {
            let (object, namespace) = (format!("{kind}/{}", guard.name_any()), guard.namespace());
            match guard.0 {
                Ok(object) => sound.push(object),
                Err(invalid) => {
                    let concern = Concern::new(Severity::Warning, &object, "InvalidObject", invalid.error);
                    self.read_errors.push((namespace, concern));
                }
            }
        }
        sound
    }
}
