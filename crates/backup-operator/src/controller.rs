//! Runs the stages in their order for each EtcdBackup.

use std::{
    collections::HashMap,
    num::NonZeroUsize,
    process::ExitCode,
    sync::{Mutex, PoisonError},
};

use futures::{
    StreamExt,
    channel::mpsc,
    future::{AbortHandle, abortable},
};
use prometheus_client::registry::Registry;
use quorate_core::{
    api::EtcdBackup,
    controller::{self, Next, ObjectKey, Reconciler},
    reason::condition::READY,
    runtime,
};

use crate::{
    act::{self, Clients, Context, Live},
    clock,
    metrics::Metrics,
    observe::{
        Observed,
        demands::{self, Demands},
    },
    status, steps, view,
};

const PROGRAM: runtime::Program = runtime::Program {
    name: "backup-operator",
    old_name: "etcd-backup-operator",
    old_port: None,
    rules: include_str!("../../../charts/backup-operator/rules.yaml"),
    crd: runtime::Crd::of::<EtcdBackup>(),
};

/// The backup operator's own flags.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Options {
    /// Let an EtcdBackup that names no Secret use this process's cloud identity
    #[arg(long)]
    ambient_credentials: bool,
    /// How many snapshots may be uploaded at once. One store gets at most half of what the others leave free, and
    /// one namespace two thirds
    #[arg(long, value_name = "COUNT", default_value = "10")]
    max_concurrent_backups: NonZeroUsize,
}

/// Runs the operator until it is told to stop.
pub fn run(args: &runtime::Args, options: Options) -> ExitCode {
    let mut registry = Registry::default();
    let metrics = Metrics::register(&mut registry);
    runtime::run(&PROGRAM, args, registry, |operator| {
        let (trigger, triggers) = mpsc::unbounded();
        let clients = Live { operator: operator.clone(), ambient_credentials: options.ambient_credentials };
        let context = Context::new(clients, options.max_concurrent_backups, metrics.clone(), trigger);
        let triggers = futures::stream::select(triggers, demands::triggers(&operator));
        controller::run(operator, Backups::new(context), triggers.boxed())
    })
}

pub struct Backups<C> {
    context: Context<C>,
    /// Cancels the reconcile of an object that is deleted during an upload.
    running: Mutex<HashMap<ObjectKey, AbortHandle>>,
}

impl<C: Clients> Backups<C> {
    pub fn new(context: Context<C>) -> Self {
        Self { context, running: Mutex::default() }
    }
}

impl<C: Clients> Reconciler for Backups<C> {
    type Object = EtcdBackup;
    type Error = kube::Error;
    const CONDITIONS: &'static [&'static str] = &[READY];
    const OLD_FINALIZER: Option<&'static str> = Some("backup-operator-periodic");

    async fn reconcile(&self, backup: EtcdBackup) -> Result<Next, kube::Error> {
        let key = ObjectKey::of(&backup);
        if backup.metadata.deletion_timestamp.is_some() {
            self.forget(&key);
            return Ok(Next::OnChange);
        }
        let demands = Demands::read(self.context.clients.kube(), &backup).await;
        let observed = Observed { backup, follower: self.context.followers.report(&key), demands, now: clock::now() };
        let view = view::build(&observed);
        let step = steps::next(&view);
        let status = status::of(view, &step);
        let (work, handle) = abortable(act::apply(&self.context, &observed.backup, demands, step, status));
        self.running.lock().unwrap_or_else(PoisonError::into_inner).insert(key, handle);
        work.await.unwrap_or(Ok(Next::OnChange))
    }

    fn forget(&self, key: &ObjectKey) {
        if let Some(reconcile) = self.running.lock().unwrap_or_else(PoisonError::into_inner).remove(key) {
            reconcile.abort();
        }
        self.context.followers.stop(key);
        self.context.audits.forget(key);
        self.context.metrics.forget(key);
    }
}

impl<C> Drop for Backups<C> {
    fn drop(&mut self) {
        self.context.metrics.forget_all();
    }
}
