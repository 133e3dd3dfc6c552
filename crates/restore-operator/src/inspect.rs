//! Asks a running donor whether its data can serve the target. Alarms and auth travel inside a snapshot.

use std::time::Duration;

use etcd_client::{AlarmAction, AlarmOptions, AlarmType, Client, GetOptions};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use quorate_core::{
    api::EtcdCluster,
    etcd::{self, Metrics},
    quorum::{self, Login},
    secret::SecretData,
};
use serde_json::json;

use crate::{
    donor::{CLIENT_PORT, Donor},
    freeze,
    note::Note,
    observe::World,
    survivor,
};

/// The key of the donor's Secret from which the cluster learns root's password in the donor's data.
const PASSWORD: &str = "password";
/// What bcrypt, and so etcd, takes.
const LONGEST_PASSWORD: usize = 72;
const DEADLINE: Duration = Duration::from_secs(3);
/// Counting walks the whole index.
const COUNT_DEADLINE: Duration = Duration::from_secs(30);

/// What a fit donor holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    pub revision: i64,
    /// Counted only for a drill.
    pub keys: i64,
}

pub enum Unfit {
    /// It may still be loading its database.
    Silent(etcd::Error),
    Refused(Note),
    /// The donor is sound, and something else is missing.
    Blocked(Note),
}

impl From<etcd::Error> for Unfit {
    fn from(error: etcd::Error) -> Self {
        if quorum::is_refusal(&error.to_string()) {
            let message = format!("the backup has etcd authentication on, and root's password cannot be set: {error}");
            return Self::Refused(Note::new("AuthEnabled", message));
        }
        Self::Silent(error)
    }
}

/// Also clears a NOSPACE alarm that the target has room for, and gives root the target's password. A donor for a
/// cluster is then frozen.
pub async fn inspect(api: &kube::Client, world: &World) -> Result<Contents, Unfit> {
    let donor = &world.donor;
    let silent = |cause: &str| etcd::Error::Failed(cause.to_owned());
    let address = donor.address(CLIENT_PORT).ok_or_else(|| silent("it has no IP address"))?;
    let tls = donor.client_tls().ok_or_else(|| silent("its Secret has no client certificate"))?;
    let mut client = etcd::connect_as(&format!("https://{address}"), Some(&tls), &donor.host()).await?;
    let metrics = Metrics::of(&donor.endpoint(), Some(&tls), Some((&donor.host(), address)))?;
    if !freeze::is_frozen(&mut client).await? {
        check_fit(&mut client, world).await?;
        let Some(target) = world.cluster() else { return count_keys(&mut client, &metrics).await };
        set_root_password(api, &mut client, donor, target).await?;
        freeze::freeze(&mut client).await?;
    }
    let revision = freeze::staged_revision(&mut client, &metrics).await?.map_err(Unfit::Refused)?;
    // The new donor of a cluster that has committed has the same data, and there is no way back.
    if world.status.donor.is_none() {
        survivor::check_against_backups(api, world, revision).await.map_err(Unfit::Blocked)?;
    }
    Ok(Contents { revision, keys: 0 })
}

async fn check_fit(client: &mut Client, world: &World) -> Result<(), Unfit> {
    let size = etcd::within(DEADLINE, client.status()).await?.db_size();
    clear_alarms(client).await?;
    let capacity = world.blueprint().capacity();
    if capacity.holds(size) { Ok(()) } else { Err(Unfit::Refused(capacity.refusal(Some(size)))) }
}

async fn count_keys(client: &mut Client, metrics: &Metrics) -> Result<Contents, Unfit> {
    let count = client.get("", Some(GetOptions::new().with_all_keys().with_count_only()));
    let keys = etcd::within(COUNT_DEADLINE, count).await?.count();
    Ok(Contents { revision: freeze::staged_revision(client, metrics).await?.map_err(Unfit::Refused)?, keys })
}

async fn set_root_password(
    api: &kube::Client,
    client: &mut Client,
    donor: &Donor,
    target: &EtcdCluster,
) -> Result<(), Unfit> {
    if !has_auth(client).await? {
        return Ok(());
    }
    let login = root(recorded_password(api, donor, target).await?);
    etcd::within(DEADLINE, client.user_change_password("root", &*login.password)).await?;
    // For a root that was created without a password, etcd accepts the change and ignores it.
    Ok(quorum::log_in(client, &login).await.map(drop)?)
}

