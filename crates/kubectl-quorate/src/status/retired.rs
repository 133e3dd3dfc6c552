//! The claims that a cluster no longer uses, and that keep their storage until somebody deletes them.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;

use quorate_core::api::{EtcdCluster, parse_bytes};
use serde::Serialize;

use crate::{
    output::{bytes, command, count, or_dash, plain},
    session::Session,
};

#[derive(Serialize)]
pub struct Claim {
    name: String,
    /// In bytes. Absent if the claim could not be read, and in a list of clusters.
    size: Option<u64>,
}

pub(super) fn of(cluster: &EtcdCluster) -> Vec<Claim> {
    cluster
        .status
        .iter()
        .flat_map(|status| &status.retired_volumes)
        .map(|name| Claim { name: name.clone(), size: None })
        .collect()
}

/// The right to read claims is optional.
pub(super) async fn measure(session: &Session, claims: &mut [Claim]) {
    for claim in claims {
        let found = session.find::<PersistentVolumeClaim>(&claim.name).await.ok().flatten();
        claim.size = found.and_then(|found| parse_bytes(found.status?.capacity?.get("storage")?));
    }
}

/// The lines for the label "Retired claims".
pub(super) fn describe(claims: &[Claim], namespace: &str) -> Vec<String> {
    if claims.is_empty() {
        return Vec::new();
    }
    let each = claims.iter().map(|claim| format!("{}, {}", plain(&claim.name), or_dash(claim.size.map(bytes))));
    let names = claims.iter().map(|claim| claim.name.as_str());
    let release = command(["kubectl", "delete", "pvc", "--namespace", namespace].into_iter().chain(names));
    each.chain([format!("to release {} and the earlier data there: {release}", count(claims.len(), "claim"))]).collect()
}
