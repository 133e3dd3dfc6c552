//! Asks a running donor whether its data can serve the target. Alarms and auth travel inside a snapshot.

use std::time::Duration;

use etcd_client::{AlarmAction, AlarmOptions, AlarmType};
use quorate_core::{
    api::EtcdClusterSpec,
    etcd::{self, ClientTls},
};

use crate::{donor::Donor, note::Note};

const DEADLINE: Duration = Duration::from_secs(3);
/// etcd's quota when none is set.
const DEFAULT_QUOTA: i64 = 2 << 30;

pub enum Unfit {
    /// It may still be loading its database.
    Silent(etcd::Error),
    Refused(Note),
}

impl From<etcd::Error> for Unfit {
    fn from(error: etcd::Error) -> Self {
        let text = error.to_string();
        if text.contains("etcdserver: permission denied") || text.contains("etcdserver: user name") {
            let message = "the backup has etcd authentication enabled, so the operator could not manage a cluster \
                           restored from it";
            return Self::Refused(Note::new("AuthEnabled", message));
        }
        Self::Silent(error)
    }
}

/// Returns the donor's revision, after clearing a NOSPACE alarm that the target has room for.
pub async fn inspect(donor: &Donor, tls: &ClientTls, target: &EtcdClusterSpec) -> Result<i64, Unfit> {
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
    if let Some(quota) = quota(target).filter(|&quota| size >= quota) {
        let message = format!(
            "the backup's database has {size} bytes, and the cluster's quota is {quota}. \
             Raise --quota-backend-bytes in the EtcdCluster's spec.etcd.extraArgs"
        );
        return Err(Unfit::Refused(Note::new("QuotaTooSmall", message)));
    }
    for alarm in alarms.alarms().iter().filter(|alarm| alarm.alarm() == AlarmType::Nospace) {
        let mut options = AlarmOptions::new();
        options.with_member(alarm.member_id());
        etcd::within(DEADLINE, client.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(options))).await?;
    }
    Ok(etcd::linearizable_read(&mut client, DEADLINE).await?.revision())
}

/// `None` if the target has no quota, or takes it from a place that we cannot read.
pub fn quota(target: &EtcdClusterSpec) -> Option<i64> {
    let mut flags = target.etcd.iter().flat_map(|etcd| &etcd.extra_args).rev();
    let mut variables = target.pod.iter().flat_map(|pod| &pod.etcd_env).rev();
    let text = match flags.find_map(|flag| flag.strip_prefix("--quota-backend-bytes=")) {
        Some(text) => text,
        None => match variables.find(|variable| variable.name == "ETCD_QUOTA_BACKEND_BYTES") {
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
