//! Installs the operator's CRD, or waits for that of coreos/etcd-operator to be replaced.

use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};

const RECHECK: Duration = Duration::from_secs(1);

/// Returns once status can be written, or if the kind is not installed at all: the watches wait for that.
pub(super) async fn prepare(client: &Client, crd: &CustomResourceDefinition, install: bool) {
    let name = crd.name_any();
    let mut said = String::new();
    let mut wait = async |why: String| {
        if why != said {
            tracing::warn!("{why}");
            said = why;
        }
        tokio::time::sleep(RECHECK).await;
    };
    if install {
        while let Err(error) = apply(client, crd.clone()).await {
            wait(format!("--create-crd: cannot install the CRD {name}: {error}")).await;
        }
        tracing::info!("the CRD {name} is up to date");
    }
    loop {
        match has_status(client, crd).await {
            Ok(Some(true)) => return,
            Ok(None) if !install => return,
            Ok(_) if install => wait(format!("waiting for the API to serve the CRD {name}")).await,
            Ok(_) => {
                let cure = "Use kubectl replace with the chart's crd.yaml, or run with --create-crd";
                wait(format!("nothing is done while the CRD {name} is that of coreos/etcd-operator. {cure}")).await;
            }
            Err(error) => wait(format!("cannot ask how the CRD {name} is served: {error}")).await,
        }
    }
}

async fn apply(client: &Client, mut crd: CustomResourceDefinition) -> Result<(), kube::Error> {
    // Set on a CRD that the old operator made, and an apply that does not name it leaves it set.
    crd.spec.preserve_unknown_fields = Some(false);
    let api = Api::<CustomResourceDefinition>::all(client.clone());
    api.patch(&crd.name_any(), &PatchParams::apply("quorate").force(), &Patch::Apply(&crd)).await.map(drop)
}

/// `None` if the kind is not served. Asks discovery, which needs no right to CRDs.
async fn has_status(client: &Client, crd: &CustomResourceDefinition) -> Result<Option<bool>, kube::Error> {
    let version = crd.spec.versions.first().map_or("", |version| &version.name);
    let served = match client.list_api_group_resources(&format!("{}/{version}", crd.spec.group)).await {
        Ok(list) => list.resources,
        // By code: the answer is plain text, with no reason.
        Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
        Err(error) => return Err(error),
    };
    let has = |name: &str| served.iter().any(|resource| resource.name == name);
    let plural = &crd.spec.names.plural;
    Ok(has(plural).then(|| has(&format!("{plural}/status"))))
}
