//! A pod that does nothing, to take up room or to call from.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Namespace, merged};

pub struct IdlePod {
    namespace: Namespace,
    name: String,
}

impl Namespace {
    /// Starts BusyBox with this request for CPU and these further fields of a pod's spec, and waits until it runs.
    pub async fn idle_pod(&self, name: &str, spec: Value, cpu: &str) -> Result<IdlePod> {
        let usual = json!({
            "terminationGracePeriodSeconds": 0,
            "securityContext": self.security_context(),
            "containers": [{
                "name": "idle",
                "image": "local.test/busybox:1",
                "resources": {"requests": {"cpu": cpu}},
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        });
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": merged(usual, spec)});
        self.apply(&pod.to_string()).await?;
        self.kubectl(&["wait", "pod", name, "--for=condition=Ready", "--timeout=3m"]).await?;
        Ok(IdlePod { namespace: self.clone(), name: name.into() })
    }
}

impl IdlePod {
    /// Fetches a page from inside the pod. `None` means that the connection was refused or got no answer.
    pub async fn get(&self, address: SocketAddr, path: &str) -> Result<Option<String>> {
        let url = format!("http://{address}{path}");
        // A call that `timeout` ends has the exit code 143.
        let wget = ["exec", &self.name, "--", "busybox", "timeout", "5", "busybox", "wget", "-qO-", &url];
        match self.namespace.kubectl(&wget).await {
            Err(error)
                if ["Connection refused", "exit code 143"].iter().any(|sign| error.to_string().contains(sign)) =>
            {
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}
