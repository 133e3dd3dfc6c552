//! Moves snapshots, segments and kits to other keys.
//!
//! Each object keeps its name and is replaced in one write, so a reader finds the old one or the new one. What records
//! the recipients is written last, so a run that is cut off is finished by the next. Each write is on the condition
//! that the object is unchanged, so that it neither brings back what was deleted, nor undoes a newer backup. A
//! multipart upload takes no condition, so there the object is checked just before the upload completes.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use serde::Serialize;
use tokio_util::io::ReaderStream;

use super::STAGED;
use crate::{
    Chain, Encoding, Error, Keys, Kit, Listed, Manifest, Prefix, Segment,
    decode::{AGE_MAGIC, decoded, reencrypted},
    download::download,
    fetch::read_whole,
    log::Stored,
    names::{self, ONE_SHOT_KIT, ONE_SHOT_MANIFEST},
    store::Store,
    upload::{Uploaded, copy_if, upload},
};

/// A merge may copy old segments into a new object behind a pass.
const MOST_PASSES: usize = 4;
/// As many as an EtcdCluster takes. No header or manifest names them, so they may be more than a backup's.
const MOST_RECOVERY_RECIPIENTS: usize = 20;
const CONCURRENT_OBJECTS: usize = 4;
const BUFFER: usize = 1 << 20;

/// The keys that open the objects, and those that are to.
pub struct Rotation {
    pub(super) keys: Keys,
    encoding: Encoding,
    /// For the Secrets within kits, which have recipients of their own.
    recovery: Option<Encoding>,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reencrypted {
    pub snapshots: usize,
    pub log_objects: usize,
    pub kits: usize,
    /// The snapshots that are left as they are, because they are not encrypted.
    pub unencrypted: usize,
    /// Why an object may still need an old key.
    pub problems: Vec<String>,
}

impl Rotation {
    /// Fails unless `keys` open what is written for `recipients`, since no copy could be verified otherwise.
    pub fn new(keys: Keys, recipients: &[String]) -> Result<Self, Error> {
        let encoding = Encoding::new(false, recipients)?;
        let sample = encoding.encode_whole(Bytes::new())?;
        if recipients.is_empty() || decoded("", &sample[..], &keys).is_err() {
            let problem = " include no key whose private key was given, so no copy could be verified".to_owned();
            return Err(Error::Recipients { problem });
        }
        Ok(Self { keys, encoding, recovery: None })
    }

    /// Also moves the Secrets within kits, where the private keys open them.
    pub fn with_recovery(self, recipients: &[String]) -> Result<Self, Error> {
        let encoding = Encoding::with_at_most(MOST_RECOVERY_RECIPIENTS, false, recipients)?;
        let recovery = (!recipients.is_empty()).then_some(encoding);
        Ok(Self { recovery, ..self })
    }

    pub fn key_ids(&self) -> &[String] {
        &self.encoding.key_ids
    }
}

impl Reencrypted {
    /// Returns how many objects were moved. Only trouble with the store as a whole ends the run.
    fn note(&mut self, outcome: Result<bool, Error>) -> Result<usize, Error> {
        match outcome {
            Ok(was_moved) => return Ok(was_moved.into()),
            // Retention or a merge has deleted it.
            Err(Error::MissingObject { .. }) => {}
            Err(error @ (Error::Store { .. } | Error::Denied { action: "write", .. })) => return Err(error),
            Err(error) => self.problems.push(error.to_string()),
        }
        Ok(0)
    }
}

impl Prefix {
    /// Moves these snapshots, their kits and their schedules' change logs. `report` is told what has been done so far.
    pub async fn reencrypt(
        &self,
        snapshots: &[Listed],
        rotation: &Rotation,
        report: impl Fn(&Reencrypted),
    ) -> Result<Reencrypted, Error> {
        let (store, mut done) = (&self.store, Reencrypted::default());
        for key in self.kit_keys(snapshots).await? {
            done.kits += done.note(move_kit(store, &key, rotation).await)?;
            report(&done);
        }
        for listed in snapshots.iter().filter(|listed| !listed.missing) {
            match &listed.manifest {
                Some(manifest) if !manifest.origin.format.encrypted => done.unencrypted += 1,
                Some(manifest) if manifest.origin.recipients == rotation.key_ids() => {}
                Some(manifest) => done.snapshots += done.note(self.move_snapshot(listed, manifest, rotation).await)?,
                None if self.may_be_encrypted(listed).await? => {
                    done.problems.push(format!(
                        "{:?} was not moved, as it has no manifest. It may need the old key, or be under way",
                        listed.path
                    ));
                }
                None => {}
            }
            report(&done);
        }
        self.delete_abandoned_copies(snapshots, rotation).await?;
        for chain in self.chains(snapshots).await? {
            move_chain(store, &chain, rotation, &mut done, &report).await?;
        }
        done.problems.sort();
        done.problems.dedup();
        Ok(done)
    }

