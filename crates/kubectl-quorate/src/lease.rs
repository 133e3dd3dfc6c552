//! Reads an operator's Lease to tell whether it is running. While it is not, status is stale.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;

use crate::{
    output::{relative, warn},
    session::Session,
};

/// Allows for a clock that differs from the operator's.
const SKEW: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub enum Liveness {
    Alive,
    Stopped(String),
    Unknown(String),
}

/// `install` is a `status.managedBy`.
pub async fn liveness(session: &Session, install: &str) -> Liveness {
    let (namespace, name) = install.split_once('/').unwrap_or((&session.namespace, install));
    match session.within(namespace).find::<Lease>(name).await {
        Ok(lease) => from_lease(install, lease, Timestamp::now()),
        Err(failure) => Liveness::Unknown(failure.message),
    }
}

pub async fn warn_if_stopped(session: &Session, operator: &str, install: Option<&str>) {
    if let Some(install) = install
        && let Liveness::Stopped(why) = liveness(session, install).await
    {
        warn(&format!("the {operator} operator does not seem to run: {why}"));
    }
}

fn from_lease(install: &str, lease: Option<Lease>, now: Timestamp) -> Liveness {
    let spec = lease.and_then(|lease| lease.spec).unwrap_or_default();
    let term = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or(0).into());
    match spec.renew_time.filter(|_| spec.holder_identity.is_some_and(|holder| !holder.is_empty())) {
        Some(renewed) if now.duration_since(renewed.0) <= term + SKEW => Liveness::Alive,
        Some(renewed) => {
            Liveness::Stopped(format!("the Lease {install} was last renewed {}", relative(renewed.0, now)))
        }
        None => Liveness::Stopped(format!("no operator holds the Lease {install}")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{NOW, ago, object};

    #[test]
    fn only_a_lease_that_is_held_and_renewed_is_alive() {
        for (holder, age, is_alive) in [("pod", 5, true), ("pod", -30, true), ("pod", 76, false), ("", 1, false)] {
            let renewed = format!("{:.6}", ago(age));
            let spec = json!({"holderIdentity": holder, "renewTime": renewed, "leaseDurationSeconds": 15});
            assert_eq!(
                from_lease("a/b", object(json!({"spec": spec})), NOW) == Liveness::Alive,
                is_alive,
                "{holder} {age}"
            );
        }
        assert_ne!(from_lease("a/b", None, NOW), Liveness::Alive);
    }
}
