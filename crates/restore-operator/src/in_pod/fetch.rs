//! Downloads a snapshot, and refuses one that the target could not hold or read.

use std::{fs::File, path::Path};

use quorate_archive::{
    self as archive,
    spec::{self, blame},
};
use quorate_core::{
    api::EtcdVersion,
    reason::{Finding, Reason},
};
use quorate_history::{self as history, Snapshot};
use tokio::io::BufWriter;
use tokio_util::io::InspectWriter;

use super::{mounts::open_archive, progress::Progress};
use crate::donor::{Capacity, Fetched, Object, mount};

pub(super) async fn fetch(
    object: &Object,
    capacity: Capacity,
    version: &EtcdVersion,
    sha256: Option<&str>,
    progress: &Progress,
) -> Result<Fetched, Finding> {
    let ((archive, keys), path) = (open_archive(object)?, mount::snapshot());
    let download = async {
        let file = tokio::fs::File::create(&path).await.map_err(archive::Error::Write)?;
        let counted = InspectWriter::new(file, |written| progress.add_bytes(written.len() as u64));
        archive.download(BufWriter::with_capacity(1 << 20, counted), &keys, Some(capacity.bytes)).await
    };
    let verified = download.await.map_err(|error| match spec::reason(&error) {
        Reason::TooLarge => capacity.too_large(None),
        reason @ Reason::DecryptionFailed => reason.because(format!("spec.decryptionSecret: {error}")),
        _ => blame(&object.store, &error),
    })?;
    if sha256.is_some_and(|expected| expected != verified.sha256) {
        let message = format!("object {:?} was replaced after the cluster took it", object.store.path());
        return Err(Reason::ObjectChanged.because(message));
    }
    check_version(path.as_ref(), version)?;
    Ok(Fetched { size: verified.size.try_into().unwrap_or(i64::MAX), sha256: verified.sha256 })
}

/// The restore tools check no version, and etcd 3.4 would serve a newer database without any error.
pub(super) fn check_version(snapshot: &Path, reader: &EtcdVersion) -> Result<(), Finding> {
    let recorded =
        File::open(snapshot).map_err(history::Error::Read).and_then(|file| Snapshot::open(file)?.cluster_version());
    let recorded = recorded
        .map_err(|error| Reason::ObjectDamaged.because(format!("the snapshot has a good checksum, but {error}")))?;
    let minor = |version: &EtcdVersion| version.release().map(|release| (release.major, release.minor));
    match (recorded.and_then(|text| minor(&text.as_str().into())), minor(reader)) {
        (Some(written @ (major, minor)), Some(read)) if written > read => {
            let message = format!(
                "the snapshot is from etcd {major}.{minor}, which etcd {reader} cannot read. \
                 Raise the EtcdCluster's spec.version, or a drill's spec.donor.version"
            );
            Err(Reason::VersionTooNew.because(message))
        }
        _ => Ok(()),
    }
}
