//! Turns a stopped member's files into a database. Its own volume is never changed.
//!
//! The last writes may be only in its write-ahead log, so stock etcd applies that to a copy.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use quorate_core::{
    reason::{Finding, Reason},
    seed::{Outcome, volume},
};
use tokio::time::sleep;

use super::{fetch::Fetched, progress::Report, prove::await_metric, wal};

/// The index of the log's last entry, in the scratch volume.
const LAST_INDEX: &str = "last-index";
/// Both meta pages are within this many bytes, and each commit changes one.
const HEAD: u64 = 128 << 10;
/// Three times the interval at which etcd commits its database.
const COMMIT_TIME: Duration = Duration::from_millis(300);
const TRIES: u32 = 20;

pub(super) fn copy(from: &Path, scratch: &Path, report: &Report) -> Result<Outcome, Finding> {
    let to = scratch.join(volume::SURVIVOR_COPY);
    let copy = || {
        if to.exists() {
            fs::remove_dir_all(&to)?;
        }
        for directory in ["", "member", "member/snap", "member/wal"] {
            copy_files(&from.join(directory), &to.join(directory), report)
                .map_err(|error| io::Error::new(error.kind(), format!("data/{directory}: {error}")))?;
        }
        fs::write(scratch.join(LAST_INDEX), wal::commit_all(&to.join("member/wal"))?.to_string())?;
        fs::write(scratch.join(volume::NO_DNS), "nameserver 127.0.0.1\n")
    };
    copy().map(|()| Outcome::Copied).map_err(failed)
}

/// Anyone in the pod may change the copy, because this may have to run as the survivor's user.
fn copy_files(from: &Path, to: &Path, report: &Report) -> io::Result<()> {
    fs::create_dir(to)?;
    fs::set_permissions(to, Permissions::from_mode(0o777))?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.path().is_file() {
            let size = fs::copy(entry.path(), to.join(entry.file_name()))?;
            fs::set_permissions(to.join(entry.file_name()), Permissions::from_mode(0o666))?;
            report.send_modify(|now| now.bytes = now.bytes.saturating_add_unsigned(size));
        }
    }
    Ok(())
}

/// `backed_up` is a revision that an EtcdBackup holds, with its name.
pub(super) async fn read(
    scratch: &Path,
    [.., metrics]: [u16; 3],
    backed_up: Option<&(i64, String)>,
) -> Result<Fetched, Finding> {
    let last = fs::read_to_string(scratch.join(LAST_INDEX)).map_err(failed)?.parse().unwrap_or(i64::MAX);
    await_metric(metrics, "etcd_server_proposals_applied_total", last).await?;
    let revision = await_metric(metrics, "etcd_debugging_mvcc_current_revision", 0).await?;
    if let Some((stored, name)) = backed_up.filter(|(stored, _)| *stored > revision) {
        return Err(Reason::MemberBehindBackup.because(format!(
            "spec.fromMember: the member has revision {revision}, and EtcdBackup {name:?} holds revision {stored}. \
             Replace fromMember with that etcdBackup, or set spec.acceptOlderMember to lose the difference"
        )));
    }
    for _ in 0..TRIES {
        sleep(COMMIT_TIME).await;
        let database = scratch.join(volume::SURVIVOR_COPY).join("member/snap/db");
        let Some(file) = copy_unchanged(&database, scratch).map_err(failed)? else { continue };
        if await_metric(metrics, "etcd_debugging_server_lease_expired_total", 0).await? > 0 {
            return Err(Reason::LeasesExpired.because("leases ran out in the copy of the member's data"));
        }
        let fetched = Fetched::check(file, "the member's database".to_owned())?;
        if fetched.snapshot.revision() == revision {
            return Ok(fetched);
        }
    }
    Err(Reason::DonorSilent.because("etcd does not finish writing the copy of the member's data"))
}

/// `None` if etcd committed meanwhile.
fn copy_unchanged(database: &Path, scratch: &Path) -> io::Result<Option<File>> {
    let head = || io::BufReader::new(File::open(database)?.take(HEAD)).bytes().collect::<io::Result<Vec<_>>>();
    let (before, mut copy) = (head()?, tempfile::tempfile_in(scratch)?);
    io::copy(&mut File::open(database)?, &mut copy)?;
    Ok((head()? == before).then_some(copy))
}

fn failed(error: io::Error) -> Finding {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            Reason::WriteFailed.because(format!("the seed has no room for the member's data: {error}"))
        }
        _ => Reason::SurvivorUnreadable.because(format!("spec.fromMember: cannot use the member's data: {error}")),
    }
}
