//! From the command line to an EtcdRestore, and to the words that say what it will do.

use jiff::Timestamp;
use kube::ResourceExt;
use quorate_core::{
    api::{
        BackupReference, ClusterReference, EtcdBackup, EtcdCluster, EtcdRestore, EtcdRestoreSpec, KeysMode, LogPoint,
        RestoreKeys, RestorePoint, Store,
    },
    reason::condition::{DEGRADED, V2_KEYS},
};

use super::args::Args;
use crate::{
    conditions,
    exit::{Failure, Outcome},
    output::{command, glob_argument, or_dash, relative},
    sources, time, window,
};

pub struct Plan {
    pub restore: EtcdRestore,
    /// Whether it writes keys into the running cluster.
    pub is_in_place: bool,
    pub rows: Vec<(&'static str, String)>,
    pub warnings: Vec<String>,
}

pub fn plan(
    args: &Args,
    cluster: &EtcdCluster,
    backup: Option<&EtcdBackup>,
    others: &[EtcdRestore],
    now: Timestamp,
) -> Outcome<Plan> {
    sources::check_awake(cluster)?;
    let globs: Vec<_> = args.keys.iter().map(|glob| glob_argument(glob.as_str())).collect();
    let keys = RestoreKeys { globs, mode: args.mode.map(Into::into), dry_run: false };
    let spec = EtcdRestoreSpec {
        etcd_cluster: Some(ClusterReference { name: cluster.name_any() }),
        from_member: args.from_member.clone(),
        history: args.history.clone(),
        decryption_secret: args.decryption_secret.clone(),
        keys: (!keys.globs.is_empty()).then(|| keys.clone()),
        leases: args.leases.map(Into::into),
        users: args.users.map(Into::into),
        discard_v2_keys: args.discard_v2_keys,
        accept_older_users: args.accept_older_users,
        accept_older_member: args.accept_older_member,
        ..EtcdRestoreSpec::default()
    };
    // The name is part of a restore's identity, so the same command run again is another restore.
    let mut restore = EtcdRestore::new(&format!("{}-{}", cluster.name_any(), now.strftime("%Y%m%d-%H%M%S")), spec);
    restore.metadata.namespace = cluster.namespace();
    let status = cluster.status.clone().unwrap_or_default();
    let is_in_place = restore.spec.keys.is_some() && !status.awaiting_restore;
    if is_in_place && (args.leases.is_some() || args.users.is_some() || args.accept_older_users) {
        let problem = "--keys changes no lease or user of a running cluster";
        return Err(Failure::usage(format!("{problem}: leave out --leases, --users and --accept-older-users")));
    }
    let has_v2_keys = conditions::holding(&status.conditions, V2_KEYS).is_some();
    if has_v2_keys && !args.discard_v2_keys && !is_in_place {
        let problem = "the cluster serves the v2 API, whose keys are in no backup";
        return Err(Failure::usage(format!("{problem}. Save them first, then pass --discard-v2-keys")));
    }
    let present = match status.revision {
        _ if status.awaiting_restore => "which has none yet".to_owned(),
        revision => format!("at revision {revision} or later"),
    };
    let target = format!("{}/{}, {present}", cluster.namespace().unwrap_or_default(), cluster.name_any());
    let rows = match &keys.globs[..] {
        [] => vec![("Replaces", format!("all data of {target}"))],
        globs if is_in_place => vec![("Restores", format!("the keys {} of {target}", command(globs)))],
        globs => vec![("Replaces", format!("all data of {target}")), ("Takes", format!("only {}", command(globs)))],
    };
    let mut plan = Plan { restore, is_in_place, rows, warnings: Vec::new() };
    match backup {
        Some(backup) => {
            plan.restore.spec.store_secret =
                args.store_secret.clone().or_else(|| sources::drill_store_secret(others, backup));
            plan.backup(args, backup, now)?;
            plan.key(args, backup, others)?;
            if !sources::backs_up(backup, cluster) {
                plan.warnings.push(format!("{} backs up another cluster than {}", backup.name_any(), args.name));
            }
        }
        None => plan.survivor(args.from_member.as_deref().unwrap_or_default(), cluster)?,
    }
    if is_in_place {
        let mode = keys.mode.unwrap_or_default();
        let effect = match mode {
            KeysMode::Missing => "puts back the keys that are gone, and changes no other",
            KeysMode::Overwrite => "puts back the keys that are gone, and overwrites those that differ",
            KeysMode::Exact => "puts back the keys that are gone, overwrites those that differ, and deletes new ones",
        };
        plan.rows.push(("Mode", format!("{mode:?}, which {effect}")));
        plan.rows.push(("Clients", "carry on, and see ordinary writes".to_owned()));
        return Ok(plan);
    }
    let old = match &status.members.details[..] {
        [] => None,
        members if members.iter().all(|member| member.has_volume) => Some("stays on its volumes, marked as retired"),
        _ => Some("is gone for good, since the members have no volumes"),
    };
    if plan.restore.spec.drops_users() {
        plan.rows.push(("Users", "are dropped, but for root with this cluster's password".to_owned()));
    }
    plan.rows.extend(old.map(|fate| ("The old data", fate.to_owned())));
    plan.rows.push(("Clients", "pause once the new data is proven, and their watches start over".to_owned()));
    if cluster.spec.paused {
        plan.warnings.push("the cluster is paused, and takes no restore until spec.paused is unset".to_owned());
    }
    Ok(plan)
}

impl Plan {
    /// Fixes the latest point as the one that a dry run read, since more may be written before the answer.
    pub fn pin(&mut self, backup: &EtcdBackup, dry_run: &EtcdRestore) -> Outcome<()> {
        let (spec, source) =
            (&mut self.restore.spec, dry_run.status.as_ref().and_then(|status| status.source.as_ref()));
        let is_latest = spec.to.is_none() && spec.etcd_backup.is_some() && backup.spec.is_scheduled();
        let Some(source) = source.filter(|_| is_latest) else { return Ok(()) };
        match &source.replay {
            Some(replay) => spec.to = Some(RestorePoint { revision: Some(replay.revision), time: None }),
            None => name_object(spec, backup, sources::store_of(backup)?.at(&source.path)),
        }
        Ok(())
    }

