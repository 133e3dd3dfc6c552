//! Writes the database that a cluster starts from, and refuses data that the cluster could not hold or read.

use std::{
    fs::{self, File},
    path::Path,
};

use quorate_archive::UNKNOWN_TTL;
use quorate_core::{
    api::{EtcdVersion, Leases, REVISION_BUMP, StagedSnapshot},
    reason::{Finding, Reason},
    seed::{Request, volume},
};
use quorate_history::{self as history, Glob, Restore, State};

use super::{
    fetch::{Fetched, explain},
    globs::Globs,
    progress::Report,
};
use crate::capacity::Capacity;

/// What the prover expects, in the scratch volume.
pub(super) const EXPECTED: &str = "expected.json";
/// etcd's default.
const BCRYPT_COST: u32 = 10;

pub(super) struct Wanted<'a> {
    pub request: &'a Request,
    pub leases: Leases,
    pub capacity: Option<Capacity>,
    pub globs: Globs,
    pub drops_users: bool,
    pub expected: &'a [String],
}

pub(super) async fn stage(
    mut fetched: Fetched,
    wanted: Wanted<'_>,
    password: Option<&[u8]>,
    scratch: &Path,
    report: &Report,
) -> Result<StagedSnapshot, Finding> {
    let (request, name) = (wanted.request, fetched.name.clone());
    let fail = |error| explain(&name, &error);
    let unwritable = |error| fail(history::Error::Write(error));
    let written = fetched.snapshot.cluster_version().map_err(fail)?.map(|text| EtcdVersion::from(text.as_str()));
    check_version(written.as_ref(), &request.version)?;
    // A drill has no clients, and so needs no password.
    let stored_hash = fetched.snapshot.root_password_hash().map_err(fail)?.filter(|_| !request.member.is_empty());
    if stored_hash.is_some() && password.is_none() {
        let message = "the backup has etcd authentication on. Set the EtcdCluster's spec.auth";
        return Err(Reason::AuthEnabled.because(message));
    }
    let (size, sha256) = (fetched.size.try_into().unwrap_or(i64::MAX), fetched.sha256.clone());
    let mut staged =
        StagedSnapshot { size, sha256, revision: fetched.snapshot.revision(), ..StagedSnapshot::default() };
    // Without a volume the kubelet restarts this container, which then finds its own file.
    let file = File::options().read(true).write(true).create(true).truncate(true).open(scratch.join(volume::DATABASE));
    let file = file.map_err(unwritable)?;
    let must_be_read =
        fetched.log.is_some() || !wanted.globs.is_all() || wanted.drops_users || !wanted.expected.is_empty();
    if written.is_some_and(|version| !version.has_known_storage()) && !must_be_read {
        let ends_leases = wanted.leases == Leases::End && !request.member.is_empty();
        let is_same =
            |(hash, password): (Vec<u8>, _)| bcrypt::verify(password, &String::from_utf8_lossy(&hash)).unwrap_or(false);
        if (ends_leases && fetched.snapshot.has_leases().map_err(fail)?)
            || !stored_hash.zip(password).is_none_or(is_same)
        {
            let problem = "is from an etcd whose storage this release cannot change";
            let remedy = "set spec.leases to Keep, and give root the password that it had";
            return Err(Reason::VersionTooNew.because(format!("{name} {problem}: {remedy}")));
        }
        fetched.snapshot.copy_to(&file).map_err(fail)?;
    } else {
        let mut state = fetched.replay(wanted.globs, scratch, report).await?;
        (staged.revision, staged.unknown_ttls) = (state.revision(), state.unknown_leases().map_err(fail)?.len() as i64);
        staged.starts_at = request.revision.max(staged.revision.saturating_add(REVISION_BUMP));
        staged.unmatched = unmatched(wanted.expected, &state)?;
        let is_ours_to_bump = request.version.has_known_storage();
        let restore = Restore {
            revision: if is_ours_to_bump { staged.starts_at } else { staged.revision },
            ends_leases: wanted.leases == Leases::End,
            least_ttl: request.least_ttl,
            unknown_ttl: UNKNOWN_TTL,
            root_password_hash: stored_hash.and(password).map(hash).transpose()?,
            drops_users: wanted.drops_users,
        };
        let restored = state.write_restored(&file, &restore).map_err(fail)?;
        (staged.keys, staged.digest) = (Some(restored.keys as i64), is_ours_to_bump.then_some(restored.digest.into()));
    }
    // There the stock tool moves the revision on, by this much.
    if !request.version.has_known_storage() {
        staged.starts_at = staged.revision.saturating_add(request.revision);
    }
    let size = file.metadata().map_err(unwritable)?.len().try_into().unwrap_or(i64::MAX);
    if let Some(capacity) = wanted.capacity.filter(|capacity| !capacity.holds(size)) {
        return Err(capacity.too_large(Some(size)));
    }
    fs::write(scratch.join(EXPECTED), serde_json::json!(staged).to_string()).map_err(unwritable)?;
    Ok(staged)
}

