//! The keys of a schedule's objects.
//!
//! ```text
//! <key>_v<revision>_<YYYY-MM-DD-HH:MM:SS>[.stale][.zst][.age]    a snapshot
//! <key>.manifests/<namespace>/<name>/<slot>.json                 its manifest, which ties it to a schedule
//! <key>.log/<namespace>/<name>/<chain>/                          its change log
//! <key>.kits/<namespace>/<name>/<slot>-<written>[-<CAs>].kit     a recovery kit
//! ```

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use crate::{Moment, Origin};

const NAME_TIME: &str = "%Y-%m-%d-%H:%M:%S";
const SLOT_TIME: &str = "%Y%m%dT%H%M%SZ";
const SUFFIXES: [&str; 3] = [".stale", ".zst", ".age"];

/// Appended to the key of a one-shot snapshot to name its manifest.
pub(crate) const ONE_SHOT_MANIFEST: &str = ".manifest.json";
/// The same for its recovery kit.
pub(crate) const ONE_SHOT_KIT: &str = ".kit";

pub(crate) fn snapshot(key: &str, origin: &Origin) -> String {
    let flags = [origin.possibly_stale, origin.format.compressed, origin.format.encrypted];
    let suffix: String =
        SUFFIXES.into_iter().zip(flags).filter_map(|(suffix, is_set)| is_set.then_some(suffix)).collect();
    format!("{key}_v{}_{}{suffix}", origin.revision, origin.started_at.strftime(NAME_TIME))
}

/// How the key of each of a schedule's snapshots starts.
pub(crate) fn snapshots(key: &str) -> String {
    format!("{key}_v")
}

/// Whether `object`, a snapshot of the schedule at `key`, was taken without quorum.
pub(crate) fn is_stale(key: &str, object: &str) -> bool {
    object.strip_prefix(key).is_some_and(|rest| rest.contains(SUFFIXES[0]))
}

/// Whether `object`, a snapshot of a schedule, is named as an encrypted one.
pub(crate) fn is_encrypted(object: &str) -> bool {
    object.ends_with(SUFFIXES[2])
}

/// Where a one-shot keeps the object that it found at its key.
pub(crate) fn replaced(key: &str, written: Timestamp) -> String {
    format!("{key}_replaced_{}", written.strftime(NAME_TIME))
}

/// The schedule's key, and the revision and time, if `object` is named like a snapshot.
pub(crate) fn parse_snapshot(object: &str) -> Option<(&str, Moment)> {
    let bare = SUFFIXES.iter().rev().fold(object, |name, suffix| name.strip_suffix(suffix).unwrap_or(name));
    let (rest, time) = bare.rsplit_once('_')?;
    let (key, revision) = rest.rsplit_once("_v")?;
    let time = parse_time(NAME_TIME, time)?;
    Some((key, Moment { revision: revision.parse().ok().filter(|&revision| revision >= 0)?, time }))
}

fn parse_time(format: &str, text: &str) -> Option<Timestamp> {
    TimeZone::UTC.to_timestamp(DateTime::strptime(format, text).ok()?).ok()
}

/// Holds a folder `<namespace>/<name>` for each schedule with this key.
pub(crate) fn manifests(key: &str) -> String {
    format!("{key}.manifests")
}

pub(crate) fn manifests_of(key: &str, owner: &str) -> String {
    format!("{}/{owner}", manifests(key))
}

pub(crate) fn manifest(key: &str, owner: &str, slot: Timestamp) -> String {
    format!("{}/{}.json", manifests_of(key, owner), slot.strftime(SLOT_TIME))
}

/// The owner and the slot, if `object` is named like a manifest of a schedule at `key`.
pub(crate) fn parse_manifest<'a>(key: &str, object: &'a str) -> Option<(&'a str, Timestamp)> {
    let (owner, name) = object.strip_prefix(&manifests(key))?.strip_prefix('/')?.rsplit_once('/')?;
    let slot = parse_time(SLOT_TIME, name.strip_suffix(".json")?)?;
    (manifest(key, owner, slot) == object).then_some((owner, slot))
}

/// Beside the manifest, so that keys which are limited to a schedule's folders can read it.
pub(crate) fn pin(key: &str, owner: &str, slot: Timestamp) -> String {
    format!("{}/{}.pin", manifests_of(key, owner), slot.strftime(SLOT_TIME))
}

pub(crate) fn log(key: &str, owner: &str) -> String {
    format!("{key}.log/{owner}")
}

pub(crate) fn chain(key: &str, owner: &str, name: &str) -> String {
    format!("{}/{name}", log(key, owner))
}

pub(crate) fn kits(key: &str, owner: &str) -> String {
    format!("{key}.kits/{owner}")
}

pub(crate) fn kit(key: &str, owner: &str, slot: Timestamp, written: Timestamp, authority: &str) -> String {
    let (slot, written) = (slot.strftime(SLOT_TIME), written.strftime(SLOT_TIME));
    format!("{}/{}.kit", kits(key, owner), format!("{slot}-{written}-{authority}").trim_end_matches('-'))
}

/// The slot, the time of writing and the CAs, if `object` is named like a schedule's kit.
pub(crate) fn parse_kit(object: &str) -> Option<(Timestamp, Timestamp, String)> {
    let mut words = object.rsplit('/').next()?.strip_suffix(".kit")?.splitn(3, '-');
    let mut time = || parse_time(SLOT_TIME, words.next()?);
    Some((time()?, time()?, words.next().unwrap_or_default().to_owned()))
}

/// The path of the schedule, if `snapshot` is named like one of a schedule's.
pub fn schedule_path(snapshot: &str) -> Option<&str> {
    Some(parse_snapshot(snapshot)?.0)
}

/// When it was taken, if `snapshot` is named like one of a schedule's.
pub fn snapshot_time(snapshot: &str) -> Option<Timestamp> {
    Some(parse_snapshot(snapshot)?.1.time)
}

/// A name for a new chain of the change log. Names sort by when their chains began.
pub fn chain_name(began: Timestamp, unique: u32) -> String {
    format!("{}-{unique:08x}", began.strftime(SLOT_TIME))
}
