//! How Argo CD and Flux judge an object.

use anyhow::{Context, Result, ensure};
use quorate_e2e::{Namespace, condition, eventually, holds, repository, stock};
use serde_json::Value;

/// What Argo CD and kstatus call it.
pub type Verdicts = [&'static str; 2];
pub const HEALTHY: Verdicts = ["Healthy", "Current"];
pub const SUSPENDED: Verdicts = ["Suspended", "Current"];
pub const WAITING: Verdicts = ["Progressing", "InProgress"];
pub const FAILED: Verdicts = ["Degraded", "Failed"];
pub const RETRYING: Verdicts = ["Degraded", "InProgress"];

pub async fn judge(object: &Value) -> Result<[String; 2]> {
    Ok([argo_cd(object).await?, kstatus(object).to_owned()])
}

/// Waits for these verdicts, and for this reason of `Ready`. Fails if either tool would have given up on the way.
pub async fn becomes(ns: &Namespace, kind: &str, name: &str, reason: &str, expected: Verdicts) -> Result<()> {
    let mut gave_up = None;
    eventually(&format!("{kind} {name} to be {expected:?} with {reason}"), async || {
        let object = ns.get(kind, name).await?;
        let verdicts = judge(&object).await?;
        if verdicts != expected && (verdicts[0] == FAILED[0] || verdicts[1] == FAILED[1]) {
            gave_up = Some(object["status"]["conditions"].clone());
        }
        let has_reason = condition(&object["status"], "Ready")["reason"] == reason;
        holds!(verdicts == expected && has_reason, "{verdicts:?}: {:#}", object["status"])
    })
    .await?;
    ensure!(gave_up.is_none(), "on the way {kind} {name} counted as failed: {:#}", gave_up.unwrap_or_default());
    Ok(())
}

/// Runs the shipped check, without the libraries that Argo CD leaves out.
async fn argo_cd(object: &Value) -> Result<String> {
    let patch = std::fs::read_to_string(repository().join("examples/argocd-health.yaml"))?;
    let key = format!(
        "resource.customizations.health.etcd.database.coreos.com_{}",
        object["kind"].as_str().context("no kind")?
    );
    let patch: Value = serde_saphyr::from_str(&patch)?;
    let check = patch["data"][&key].as_str().context(key)?;
    let program = format!(
        "obj = {}\nlocal write = io.write\ngetmetatable('').__index, string, math, io, os = nil\n\
         write((function()\n{check}\nend)().status)",
        lua(object)
    );
    stock(format!("{}/lua/bin/lua", std::env::var("TOOLS")?), &["-e", &program]).await
}

fn lua(value: &Value) -> String {
    let table = |entries: Vec<String>| format!("{{{}}}", entries.join(","));
    match value {
        Value::Null => "nil".to_owned(),
        Value::String(text) => format!("[====[{text}]====]"),
        Value::Array(items) => table(items.iter().map(lua).collect()),
        Value::Object(fields) => table(fields.iter().map(|(key, value)| format!("[{key:?}]={}", lua(value))).collect()),
        plain => plain.to_string(),
    }
}

/// The rules that kstatus has for a kind that it does not know.
fn kstatus(object: &Value) -> &'static str {
    let (metadata, status) = (&object["metadata"], &object["status"]);
    let of = |type_| condition(status, type_)["status"].as_str();
    let is_behind = status.get("observedGeneration").is_some_and(|observed| *observed != metadata["generation"]);
    match (of("Reconciling"), of("Stalled"), of("Ready")) {
        _ if metadata["deletionTimestamp"].is_string() => "Terminating",
        _ if is_behind => "InProgress",
        (Some("True"), ..) => "InProgress",
        (_, Some("True"), _) => "Failed",
        (.., Some("True") | None) => "Current",
        _ => "InProgress",
    }
}
