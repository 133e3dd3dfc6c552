//! Keeps downloaded snapshots for the next commands, as the store holds them: what is encrypted there stays so.

use std::{
    fs::{self, DirBuilder, File},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use ring::digest::{SHA256, digest};
use tempfile::NamedTempFile;

use super::credentials::Environment;

const LIFETIME: Duration = Duration::from_hours(1);

pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    /// Also removes what has not been used lately. `None` if the user has no home.
    pub fn open() -> Option<Self> {
        let environment = Environment::of_process();
        let usual = environment.in_home(".cache");
        let folder = environment.first(&["XDG_CACHE_HOME"]).map(PathBuf::from).or(usual)?.join("kubectl-quorate");
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            let age = entry.metadata().ok().and_then(|metadata| metadata.modified().ok()?.elapsed().ok());
            if age.is_some_and(|age| age > LIFETIME) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Some(Self { folder })
    }

    /// Where the object with this address and ETag is, or would be.
    pub fn path(&self, address: &str, etag: &str) -> PathBuf {
        self.folder.join(hex::encode(digest(&SHA256, format!("{address}\n{etag}").as_bytes())))
    }

    pub fn take(path: &Path) -> Option<File> {
        let file = File::open(path).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Some(file)
    }

    /// A file to download into. `None` if the home cannot be written to.
    pub fn partial(&self) -> Option<NamedTempFile> {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.folder).ok()?;
        NamedTempFile::new_in(&self.folder).ok()
    }
}