    /// The flags that lead to the cluster's own change log, from which the restore can be undone.
    pub fn undo_source(
        &mut self,
        cluster: &EtcdCluster,
        from: Option<&EtcdBackup>,
        all: &[EtcdBackup],
    ) -> Option<Vec<String>> {
        let has_log = |backup: &&EtcdBackup| {
            sources::backs_up(backup, cluster)
                && backup.status.as_ref().is_some_and(|status| status.continuous.is_some())
        };
        let Some(name) = from.into_iter().chain(all).find(has_log).map(ResourceExt::name_any) else {
            self.warnings.push(format!("{} has no change log, so no restore can undo this", cluster.name_any()));
            return None;
        };
        let spec = &self.restore.spec;
        let secrets = [("--decryption-secret", &spec.decryption_secret), ("--store-secret", &spec.store_secret)];
        let secrets = secrets.into_iter().filter(|_| from.is_some_and(|from| name == from.name_any()));
        let secrets: Vec<_> =
            secrets.filter_map(|(flag, secret)| Some([flag.to_owned(), secret.clone()?])).flatten().collect();
        Some(["--from".to_owned(), name].into_iter().chain(secrets).collect())
    }

    fn survivor(&mut self, name: &str, cluster: &EtcdCluster) -> Outcome<()> {
        let members = cluster.status.iter().flat_map(|status| &status.members.details);
        let names: Vec<_> = members.map(|member| member.name.as_str()).collect();
        if !names.contains(&name) {
            return Err(Failure::usage(format!("--from-member: {name:?} is not one of {}", names.join(", "))));
        }
        self.rows.push(("With", format!("the data of its member {name}")));
        self.rows.push(("Loses", "writes that had not reached that member".to_owned()));
        Ok(())
    }

