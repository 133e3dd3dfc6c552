//! The restore operator's real reconcile, and a model of the EtcdRestore.

use std::{cell::RefCell, convert::Infallible, rc::Rc};

use cluster_operator::observe::{Offer, SurvivorRestore, finished_restore};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};
use kube::ResourceExt;
use quorate_core::{
    api::{EtcdCluster, EtcdRestore, KeysStatus, PodPolicy, ResolvedSource},
    reason::Finding,
    seed::{Outcome, container},
};
use restore_operator::simulation::{
    Effects, Inputs, Observed, Progress, RestoreView, Settings, Target, Unresolved, identity, is_final, take_step,
};
use serde_json::json;

use crate::{
    model::Model,
    operator::{Reconcile, next_step},
};

pub const CLUSTER_UID: &str = "db";

#[derive(Default)]
pub struct Objects {
    pub restore: Option<EtcdRestore>,
    /// The pod of a restore of keys. It has done its work as soon as it exists.
    pub pod: Option<Pod>,
    pub pods_run: u32,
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
        model.offers = objects.restore.iter().filter_map(|restore| Offer::of(restore, CLUSTER_UID)).collect();
        model.survivor_restores =
            objects.restore.iter().filter_map(|restore| SurvivorRestore::of(restore, CLUSTER_UID)).collect();
        model.finished_restores =
            objects.restore.iter().filter_map(|restore| finished_restore(restore, &model.cluster)).collect();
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

    /// In the operator's own order: the EtcdRestore, then the cluster.
    async fn observe(&self) -> Option<RestoreView> {
        let restore = self.objects.borrow().restore.clone()?;
        let id = identity(&restore).ok().filter(|id| !is_final(&restore, id))?;
        next_step().await;
        let target = Target::Present(Box::new(self.model.borrow().cluster.clone()));
        let pod = self.objects.borrow().pod.clone();
        Some(RestoreView::new(restore, id, Observed { target, pod, ..Observed::default() }, self.model.borrow().now()))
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

    async fn create(&self, mut pod: Pod, _: &PodPolicy) -> Result<(), String> {
        let exit = json!({"exitCode": 0, "message": json!(Outcome::Keys(Box::default())).to_string()});
        let job = json!({"name": container::FETCH, "state": {"terminated": exit}});
        pod.status = serde_json::from_value(json!({"containerStatuses": [job]})).unwrap();
        self.write("create the pod", |objects, _| {
            let status = objects.restore.as_ref().and_then(|restore| restore.status.as_ref());
            assert!(status.is_some_and(|status| status.keys.is_some()), "the revision to undo to is not recorded");
            objects.pods_run += u32::from(objects.pod.replace(pod).is_none());
        })
        .await;
        Ok(())
    }

    async fn delete(&self, _: &Pod) -> Result<(), Infallible> {
        self.write("delete the pod", |objects, _| objects.pod = None).await;
        Ok(())
    }

    async fn set_finalizers(&self, restore: &EtcdRestore, finalizers: Vec<String>) -> Result<(), Infallible> {
        self.update(&format!("finalizers {finalizers:?}"), restore, |stored| *stored.finalizers_mut() = finalizers)
            .await;
        Ok(())
    }

    async fn warn(&self, _: &EtcdRestore, _: &Finding) {}

    async fn resolve(&self, _: &EtcdRestore) -> Result<ResolvedSource, Unresolved> {
        Ok(ResolvedSource { path: "bucket/db".into(), ..ResolvedSource::default() })
    }

    async fn inputs(&self, view: &RestoreView) -> Result<Inputs, Finding> {
        next_step().await;
        Ok(Inputs { store: view.restore.spec.store().unwrap(), ..Inputs::default() })
    }

    async fn revision(&self, cluster: &EtcdCluster) -> Result<KeysStatus, Finding> {
        let cluster_id = cluster.status.as_ref().and_then(|status| status.cluster_id).unwrap();
        Ok(KeysStatus { since: 1, cluster_id, result: None })
    }

    async fn progress(&self, _: &Pod) -> Option<Progress> {
        None
    }
}
