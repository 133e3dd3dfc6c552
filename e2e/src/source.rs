//! An etcd in a hand-made StatefulSet, to move in from. It is called `old`, and so has the Service `old-client`.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{Authority, Etcd, Namespace, condition, eventually, holds, kubectl};

pub struct Source {
    pub etcd: Etcd,
    size: usize,
}

impl Source {
    /// `domain` follows `old-0.old` in its members' names. With an authority, both ports use mutual TLS.
    pub async fn start(
        ns: &Namespace,
        size: usize,
        version: &str,
        domain: &str,
        tls: Option<&Authority>,
    ) -> Result<Self> {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = |pod: &str, port: u16| format!("{scheme}://{pod}.old{domain}:{port}");
        let peers: Vec<_> =
            (0..size).map(|ordinal| format!("old-{ordinal}={}", url(&format!("old-{ordinal}"), 2380))).collect();
        let mut command = vec![
            "etcd".to_owned(),
            "--name=$(POD)".to_owned(),
            "--data-dir=/var/etcd/data".to_owned(),
            "--listen-metrics-urls=http://0.0.0.0:2381".to_owned(),
            format!("--listen-client-urls={scheme}://0.0.0.0:2379"),
            format!("--listen-peer-urls={scheme}://0.0.0.0:2380"),
            format!("--advertise-client-urls={}", url("$(POD)", 2379)),
            format!("--initial-advertise-peer-urls={}", url("$(POD)", 2380)),
            format!("--initial-cluster={}", peers.join(",")),
        ];
        let mut etcd = ns.etcd("old");
        if let Some(authority) = tls {
            let members = format!("*.old.{}.svc", ns.name);
            let hosts = [format!("{members}.{}", ns.testbed.domain), members, format!("old-client.{}.svc", ns.name)];
            authority.issue("old", &hosts)?.store(ns, "old-tls", "tls").await?;
            let flags = [
                "client-cert-auth",
                "cert-file=/tls/tls.crt",
                "key-file=/tls/tls.key",
                "trusted-ca-file=/tls/tls-ca.crt",
            ];
            command.extend(flags.iter().flat_map(|flag| [format!("--{flag}"), format!("--peer-{flag}")]));
            etcd.tls = Some(authority.issue("client", &[])?);
        }
        let labels = json!({"app": "old"});
        let service = |name: &str, mut spec: Value| {
            (spec["selector"], spec["ports"]) = (labels.clone(), json!([{"name": "client", "port": 2379}]));
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
        };
        let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "2Gi"}}});
        let set = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "old"}, "spec": {
            "replicas": size, "serviceName": "old", "podManagementPolicy": "Parallel", "selector": {"matchLabels": labels},
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
            "template": {"metadata": {"labels": labels}, "spec": {
                "securityContext": ns.security_context(),
                "volumes": [{"name": "tls", "secret": {"secretName": "old-tls", "optional": true}}],
                "containers": [{
                    "name": "etcd", "image": format!("quay.io/coreos/etcd:v{version}"), "command": command,
                    "env": [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
                    "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
                    "readinessProbe": {"httpGet": {"path": "/health?exclude=NOSPACE", "port": 2381}, "periodSeconds": 1, "timeoutSeconds": 3},
                    "volumeMounts": [{"name": "data", "mountPath": "/var/etcd"}, {"name": "tls", "mountPath": "/tls"}],
                }],
            }},
        }});
        let headless = service("old", json!({"clusterIP": "None", "publishNotReadyAddresses": true}));
        ns.apply(
            &json!({"apiVersion": "v1", "kind": "List", "items": [headless, service("old-client", json!({})), set]})
                .to_string(),
        )
        .await?;
        let source = Self { etcd, size };
        source.ready().await?;
        Ok(source)
    }

    async fn ready(&self) -> Result<()> {
        eventually("the source to serve", async || {
            self.etcd.client().await?.get("ready", None).await?;
            holds!(self.etcd.serving().await?.len() == self.size, "some members do not")
        })
        .await
    }

    pub async fn enable_auth(&mut self, password: &str) -> Result<()> {
        let mut client = self.etcd.client().await?;
        client.user_add("root", password, None).await?;
        client.user_grant_role("root", "root").await?;
        client.auth_enable().await?;
        self.etcd.password = Some(password.to_owned());
        Ok(())
    }

    /// Sets `takeOver`, and runs each command that status names until the source is out.
    pub async fn hand_over_to(&self, new: &Etcd) -> Result<()> {
        new.edit(json!({"bootstrap": {"join": {"takeOver": true}}})).await?;
        for replicas in (0..self.size).rev() {
            let status = new.says("Ready", "TakingOver", &format!("--replicas={replicas}")).await?;
            let message = condition(&status, "Ready")["message"].as_str().unwrap_or_default();
            let (_, command) = message.split_once("kubectl ").context("no command")?;
            kubectl(&command.split(' ').collect::<Vec<_>>()).await?;
        }
        new.until("the source to be out", |status| status["join"]["phase"] == "Done").await.map(drop)
    }
}
