//! What the bucket tells: the point, and the kit or else what the snapshot shows.

use jiff::Timestamp;
use quorate_archive::{Archive, Error, History, Keys, Kit, Manifest, Moment, Point, ResolvedPoint, schedule_path};
use quorate_core::kit::{FORMAT_VERSION, Secrets};

use super::args::Args;
use crate::{
    archive::{
        reader::{Reader, snapshot_error},
        source::{Deleted, Place},
    },
    exit::{Failure, Outcome},
    output::{self, Progress},
};

pub struct Found {
    /// Whether SOURCE is one snapshot, and not a schedule's path.
    pub is_lone: bool,
    pub snapshot: String,
    pub point: Point,
    pub revision: i64,
    /// Unknown for a snapshot that has no manifest and no time in its name.
    pub time: Option<Timestamp>,
    pub users_changed_after: Option<Moment>,
    pub provenance: Option<(Manifest, History)>,
    pub contents: Contents,
}

pub enum Contents {
    Kit(Box<Kit>, Option<Secrets>),
    /// Read from the snapshot itself.
    Bare {
        version: Option<String>,
        has_auth: bool,
        size: u64,
    },
}

pub async fn find(reader: &mut Reader, args: &Args) -> Outcome<Found> {
    let is_lone = reader.is_lone().await?;
    let (wanted, spinner) = (args.to.point().unwrap_or(Point::Latest), Progress::new());
    let resolved = match is_lone {
        true if wanted != Point::Latest => {
            return Err(Failure::usage("SOURCE is one snapshot: to choose a point, name its schedule's path"));
        }
        true => None,
        false => Some(resolve(&mut reader.place, wanted).await?),
    };
    let snapshot = resolved.as_ref().map_or(&reader.place.path, |resolved| &resolved.path).clone();
    let provenance = match schedule_path(&snapshot) {
        Some(path) => reader.place.archive(path)?.provenance(&snapshot).await?,
        None => None,
    };
    let history = provenance.as_ref().map(|(_, history)| history);
    let kit = if args.no_kit { None } else { kit(reader, &snapshot, history, args.no_secrets).await? };
    drop(spinner);
    if is_lone && provenance.as_ref().is_some_and(|(manifest, _)| manifest.origin.chain.is_some()) {
        output::warn("one snapshot leaves out the change log after it. For that, name its schedule's path");
    }
    if resolved.as_ref().is_some_and(|resolved| resolved.possibly_stale) {
        output::warn("this snapshot was taken without quorum, and may lack writes");
    }

    let mut own = provenance.as_ref().map(|(manifest, _)| (manifest.origin.revision, Some(manifest.origin.started_at)));
    let contents = match kit {
        Some(contents) => {
            // A one-shot's kit is written as soon as its snapshot is.
            if let (None, Contents::Kit(kit, _)) = (own, &contents) {
                own = Some((reader.snapshot(&snapshot, true).await?.revision(), Some(kit.written_at)));
            }
            contents
        }
        None => {
            output::say("There is no recovery kit to go by, so the snapshot is read.");
            let (mut read, fail) = (reader.snapshot(&snapshot, provenance.is_some()).await?, snapshot_error(&snapshot));
            own = own.or(Some((read.revision(), quorate_archive::snapshot_time(&snapshot))));
            let size = reader.last_size().unwrap_or(0);
            let has_auth = read.root_password_hash().map_err(&fail)?.is_some();
            Contents::Bare { version: read.cluster_version().map_err(&fail)?, has_auth, size }
        }
    };
    let (mut revision, mut time) = own.unwrap_or_default();
    match &resolved {
        Some(ResolvedPoint { latest: Some((end, _)), .. }) => (revision, time) = (end.revision, Some(end.time)),
        // Only the log tells which revision a time means, and the reverse.
        Some(ResolvedPoint { replay: Some(replay), .. }) => {
            let note = |segment: &quorate_archive::Segment| {
                if let Some(last) = segment.revisions.last() {
                    (revision, time) = (last.number, Some(last.moment().time));
                }
                Ok(true)
            };
            reader.segments((replay, replay.base_at_least), &Progress::new(), note).await?;
        }
        _ => {}
    }
    let users_changed_after = resolved.and_then(|resolved| resolved.users_changed_after);
    Ok(Found { is_lone, snapshot, point: wanted, revision, time, users_changed_after, provenance, contents })
}