    async fn kit_keys(&self, snapshots: &[Listed]) -> Result<Vec<String>, Error> {
        let mut keys = Vec::new();
        let mut schedules = BTreeSet::new();
        for listed in snapshots.iter().filter(|listed| listed.manifest.is_some()) {
            match self.schedule_of(listed) {
                Some(schedule) => drop(schedules.insert(schedule)),
                None => keys.push(format!("{}{ONE_SHOT_KIT}", self.key_of(listed))),
            }
        }
        for (key, owner) in schedules.into_iter().filter(|(key, _)| key.starts_with(&self.key)) {
            let kits = self.store.objects(&names::kits(key, owner), None);
            keys.extend(kits.map_ok(|object| object.key).try_collect::<Vec<_>>().await?);
        }
        Ok(keys)
    }

    async fn move_snapshot(&self, listed: &Listed, manifest: &Manifest, rotation: &Rotation) -> Result<bool, Error> {
        let (store, key) = (&self.store, self.key_of(listed));
        let manifest_key = match self.schedule_of(listed).zip(manifest.slot) {
            Some(((schedule, owner), slot)) => names::manifest(schedule, owner, slot),
            None => format!("{key}{ONE_SHOT_MANIFEST}"),
        };
        let (original, recorded) = (store.meta(key).await?, store.meta(&manifest_key).await?);
        let encoding = rotation.encoding.compressing(manifest.origin.format.compressed).for_size(original.size);
        let staged = format!("{key}{STAGED}");
        let copy = stage(store, key, &staged, &rotation.keys, &encoding).await?;
        let moved = Manifest::new(key, copy, manifest.slot, manifest.origin.clone().encoded(&encoding));
        let check = async |sha256: String| {
            let is_edited = Manifest::read(store, &manifest_key).await?.is_some_and(|now| now != *manifest);
            if is_edited || sha256 != moved.sha256 { Err(changed(store, key)) } else { Ok(()) }
        };
        let swap = async {
            copy_if(store, &staged, key, moved.size, Some(&original), check).await?;
            download(store, key, tokio::io::sink(), &rotation.keys).await?;
            match store.replace(&manifest_key, moved.to_json()?, &recorded).await {
                // If the copy has brought back a snapshot that retention deleted, only a manifest leads it there again.
                Err(Error::MissingObject { .. }) if store.head(key).await?.is_some() => {
                    store.create(&manifest_key, moved.to_json()?).await.map(drop)
                }
                outcome => outcome.map(drop),
            }
        };
        match swap.await {
            // Retention would never delete the copy of a snapshot that has gone.
            outcome @ (Ok(()) | Err(Error::MissingObject { .. } | Error::Changed { .. })) => {
                store.delete(&staged).await?;
                outcome.map(|()| true)
            }
            Err(Error::Damaged { path, problem }) => {
                Err(Error::Damaged { path, problem: format!("{problem}. A good copy is at {:?}", store.show(&staged)) })
            }
            Err(error) => Err(error),
        }
    }

