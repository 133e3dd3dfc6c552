//! Reads the Secrets that are mounted in the pod.

use std::{fs, io};

use quorate_archive::{
    Archive, Keys, SecretData,
    spec::{self, Access},
};
use quorate_core::reason::{Finding, Reason};

use crate::donor::{Object, mount};

pub(super) fn open_archive(object: &Object) -> Result<(Archive, Keys), Finding> {
    let access = Access { secret: read_secret(mount::STORE)?, ca: read_secret(mount::CA)?, ambient: object.ambient };
    let keys = read_secret(mount::KEYS)?.as_ref().map(Keys::read).transpose();
    let keys = keys.map_err(|error| spec::reason(&error).because(format!("spec.decryptionSecret: {error}")))?;
    Ok((spec::open(&object.store, &access)?, keys.unwrap_or_default()))
}

/// `None` if the pod has no such volume. The kubelet mounts each key as a link to a file, beside its own directories.
pub(super) fn read_secret(volume: &str) -> Result<Option<SecretData>, Finding> {
    let read = || {
        let entries = match fs::read_dir(mount::path(volume)) {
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
    read().map_err(|error: io::Error| Reason::SecretUnreadable.because(format!("the donor's volume {volume}: {error}")))
}
