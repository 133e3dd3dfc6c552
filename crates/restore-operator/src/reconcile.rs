//! One pass over an EtcdRestore: observe, plan, act, report.

use jiff::Timestamp;
use kube::{Api, Resource, ResourceExt, api::PostParams};
use quorate_core::{
    api::{Condition, EtcdRestore, EtcdRestoreStatus},
    controller::{Next, ObjectKey, Reconciler},
    metrics::ObjectGauges,
    runtime::Operator,
};

use crate::{
    act::pass,
    donor::Settings,
    identity,
    live::Live,
    metrics,
    observe::observe,
    plan,
    report::{READY, Report},
};

pub struct Restores {
    pub operator: Operator,
    pub settings: Settings,
    pub metrics: ObjectGauges,
}

impl Drop for Restores {
    fn drop(&mut self) {
        self.metrics.forget_all();
    }
}

impl Reconciler for Restores {
    type Object = EtcdRestore;
    type Error = kube::Error;
    const CONDITIONS: &'static [&'static str] = &[READY];

    async fn reconcile(&self, restore: EtcdRestore) -> Result<Next, kube::Error> {
        let mut report = Report { status: restore.status.clone().unwrap_or_default(), now: Timestamp::now() };
        let (key, mut next) = (ObjectKey::of(&restore), Next::OnChange);
        self.metrics.set(&key, metrics::series(&restore, &report.status));
        match identity::of(&restore) {
            id if restore.is_inherited() => report.inherited(id.ok(), restore.creation_timestamp().map(|it| it.0)),
            Err(note) => {
                report.status.observed_generation = restore.metadata.generation;
                report.obstacle(note);
            }
            Ok(id) if plan::is_final(&restore, &id) => report.status.observed_generation = restore.metadata.generation,
            Ok(id) => {
                let world = observe(&self.operator.client(), restore.clone(), id).await?;
                let live =
                    Live { operator: &self.operator, settings: &self.settings, namespace: &world.donor.namespace };
                (report.status, next) = pass(&world, report.now, &self.settings, &live).await?;
            }
        }
        let series = metrics::series(&restore, &report.status);
        self.save(restore, report.status).await?;
        self.metrics.set(&key, series);
        Ok(next)
    }

    fn forget(&self, key: &ObjectKey) {
        self.metrics.forget(key);
    }
}

impl Restores {
    /// The write carries the resourceVersion that the pass began with, so a holder that was replaced offers nothing.
    async fn save(&self, restore: EtcdRestore, status: EtcdRestoreStatus) -> Result<(), kube::Error> {
        let before = restore.status.clone().unwrap_or_default();
        if before == status {
            return Ok(());
        }
        let api = Api::<EtcdRestore>::namespaced(self.operator.client(), &restore.namespace().unwrap_or_default());
        let restore = EtcdRestore { status: Some(status.clone()), ..restore };
        api.replace_status(&restore.name_any(), &PostParams::default(), &restore).await?;

        let [old, new] = [&before, &status].map(|status| Condition::find(&status.conditions, READY));
        match new.filter(|new| old.is_none_or(|old| old.reason != new.reason)) {
            Some(new) if new.is_true() || status.reason.is_empty() => {
                self.operator.note(&restore.object_ref(&()), &new.reason, &new.message).await;
            }
            Some(new) => self.operator.warn(&restore.object_ref(&()), &new.reason, &new.message).await,
            None => {}
        }
        Ok(())
    }
}
