//! Fills an etcd with data that compresses about as a Kubernetes cluster's does.

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{StreamExt, TryStreamExt, stream};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{Etcd, eventually};

/// The text repeats after this much, which is further back than zstd looks.
const PERIOD: usize = 16 << 20;
/// Many objects to a value, or a gigabyte would take minutes to write. A snapshot copies pages and cannot tell.
const VALUE: usize = 255 << 10;

impl Etcd {
    /// Writes keys under `/ballast/` until the database has about this many bytes, and returns its size.
    /// Beyond 2 GiB, raise `etcd.quota` first.
    pub async fn grow_to(&self, bytes: u64) -> Result<u64> {
        let (text, client) = (objects(), self.client().await?);
        let present = u64::try_from(client.clone().status().await?.db_size())? / VALUE as u64;
        let put = async |number: u64| {
            let from = number as usize % (PERIOD / VALUE) * VALUE;
            let (key, value) = (format!("/ballast/{number:06}"), &text[from..from + VALUE]);
            eventually("a write", async || Ok(client.kv_client().put(key.as_str(), value, None).await.map(drop)?)).await
        };
        stream::iter(present..bytes / VALUE as u64).map(put).buffer_unordered(8).try_collect::<()>().await?;
        Ok(client.clone().status().await?.db_size().try_into()?)
    }
}

/// Pods as JSON, with random names, UIDs, digests and addresses. After every fourth, a Secret of 1.5 kB of noise.
fn objects() -> Vec<u8> {
    let mut random = StdRng::seed_from_u64(1);
    let mut text = String::new();
    for number in 0.. {
        if text.len() >= PERIOD {
            break;
        }
        let (app, port): (u16, u16) = (random.random_range(0..400), random.random());
        let [uid, owner, image, container] = [(); 4].map(|()| random.random::<u128>());
        let time = jiff::Timestamp::UNIX_EPOCH
            + jiff::SignedDuration::from_secs(random.random_range(1_700_000_000..1_800_000_000));
        let conditions = ["Initialized", "Ready", "ContainersReady", "PodScheduled"].map(|kind| {
            format!(r#"{{"type":"{kind}","status":"True","lastProbeTime":null,"lastTransitionTime":"{time}"}}"#)
        });
        text += &format!(
            r#"{{"kind":"Pod","apiVersion":"v1","metadata":{{"name":"app-{app}-{port:x}","namespace":"team-{team}",
"uid":"{uid:x}","creationTimestamp":"{time}","labels":{{"app.kubernetes.io/name":"app-{app}"}},
"ownerReferences":[{{"apiVersion":"apps/v1","kind":"ReplicaSet","name":"app-{app}","uid":"{owner:x}","controller":true}}]}},
"spec":{{"containers":[{{"name":"main","image":"registry.example/app-{app}@sha256:{image:x}","imagePullPolicy":"IfNotPresent",
"ports":[{{"containerPort":{port},"protocol":"TCP"}}],"resources":{{"requests":{{"cpu":"{app}m","memory":"128Mi"}}}},
"volumeMounts":[{{"name":"kube-api-access","readOnly":true,"mountPath":"/var/run/secrets/kubernetes.io/serviceaccount"}}],
"terminationMessagePath":"/dev/termination-log","terminationMessagePolicy":"File"}}],"restartPolicy":"Always",
"dnsPolicy":"ClusterFirst","serviceAccountName":"default","nodeName":"node-{node}","schedulerName":"default-scheduler",
"tolerations":[{{"key":"node.kubernetes.io/not-ready","operator":"Exists","effect":"NoExecute","tolerationSeconds":300}},
{{"key":"node.kubernetes.io/unreachable","operator":"Exists","effect":"NoExecute","tolerationSeconds":300}}]}},
"status":{{"phase":"Running","conditions":[{conditions}],"podIP":"10.{node}.{team}.7","startTime":"{time}",
"containerStatuses":[{{"name":"main","ready":true,"restartCount":0,"containerID":"containerd://{container:x}"}}]}}}}"#,
            team = app % 30,
            node = port % 200,
            conditions = conditions.join(","),
        );
        if number % 4 == 0 {
            let mut noise = [0u8; 1500];
            random.fill(&mut noise[..]);
            text += &format!(r#"{{"kind":"Secret","data":{{"tls.key":"{}"}}}}"#, BASE64_STANDARD.encode(noise));
        }
    }
    text.into_bytes()
}
