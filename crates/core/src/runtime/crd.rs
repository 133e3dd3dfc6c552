//! Installs the operator's CRD, or waits for that of coreos/etcd-operator to be replaced.

use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client, CustomResourceExt, ResourceExt,
    api::{ApiResource, Patch, PatchParams},
};

const RECHECK: Duration = Duration::from_secs(1);

/// Its schema takes megabytes, so it is made only to be installed.
pub struct Crd {
    resource: fn() -> ApiResource,
    definition: fn() -> CustomResourceDefinition,
}

impl Crd {
    pub const fn of<K: CustomResourceExt>() -> Self {
        Self { resource: K::api_resource, definition: crate::api::crd::<K> }
    }

    pub(super) fn name(&self) -> String {
        let ApiResource { plural, group, .. } = (self.resource)();
        format!("{plural}.{group}")
    }
}

/// Returns once status can be written, or if the kind is not installed at all: the watches wait for that.
pub(super) async fn prepare(client: &Client, crd: &Crd, install: bool) {
    let name = crd.name();
    let mut last_logged = String::new();
    let mut wait = async |why: String| {
        if why != last_logged {
            tracing::warn!("{why}");
            last_logged = why;
        }
        tokio::time::sleep(RECHECK).await;
    };
    if install {
        while let Err(error) = apply(client, (crd.definition)()).await {
            wait(format!("--create-crd: cannot install the CRD {name}: {error}")).await;
        }
        tracing::info!("the CRD {name} is up to date");
    }
    loop {
        match has_status(client, &(crd.resource)()).await {
            Ok(Some(true)) => return,
            Ok(None) if !install => return,
            Ok(_) if install => wait(format!("waiting for the API to serve the CRD {name}")).await,
            Ok(_) => {
                let fix = "Use kubectl replace with the chart's crd.yaml, or run with --create-crd";
                wait(format!("nothing is done while the CRD {name} is that of coreos/etcd-operator. {fix}")).await;
            }
            Err(error) => wait(format!("cannot ask how the CRD {name} is served: {error}")).await,
        }
    }
}

async fn apply(client: &Client, mut crd: CustomResourceDefinition) -> Result<(), kube::Error> {
    // The old operator's CRD has this set to true, and an apply that omits it would leave it so.
    crd.spec.preserve_unknown_fields = Some(false);
    let api = Api::<CustomResourceDefinition>::all(client.clone());
    api.patch(&crd.name_any(), &PatchParams::apply("quorate").force(), &Patch::Apply(&crd)).await.map(drop)
}

/// `None` if the kind is not served. Asks discovery, which needs no permission on CRDs.
async fn has_status(client: &Client, kind: &ApiResource) -> Result<Option<bool>, kube::Error> {
    let served = match client.list_api_group_resources(&kind.api_version).await {
        Ok(list) => list.resources,
        // Match on the code, because this response is plain text and has no reason.
        Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
        Err(error) => return Err(error),
    };
    let has = |name: &str| served.iter().any(|resource| resource.name == name);
    let plural = &kind.plural;
    Ok(has(plural).then(|| has(&format!("{plural}/status"))))
}
