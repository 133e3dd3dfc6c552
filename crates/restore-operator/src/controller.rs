//! Reconciles an EtcdRestore: runs the stages, then writes status, events and metrics.

use jiff::Timestamp;
use kube::{Resource, ResourceExt};
use quorate_core::{
    api::{Condition, EtcdRestore, EtcdRestoreStatus},
    controller::{Next, ObjectKey, Reconciler},
    metrics::ObjectGauges,
    reason::condition::READY,
    runtime::Operator,
    status::StatusWriter,
};

use crate::{
    act::{KubeEffects, take_step},
    identity, metrics,
    objects::Settings,
    observe::observe,
    status::StatusBuilder,
    steps,
    view::RestoreView,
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
        let mut builder = StatusBuilder { status: restore.status.clone().unwrap_or_default(), now: Timestamp::now() };
        let (operator, settings, generation) = (&self.operator, &self.settings, restore.metadata.generation);
        let (key, mut next) = (ObjectKey::of(&restore), Next::OnChange);
        self.metrics.set(&key, metrics::series(&restore, &builder.status));
        match identity::of(&restore) {
            id if restore.is_inherited() => builder.inherited(id.ok(), restore.creation_timestamp().map(|time| time.0)),
            Err(finding) => {
                builder.status.observed_generation = generation;
                builder.blocked(finding);
            }
            Ok(id) if steps::is_final(&restore, &id) => builder.status.observed_generation = generation,
            Ok(id) => {
                let observed = observe(&operator.client(), &restore, &id).await?;
                let view = RestoreView::new(restore.clone(), id, observed, builder.now);
                let effects = KubeEffects { operator, settings, namespace: &key.namespace };
                (builder.status, next) = take_step(&view, settings, &effects).await?;
            }
        }
        let is_final =
            restore.spec.drill.is_none() && builder.status.phase == Some(quorate_core::api::RestorePhase::Failed);
        quorate_core::health::set_stalled(&mut builder.status.conditions, is_final, builder.now);
        let series = metrics::series(&restore, &builder.status);
        self.save(restore, builder.status).await?;
        self.metrics.set(&key, series);
        Ok(next)
    }

    fn forget(&self, key: &ObjectKey) {
        self.metrics.forget(key);
    }
}

impl Restores {
    /// Writes a status that has changed, and publishes an event if `Ready` has a new reason.
    async fn save(&self, restore: EtcdRestore, status: EtcdRestoreStatus) -> Result<(), kube::Error> {
        let before = restore.status.clone().unwrap_or_default();
        if before == status {
            return Ok(());
        }
        let object = restore.object_ref(&());
        StatusWriter::new(self.operator.client(), restore).write(&status).await?;

        let [old, new] = [&before, &status].map(|status| Condition::find(&status.conditions, READY));
        match new.filter(|new| old.is_none_or(|old| old.reason != new.reason)) {
            Some(new) if new.is_true() || status.reason.is_empty() => {
                self.operator.note(&object, &new.reason, &new.message).await;
            }
            Some(new) => self.operator.warn(&object, &new.reason, &new.message).await,
            None => {}
        }
        Ok(())
    }
}
