//! Asks a running donor whether its data can serve the target. Alarms and auth travel inside a snapshot.

use std::time::Duration;

use etcd_client::{AlarmAction, AlarmOptions, AlarmType, Client};
use quorate_core::{
    api::{EtcdCluster, EtcdClusterSpec, parse_bytes},
    etcd::{self, ClientTls},
    quorum::{self, Login},
    secret::SecretData,
};

use crate::{donor::Donor, note::Note};

const DEADLINE: Duration = Duration::from_secs(3);
/// etcd's quota when none is set.
const DEFAULT_QUOTA: i64 = 2 << 30;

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

/// Returns the donor's revision, after clearing a NOSPACE alarm that the target has room for, and giving root the
/// target's password.
pub async fn inspect(api: &kube::Client, donor: &Donor, tls: &ClientTls, target: &EtcdCluster) -> Result<i64, Unfit> {
    let address = donor.address().ok_or_else(|| etcd::Error::Failed("it has no IP address".to_owned()))?;
    let mut client = etcd::connect_as(&format!("https://{address}"), Some(tls), &donor.host()).await?;
    let size = etcd::within(DEADLINE, client.status()).await?.db_size();
    let alarms = etcd::within(DEADLINE, client.alarm(AlarmAction::Get, AlarmType::None, None)).await?;
    if alarms.alarms().iter().any(|alarm| alarm.alarm() == AlarmType::Corrupt) {
        return Err(Unfit::Refused(Note::new(
            "CorruptAlarm",
            "the backup was taken under a CORRUPT alarm; use another",
        )));
    }
    if let Some(quota) = quota(&target.spec).filter(|&quota| size >= quota) {
        let message = format!(
            "the backup's database has {size} bytes, and the cluster's quota is {quota}. \
             Raise the EtcdCluster's spec.etcd.quota, or --quota-backend-bytes if its extraArgs have that"
        );
        return Err(Unfit::Refused(Note::new("QuotaTooSmall", message)));
    }
    for alarm in alarms.alarms().iter().filter(|alarm| alarm.alarm() == AlarmType::Nospace) {
        let mut options = AlarmOptions::new();
        options.with_member(alarm.member_id());
        etcd::within(DEADLINE, client.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(options))).await?;
    }
    let revision = etcd::linearizable_read(&mut client, DEADLINE).await?.revision();
    if has_auth(&mut client).await? {
        let Some((name, field)) = password_secret(target) else {
            let message = "the backup has etcd authentication on. Set the EtcdCluster's spec.auth.rootSecret";
            return Err(Unfit::Refused(Note::new("AuthEnabled", message)));
        };
        let password = SecretData::read(api, &donor.namespace, name, field).await.and_then(|it| it.password());
        let login = root(password.map_err(|error| Unfit::Blocked(error.into()))?);
        etcd::within(DEADLINE, client.user_change_password("root", &*login.password)).await?;
        // For a root that was created without a password, etcd accepts the change and ignores it.
        quorum::log_in(&mut client, &login).await?;
    }
    Ok(revision)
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

/// `None` if the target has no quota, or takes it from a place that we cannot read.
pub fn quota(target: &EtcdClusterSpec) -> Option<i64> {
    let mut flags = target.etcd.iter().flat_map(|etcd| &etcd.extra_args).rev();
    let mut variables = target.pod.iter().flat_map(|pod| &pod.etcd_env).rev();
    let field = target.etcd.as_ref().and_then(|etcd| etcd.quota.as_ref());
    let text = match (flags.find_map(|flag| flag.strip_prefix("--quota-backend-bytes=")), field) {
        (Some(text), _) => text,
        (None, Some(quantity)) => return parse_bytes(quantity)?.try_into().ok(),
        (None, None) => match variables.find(|variable| variable.name == "ETCD_QUOTA_BACKEND_BYTES") {
            Some(variable) => variable.value.as_deref()?,
            None => "0",
        },
    };
    match text.parse().ok()? {
        0 => Some(DEFAULT_QUOTA),
        bytes => (bytes > 0).then_some(bytes),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::cluster;

    #[test]
    fn the_quota_field_beats_the_variable_but_not_the_flag() {
        let pod = json!({"etcdEnv": [{"name": "ETCD_QUOTA_BACKEND_BYTES", "value": "5"}]});
        for (flags, expected) in [(json!([]), 64 << 20), (json!(["--quota-backend-bytes=7"]), 7)] {
            let target = cluster(json!({"size": 1, "etcd": {"quota": "64Mi", "extraArgs": flags}, "pod": pod}));
            assert_eq!(quota(&target.spec), Some(expected));
        }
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

    #[test]
    fn the_quota_is_the_one_that_the_members_run_with() {
        let variable = json!({"etcdEnv": [{"name": "ETCD_QUOTA_BACKEND_BYTES", "value": "5"}]});
        let indirect = json!({"etcdEnv": [{"name": "ETCD_QUOTA_BACKEND_BYTES", "valueFrom": {}}]});
        for (flags, pod, expected) in [
            (json!([]), json!({}), Some(DEFAULT_QUOTA)),
            (json!([]), variable.clone(), Some(5)),
            (json!(["--quota-backend-bytes=7"]), variable, Some(7)),
            (json!(["--quota-backend-bytes=-1"]), json!({}), None),
            (json!([]), indirect, None),
        ] {
            assert_eq!(quota(&cluster(json!({"size": 1, "etcd": {"extraArgs": flags}, "pod": pod})).spec), expected);
        }
    }
}
