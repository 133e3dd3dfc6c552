//! Reads the Secrets that are mounted in the pod.

use std::{fs, io};

use etcd_client::Client;
use quorate_archive::{
    Archive, Keys, SecretData,
    spec::{self, Access},
};
use quorate_core::{
    etcd::ClientTls,
    quorum::{self, Login, WithoutQuorum},
    reason::{Finding, Reason},
    seed::volume,
};

use crate::job::{Backup, KeysJob, secret};

pub(super) fn open_store(backup: &Backup) -> Result<(Archive, Keys), Finding> {
    let access = Access { secret: read_secret(secret::STORE)?, ca: read_secret(secret::CA)?, ambient: backup.ambient };
    let keys = read_secret(secret::KEYS)?.as_ref().map(Keys::read).transpose();
    let keys = keys.map_err(|error| spec::reason(&error).because(format!("spec.decryptionSecret: {error}")))?;
    Ok((spec::open(&backup.store, &access)?, keys.unwrap_or_default()))
}

/// The one that the cluster operator has recorded for this member.
pub(super) fn root_password(member: &str) -> Result<Option<Vec<u8>>, Finding> {
    let Some(mut files) = read_secret(volume::ROOT)? else { return Ok(None) };
    match volume::ROOT_FILES.map(|name| files.remove(name)) {
        [Some(password), Some(recorded_for)] if recorded_for == member.as_bytes() => Ok(Some(password)),
        _ => Err(Reason::DonorFailed.because("the kubelet mounted an outdated record of root's password")),
    }
}

pub(super) async fn connect(job: &KeysJob) -> Result<Client, Finding> {
    let read = |name| {
        Ok::<_, Finding>(
            read_secret(name)?.map(|data| quorate_core::secret::SecretData::new("the pod's volume", name, data)),
        )
    };
    let tls = read(secret::CLIENT_TLS)?.as_ref().map(ClientTls::from_secret).transpose()?;
    let password = read(secret::AUTH)?.map(|secret| secret.password()).transpose()?;
    let login = password.map(|password| Login { user: "root".to_owned(), password });
    let selection = quorum::select(&job.endpoints, tls.as_ref(), login.as_ref(), WithoutQuorum::Refuse).await;
    match selection.map_err(|error| Reason::EtcdUnavailable.because(error))?.members.into_iter().next() {
        Some(member) if member.cluster_id == job.cluster_id => Ok(member.client),
        _ => Err(Reason::Superseded.because("the cluster's data has been replaced since the request")),
    }
}

/// `None` if the pod has no such volume. The kubelet mounts each key as a link to a file, beside its own directories.
fn read_secret(name: &str) -> Result<Option<SecretData>, Finding> {
    let read = || {
        let entries = match fs::read_dir(volume::path(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            entries => entries?,
        };
        let mut secret = SecretData::new();
        for entry in entries {
            let entry = entry?;
            if entry.path().is_file() {
                secret.insert(entry.file_name().to_string_lossy().into_owned(), fs::read(entry.path())?);
            }
        }
        Ok(Some(secret))
    };
    read().map_err(|error: io::Error| Reason::SecretUnreadable.because(format!("the pod's volume {name}: {error}")))
}