    fn backup(&mut self, args: &Args, backup: &EtcdBackup, now: Timestamp) -> Outcome<()> {
        let (name, status) = (backup.name_any(), backup.status.clone().unwrap_or_default());
        let store = sources::store_of(backup)?;
        let source = format!("EtcdBackup {name} ({} {})", store.kind(), store.bare_path());
        self.restore.spec.etcd_backup = Some(BackupReference { name: name.clone() });
        let point = match (&args.snapshot, args.to_revision, args.to_time) {
            (Some(path), ..) => {
                let path = path.strip_prefix("az://").unwrap_or(path);
                name_object(&mut self.restore.spec, backup, store.at(path));
                if status.continuous.is_some() {
                    let advice = "To keep the writes after it, give --to-time or --to-revision in its place";
                    self.warnings.push(format!("--snapshot leaves out the change log. {advice}"));
                }
                format!("the snapshot {path}")
            }
            (None, None, None) if args.history.is_none() => self.latest(backup, store, now),
            _ if !backup.spec.is_scheduled() => {
                return Err(Failure::usage(format!("{name} is taken once, so it has no points to choose from")));
            }
            (None, None, None) => "the end of the history".to_owned(),
            (None, revision, time) => self.point(RestorePoint { revision, time }, now)?,
        };
        self.rows.extend([("With", point), ("From", source)]);
        self.rows.extend(args.history.clone().map(|id| ("History", id)));
        self.rows.extend(args.keys.is_empty().then(|| ("Loses", "everything written after that".to_owned())));
        Ok(())
    }

    fn point(&mut self, point: RestorePoint, now: Timestamp) -> Outcome<String> {
        let RestorePoint { revision, time } = point;
        self.restore.spec.to = Some(RestorePoint { revision, time });
        match time {
            Some(time) if time > now => Err(Failure::usage(format!("--to-time: {} is to come", time::show(time)))),
            Some(time) => Ok(format!("the data as of {}, {}", time::show(time), relative(time, now))),
            None => Ok(format!("revision {}", or_dash(revision))),
        }
    }

    fn latest(&mut self, backup: &EtcdBackup, store: Store, now: Timestamp) -> String {
        let status = backup.status.clone().unwrap_or_default();
        // Status trails the store, so a point that was taken from it would leave out the last writes.
        if let Some(log) = &status.continuous {
            let advice = "the change log has every write, a bad one too. To undo one, give --to-time or --to-revision";
            self.warnings.push(advice.to_owned());
            return match log.to.filter(|_| !window::is_following(&status)) {
                Some(LogPoint { revision, time }) => format!(
                    "the latest write in the change log, which was last seen to end with revision {revision}, of {}",
                    relative(time, now)
                ),
                None => "the latest write in the change log".to_owned(),
            };
        }
        // If the last backup is of a stale member or an emptied cluster, `latest` skips or refuses it. A path would not.
        let is_degraded = conditions::holding(&status.conditions, DEGRADED).is_some();
        match (&status.last_backup, status.etcd_revision.zip(status.last_success_date)) {
            (Some(last), Some((revision, time))) if !is_degraded && !last.possibly_stale => {
                // The object is named, so that a backup that finishes during the prompt is not restored in its place.
                name_object(&mut self.restore.spec, backup, store.at(&last.path));
                format!("the latest point: revision {revision}, of {}", relative(time, now))
            }
            _ => "the latest point in the store".to_owned(),
        }
    }

