//! Checks that a running donor's data can serve the cluster. A snapshot brings its own alarms and users with it.

use std::time::Duration;

use etcd_client::{Client, GetOptions};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use quorate_core::{
    Guarded,
    api::{ClusterId, EtcdBackup, EtcdBackupStatus, EtcdCluster},
    etcd::{self, Metrics},
    quorum::{self, Login},
    reason::{Finding, Reason},
    secret::SecretData,
};
use serde_json::json;

use crate::{
    donor::{CLIENT_PORT, CheckError, Contents, Donor, clear_alarms},
    freeze,
    view::{RestoreView, password_secret},
};

/// The key of the donor's Secret from which the cluster learns root's password in the donor's data.
const PASSWORD: &str = "password";
/// The limit of bcrypt, which etcd uses.
const MAX_PASSWORD_BYTES: usize = 72;
const DEADLINE: Duration = Duration::from_secs(3);
/// Counting walks the whole index.
const COUNT_DEADLINE: Duration = Duration::from_secs(30);

/// Also clears a NOSPACE alarm that the target has room for, and gives root the target's password. A donor for a
/// cluster is then frozen.
pub async fn inspect(api: &kube::Client, view: &RestoreView) -> Result<Contents, CheckError> {
    let donor = &view.donor;
    let unreachable = |cause: &str| etcd::Error::Failed(cause.to_owned());
    let address = donor.address(CLIENT_PORT).ok_or_else(|| unreachable("it has no IP address"))?;
    let tls = donor.client_tls().ok_or_else(|| unreachable("its Secret has no client certificate"))?;
    let mut client = etcd::connect_as(&format!("https://{address}"), Some(&tls), &donor.host()).await?;
    let metrics = Metrics::of(&donor.endpoint(), Some(&tls), Some((&donor.host(), address)))?;
    if !freeze::is_frozen(&mut client).await? {
        check_alarms_and_size(&mut client, view).await?;
        let Some(target) = view.cluster() else { return count_keys(&mut client, &metrics).await };
        set_root_password(api, &mut client, donor, target).await?;
        freeze::freeze(&mut client).await?;
    }
    let revision = freeze::staged_revision(&mut client, &metrics).await?.map_err(CheckError::Rejected)?;
    // A donor that is rebuilt after the commit skips this check, because the cluster can no longer go back.
    if view.status.donor.is_none() {
        check_against_backups(api, view, revision).await.map_err(CheckError::Blocked)?;
    }
    Ok(Contents { revision, keys: 0 })
}

async fn check_alarms_and_size(client: &mut Client, view: &RestoreView) -> Result<(), CheckError> {
    let size = etcd::within(DEADLINE, client.status()).await?.db_size();
    clear_alarms(client).await?;
    let capacity = view.donor_spec().capacity();
    if capacity.holds(size) { Ok(()) } else { Err(CheckError::Rejected(capacity.too_large(Some(size)))) }
}

async fn count_keys(client: &mut Client, metrics: &Metrics) -> Result<Contents, CheckError> {
    let count = client.get("", Some(GetOptions::new().with_all_keys().with_count_only()));
    let keys = etcd::within(COUNT_DEADLINE, count).await?.count();
    Ok(Contents { revision: freeze::staged_revision(client, metrics).await?.map_err(CheckError::Rejected)?, keys })
}

async fn set_root_password(
    api: &kube::Client,
    client: &mut Client,
    donor: &Donor,
    target: &EtcdCluster,
) -> Result<(), CheckError> {
    if !has_auth(client).await? {
        return Ok(());
    }
    let login = root(recorded_password(api, donor, target).await?);
    etcd::within(DEADLINE, client.user_change_password("root", &*login.password)).await?;
    // For a root that was created without a password, etcd accepts the change and ignores it.
    Ok(quorum::log_in(client, &login).await.map(drop)?)
}

/// Copies the cluster's root password into the donor's Secret before it is set in etcd. The copy never changes, whereas
/// the cluster's Secret may be edited at any time.
async fn recorded_password(api: &kube::Client, donor: &Donor, target: &EtcdCluster) -> Result<String, CheckError> {
    let own = donor.secret.as_ref();
    if let Some(recorded) = own.and_then(|secret| secret.data.as_ref()?.get(PASSWORD)) {
        return Ok(String::from_utf8_lossy(&recorded.0).into_owned());
    }
    let Some((name, field)) = password_secret(target) else {
        let message = "the backup has etcd authentication on. Set the EtcdCluster's spec.auth.rootSecret";
        return Err(CheckError::Rejected(Reason::AuthEnabled.because(message)));
    };
    let password = SecretData::read(api, &donor.namespace, name, field).await.and_then(|secret| secret.password());
    let password = password.map_err(|error| CheckError::Blocked(error.into()))?;
    check_length(&password, name, field).map_err(CheckError::Blocked)?;
    let patch = Patch::Merge(json!({
        "metadata": {"resourceVersion": own.and_then(ResourceExt::resource_version)},
        "data": {PASSWORD: ByteString(password.clone().into_bytes())},
    }));
    let secrets = Api::<Secret>::namespaced(api.clone(), &donor.namespace);
    secrets.patch(&donor.name, &PatchParams::default(), &patch).await.map_err(|error| {
        CheckError::Blocked(
            Reason::DonorRefused.because(format!("cannot write the donor's Secret {}: {error}", donor.name)),
        )
    })?;
    Ok(password)
}

