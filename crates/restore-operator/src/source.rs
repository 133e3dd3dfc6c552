//! From a spec to one snapshot, and the part of a change log that follows it.

use kube::{Api, Client, ResourceExt, core::DeserializeGuard};
use quorate_archive::{
    self as archive, Archive, Keys, Moment, Point,
    spec::{blame, open_in},
};
use quorate_core::{
    api::{EtcdBackup, EtcdRestore, EtcdRestoreSpec, LogPoint, PinnedReplay, ResolvedSource, RestorePoint, Store},
    secret::SecretData,
};
use serde_json::json;

use crate::{effects::Located, note::Note};

/// The archive's reason for a point that it does not hold.
pub const OUTSIDE_WINDOW: &str = "PointUnreachable";

/// A store that an EtcdRestore names, itself or through an EtcdBackup.
pub struct Source {
    client: Client,
    namespace: String,
    ambient: bool,
    store: Store,
    backup: Option<EtcdBackup>,
}

impl Source {
    pub async fn of(client: Client, restore: &EtcdRestore, ambient: bool) -> Result<Self, Note> {
        let namespace = restore.namespace().unwrap_or_default();
        let (store, backup) = match (restore.spec.store()?, &restore.spec.etcd_backup) {
            (Some(store), _) => (store, None),
            (None, Some(reference)) => {
                let backup = read_backup(&client, &namespace, &reference.name).await?;
                (backup.spec.store()?, Some(backup))
            }
            (None, None) => return Err(Note::new("InvalidSpec", "the spec names no backup")),
        };
        Ok(Self { client, namespace, ambient, store, backup })
    }

    pub async fn resolve(&self, spec: &EtcdRestoreSpec) -> Result<ResolvedSource, Note> {
        if !self.backup.as_ref().map_or(spec.latest, |backup| backup.spec.is_scheduled()) {
            return self.exact(spec).await;
        }
        let point = match spec.to {
            Some(RestorePoint { revision: Some(revision), .. }) => Point::Revision(revision),
            Some(RestorePoint { time: Some(time), .. }) => Point::Time(time),
            _ => Point::Latest,
        };
        let name = self.backup.as_ref().map(ResourceExt::name_any);
        let owner = name.as_deref().map(|name| (self.namespace.as_str(), name));
        let recipe = self.open(&self.store).await?.resolve(owner, point).await.map_err(|error| self.blame(&error))?;
        let path = self.store.path().to_owned();
        Ok(ResolvedSource {
            path: recipe.path,
            size: recipe.size.and_then(|size| size.try_into().ok()),
            etcd_version: recipe.etcd_version,
            highest_revision: recipe.highest_revision,
            possibly_stale: recipe.possibly_stale,
            replay: recipe.replay.map(|log| PinnedReplay { path, revision: log.revision, log: json!(log) }),
            latest: recipe.latest.as_ref().map(|(end, _)| log_point(*end)),
            cluster_id: recipe.latest.map(|(_, cluster_id)| cluster_id),
            users_changed_after: recipe.users_changed_after.map(log_point),
        })
    }

    async fn exact(&self, spec: &EtcdRestoreSpec) -> Result<ResolvedSource, Note> {
        let status = self.backup.as_ref().and_then(|backup| backup.status.as_ref());
        if self.backup.is_some() && spec.to.is_some() {
            return Err(self.within_backup(Note::new("InvalidSpec", "it is taken once, and spec.to needs a schedule")));
        }
        // Until then the path may hold an older object.
        if self.backup.is_some() && !status.is_some_and(|status| status.succeeded) {
            return Err(self.within_backup(Note::new("BackupNotReady", "it has not succeeded yet")));
        }
        let archive = self.open(&self.store).await?;
        archive.probe().await.map_err(|error| self.blame(&error))?;
        let highest_revision = match archive.highest_sibling_revision().await {
            Ok(revision) => revision.unwrap_or(0),
            // Credentials need not be able to list.
            Err(archive::Error::Denied { .. }) => 0,
            Err(error) => return Err(self.blame(&error)),
        };
        let etcd_version = status.map(|status| status.etcd_version.clone()).filter(|it| !it.is_empty());
        Ok(ResolvedSource { path: self.store.path().to_owned(), etcd_version, highest_revision, ..Default::default() })
    }

    pub async fn locate(&self, spec: &EtcdRestoreSpec, source: &ResolvedSource) -> Result<Located, Note> {
        if let Some(name) = &spec.decryption_secret {
            let secret = SecretData::read(&self.client, &self.namespace, name, "spec.decryptionSecret").await?;
            Keys::read(&secret.into_data()).map_err(|error| {
                Note::new(error.reason(), format!("spec.decryptionSecret: Secret {name:?}: {error}"))
            })?;
        }
        let store = self.store.clone().at(&source.path);
        let etag = self.open(&store).await?.probe().await.map_err(|error| self.blame(&error))?;
        Ok(Located { store, etag })
    }

    async fn open(&self, store: &Store) -> Result<Archive, Note> {
        open_in(&self.client, &self.namespace, store, self.ambient).await.map_err(|it| self.within_backup(it.into()))
    }

    fn blame(&self, error: &archive::Error) -> Note {
        self.within_backup(blame(&self.store, error).into())
    }

    /// The fields that a message names are the EtcdBackup's, if the store is.
    fn within_backup(&self, note: Note) -> Note {
        match &self.backup {
            Some(backup) => Note { message: format!("EtcdBackup {:?}: {}", backup.name_any(), note.message), ..note },
            None => note,
        }
    }
}

fn log_point(Moment { revision, time }: Moment) -> LogPoint {
    LogPoint { revision, time }
}

async fn read_backup(client: &Client, namespace: &str, name: &str) -> Result<EtcdBackup, Note> {
    let note =
        |reason, problem: String| Note::new(reason, format!("spec.etcdBackup.name: EtcdBackup {name:?} {problem}"));
    match Api::<DeserializeGuard<EtcdBackup>>::namespaced(client.clone(), namespace).get(name).await {
        Ok(guard) => guard.0.map_err(|invalid| note("BackupInvalid", format!("cannot be read: {}", invalid.error))),
        Err(kube::Error::Api(status)) if status.is_not_found() => {
            Err(note("BackupNotFound", "does not exist in this namespace".to_owned()))
        }
        Err(error) => Err(note("BackupInvalid", format!("cannot be read: {error}"))),
    }
}
