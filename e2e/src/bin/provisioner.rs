//! Gives the testbed's volume claims a file system of their size each. The classes are in `testbed/storage.yaml`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use clap::Parser;
use futures::StreamExt;
use k8s_openapi::{
    api::core::v1::{PersistentVolume, PersistentVolumeClaim},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{Controller, controller::Action},
};
use quorate_core::api::parse_bytes;
use quorate_e2e::stock;
use serde_json::json;

const NAME: &str = "quorate.test/loop";
/// The smallest XFS. Smaller claims are rounded up, as a cloud does.
const SMALLEST: u64 = 300 << 20;
/// A claim that asks to grow beyond this meets a driver that fails.
const LARGEST: u64 = 64 << 30;

#[derive(Parser)]
struct Args {
    #[arg(long)]
    kubeconfig: PathBuf,
    /// Where the volumes are mounted. Every node must see those mounts at this path.
    #[arg(long)]
    root: PathBuf,
    /// The script `testbed/volume`.
    #[arg(long)]
    tool: PathBuf,
}

struct Provisioner {
    client: Client,
    root: PathBuf,
    tool: PathBuf,
}

impl Provisioner {
    async fn run(&self, command: &str, volume: &str, bytes: u64) -> Result<()> {
        stock(&self.tool, &[command, &self.root.join(volume).to_string_lossy(), &bytes.to_string()]).await.map(drop)
    }

    /// Admission lets the request change only where the class allows it.
    async fn grow(&self, claim: &PersistentVolumeClaim, volume: &str, size: &Quantity, bytes: u64) -> Result<()> {
        let has = claim.status.as_ref().and_then(|status| parse_bytes(status.capacity.as_ref()?.get("storage")?));
        if has.is_none_or(|has| has >= bytes) {
            return Ok(());
        }
        let (capacity, params) = (json!({"storage": size}), PatchParams::default());
        let status = if bytes > LARGEST {
            let message = "a volume has at most 64Gi";
            json!({"conditions": [{"type": "ControllerResizeError", "status": "True", "message": message}]})
        } else {
            self.run("grow", volume, bytes).await?;
            let grown = Patch::Merge(json!({"spec": {"capacity": capacity}}));
            Api::<PersistentVolume>::all(self.client.clone()).patch(volume, &params, &grown).await?;
            json!({"capacity": capacity, "conditions": null})
        };
        Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &claim.namespace().context("no namespace")?)
            .patch_status(&claim.name_any(), &params, &Patch::Merge(json!({"status": status})))
            .await?;
        Ok(())
    }

    async fn serve(&self, claim: &PersistentVolumeClaim) -> Result<()> {
        let annotation = |key: &str| claim.annotations().get(key).map(String::as_str);
        if annotation("volume.kubernetes.io/storage-provisioner") != Some(NAME)
            || claim.metadata.deletion_timestamp.is_some()
        {
            return Ok(());
        }
        let spec = claim.spec.as_ref().context("no spec")?;
        let size = spec.resources.as_ref().and_then(|r| r.requests.as_ref()?.get("storage")).context("no size")?;
        let bytes = parse_bytes(size).context("no size in bytes")?;
        if let Some(volume) = &spec.volume_name {
            return self.grow(claim, volume, size, bytes).await;
        }

        let name = format!("pvc-{}", claim.uid().context("no UID")?);
        let path = self.root.join(&name);
        self.run("create", &name, bytes.max(SMALLEST)).await?;
        let capacity = json!({"storage": if bytes < SMALLEST { json!(SMALLEST.to_string()) } else { json!(size) }});
        let mut volume = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": NAME}},
            "spec": {
                "capacity": capacity,
                "accessModes": spec.access_modes,
                "storageClassName": spec.storage_class_name,
                "persistentVolumeReclaimPolicy": "Delete",
                "claimRef": {"namespace": claim.namespace(), "name": claim.name_any(), "uid": claim.uid()},
            },
        });
        // The scheduler selects a node only for a class that waits for its first pod.
        if let Some(node) = annotation("volume.kubernetes.io/selected-node") {
            let on_node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
            volume["spec"]["nodeAffinity"] =
                json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}});
            volume["spec"]["local"] = json!({"path": path});
        } else {
            volume["spec"]["hostPath"] = json!({"path": path, "type": "Directory"});
        }
        let volumes = Api::<PersistentVolume>::all(self.client.clone());
        volumes.patch(&name, &PatchParams::apply(NAME), &Patch::Apply(volume)).await?;
        Ok(())
    }

    async fn reclaim(&self, volume: &PersistentVolume) -> Result<()> {
        let ours = volume.annotations().get("pv.kubernetes.io/provisioned-by").is_some_and(|by| by == NAME);
        let released = volume.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Released");
        let policy = volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref());
        if !ours || !released || policy != Some("Delete") || volume.metadata.deletion_timestamp.is_some() {
            return Ok(());
        }
        self.run("remove", &volume.name_any(), 0).await?;
        Api::<PersistentVolume>::all(self.client.clone()).delete(&volume.name_any(), &Default::default()).await?;
        Ok(())
    }
}

fn next(object: &impl ResourceExt, outcome: Result<()>) -> Result<Action, std::convert::Infallible> {
    Ok(outcome.map(|()| Action::await_change()).unwrap_or_else(|error| {
        eprintln!("{}: {error:#}", object.name_any());
        Action::requeue(Duration::from_secs(1))
    }))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let client = quorate_e2e::connect(&args.kubeconfig).await?;
    let provisioner = Arc::new(Provisioner { client: client.clone(), root: args.root, tool: args.tool });
    let claims = Controller::new(Api::<PersistentVolumeClaim>::all(client.clone()), Default::default()).run(
        async |claim, this| next(&*claim, this.serve(&claim).await),
        |_, never, _| match *never {},
        provisioner.clone(),
    );
    let volumes = Controller::new(Api::<PersistentVolume>::all(client), Default::default()).run(
        async |volume, this| next(&*volume, this.reclaim(&volume).await),
        |_, never, _| match *never {},
        provisioner,
    );
    tokio::join!(claims.count(), volumes.count());
    Ok(())
}
