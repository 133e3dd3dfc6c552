//! `recover`: brings back a cluster, its Secrets and its schedule from the bucket alone.

// In the order in which data flows.
mod args;

mod find;

mod specs;

mod plan;

mod apply;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use quorate_archive::{Point, recipients_of};
use serde_json::{Value, json};

pub use self::args::Args;
use self::plan::Plan;
use crate::{
    archive::point::check_users,
    connection::Connection,
    exit::{Code, Failure, Outcome},
    output::{self, Format, plain},
};

/// A running log leaves a mark at least twice in this time.
const STILL_WRITTEN: SignedDuration = SignedDuration::from_mins(1);

pub async fn run(connection: &Connection, args: Args, format: Format) -> Outcome {
    if args.reading.names_backup() {
        return Err(Failure::usage("recover reads the bucket alone: name its URL, such as s3://BUCKET/PATH"));
    }
    // kubectl's flags say where to recover to, and have no bearing on SOURCE.
    let mut reader = args.reading.open(&Connection::default()).await?;
    let found = find::find(&mut reader, &args).await?;
    check_users(found.users_changed_after, args.accept_older_users)?;
    let identities = args.reading.identities()?;
    let specs = specs::of(&args, &found, recipients_of(&identities))?;
    let plan = plan::plan(&args, &reader.place, &found, &specs, &identities)?;
    let show =
        |rows: Vec<(&str, String)>| output::say_plan(rows.into_iter().chain(plan.rows(&reader.place, &found, &specs)));
    if args.dry_run {
        show(Vec::new());
        return print_manifests(&plan, format).map(|()| Code::DONE);
    }

    let session = &connection.open().await?;
    let lacks_namespace = apply::check(session, &plan).await?;
    let namespace = format!("{}{}", session.namespace, if lacks_namespace { ", which is created" } else { "" });
    show(vec![("Kubernetes", session.server.clone()), ("Namespace", namespace)]);
    if let Some(old) = specs.namespace.as_ref().filter(|old| **old != session.namespace) {
        output::warn(&format!("the cluster was in the namespace {old}, which its clients' addresses name"));
    }
    let is_recent = found.time.is_some_and(|time| Timestamp::now().duration_since(time) < STILL_WRITTEN);
    if is_recent && found.point == Point::Latest && plan.backup.is_some() {
        output::warn("this path was written to within the last minute. If that cluster still runs, pass --no-schedule");
    }
    if !args.yes {
        output::confirm_cluster(&specs.name, "recover it").await?;
    }
    let work = apply::apply(session, &plan, lacks_namespace, args.waiting.no_wait);
    let cluster = args.waiting.limit("To carry on, run the same command again.", work).await?;
    if let Some((backup, retention)) = plan.backup.as_ref().zip(specs.schedule.retention.as_ref()) {
        let (name, patch) = (backup.name_any(), json!({"spec": {"backupPolicy": retention}}).to_string());
        let flags = connection.flags(&session.namespace);
        let words = ["kubectl", "patch", "etcdbackup", &name, "--type", "merge", "--patch", &patch];
        output::warn("a recovered schedule deletes no backups. If the kit's retention is right, this brings it back:");
        output::say(plain(&output::command(words.into_iter().chain(flags.iter().map(String::as_str)))));
    }
    let name = &specs.name;
    format.print(&cluster, |_| match &plan.backup {
        _ if args.waiting.no_wait => {
            format!("{name} is being recovered. Run this again to wait, and to delete the private key's Secret.")
        }
        Some(backup) => format!("{name} serves, and EtcdBackup {} backs it up.", backup.name_any()),
        None => format!("{name} serves, and nothing backs it up."),
    })?;
    Ok(Code::DONE)
}

/// Secrets are only named, in comments: applying one without its values would empty it.
fn print_manifests(plan: &Plan, format: Format) -> Outcome<()> {
    let objects = [json!(plan.cluster), json!(plan.restore)].into_iter();
    let objects: Vec<Value> = objects.chain(plan.backup.iter().map(|backup| json!(backup))).collect();
    if format == Format::Json {
        return format.print(&json!({"apiVersion": "v1", "kind": "List", "items": objects}), |_| String::new());
    }
    let mut comments = String::from("# These Secrets must exist first. Without --dry-run, the command creates them.\n");
    for (secrets, origin) in plan.all_secrets() {
        for secret in secrets {
            let keys: Vec<_> = secret.data.iter().flatten().map(|(key, _)| key.as_str()).collect();
            // YAML ends a line at more than the control characters.
            comments += &format!("#   {} ({}): {origin}\n", secret.name_any(), keys.join(", ").escape_default());
        }
    }
    output::write(comments.as_bytes())?;
    for object in &objects {
        output::write(b"---\n")?;
        Format::Yaml.print(object, |_| String::new())?;
    }
    Ok(())
}
