//! Something for each operator to do that needs no other operator.

use anyhow::Result;
use quorate_e2e::{Bucket, Namespace, Operator, Store, chosen_etcd};
use serde_json::{Value, json};

/// Creates an object of the operator's kind, and waits for its answer: a cluster that is available, or a condition
/// about a backup or restore whose Secret and cluster are missing. Returns the status.
pub async fn answered(ns: &Namespace, operator: Operator, name: &str) -> Result<Value> {
    let mut bucket = Bucket::named(ns, Store::S3, "missing")?;
    bucket.secret = "missing".into();
    let spec = match operator {
        Operator::Cluster => json!({"size": 1, "version": chosen_etcd()}),
        Operator::Backup => bucket.backup_spec("key", &[ns.etcd("missing").url()]),
        Operator::Restore => bucket.restore_spec("key", "missing"),
    };
    ns.put(operator.kind(), name, spec).await?;
    if operator == Operator::Cluster {
        return ns.etcd(name).available().await;
    }
    let names_the_cause = |status: &Value| status["conditions"].to_string().contains("missing");
    ns.status(operator.kind(), name, "a condition that names what is missing", names_the_cause).await
}
