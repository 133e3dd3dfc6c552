//! The objects that a recovery creates, and the words for them.

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Resource, ResourceExt};
use quorate_archive::{Access, Point, Provider, SecretData, schedule_path};
use quorate_core::api::{
    AbsStore, BootstrapPolicy, ClusterReference, EtcdBackup, EtcdBackupSpec, EtcdCluster, EtcdRestore, EtcdRestoreSpec,
    GcsStore, OssStore, RestorePoint, S3Store, StorageType, Stores,
};

use super::{
    args::Args,
    find::{Contents, Found},
    specs::Specs,
};
use crate::{
    archive::source::Place,
    exit::{Failure, Outcome},
    output::count,
    time,
};

/// The cluster operator takes its own Secrets back by this label.
pub const CLUSTER_LABEL: &str = "etcd_cluster";

pub struct Plan {
    pub cluster: EtcdCluster,
    pub restore: EtcdRestore,
    pub backup: Option<EtcdBackup>,
    /// The ID of the history that the kit and the data are from.
    pub history: Option<String>,
    /// From the kit.
    pub secrets: Vec<Secret>,
    /// The user's own keys, for the schedule.
    pub for_schedule: Vec<Secret>,
    /// The same and the private key, for as long as the restore runs.
    pub for_restore: Vec<Secret>,
}

fn secret(name: &str, data: &SecretData) -> Secret {
    let data = data.iter().map(|(key, value)| (key.clone(), ByteString(value.clone()))).collect();
    let mut secret = Secret { data: Some(data), ..Secret::default() };
    secret.metadata.name = Some(name.to_owned());
    secret
}

/// The store as the command line names it.
fn store(
    args: &Args,
    provider: &Provider,
    path: &str,
    secret: Option<String>,
    ca_secret: Option<String>,
) -> Outcome<(StorageType, Stores)> {
    let (path, mut stores) = (path.to_owned(), Stores::default());
    let reach = |endpoint: &Option<String>| args.cluster_endpoint.clone().or(endpoint.clone());
    let type_ = match provider {
        Provider::S3 { endpoint, force_path_style, .. } => {
            let (endpoint, force_path_style) = (reach(endpoint), *force_path_style);
            stores.s3 =
                Some(S3Store { path, aws_secret: secret, endpoint, force_path_style, ca_secret, ..S3Store::default() });
            StorageType::S3
        }
        Provider::Azure { endpoint } => {
            stores.abs = Some(AbsStore { path, abs_secret: secret, endpoint: reach(endpoint), ca_secret });
            StorageType::Abs
        }
        Provider::Gcs { endpoint } => {
            stores.gcs = Some(GcsStore { path, gcp_secret: secret, endpoint: reach(endpoint), ca_secret });
            StorageType::Gcs
        }
        Provider::Oss { endpoint, custom_domain } => {
            let (endpoint, custom_domain) = (reach(endpoint), *custom_domain);
            stores.oss = Some(OssStore { path, oss_secret: secret, endpoint, custom_domain, ca_secret });
            StorageType::Oss
        }
        _ => return Err(Failure::usage("no EtcdRestore can name this kind of store")),
    };
    Ok((type_, stores))
}

/// The objects name no namespace, so that they can go nowhere but to the one that is chosen.
pub fn plan(args: &Args, place: &Place, found: &Found, specs: &Specs, identities: &SecretData) -> Outcome<Plan> {
    let Some((provider, Access { secret: keys, ca, .. })) = place.store() else {
        return Err(Failure::usage("pods cannot read a path on this disk: upload it, and name its URL"));
    };
    let (name, schedule) = (&specs.name, &specs.schedule);
    let reference = Some(ClusterReference { name: name.clone() });
    let mut cluster = EtcdCluster::new(name, specs.cluster.clone());
    cluster.spec.bootstrap = Some(BootstrapPolicy { restore: true, ..BootstrapPolicy::default() });

    let temporary = |ending: &str, data: Option<&SecretData>| Some(secret(&format!("{name}-recover-{ending}"), data?));
    let identities = Some(identities).filter(|identities| !identities.is_empty());
    let for_restore = [temporary("store", keys.as_ref()), temporary("ca", ca.as_ref()), temporary("key", identities)];
    let [store_secret, ca_secret, decryption_secret] =
        for_restore.each_ref().map(|secret| secret.as_ref().map(ResourceExt::name_any));
    let (type_, mut stores) = store(args, provider, &place.path, store_secret, ca_secret)?;
    if let Some((s3, deleted)) = stores.s3.as_mut().zip(place.deleted) {
        (s3.include_deleted, s3.written_before) = (true, deleted.before);
    }
    let restore = EtcdRestoreSpec {
        etcd_cluster: reference.clone(),
        backup_storage_type: Some(type_),
        stores,
        latest: !found.is_lone,
        history: place.history.clone(),
        to: match found.point {
            Point::Latest => None,
            Point::Revision(revision) => Some(RestorePoint { revision: Some(revision), time: None }),
            Point::Time(time) => Some(RestorePoint { revision: None, time: Some(time) }),
        },
        decryption_secret,
        accept_older_users: args.accept_older_users,
        ..EtcdRestoreSpec::default()
    };

    let ca_name = ca.as_ref().map(|_| schedule.ca_secret.clone().unwrap_or(format!("{name}-store-ca")));
    let for_schedule = [(&schedule.secret, keys), (&ca_name, ca)].into_iter().filter(|_| !args.no_schedule);
    let for_schedule = for_schedule.filter_map(|(name, data)| Some(secret(name.as_ref()?, data.as_ref()?)));
    let path = schedule_path(&found.snapshot).unwrap_or(&found.snapshot);
    let (storage_type, mut stores) = store(args, provider, path, schedule.secret.clone(), ca_name.clone())?;
    if let Some(s3) = &mut stores.s3 {
        s3.server_side_encryption.clone_from(&schedule.server_side_encryption);
    }
    let backup = EtcdBackupSpec {
        etcd_cluster: reference,
        etcd_endpoints: Vec::new(),
        client_tls_secret: None,
        auth_secret: None,
        storage_type,
        stores,
        backup_policy: Some(schedule.policy.clone()),
        compression: schedule.compression,
        encryption: schedule.encryption.clone(),
    };

    let from_kit = |kept: &quorate_core::kit::Secret| {
        let mut secret = Secret { data: Some(kept.data.clone()), type_: kept.type_.clone(), ..Secret::default() };
        secret.meta_mut().name = Some(kept.name.clone());
        secret.labels_mut().extend(kept.own.then(|| (CLUSTER_LABEL.to_owned(), name.clone())));
        secret
    };
    Ok(Plan {
        cluster,
        restore: EtcdRestore::new(&format!("{name}-recover"), restore),
        backup: (!args.no_schedule).then(|| EtcdBackup::new(&schedule.name, backup)),
        history: found.provenance.as_ref().map(|(_, history)| history.id.clone()),
        secrets: specs.secrets.iter().map(from_kit).collect(),
        for_schedule: merged(for_schedule),
        for_restore: for_restore.into_iter().flatten().collect(),
    })
}

