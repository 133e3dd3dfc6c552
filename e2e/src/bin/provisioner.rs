//! Gives the testbed's volume claims a directory each. The classes are in `testbed/storage.yaml`.

use std::{fs::Permissions, io::ErrorKind, os::unix::fs::PermissionsExt, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use clap::Parser;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{Controller, controller::Action},
};
use serde_json::json;

const NAME: &str = "quorate.test/directory";

#[derive(Parser)]
struct Args {
    #[arg(long)]
    kubeconfig: PathBuf,
    /// Where the directories go. Every node must see it at this path.
    #[arg(long)]
    root: PathBuf,
}

struct Provisioner {
    client: Client,
    root: PathBuf,
}

impl Provisioner {
    async fn serve(&self, claim: &PersistentVolumeClaim) -> Result<()> {
        let annotation = |key: &str| claim.annotations().get(key).map(String::as_str);
        if annotation("volume.kubernetes.io/storage-provisioner") != Some(NAME)
            || claim.metadata.deletion_timestamp.is_some()
        {
            return Ok(());
        }
        let spec = claim.spec.as_ref().context("no spec")?;
        let size = spec.resources.as_ref().and_then(|r| r.requests.as_ref()?.get("storage")).context("no size")?;
        let capacity = json!({"storage": size});
        let volumes = Api::<PersistentVolume>::all(self.client.clone());
        let params = PatchParams::default();

        if let Some(volume) = &spec.volume_name {
            // Admission lets the request change only where the class allows it.
            let has = claim.status.as_ref().and_then(|status| status.capacity.as_ref()?.get("storage"));
            if has.is_some_and(|has| has != size) {
                volumes.patch(volume, &params, &Patch::Merge(json!({"spec": {"capacity": capacity}}))).await?;
                let namespace = claim.namespace().context("no namespace")?;
                Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &namespace)
                    .patch_status(&claim.name_any(), &params, &Patch::Merge(json!({"status": {"capacity": capacity}})))
                    .await?;
            }
            return Ok(());
        }

        let name = format!("pvc-{}", claim.uid().context("no UID")?);
        let path = self.root.join(&name);
        tokio::fs::create_dir_all(&path).await?;
        tokio::fs::set_permissions(&path, Permissions::from_mode(0o777)).await?;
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
        match tokio::fs::remove_dir_all(self.root.join(volume.name_any())).await {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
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
    let provisioner = Arc::new(Provisioner { client: client.clone(), root: args.root });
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