/// Runs before the password is copied, because correcting the cluster's Secret would not correct the copy.
fn check_length(password: &str, secret: &str, field: &str) -> Result<(), Finding> {
    if password.len() <= MAX_PASSWORD_BYTES {
        return Ok(());
    }
    let message =
        format!("{field}: the password in Secret {secret:?} is longer than etcd's {MAX_PASSWORD_BYTES} bytes");
    Err(Reason::SecretInvalid.because(message))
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

/// Blocks a restore from a member whose `revision` is behind a backup, as that of a partitioned member may be.
async fn check_against_backups(client: &kube::Client, view: &RestoreView, revision: i64) -> Result<(), Finding> {
    let spec = &view.restore.spec;
    let cluster = view.cluster().and_then(|cluster| cluster.status.as_ref()?.cluster_id);
    let Some((member, cluster)) = spec.from_member.as_ref().zip(cluster).filter(|_| !spec.accept_older_member) else {
        return Ok(());
    };
    let api = Api::<Guarded<EtcdBackup>>::namespaced(client.clone(), &view.donor.namespace);
    let backups = match quorate_core::listing::valid(&api, |_| true).await {
        Ok(list) => list,
        Err(kube::Error::Api(status)) if status.is_not_found() => Vec::new(),
        Err(error) => return Err(Reason::BackupInvalid.because(format!("cannot list the EtcdBackups: {error}"))),
    };
    let backups = backups.into_iter();
    let furthest = backups
        .filter_map(|backup| Some((highest_revision(backup.status.as_ref()?, cluster)?, backup.name_any())))
        .max();
    let Some((stored, name)) = furthest.filter(|(stored, _)| *stored > revision) else { return Ok(()) };
    let message = format!(
        "spec.fromMember: {member} has revision {revision}, and EtcdBackup {name:?} holds revision {stored}. Replace \
         fromMember with that etcdBackup, or set spec.acceptOlderMember to lose the difference"
    );
    Err(Reason::MemberBehindBackup.because(message))
}

/// The highest revision of this cluster that the backup is known to hold.
fn highest_revision(status: &EtcdBackupStatus, cluster: ClusterId) -> Option<i64> {
    let snapshot = status.last_backup.as_ref().filter(|backup| backup.member.cluster_id == cluster);
    let chain = status.continuous.as_ref().and_then(|log| log.chain.as_ref());
    let chain = chain.filter(|chain| chain.has_base && chain.cluster_id == cluster);
    snapshot.and(status.etcd_revision).max(chain.map(|chain| chain.stored.revision))
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;
    use crate::testing::at;

    #[test]
    fn a_password_that_etcd_would_refuse_is_named_by_its_field() {
        assert_eq!(check_length(&"é".repeat(36), "root", "spec.auth.rootSecret"), Ok(()));
        let finding = check_length(&"é".repeat(37), "root", "spec.auth.rootSecret").unwrap_err();
        assert!(finding.message.starts_with("spec.auth.rootSecret") && !finding.message.contains('é'), "{finding:?}");
    }

    #[test]
    fn a_backup_reaches_as_far_as_its_log_of_the_same_cluster() {
        let mut status = EtcdBackupStatus { etcd_revision: Some(10), ..EtcdBackupStatus::default() };
        let member = json!({"id": ClusterId(9), "clusterID": ClusterId(1)});
        status.last_backup = from_value(json!({"path": "", "size": 0, "sha256": "", "member": member})).unwrap();
        assert_eq!(highest_revision(&status, ClusterId(1)), Some(10));
        let stored = json!({"revision": 25, "time": at(0)});
        let chain = json!({"name": "", "clusterID": ClusterId(1), "encoding": "", "stored": stored, "hasBase": true});
        status.continuous = from_value(json!({"chain": chain})).unwrap();
        assert_eq!(
            (highest_revision(&status, ClusterId(1)), highest_revision(&status, ClusterId(2))),
            (Some(25), None)
        );
    }
}