/// One Secret may hold both a store's keys and its CA.
fn merged(secrets: impl Iterator<Item = Secret>) -> Vec<Secret> {
    let mut all = Vec::<Secret>::new();
    for secret in secrets {
        match all.iter_mut().find(|earlier| earlier.metadata.name == secret.metadata.name) {
            Some(earlier) => earlier.data.get_or_insert_default().extend(secret.data.into_iter().flatten()),
            None => all.push(secret),
        }
    }
    all
}

impl Plan {
    /// It names all that a forged kit could use to run code or to read later backups.
    pub fn rows(&self, place: &Place, found: &Found, specs: &Specs) -> Vec<(&'static str, String)> {
        let when = found.time.map(|time| format!(", of {}", time::show(time))).unwrap_or_default();
        let mut rows =
            vec![("Point", format!("revision {}{when}", found.revision)), ("From", place.url(&found.snapshot))];
        rows.extend(
            found.provenance.iter().map(|(_, history)| ("History", format!("{} of {}", history.id, history.schedule))),
        );
        if let Contents::Kit(kit, _) = &found.contents {
            rows.push(("Kit", format!("of {}", time::show(kit.written_at))));
        }
        let spec = &self.cluster.spec;
        let image = spec.image_for(&self.cluster.running_version());
        let traits = [
            (spec.tls.is_some(), ", TLS"),
            (spec.auth.is_some(), ", auth"),
            (spec.ephemeral == Some(true), ", no volumes"),
        ];
        let traits: String = traits.into_iter().filter_map(|(has, words)| has.then_some(words)).collect();
        rows.push(("EtcdCluster", format!("{}: {} of {image}{traits}", specs.name, count(spec.size, "member"))));
        let mut rest = serde_json::json!(spec);
        if let Some(rest) = rest.as_object_mut() {
            rest.retain(|field, _| !["size", "version", "bootstrap"].contains(&field.as_str()));
            rows.extend(rest.iter().map(|(field, value)| ("", format!("{field}: {value}"))));
        }
        rows.push(("EtcdRestore", self.restore.name_any()));
        if let Some(backup) = &self.backup {
            let readers = backup.spec.encryption.as_ref().map(|encryption| encryption.recipients.join(", "));
            let readers = readers.map_or("not encrypted".to_owned(), |keys| format!("encrypted to {keys}"));
            rows.push(("EtcdBackup", format!("{}: to the same path, {readers}", backup.name_any())));
            rows.push(("", format!("backupPolicy: {}", serde_json::json!(backup.spec.backup_policy))));
            let retention = specs.schedule.retention.iter();
            rows.extend(retention.map(|fields| ("", format!("It deletes nothing until you add the kit's {fields}"))));
        }
        for (secrets, origin) in self.all_secrets().into_iter().filter(|(secrets, _)| !secrets.is_empty()) {
            let names: Vec<_> = secrets.iter().map(ResourceExt::name_any).collect();
            rows.push(("Secrets", format!("{}: {origin}", names.join(", "))));
        }
        rows.extend(specs.assumed.iter().map(|assumption| ("Assumes", assumption.clone())));
        rows
    }

    pub fn all_secrets(&self) -> [(&[Secret], &'static str); 3] {
        [
            (&self.secrets, "from the kit"),
            (&self.for_schedule, "your keys to the store, unless it exists"),
            (&self.for_restore, "your keys, until the restore has ended"),
        ]
    }
}