/// It is stored before any data has it, and never changed, since the target's own Secret may be edited at any moment.
async fn recorded_password(api: &kube::Client, donor: &Donor, target: &EtcdCluster) -> Result<String, Unfit> {
    let own = donor.secret.as_ref();
    if let Some(recorded) = own.and_then(|secret| secret.data.as_ref()?.get(PASSWORD)) {
        return Ok(String::from_utf8_lossy(&recorded.0).into_owned());
    }
    let Some((name, field)) = password_secret(target) else {
        let message = "the backup has etcd authentication on. Set the EtcdCluster's spec.auth.rootSecret";
        return Err(Unfit::Refused(Note::new("AuthEnabled", message)));
    };
    let password = SecretData::read(api, &donor.namespace, name, field).await.and_then(|secret| secret.password());
    let password = password.map_err(|error| Unfit::Blocked(error.into()))?;
    check_length(&password, name, field).map_err(Unfit::Blocked)?;
    let patch = Patch::Merge(json!({
        "metadata": {"resourceVersion": own.and_then(ResourceExt::resource_version)},
        "data": {PASSWORD: ByteString(password.clone().into_bytes())},
    }));
    let secrets = Api::<Secret>::namespaced(api.clone(), &donor.namespace);
    secrets.patch(&donor.name, &PatchParams::default(), &patch).await.map_err(|error| {
        Unfit::Blocked(Note::new("DonorRefused", format!("cannot write the donor's Secret {}: {error}", donor.name)))
    })?;
    Ok(password)
}

/// A recorded password that etcd refuses would outlast the correction of its Secret.
fn check_length(password: &str, secret: &str, field: &str) -> Result<(), Note> {
    if password.len() <= LONGEST_PASSWORD {
        return Ok(());
    }
    let message = format!("{field}: the password in Secret {secret:?} is longer than etcd's {LONGEST_PASSWORD} bytes");
    Err(Note::new("SecretInvalid", message))
}

/// NOSPACE was about the quota of the cluster that the data came from. CORRUPT is about the data.
pub async fn clear_alarms(client: &mut Client) -> Result<(), Unfit> {
    let alarms = etcd::within(DEADLINE, client.alarm(AlarmAction::Get, AlarmType::None, None)).await?;
    if alarms.alarms().iter().any(|alarm| alarm.alarm() == AlarmType::Corrupt) {
        let message = "the data was stored under a CORRUPT alarm; use another source";
        return Err(Unfit::Refused(Note::new("CorruptAlarm", message)));
    }
    for alarm in alarms.alarms().iter().filter(|alarm| alarm.alarm() == AlarmType::Nospace) {
        let mut options = AlarmOptions::new();
        options.with_member(alarm.member_id());
        etcd::within(DEADLINE, client.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(options))).await?;
    }
    Ok(())
}

fn root(password: String) -> Login {
    Login { user: "root".to_owned(), password }
}

/// etcd 3.4 has no AuthStatus, but every version says how a login failed.
async fn has_auth(client: &mut Client) -> Result<bool, etcd::Error> {
    match quorum::log_in(client, &root(String::new())).await {
        Err(error) if quorum::is_refusal(&error.to_string()) => Ok(true),
        other => other,
    }
}

/// The Secret with a password that the cluster operator will try, and the field that names it.
pub fn password_secret(target: &EtcdCluster) -> Option<(&str, &'static str)> {
    match &target.spec.auth {
        Some(auth) => Some((&auth.root_secret, "the EtcdCluster's spec.auth.rootSecret")),
        None => Some((target.status.as_ref()?.auth_secret.as_deref()?, "the EtcdCluster's status.authSecret")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::cluster;

    #[test]
    fn a_password_that_etcd_would_refuse_is_named_by_its_field() {
        assert_eq!(check_length(&"é".repeat(36), "root", "spec.auth.rootSecret"), Ok(()));
        let note = check_length(&"é".repeat(37), "root", "spec.auth.rootSecret").unwrap_err();
        assert!(note.message.starts_with("spec.auth.rootSecret") && !note.message.contains('é'), "{note:?}");
    }

    #[test]
    fn the_password_is_the_one_asked_for_or_else_the_one_in_use() {
        let mut target = cluster(json!({"size": 1}));
        assert_eq!(password_secret(&target), None);
        target.status.get_or_insert_default().auth_secret = Some("in use".into());
        assert_eq!(password_secret(&target).unwrap().0, "in use");
        target.spec = cluster(json!({"size": 1, "auth": {"rootSecret": "asked for"}})).spec;
        assert_eq!(password_secret(&target).unwrap().0, "asked for");
    }
}