    fn key(&mut self, args: &Args, backup: &EtcdBackup, others: &[EtcdRestore]) -> Outcome<()> {
        let key = &mut self.restore.spec.decryption_secret;
        if key.is_none() {
            *key = sources::drill_key(others, backup);
        }
        let needs_key = args.snapshot.as_ref().map_or(backup.spec.encryption.is_some(), |path| path.ends_with(".age"));
        match key {
            Some(secret) => self.rows.push(("Key", format!("the Secret {secret}"))),
            None if needs_key => {
                let how = "put its private key in a Secret, and name that with --decryption-secret";
                return Err(Failure::usage(format!("{} is encrypted: {how}", backup.name_any())));
            }
            None => {}
        }
        Ok(())
    }
}

fn name_object(spec: &mut EtcdRestoreSpec, backup: &EtcdBackup, object: Store) {
    (spec.etcd_backup, spec.backup_storage_type) = (None, Some(backup.spec.storage_type));
    spec.history = None;
    match object.with_secret(spec.store_secret.take().as_deref()) {
        Store::S3(block) => spec.stores.s3 = Some(block),
        Store::Abs(block) => spec.stores.abs = Some(block),
        Store::Gcs(block) => spec.stores.gcs = Some(block),
        Store::Oss(block) => spec.stores.oss = Some(block),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        Cli, Command,
        testing::{NOW, backup, cluster, condition, drill, object},
    };

    fn planned(flags: &str, backup_patch: Value, others: &[EtcdRestore]) -> Outcome<Plan> {
        let line = ["quorate", "restore", "db"].into_iter().chain(flags.split_whitespace());
        let cli = Cli::try_parse_from(line).map_err(|error| Failure::usage(error.to_string()))?;
        let Command::Restore(args) = cli.command else { unreachable!() };
        let backup = args.from_member.is_none().then(|| backup(backup_patch));
        plan(&args, &cluster(json!({})), backup.as_ref(), others, NOW)
    }

    #[test]
    fn each_source_gives_its_spec_and_is_put_in_words() {
        let hourly = json!({"name": "hourly"});
        let store = json!({"path": "bucket/old", "awsSecret": "aws"});
        for (flags, mut spec, words) in [
            ("", json!({"etcdBackup": hourly}), "the latest write"),
            ("--to-revision 42", json!({"etcdBackup": hourly, "to": {"revision": 42}}), "revision 42"),
            (
                "--to-time 2027-01-15T08:30:00+01:00",
                json!({"etcdBackup": hourly, "to": {"time": "2027-01-15T07:30:00Z"}}),
                ", 30m ago",
            ),
            ("--snapshot bucket/old", json!({"backupStorageType": "S3", "s3": store}), "snapshot bucket/old"),
            ("--from-member db-b", json!({"fromMember": "db-b"}), "member db-b"),
            ("--leases keep", json!({"etcdBackup": hourly, "leases": "Keep"}), "latest"),
            (
                "--keys /a/* --keys=-b --mode Exact",
                json!({"etcdBackup": hourly, "keys": {"match": ["/a/*", "\\x2db"], "mode": "Exact"}}),
                "latest",
            ),
            ("--accept-older-users", json!({"etcdBackup": hourly, "acceptOlderUsers": true}), "latest"),
            (
                "--from-member db-b --accept-older-member",
                json!({"fromMember": "db-b", "acceptOlderMember": true}),
                "db-b",
            ),
        ] {
            let plan = planned(flags, json!({}), &[]).unwrap();
            spec["etcdCluster"] = json!({"name": "db"});
            assert_eq!(json!(plan.restore.spec), spec);
            assert!(plan.rows.iter().any(|(label, text)| *label == "With" && text.contains(words)), "{:?}", plan.rows);
        }
    }

    #[test]
    fn the_point_that_is_shown_is_the_one_that_is_asked_for() {
        let spec = |status| json!(planned("", json!({"status": status}), &[]).unwrap().restore.spec);
        let snapshot = spec(json!({"conditions": [], "continuous": null}));
        assert_eq!((&snapshot["s3"]["path"], &snapshot["etcdBackup"]), (&json!("bucket/db_v80"), &Value::Null));
    }

    #[test]
    fn keys_are_restored_from_the_point_that_the_dry_run_read() {
        let pinned = |flags: &str, replay: Value| {
            let mut plan = planned(flags, json!({}), &[]).unwrap();
            let status = Some(object(json!({"source": {"path": "bucket/db_v80", "replay": replay}})));
            plan.pin(&backup(json!({})), &EtcdRestore { status, ..plan.restore.clone() }).unwrap();
            json!(plan.restore.spec)
        };
        let replay = json!({"path": "bucket/db", "revision": 93, "log": {}});
        assert_eq!(pinned("--keys a", replay.clone())["to"], json!({"revision": 93}));
        assert_eq!(pinned("--keys a", Value::Null)["s3"]["path"], "bucket/db_v80");
        // The log's end is not the revision of a time.
        assert_eq!(pinned("--keys a --to-time 2027-01-15T07:30:00Z", replay)["to"]["revision"], Value::Null);
    }

    #[test]
    fn an_undo_reads_the_targets_own_log_whatever_was_restored() {
        let (own, db) = (backup(json!({})), cluster(json!({})));
        let other = backup(json!({"metadata": {"name": "other"}, "spec": {"etcdCluster": {"name": "x"}}}));
        let mut plan = planned("--keys a --to-revision 42 --decryption-secret key", json!({}), &[]).unwrap();
        assert_eq!(plan.undo_source(&db, Some(&own), &[]).unwrap(), ["--from", "hourly", "--decryption-secret", "key"]);
        assert_eq!(plan.undo_source(&db, Some(&other), &[other.clone(), own]).unwrap(), ["--from", "hourly"]);
        assert!(plan.warnings.is_empty());
        assert_eq!(plan.undo_source(&db, Some(&backup(json!({"status": {"continuous": null}}))), &[other]), None);
        assert!(plan.warnings[0].contains("no restore can undo"));
    }

    #[test]
    fn the_latest_point_is_left_to_the_store_where_status_could_lose_data() {
        let degraded = [condition("Degraded", "True", "RevisionWentBack")];
        for status in [
            json!({"conditions": []}),
            json!({"conditions": [], "lastSuccessDate": NOW}),
            json!({"conditions": degraded, "continuous": null}),
            json!({"conditions": [], "continuous": null, "lastBackup": {"possiblyStale": true}}),
        ] {
            let spec = planned("", json!({"status": status}), &[]).unwrap().restore.spec;
            assert_eq!(
                json!(spec),
                json!({"etcdCluster": {"name": "db"}, "etcdBackup": {"name": "hourly"}}),
                "{status}"
            );
        }
    }

    #[test]
    fn what_cannot_work_is_refused_before_anything_is_created() {
        let encrypted = json!({"spec": {"encryption": {"recipients": ["age1x"]}}});
        for (flags, patch, words) in [
            ("", encrypted.clone(), "--decryption-secret"),
            ("--to-revision 5", json!({"spec": {"backupPolicy": null}}), "taken once"),
            ("--to-time 2030-01-01T00:00:00Z", json!({}), "is to come"),
            ("--to-time noon", json!({}), "how long ago"),
            ("--to-time 5m --to-revision 5", json!({}), "cannot be used with"),
            ("--mode Exact", json!({}), "--keys"),
            ("--keys a --leases Keep", json!({}), "changes no lease"),
            ("--keys a --from-member db-b", json!({}), "cannot be used with"),
            ("--from-member db-z", json!({}), "db-a, db-b"),
        ] {
            let message = planned(flags, patch, &[]).err().unwrap().message;
            assert!(message.contains(words), "{message}");
        }
        let plan = planned("", encrypted, &[drill(json!({"spec": {"decryptionSecret": "key"}}))]).unwrap();
        assert_eq!(plan.restore.spec.decryption_secret.unwrap(), "key");
    }

    #[test]
    fn v2_keys_are_dropped_only_on_request() {
        let cluster = cluster(json!({"status": {"conditions": [condition("V2Keys", "True", "V2Unprotected")]}}));
        let planned = |flags: &[&str]| {
            let line = ["quorate", "restore", "db"].iter().chain(flags);
            let Command::Restore(args) = Cli::parse_from(line).command else { unreachable!() };
            plan(&args, &cluster, Some(&backup(json!({}))), &[], NOW)
        };
        assert!(planned(&[]).err().unwrap().message.contains("--discard-v2-keys"));
        assert!(planned(&["--discard-v2-keys"]).unwrap().restore.spec.discard_v2_keys);
        assert!(planned(&["--keys", "a"]).unwrap().is_in_place);
    }

    #[test]
    fn likely_mistakes_are_warned_of() {
        let warnings = |flags, patch| planned(flags, patch, &[]).unwrap().warnings.join("\n");
        assert_eq!(warnings("--to-revision 42", json!({})), "");
        assert!(warnings("", json!({})).contains("a bad one too"));
        assert!(warnings("--snapshot bucket/old", json!({})).contains("leaves out the change log"));
        assert!(
            warnings("--to-revision 42", json!({"spec": {"etcdCluster": {"name": "x"}}})).contains("another cluster")
        );
    }
}