/// The positions of the globs that match no key.
fn unmatched(globs: &[String], state: &State) -> Result<Vec<i64>, Finding> {
    let mut positions = Vec::new();
    for (position, typed) in (0..).zip(globs) {
        let glob = Glob::parse(typed)
            .map_err(|error| Reason::InvalidSpec.because(format!("spec.drill.expect.keys: {error}")))?;
        positions.extend((!state.keys().any(|(key, _)| glob.matches(key))).then_some(position));
    }
    Ok(positions)
}

fn hash(password: &[u8]) -> Result<String, Finding> {
    let mut salt = [0; 16];
    let is_random = ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut salt).is_ok();
    let hashed = bcrypt::hash_with_salt(password, BCRYPT_COST, salt).ok().filter(|_| is_random);
    let hashed = hashed.ok_or_else(|| Reason::SecretInvalid.because("root's password cannot be hashed"))?;
    Ok(hashed.format_for_version(bcrypt::Version::TwoA))
}

/// The restore tools check no version, and etcd 3.4 would serve a newer database without any error.
fn check_version(written: Option<&EtcdVersion>, reader: &EtcdVersion) -> Result<(), Finding> {
    let minor = |version: &EtcdVersion| version.release().map(|release| (release.major, release.minor));
    match (written.and_then(minor), minor(reader)) {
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

#[cfg(test)]
mod tests {
    use std::io::Write;

    use quorate_history::testing::{put, snapshot};

    use super::*;

    async fn staged(written: &str, reader: &str) -> Result<StagedSnapshot, Reason> {
        expecting(written, reader, &[]).await
    }

    #[tokio::test]
    async fn the_expected_globs_that_match_no_key_are_reported() {
        let globs = ["k", "other", "*", "k/*"].map(String::from);
        assert_eq!(expecting("3.5.0", "3.5.0", &globs).await.unwrap().unmatched, [1, 3]);
    }

    async fn expecting(written: &str, reader: &str, expected: &[String]) -> Result<StagedSnapshot, Reason> {
        let (scratch, mut file) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
        file.write_all(&snapshot("m", written, &[vec![put("k", "v")]]).unwrap()).unwrap();
        let request = Request { version: reader.into(), revision: 5 * REVISION_BUMP, member: "m".into(), least_ttl: 0 };
        let wanted = Wanted {
            request: &request,
            leases: Leases::End,
            capacity: None,
            globs: Globs::default(),
            drops_users: false,
            expected,
        };
        let fetched = Fetched::check(file, "it".into()).unwrap();
        stage(fetched, wanted, None, scratch.path(), &Report::default()).await.map_err(|finding| finding.reason)
    }

    #[tokio::test]
    async fn a_snapshot_needs_its_own_minor_version_or_a_later_one_and_an_unknown_one_is_restored_unread() {
        assert_eq!(staged("3.6.0", "3.5.99").await, Err(Reason::VersionTooNew));
        let known = staged("3.5.0", "3.6.0").await.unwrap();
        assert_eq!((known.starts_at, known.keys), (5 * REVISION_BUMP, Some(1)));
        let unknown = staged("3.8.0", "3.8.1").await.unwrap();
        assert_eq!((unknown.starts_at, unknown.keys), (5 * REVISION_BUMP + 2, None));
    }
}
