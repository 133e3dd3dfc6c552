//! Downloads a snapshot, and refuses one that the target could not hold or read.

use std::{fs::File, path::Path};

use quorate_archive::{self as archive, spec::blame};
use semver::Version;
use tokio::io::BufWriter;
use tokio_util::io::InspectWriter;

use super::{Fetched, Object, bolt, mount, progress::Progress};
use crate::{capacity::Capacity, note::Note};

pub(super) async fn fetch(
    object: &Object,
    capacity: Capacity,
    version: &str,
    sha256: Option<&str>,
    progress: &Progress,
) -> Result<Fetched, Note> {
    let ((archive, keys), path) = (object.open()?, mount::snapshot());
    let download = async {
        let file = tokio::fs::File::create(&path).await.map_err(archive::Error::Write)?;
        let counted = InspectWriter::new(file, |written| progress.add_bytes(written.len() as u64));
        archive.download(BufWriter::with_capacity(1 << 20, counted), &keys, Some(capacity.bytes)).await
    };
    let verified = download.await.map_err(|error| match error.reason() {
        "TooLarge" => capacity.refusal(None),
        "DecryptionFailed" => Note::new(error.reason(), format!("spec.decryptionSecret: {error}")),
        _ => blame(&object.store, &error).into(),
    })?;
    if sha256.is_some_and(|expected| expected != verified.sha256) {
        let message = format!("object {:?} was replaced after the cluster took it", object.store.path());
        return Err(Note::new("ObjectChanged", message));
    }
    check_version(path.as_ref(), version)?;
    Ok(Fetched { size: verified.size.try_into().unwrap_or(i64::MAX), sha256: verified.sha256 })
}

/// The restore tools check no version, and etcd 3.4 would serve a newer database without a word.
pub(super) fn check_version(snapshot: &Path, reader: &str) -> Result<(), Note> {
    let recorded = File::open(snapshot).and_then(|file| bolt::read(&file, b"cluster", b"clusterVersion"));
    let recorded = recorded.map_err(|error| {
        Note::new("ObjectDamaged", format!("the snapshot has a good checksum, but no database: {error}"))
    })?;
    let minor = |text: &str| Version::parse(text).ok().map(|it| (it.major, it.minor));
    match (recorded.and_then(|it| minor(&String::from_utf8_lossy(&it))), minor(reader)) {
        (Some(written @ (major, minor)), Some(read)) if written > read => {
            let message = format!(
                "the snapshot is from etcd {major}.{minor}, which etcd {reader} cannot read. \
                 Raise the EtcdCluster's spec.version, or a drill's spec.donor.version"
            );
            Err(Note::new("VersionTooNew", message))
        }
        _ => Ok(()),
    }
}