    /// Deletes the copies that runs have left, unless one may be all that is good of its snapshot.
    async fn delete_abandoned_copies(&self, snapshots: &[Listed], rotation: &Rotation) -> Result<(), Error> {
        for listed in snapshots {
            let Some(path) = listed.path.strip_suffix(STAGED) else { continue };
            let is_moved = |original: &Listed| {
                !original.missing
                    && original
                        .manifest
                        .as_ref()
                        .is_some_and(|manifest| manifest.origin.recipients == rotation.key_ids())
            };
            if snapshots.iter().filter(|original| original.path == path).all(is_moved) {
                self.store.delete(self.key_of(listed)).await?;
            }
        }
        Ok(())
    }
}

/// Writes the snapshot for the new keys to `staged`, and verifies it there.
async fn stage(store: &Store, key: &str, staged: &str, keys: &Keys, encoding: &Encoding) -> Result<Uploaded, Error> {
    let (sink, plain) = tokio::io::duplex(BUFFER);
    let write = upload(store, staged, encoding, ReaderStream::with_capacity(plain, BUFFER));
    // The download is polled first, so that its failure is not reported as a snapshot that is cut short.
    let (original, copy) = tokio::try_join!(biased; download(store, key, sink, keys), write)?;
    if download(store, staged, tokio::io::sink(), keys).await?.sha256 != original.sha256 {
        return Err(changed(store, staged));
    }
    Ok(copy)
}

async fn move_chain(
    store: &Store,
    chain: &Chain,
    rotation: &Rotation,
    done: &mut Reencrypted,
    report: &impl Fn(&Reencrypted),
) -> Result<(), Error> {
    let mut before = 0;
    for _ in 0..MOST_PASSES {
        before = done.log_objects;
        let mut has_missed = false;
        let moves = chain.stored().map(async |stored| move_segments(store, chain, &stored?, rotation).await);
        let mut moves = std::pin::pin!(moves.buffered(CONCURRENT_OBJECTS));
        while let Some(outcome) = moves.next().await {
            // A merge may have put it into an object that this pass has not listed.
            has_missed |= matches!(outcome, Err(Error::MissingObject { .. }));
            done.log_objects += done.note(outcome)?;
            report(done);
        }
        if done.log_objects == before && !has_missed {
            break;
        }
    }
    if done.log_objects > before {
        done.problems
            .push("a change log is still written for other keys. Edit its EtcdBackup's recipients first".to_owned());
    }
    Ok(())
}

async fn move_segments(store: &Store, chain: &Chain, stored: &Stored, rotation: &Rotation) -> Result<bool, Error> {
    if chain.recipients_of(stored).await?.is_some_and(|ids| ids.is_empty() || ids == rotation.key_ids()) {
        return Ok(false);
    }
    let path = store.show(&stored.key);
    replace(store, &stored.key, |object| stored.reencrypt(&path, object, &rotation.keys, &rotation.encoding)).await
}

async fn move_kit(store: &Store, key: &str, rotation: &Rotation) -> Result<bool, Error> {
    let (path, keys) = (store.show(key), &rotation.keys);
    let edit = |object: Bytes| {
        let (mut kit, is_encrypted) = (Kit::from_object(&path, &object, keys)?, object.starts_with(AGE_MAGIC));
        // Secrets that none of these keys opens do not depend on the one that is retired.
        let secrets = kit.secrets.as_deref().filter(|secrets| decoded(&path, *secrets, keys).is_ok());
        match (secrets, &rotation.recovery) {
            (Some(secrets), Some(recovery)) => kit.secrets = Some(reencrypted(&path, secrets, keys, recovery)?),
            (Some(_), None) => {
                let problem = "so are the Secrets in it, for which no recovery recipient was given";
                return Err(Error::Encrypted { path: path.clone(), problem });
            }
            (None, _) if !is_encrypted => return Ok(None),
            (None, _) => {}
        }
        let copy =
            kit.to_object(&if is_encrypted { rotation.encoding.compressing(true) } else { Encoding::default() })?;
        if Kit::from_object(&path, &copy, keys)? == kit { Ok(Some(copy)) } else { Err(changed(store, key)) }
    };
    replace(store, key, edit).await
}

/// Replaces a small object with the verified copy that `edit` makes. If that is read back changed, the original returns.
async fn replace(
    store: &Store,
    key: &str,
    edit: impl FnOnce(Bytes) -> Result<Option<Bytes>, Error>,
) -> Result<bool, Error> {
    let before = store.meta(key).await?;
    let original = Bytes::from(read_whole(store, key, Segment::LIMIT).await?);
    let Some(copy) = edit(original.clone())? else { return Ok(false) };
    let written = store.replace(key, copy.clone(), &before).await?;
    if read_whole(store, key, Segment::LIMIT).await? == copy {
        return Ok(true);
    }
    let now = store.meta(key).await?;
    // With another ETag, it is a later write and not damage.
    if now.e_tag == written {
        store.replace(key, original, &now).await?;
    }
    Err(changed(store, key))
}

fn changed(store: &Store, key: &str) -> Error {
    Error::Changed { path: store.show(key) }
}
