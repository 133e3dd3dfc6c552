//! Finds the snapshot that a spec means, and the part of the change log that follows it.

use kube::{Api, Client, ResourceExt};
use quorate_archive::{
    self as archive, Archive, Keys, Moment, Point,
    spec::{self, blame, open_in},
};
use quorate_core::{
    Guarded,
    api::{EtcdBackup, EtcdRestore, EtcdRestoreSpec, LogPoint, PinnedReplay, ResolvedSource, RestorePoint, Store},
    reason::{Finding, Reason},
    secret::SecretData,
};
use serde_json::json;

use crate::steps::point::Unresolved;

/// A store that an EtcdRestore names, itself or through an EtcdBackup.
pub struct Source {
    client: Client,
    namespace: String,
    ambient: bool,
    store: Store,
    backup: Option<EtcdBackup>,
    has_own_secret: bool,
}

impl Source {
    pub async fn of(client: Client, restore: &EtcdRestore, ambient: bool) -> Result<Self, Finding> {
        let namespace = restore.namespace().unwrap_or_default();
        let (store, backup) = match (restore.spec.store()?, &restore.spec.etcd_backup) {
            (Some(store), _) => (store, None),
            (None, Some(reference)) => {
                let backup = read_backup(&client, &namespace, &reference.name).await?;
                (backup.spec.store()?.with_secret(restore.spec.store_secret.as_deref()), Some(backup))
            }
            (None, None) => return Err(Reason::InvalidSpec.because("the spec names no backup")),
        };
        Ok(Self { client, namespace, ambient, store, backup, has_own_secret: restore.spec.store_secret.is_some() })
    }

    pub async fn resolve(&self, spec: &EtcdRestoreSpec) -> Result<ResolvedSource, Unresolved> {
        if !self.backup.as_ref().map_or(spec.latest, |backup| backup.spec.is_scheduled()) {
            return Ok(self.exact(spec).await?);
        }
        let point = match spec.to {
            Some(RestorePoint { revision: Some(revision), .. }) => Point::Revision(revision),
            Some(RestorePoint { time: Some(time), .. }) => Point::Time(time),
            _ => Point::Latest,
        };
        // After a disaster there is no EtcdBackup to tell its backups from the others at the path, so a drill uses none.
        let name = self.backup.as_ref().filter(|_| spec.drill.is_none()).map(ResourceExt::name_any);
        let owner = name.as_deref().map(|name| (self.namespace.as_str(), name));
        let found = self.open(&self.store).await?.resolve_among(owner, spec.history.as_deref(), point).await;
        let found =
            found.map_err(|error| Unresolved { finding: self.blame(&error), is_after_end: error.is_after_end() })?;
        let path = self.store.path().to_owned();
        Ok(ResolvedSource {
            path: found.path,
            size: found.size.and_then(|size| size.try_into().ok()),
            etcd_version: found.etcd_version.as_deref().map(Into::into),
            highest_revision: found.highest_revision,
            possibly_stale: found.possibly_stale,
            taken_at: Some(found.taken_at),
            recipients: found.recipients,
            replay: found.replay.map(|log| PinnedReplay { path, revision: log.revision, log: json!(log) }),
            latest: found.latest.as_ref().map(|(end, _)| log_point(*end)),
            cluster_id: found.latest.map(|(_, cluster_id)| cluster_id),
            users_changed_after: found.users_changed_after.map(log_point),
        })
    }

    async fn exact(&self, spec: &EtcdRestoreSpec) -> Result<ResolvedSource, Finding> {
        let status = self.backup.as_ref().and_then(|backup| backup.status.as_ref());
        if self.backup.is_some() && (spec.to.is_some() || spec.history.is_some()) {
            let message = "it is taken once, and spec.to needs a schedule, as does spec.history";
            return Err(self.within_backup(Reason::InvalidSpec.because(message)));
        }
        // Until then the path may hold an older object.
        if self.backup.is_some() && !status.is_some_and(|status| status.succeeded) {
            return Err(self.within_backup(Reason::BackupNotReady.because("it has not succeeded yet")));
        }
        let archive = self.open(&self.store).await?;
        archive.probe().await.map_err(|error| self.blame(&error))?;
        let highest_revision = match archive.highest_sibling_revision().await {
            Ok(revision) => revision.unwrap_or(0),
            // Credentials need not be able to list.
            Err(archive::Error::Denied { .. }) => 0,
            Err(error) => return Err(self.blame(&error)),
        };
        let etcd_version = status.map(|status| status.etcd_version.as_str());
        let etcd_version = etcd_version.filter(|version| !version.is_empty()).map(Into::into);
        let (taken_at, recipients) = archive.describe().await.map_err(|error| self.blame(&error))?;
        Ok(ResolvedSource {
            path: self.store.path().to_owned(),
            etcd_version,
            highest_revision,
            taken_at,
            recipients,
            ..Default::default()
        })
    }

    /// The EtcdCluster that was backed up, if an EtcdBackup names it.
    pub fn cluster_name(&self) -> Option<&str> {
        Some(&self.backup.as_ref()?.spec.etcd_cluster.as_ref()?.name)
    }

    /// The store at the snapshot's path, and the snapshot's ETag.
    pub async fn locate(
        &self,
        spec: &EtcdRestoreSpec,
        source: &ResolvedSource,
    ) -> Result<(Store, Option<String>), Finding> {
        if let Some(name) = &spec.decryption_secret {
            let secret = SecretData::read(&self.client, &self.namespace, name, "spec.decryptionSecret").await?;
            Keys::read(&secret.into_data()).map_err(|error| {
                spec::reason(&error).because(format!("spec.decryptionSecret: Secret {name:?}: {error}"))
            })?;
        }
        let store = self.store.clone().at(&source.path);
        let etag = self.open(&store).await?.probe().await.map_err(|error| self.blame(&error))?;
        Ok((store, etag))
    }

    async fn open(&self, store: &Store) -> Result<Archive, Finding> {
        let opened = open_in(&self.client, &self.namespace, store, self.ambient).await;
        opened.map_err(|finding| self.within_backup(finding))
    }

    fn blame(&self, error: &archive::Error) -> Finding {
        self.within_backup(blame(&self.store, error))
    }

    /// Names the EtcdBackup in a message, if the store and its fields come from one.
    fn within_backup(&self, finding: Finding) -> Finding {
        let Some(backup) = &self.backup else { return finding };
        if let Some(rest) = finding.message.strip_prefix(self.store.secret_field()).filter(|_| self.has_own_secret) {
            return finding.reason.because(format!("spec.storeSecret{rest}"));
        }
        finding.reason.because(format!("EtcdBackup {:?}: {}", backup.name_any(), finding.message))
    }
}

fn log_point(Moment { revision, time }: Moment) -> LogPoint {
    LogPoint { revision, time }
}

async fn read_backup(client: &Client, namespace: &str, name: &str) -> Result<EtcdBackup, Finding> {
    let field = format!("spec.etcdBackup.name: EtcdBackup {name:?}");
    let unreadable = |cause: String| Reason::BackupInvalid.because(format!("{field} cannot be read: {cause}"));
    match Api::<Guarded<EtcdBackup>>::namespaced(client.clone(), namespace).get(name).await {
        Ok(guard) => guard.0.map_err(|invalid| unreadable(invalid.error)),
        Err(kube::Error::Api(status)) if status.is_not_found() => {
            Err(Reason::BackupNotFound.because(format!("{field} does not exist in this namespace")))
        }
        Err(error) => Err(unreadable(error.to_string())),
    }
}
