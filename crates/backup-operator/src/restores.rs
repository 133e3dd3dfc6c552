//! The snapshots that the EtcdRestores beside a schedule use.

use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ListParams},
};
use quorate_archive::InUse;
use quorate_core::api::{EtcdRestore, RestorePhase};
use serde_json::{Value, from_value};

use crate::{cluster::read_optional, failure::Failure};

pub async fn snapshots_in_use(client: &Client, namespace: &str) -> Result<Vec<InUse>, Failure> {
    // Untyped, so that a restore with a bad field still keeps its snapshot.
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &ApiResource::erase::<EtcdRestore>(&()));
    let restores = read_optional(api.list(&ListParams::default())).await.map_err(|cause| {
        Failure::new(
            "RetentionFailed",
            format!("cannot tell which snapshots this namespace's EtcdRestores use: {cause}"),
        )
    })?;
    Ok(restores.into_iter().flatten().flat_map(|restore| used_by(&restore.data)).collect())
}

fn used_by(restore: &Value) -> Vec<InUse> {
    let (spec, status) = (&restore["spec"], &restore["status"]);
    let is_finished = from_value(status["phase"].clone()).is_ok_and(RestorePhase::is_final);
    // A drill holds its snapshot only while it runs.
    let is_resting = spec["drill"].is_object() && status["drill"]["runningSince"].is_null();
    let resolved = Some(&status["source"]["path"]).filter(|_| !is_resting);
    // A restore that still waits has not resolved the object that it names.
    let named = ["s3", "abs", "gcs", "oss"].map(|store| &spec[store]["path"]);
    let paths = resolved.into_iter().chain(named).filter_map(Value::as_str);
    paths.map(|path| InUse { path: path.to_owned(), is_finished }).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_restore_uses_what_it_names_or_resolved_and_a_drill_only_while_it_runs() {
        let source = json!({"path": "b/db_v7"});
        for (spec, status, is_finished) in [
            (json!({"s3": source}), json!(null), Some(false)),
            (json!({"etcdBackup": {}}), json!({"source": source, "phase": "Staging"}), Some(false)),
            (json!({"etcdBackup": {}}), json!({"source": source, "phase": "Succeeded"}), Some(true)),
            (json!({"drill": {}}), json!({"source": source, "drill": {"runningSince": "now"}}), Some(false)),
            (json!({"drill": {}}), json!({"source": source, "drill": {}}), None),
        ] {
            let expected = is_finished.map(|is_finished| InUse { path: "b/db_v7".into(), is_finished });
            assert_eq!(used_by(&json!({"spec": spec, "status": status})), expected.as_slice(), "{spec} {status}");
        }
    }
}