/// An intruder may have deleted only the newest objects, so what lies behind delete markers is always considered.
async fn resolve(place: &mut Place, point: Point) -> Outcome<ResolvedPoint> {
    let (archive, history) = (place.archive(&place.path)?, place.history.clone());
    let resolve = async |archive: &Archive| {
        let resolved = archive.resolve_among(None, history.as_deref(), point).await?;
        archive.check_present(&resolved.path).await.map(|()| resolved)
    };
    let visible = resolve(&archive).await;
    let is_settled = match &visible {
        Ok(_) => point != Point::Latest,
        Err(error) => matches!(error, Error::SharedPath { .. } | Error::WentBack { .. } | Error::Store { .. }),
    };
    // The store may keep no versions, and the keys need not be able to read them.
    if !is_settled
        && place.deleted.is_none()
        && let Ok(view) = archive.including_deleted(None)
        && let Ok(hidden) = resolve(&view).await
    {
        let end = |resolved: &ResolvedPoint| resolved.latest.as_ref().map(|(end, _)| (end.revision, end.time));
        let is_later = |visible: &ResolvedPoint| {
            end(visible).zip(end(&hidden)).is_none_or(|(visible, hidden)| visible.0 < hidden.0 && visible.1 <= hidden.1)
        };
        if visible.as_ref().ok().is_none_or(is_later) {
            output::warn("objects of this point have been deleted, and are read from behind their delete markers");
            place.deleted = Some(Deleted { before: None });
            return Ok(hidden);
        }
    }
    Ok(visible?)
}

pub fn or_without_kit(Failure { code, message }: Failure) -> Failure {
    Failure { code, message: format!("{message}. To go on without the kit's specs and Secrets, pass --no-kit") }
}

/// The last kit of the history, whatever the point: clients hold the newest certificates and passwords.
async fn kit(
    reader: &mut Reader,
    snapshot: &str,
    history: Option<&History>,
    no_secrets: bool,
) -> Outcome<Option<Contents>> {
    let mut archive = reader.place.archive(schedule_path(snapshot).unwrap_or(snapshot))?;
    let newest_first = match history.and_then(|history| Some((history.schedule.split_once('/')?, history))) {
        Some(((namespace, name), history)) => {
            let list = async |archive: &Archive| {
                let mut kits = archive.series(namespace, name).kits().await?;
                kits.retain(|kit| kit.slot <= history.last_slot);
                Ok::<_, Error>(kits)
            };
            let mut kits = list(&archive).await?;
            if reader.place.deleted.is_none()
                && let Ok(view) = archive.clone().including_deleted(None)
                && let Ok(hidden) = list(&view).await
                && hidden.last() > kits.last()
            {
                (archive, kits) = (view, hidden);
            }
            let newest = kits.pop();
            // A kit from before the history's first snapshot may be another cluster's, so it is no fallback.
            let older = kits.into_iter().rev().filter(|kit| kit.slot >= history.first_slot);
            newest.into_iter().chain(older).map(|kit| kit.key).collect()
        }
        None if schedule_path(snapshot).is_some() => Vec::new(),
        None => vec![archive.one_shot_kit()?],
    };
    let beside = reader.place.archive(snapshot)?;
    let Some((key, kit)) = first_intact(&archive, newest_first, &beside, &reader.keys).await? else { return Ok(None) };
    if no_secrets {
        return Ok(Some(Contents::Kit(Box::new(kit), None)));
    }
    let way_on = "To go on with a new CA and new passwords, pass --no-secrets";
    // The parser's own message may quote a value.
    let unreadable =
        || Failure::bad_news(format!("the Secrets in {key:?} are damaged, or from a later release. {way_on}"));
    let json = kit.open_secrets(&key, &reader.keys).map_err(|error| match error {
        Error::Encrypted { .. } => Failure::new(format!(
            "the Secrets in {key:?} are encrypted to the EtcdCluster's recovery.recipients: name the private key of one \
             with --identity, which may be repeated. {way_on}"
        )),
        _ => unreadable(),
    })?;
    let parse = |json: Vec<u8>| {
        let secrets = serde_json::from_slice::<Secrets>(&json).ok();
        secrets.filter(|secrets| secrets.format_version == FORMAT_VERSION).ok_or_else(unreadable)
    };
    Ok(Some(Contents::Kit(Box::new(kit), json.map(parse).transpose()?)))
}

/// The first of `kits` that is not damaged, with its key.
async fn first_intact(
    archive: &Archive,
    kits: Vec<String>,
    snapshot: &Archive,
    keys: &Keys,
) -> Outcome<Option<(String, Kit)>> {
    let mut damage = None;
    for key in kits {
        match archive.read_kit_beside(snapshot, &key, keys).await {
            Ok(Some(kit)) => {
                if let Some(error) = damage {
                    output::warn(&format!(
                        "{error}. The kit of {} is used instead, so later changes to specs and Secrets are lost",
                        kit.written_at
                    ));
                }
                return Ok(Some((key, kit)));
            }
            Ok(None) => {}
            Err(error @ (Error::Damaged { .. } | Error::TooLarge { .. })) => damage = damage.or(Some(error)),
            Err(error @ Error::Store { .. }) => return Err(error.into()),
            Err(error) => return Err(or_without_kit(error.into())),
        }
    }
    damage.map_or(Ok(None), |error| Err(or_without_kit(error.into())))
}
