//! Copies a stopped member's data directory, so that its own volume is never changed.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use quorate_core::reason::{Finding, Reason};

use super::wal;

const CHUNK: u64 = 16 << 20;

/// Returns the bytes that were copied, and tells `progress` of each further piece.
pub(super) fn copy(from: &Path, to: &Path, progress: &dyn Fn(u64)) -> Result<u64, Finding> {
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            Reason::WriteFailed.because(format!("the donor has no room for the member's data: {error}"))
        }
        _ => Reason::SurvivorUnreadable.because(format!("spec.fromMember: cannot use the member's data: {error}")),
    };
    let mut size = 0;
    for directory in ["member/snap", "member/wal"] {
        size += copy_files(&from.join(directory), &to.join(directory), progress)
            .map_err(|error| failed(io::Error::new(error.kind(), format!("{directory}: {error}"))))?;
    }
    wal::commit_all(&to.join("member/wal")).map_err(failed)?;
    Ok(size)
}

fn copy_files(from: &Path, to: &Path, progress: &dyn Fn(u64)) -> io::Result<u64> {
    fs::create_dir_all(to)?;
    let mut size = 0;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if !entry.path().is_file() {
            continue;
        }
        let (source, mut target) = (File::open(entry.path())?, File::create(to.join(entry.file_name()))?);
        while let copied @ 1.. = io::copy(&mut (&source).take(CHUNK), &mut target)? {
            size += copied;
            progress(copied);
        }
    }
    Ok(size)
}
