//! The condition `Recoverable`.

use jiff::{SignedDuration, Timestamp};
use quorate_core::{
    api::{EtcdBackupStatus, EtcdCluster, StoredKit},
    reason::{Finding, Reason, condition::RECOVERABLE},
};

/// Nothing tells when the last client has its new certificate.
const NOTICE: SignedDuration = SignedDuration::from_hours(24);

pub fn stored(status: &mut EtcdBackupStatus, kit: StoredKit, cluster: &EtcdCluster, now: Timestamp) {
    let finding = judge(&kit, cluster, now);
    finding.condition(RECOVERABLE, finding.reason == Reason::KitStored).set_in(&mut status.conditions, now);
    status.kit = Some(kit);
}

pub fn failed(status: &mut EtcdBackupStatus, cause: &Finding, now: Timestamp) {
    let message = format!("the store lacks the present recovery kit: {}", cause.message);
    Reason::KitNotWritten.because(message).condition(RECOVERABLE, false).set_in(&mut status.conditions, now);
}

/// For a backup that names no EtcdCluster.
pub fn forget(status: &mut EtcdBackupStatus) {
    status.kit = None;
    status.conditions.retain(|condition| condition.type_ != RECOVERABLE);
}

fn judge(kit: &StoredKit, cluster: &EtcdCluster, now: Timestamp) -> Finding {
    let spec = &cluster.spec;
    let makes_passwords = spec
        .auth
        .as_ref()
        .is_some_and(|auth| auth.root_secret.is_none() || auth.users.iter().any(|user| user.password_secret.is_none()));
    let lacking = match (spec.auto_tls().is_some(), makes_passwords) {
        _ if kit.secrets.is_some() => None,
        (true, _) => Some("CA is"),
        (false, true) => Some("passwords are"),
        (false, false) => None,
    };
    match (kit.authority_changed_at.filter(|at| now.duration_since(*at) < NOTICE), lacking) {
        (Some(at), _) => Reason::AuthorityChanged.because(format!(
            "at {at:.0} the cluster was found under another CA than that of the backups before. Clients that hold the \
             earlier certificates are locked out until they get the new ones"
        )),
        (None, Some(what)) => Reason::SecretsNotInKit.because(format!(
            "the cluster's {what} in no backup, so a recovery from the bucket would lock its clients out. {}",
            match spec.recovery {
                None => "Set spec.recovery.recipients in the EtcdCluster",
                Some(_) => "The cluster operator has not encrypted its Secrets: see the EtcdCluster's conditions",
            }
        )),
        (None, None) if kit.secrets.is_some() => Reason::KitStored.because("the store has the specs and the Secrets"),
        (None, None) => Reason::KitStored.because("the store has the specs, and none of the Secrets that they name"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn it_is_false_while_a_recovery_would_lock_clients_out_and_for_a_day_after_one_has() {
        let reason = |spec: Value, secrets: Option<&str>, changed: Option<&str>| {
            let kit =
                json!({"key": "", "hash": "", "clusterUID": "", "secrets": secrets, "authorityChangedAt": changed});
            let cluster = EtcdCluster::new("db", from_value(spec).unwrap());
            judge(&from_value(kit).unwrap(), &cluster, "2026-03-02T12:00:00Z".parse().unwrap()).reason
        };
        let tls = || json!({"size": 1, "TLS": {"auto": {}}});
        assert_eq!(reason(tls(), None, None), Reason::SecretsNotInKit);
        assert_eq!(reason(json!({"size": 1, "auth": {}}), None, None), Reason::SecretsNotInKit);
        assert_eq!(reason(json!({"size": 1, "auth": {"rootSecret": "mine"}}), None, None), Reason::KitStored);
        assert_eq!(reason(tls(), Some("id"), Some("2026-03-01T12:00:01Z")), Reason::AuthorityChanged);
        assert_eq!(reason(tls(), Some("id"), Some("2026-03-01T12:00:00Z")), Reason::KitStored);
    }
}
