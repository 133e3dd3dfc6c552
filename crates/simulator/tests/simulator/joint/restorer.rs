//! The restore operator's real reconcile, and a model of the EtcdRestore and its donor.

use std::{cell::RefCell, convert::Infallible, rc::Rc};

use cluster_operator::observe::{Offer, SurvivorRestore};
use k8s_openapi::{
    api::core::v1::{Pod, Secret, Service},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::ResourceExt;
use quorate_core::{
    api::{EtcdRestore, ResolvedSource},
    reason::Finding,
};
use restore_operator::simulation::{
    CheckError, Contents, Donor, DonorObject, DonorProgress, Effects, Located, Observed, RestoreView, Settings, Target,
    identity, is_final, running_pod, take_step,
};

use crate::{
    model::Model,
    operator::{Reconcile, next_step},
};

pub const CLUSTER_UID: &str = "db";
const BACKUP_REVISION: i64 = 7;

#[derive(Default)]
pub struct Objects {
    pub restore: Option<EtcdRestore>,
    pub pod: Option<Pod>,
    pub service: Option<Service>,
    pub secret: Option<Secret>,
    /// The revision of the data in the donor's pod.
    revision: Option<i64>,
    pub writes: u64,
}

#[derive(Clone)]
pub struct Restorer {
    pub model: Rc<RefCell<Model>>,
    pub objects: Rc<RefCell<Objects>>,
}

impl Restorer {
    /// Changes the objects, collects the garbage, and shows the cluster operator what is left.
    pub fn change(&self, what: &str, change: impl FnOnce(&mut Objects, &mut Model)) {
        let (objects, model) = (&mut *self.objects.borrow_mut(), &mut *self.model.borrow_mut());
        model.log(|| what.to_owned());
        change(objects, model);
        objects
            .restore
            .take_if(|restore| restore.metadata.deletion_timestamp.is_some() && restore.finalizers().is_empty());
        if objects.restore.is_none() {
            (objects.pod, objects.service, objects.secret) = (None, None, None);
        }
        objects.revision = objects.revision.filter(|_| objects.pod.is_some());
        model.offers = objects.restore.iter().filter_map(|restore| Offer::of(restore, CLUSTER_UID)).collect();
        model.survivor_restores =
            objects.restore.iter().filter_map(|restore| SurvivorRestore::of(restore, CLUSTER_UID)).collect();
        model.donor_serves = Some(objects.revision.is_some() && objects.service.is_some() && objects.secret.is_some());
    }

    pub fn delete_restore(&self) {
        self.change("FAULT the EtcdRestore is deleted", |objects, model| {
            model.surprises += 1;
            if let Some(restore) = &mut objects.restore {
                restore.metadata.deletion_timestamp = Some(Time(model.now()));
                restore.metadata.resource_version = Some(model.next_version());
            }
        });
    }

    /// The donor's kubelet.
    pub fn tick(&self) {
        if self.objects.borrow().pod.as_ref().is_none_or(|pod| pod.status.is_some()) {
            return;
        }
        self.change("    the donor runs", |objects, model| {
            let pod = objects.pod.as_mut().unwrap();
            pod.status = running_pod("").status;
            let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
            objects.revision = match volumes.find_map(|volume| volume.persistent_volume_claim.as_ref()) {
                None => Some(BACKUP_REVISION),
                Some(claim) => {
                    let name = &claim.claim_name;
                    model.require(claim.read_only == Some(true), || format!("the donor can change {name}"));
                    model.require(!model.pods.contains_key(name), || format!("{name} was copied while it had a pod"));
                    model.data(name).map(|data| data.revision)
                }
            };
        });
    }

    pub fn start_reconcile(&self) -> Reconcile {
        let this = self.clone();
        Reconcile(Box::pin(async move {
            let Some(view) = this.observe().await else { return };
            let Ok((status, _)) = take_step(&view, &Settings::default(), &this).await;
            if status != view.status {
                let ready = status.conditions.first().map(|ready| format!("{}: {}", ready.reason, ready.message));
                this.update(&format!("status {ready:?}"), &view.restore, |stored| stored.status = Some(status)).await;
            }
        }))
    }

    /// In the operator's own order: the EtcdRestore, its donor, the cluster.
    async fn observe(&self) -> Option<RestoreView> {
        let restore = self.objects.borrow().restore.clone()?;
        let id = identity(&restore).ok().filter(|id| !is_final(&restore, id))?;
        let status = restore.status.clone().unwrap_or_default();
        next_step().await;
        let mut donor = Donor::named(&restore, status.id.as_ref().unwrap_or(&id));
        {
            let objects = self.objects.borrow();
            (donor.pod, donor.service, donor.secret) =
                (objects.pod.clone(), objects.service.clone(), objects.secret.clone());
        }
        next_step().await;
        let target = Target::Present(Box::new(self.model.borrow().cluster.clone()));
        Some(RestoreView::new(restore, id, Observed { donor, others: Vec::new(), target }, self.model.borrow().now()))
    }

    async fn write(&self, what: &str, change: impl FnOnce(&mut Objects, &mut Model)) {
        next_step().await;
        self.objects.borrow_mut().writes += 1;
        self.change(&format!("  restore operator: {what}"), change);
    }

    /// Has no effect if the object has changed since it was read.
    async fn update(&self, what: &str, read: &EtcdRestore, update: impl FnOnce(&mut EtcdRestore)) {
        self.write(what, |objects, model| {
            if let Some(stored) =
                objects.restore.as_mut().filter(|stored| stored.resource_version() == read.resource_version())
            {
                update(stored);
                stored.metadata.resource_version = Some(model.next_version());
            }
        })
        .await;
    }
}

impl Effects for Restorer {
    type Error = Infallible;

    async fn create(&self, object: DonorObject) -> Result<(), String> {
        self.write(&format!("create the donor's {}", kind(&object)), |objects, model| match object {
            DonorObject::Pod(mut pod) => {
                pod.metadata.uid = Some(model.next_version());
                objects.pod.get_or_insert(pod);
            }
            DonorObject::Service(service) => _ = objects.service.get_or_insert(service),
            DonorObject::Secret(secret) => _ = objects.secret.get_or_insert(secret),
        })
        .await;
        Ok(())
    }

    async fn delete(&self, object: DonorObject) -> Result<(), Infallible> {
        self.write(&format!("delete the donor's {}", kind(&object)), |objects, _| match object {
            DonorObject::Pod(_) => objects.pod = None,
            DonorObject::Service(_) => objects.service = None,
            DonorObject::Secret(_) => objects.secret = None,
        })
        .await;
        Ok(())
    }

    async fn set_finalizers(&self, restore: &EtcdRestore, finalizers: Vec<String>) -> Result<(), Infallible> {
        self.update(&format!("finalizers {finalizers:?}"), restore, |stored| *stored.finalizers_mut() = finalizers)
            .await;
        Ok(())
    }

    async fn warn(&self, _: &EtcdRestore, _: &Finding) {}

    async fn resolve(&self, _: &EtcdRestore) -> Result<ResolvedSource, Finding> {
        Ok(ResolvedSource { path: "bucket/db".into(), ..ResolvedSource::default() })
    }

    async fn locate(&self, restore: &EtcdRestore, _: &ResolvedSource) -> Result<Located, Finding> {
        let store = restore.spec.store().unwrap().unwrap();
        Ok(Located { store, etag: None })
    }

    async fn progress(&self, _: &RestoreView) -> Option<DonorProgress> {
        None
    }

    async fn inspect(&self, _: &RestoreView) -> Result<Contents, CheckError> {
        next_step().await;
        let revision = self.objects.borrow().revision;
        let no_answer = || CheckError::NoAnswer(quorate_core::etcd::Error::Failed("refused".into()));
        revision.map(|revision| Contents { revision, keys: 0 }).ok_or_else(no_answer)
    }
}

fn kind(object: &DonorObject) -> &'static str {
    match object {
        DonorObject::Pod(_) => "pod",
        DonorObject::Service(_) => "Service",
        DonorObject::Secret(_) => "Secret",
    }
}
