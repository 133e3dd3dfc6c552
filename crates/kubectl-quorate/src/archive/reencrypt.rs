//! `archive reencrypt`.

use std::collections::BTreeSet;

use quorate_archive::{Error, Listed, Reencrypted, Rotation, key_ids, schedule_path};
use quorate_core::api::EtcdCluster;

use super::{list, reader::Reading, source::Place};
use crate::{
    connection::Connection,
    exit::{Code, Failure, Outcome},
    output::{self, Format, Progress, count, plain},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    reading: Reading,
    /// A public key to encrypt to; may be repeated [default: the recipients of etcdbackup/NAME]
    #[arg(long, value_name = "KEY")]
    recipient: Vec<String>,
    /// The same for the Secrets in recovery kits [default: the recovery.recipients of etcdbackup/NAME's cluster]
    #[arg(long, value_name = "KEY")]
    recovery_recipient: Vec<String>,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(connection: &Connection, args: Args, format: Format) -> Outcome {
    let reader = args.reading.open(connection).await?;
    let place = &reader.place;
    let of_spec = place.backup.as_ref().and_then(|backup| backup.object.spec.encryption.as_ref());
    let recipients = match of_spec {
        _ if !args.recipient.is_empty() => &args.recipient,
        Some(encryption) => &encryption.recipients,
        None => return Err(Failure::usage("name the new public keys with --recipient")),
    };
    let rotation = Rotation::new(reader.keys.clone(), recipients).map_err(|error| match error {
        Error::Recipients { .. } => Failure::usage(format!("the new {error}. Give the old and a new private key")),
        other => other.into(),
    })?;
    let recovery =
        if args.recovery_recipient.is_empty() { recovery_recipients(place).await } else { args.recovery_recipient };
    let rotation =
        rotation.with_recovery(&recovery).map_err(|error| Failure::usage(format!("the recovery {error}")))?;
    let mut snapshots = list::read(place).await?.snapshots;
    snapshots.retain(|listed| is_meant(place, listed));
    if snapshots.is_empty() {
        let url = place.url(&place.path);
        return Err(Failure::new(format!("no backup has the path {url}. Name a whole path, or a folder with its '/'")));
    }
    let found = snapshots
        .iter()
        .filter(|listed| listed.manifest.as_ref().is_some_and(|manifest| manifest.origin.format.encrypted));
    output::say(plain(&format!(
        "{} has {}. Afterwards they, their kits and their change logs open only with a key that ends in {}.",
        place.url(&place.path),
        count(found.count(), "encrypted snapshot"),
        rotation.key_ids().join(" or ")
    )));
    let schedules: BTreeSet<_> = snapshots
        .iter()
        .filter_map(|listed| Some((listed.schedule.as_ref()?, place.url(schedule_path(&listed.path)?))))
        .collect();
    for (schedule, url) in schedules {
        output::say(plain(&format!("That includes the schedule {schedule}, at {url}.")));
    }
    if !recovery.is_empty() {
        output::say(plain(&format!(
            "The Secrets in the kits need one that ends in {}.",
            key_ids(&recovery).join(" or ")
        )));
    }
    if !args.yes {
        output::confirm("yes", "Type yes to replace them").await?;
    }
    let progress = Progress::new();
    let total = snapshots.len() as u64;
    let report = |done: &Reencrypted| progress.count(done.snapshots as u64, total);
    let done = place.prefix()?.reencrypt(&snapshots, &rotation, report).await;
    drop(progress);
    let done = done.map_err(|error| Failure::new(format!("{error}. Keep the old key, and run this again")))?;
    done.problems.iter().for_each(|problem| output::warn(problem));
    format.print(&done, summary)?;
    Ok(if done.problems.is_empty() { Code::DONE } else { Code::BAD_NEWS })
}

/// Empty if the cluster is gone, or may not be read.
async fn recovery_recipients(place: &Place) -> Vec<String> {
    let find = async {
        let backup = place.backup.as_ref()?;
        let cluster: EtcdCluster =
            backup.session.find(&backup.object.spec.etcd_cluster.as_ref()?.name).await.ok()??;
        Some(cluster.spec.recovery?.recipients)
    };
    find.await.unwrap_or_default()
}

/// Other backups' paths may start with SOURCE.
fn is_meant(place: &Place, listed: &Listed) -> bool {
    let is_own = |is_scheduled| if is_scheduled { listed.schedule.is_some() } else { listed.path == place.path };
    let is_of_backup = place.backup.as_ref().is_none_or(|backup| is_own(backup.object.spec.is_scheduled()));
    place.is_folder() || (listed.is_at(&place.path) && (listed.manifest.is_none() || is_of_backup))
}

fn summary(done: &Reencrypted) -> String {
    let [snapshots, log, kits] =
        [(done.snapshots, "snapshot"), (done.log_objects, "change log object"), (done.kits, "kit")]
            .map(|(number, noun)| count(number, noun));
    let mut text = format!("Moved {snapshots}, {log} and {kits}.");
    if done.unencrypted > 0 {
        text += &format!(" Left {} as before.", count(done.unencrypted, "unencrypted snapshot"));
    }
    if !done.problems.is_empty() {
        text += " Keep the old key: some objects were not moved.";
    }
    text
}
