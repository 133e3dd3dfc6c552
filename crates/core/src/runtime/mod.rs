//! The process around an operator: flags, logs, probes, metrics, signals and the lease.

use std::{
    env,
    io::{self, IsTerminal},
    path::Path,
    pin::pin,
    process::ExitCode,
    time::Duration,
};

use kube::{
    Api, Client, Config,
    client::ClientBuilder,
    config::{KubeConfigOptions, Kubeconfig},
    runtime::events::Reporter,
};
use prometheus_client::registry::Registry;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tower::{BoxError, limit::ConcurrencyLimitLayer, service_fn, timeout::TimeoutLayer};
use tracing_subscriber::EnvFilter;

use crate::{
    election::{self, ApiLease, Election},
    kubernetes,
    metrics::Reconciles,
};

mod args;
mod crd;
mod go_flags;
mod http;
mod old_lock;
mod operator;
mod permissions;
mod program;
mod scope;

use args::LogFormat;
pub use args::{Args, ClusterArgs};
pub use crd::Crd;
use go_flags::Listen;
pub use go_flags::parse_flags;
use old_lock::OldLocks;
pub(crate) use old_lock::is_theirs;
pub use operator::Operator;
pub use program::Program;
pub(crate) use scope::SCOPE_ANNOTATION;

/// The time that the API has to start answering a request.
const API_DEADLINE: Duration = Duration::from_secs(10);
/// Each request needs a connection of its own, and a thousand objects may be due at once. An open watch does not count.
const MAX_CONCURRENT_REQUESTS: usize = 32;
const DEADLINE_WITH_WAIT: Duration = Duration::from_secs(30);
/// Unoptimised builds copy whole futures on the stack, and outgrow the usual 2 MiB. Only what is touched costs memory.
const STACK: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0}")]
    Flags(&'static str),
    #[error("cannot find out how to reach Kubernetes (run in a pod, or pass --kubeconfig): {0}")]
    Infer(#[from] kube::config::InferConfigError),
    #[error("--kubeconfig: {0}")]
    Kubeconfig(#[from] kube::config::KubeconfigError),
    #[error("cannot make a Kubernetes client: {0}")]
    Client(BoxError),
    #[error("--listen-addr: cannot listen: {0}")]
    Listen(io::Error),
    #[error("the rules that were compiled in cannot be read: {0}")]
    Rules(String),
    #[error("cannot start: {0}")]
    Start(#[from] io::Error),
}

/// Runs the process until SIGTERM or SIGINT, and serves `registry` beside the shared metrics.
///
/// `term` is called each time the lease is won. Its future is dropped when the lease is lost or coreos/etcd-operator
/// starts running. All work must end with that future: keep any task that it spawns in a `JoinSet` or behind an
/// abort-on-drop handle.
pub fn run<F: Future<Output = ()>>(
    program: &Program,
    args: &Args,
    registry: Registry,
    term: impl Fn(Operator) -> F,
) -> ExitCode {
    start_logging(args.log_format);
    // The work is I/O. A thread for each core of a large node would only cost memory.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).thread_stack_size(STACK).enable_all().build();
    let outcome = runtime.map_err(Error::Start).and_then(|runtime| {
        let outcome = runtime.block_on(serve(program, args, registry, term));
        // A DNS lookup cannot be cancelled, and must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn serve<F: Future<Output = ()>>(
    program: &Program,
    args: &Args,
    mut registry: Registry,
    term: impl Fn(Operator) -> F,
) -> Result<(), Error> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let timing = args.timing().map_err(Error::Flags)?;
    let config = configure(args.kubeconfig.as_deref()).await?;
    // The lease and the old lock have a client of their own, so that a renewal never queues behind the work.
    let (client, lease_client) = (connect(config.clone())?, connect(config)?);
    let namespace = args.namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
    let lease = args.lease_name.clone().unwrap_or_else(|| format!("quorate-{}", program.name));
    let pod = env::var("MY_POD_NAME").unwrap_or_else(|_| program.name.to_owned());
    // With the pod's UID a restarted container resumes its own lease. No two live processes share one.
    let uid = env::var("MY_POD_UID").unwrap_or_else(|_| format!("{:016x}", rand::random::<u64>()));

    let (metrics, reconciles) = register_metrics(&mut registry);
    if let Some(listener) = listen(program, args).await.map_err(Error::Listen)? {
        tokio::spawn(http::serve(listener, registry));
    }

    let operator = Operator {
        client: client.clone(),
        scope: args.scope(&namespace).map_err(Error::Flags)?,
        namespace: namespace.clone(),
        install: format!("{namespace}/{lease}"),
        reporter: Reporter { controller: program.name.to_owned(), instance: Some(pod.clone()) },
        reconciles,
        old_operators: Default::default(),
        warned: Default::default(),
    };
    let serving = operator.scope.namespace().unwrap_or("all namespaces");
    let version = env!("CARGO_PKG_VERSION");
    tracing::info!(version, install = operator.install, serving, "{} started", program.name);
    args.without_effect().for_each(|flag| tracing::warn!("{flag} has no effect"));

    let (crd, installs_crd) = (&program.crd, args.create_crd.unwrap_or_else(|| program.has_old_name()));
    let mut needed = permissions::listed(program.rules, operator.scope.namespace()).map_err(Error::Rules)?;
    needed.extend(permissions::for_lease(&namespace, &lease));
    if installs_crd {
        needed.extend(permissions::for_crd(&crd.name()));
    }
    let mut shutdown = pin!(async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
    });
    tokio::select! {
        () = &mut shutdown => return Ok(()),
        () = permissions::wait_for(&client, needed) => {}
    }

    let old_locks =
        OldLocks::new(Operator { client: lease_client.clone(), ..operator.clone() }, program.old_name, installs_crd);
    // Do not change the CRD while the old operator runs: the status subresource would discard its status writes.
    let work = || async {
        crd::prepare(&client, crd, installs_crd).await;
        term(operator.clone()).await;
    };
    let store = ApiLease { api: Api::namespaced(lease_client, &namespace), name: lease };
    let election = Election { store, identity: format!("{pod}_{uid}"), timing, metrics };
    tokio::select! {
        () = election.run(|| old_locks.while_clear(work), shutdown) => {}
        () = old_locks.keep() => {}
    }
    Ok(())
}

async fn listen(program: &Program, args: &Args) -> io::Result<Option<TcpListener>> {
    let port = if program.has_old_name() { program.old_port } else { Some(http::DEFAULT_PORT) };
    match args.listen_addr.clone().or(port.map(Listen::everywhere)) {
        Some(Listen(addresses)) => TcpListener::bind(addresses.as_slice()).await.map(Some),
        None => Ok(None),
    }
}

fn register_metrics(registry: &mut Registry) -> (election::Metrics, Reconciles) {
    let (lease, reconciles) = (election::Metrics::default(), Reconciles::register(registry));
    registry.register("quorate_lease_held", "Whether this process holds the lease", lease.held.clone());
    registry.register("quorate_lease_acquired", "Terms that this process began", lease.acquired.clone());
    registry.register("quorate_lease_lost", "Terms that ended without a shutdown", lease.lost.clone());
    (lease, reconciles)
}

async fn configure(kubeconfig: Option<&Path>) -> Result<Config, Error> {
    let mut config = match kubeconfig {
        Some(path) => {
            Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default()).await?
        }
        None => Config::infer().await?,
    };
    // A repeated request would act on an observation that has grown stale. The next reconcile decides again.
    config.default_retry = false;
    // Catches a stalled body. It must exceed the 90 s that a pooled connection may idle, since that time counts too.
    config.read_timeout = Some(Duration::from_secs(120));
    Ok(config)
}

fn connect(config: Config) -> Result<Client, Error> {
    let client = kubernetes::client(&config).map_err(Error::Client)?;
    let send = move |request| {
        let client = client.clone();
        async move { client.send(request).await }
    };
    let builder = ClientBuilder::new(service_fn(send), config.default_namespace);
    let builder = builder.with_layer(&TimeoutLayer::new(API_DEADLINE));
    let queued = builder.with_layer(&ConcurrencyLimitLayer::new(MAX_CONCURRENT_REQUESTS)).build();
    let namespace = queued.default_namespace().to_owned();
    // A timeout layer would not count the time that a request spends in the queue.
    let send = move |request| {
        let queued = queued.clone();
        async move { Ok::<_, BoxError>(tokio::time::timeout(DEADLINE_WITH_WAIT, queued.send(request)).await??) }
    };
    Ok(Client::new(service_fn(send), namespace))
}

fn start_logging(format: LogFormat) {
    // kube_runtime's own spans repeat ours at length.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info,kube_runtime=warn"));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).with_target(false);
    match format {
        LogFormat::Text => log.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{controller::ObjectKey, metrics::reference};

    #[test]
    fn the_reference_lists_each_shared_metric_and_a_standby_describes_no_object() {
        let mut registry = Registry::default();
        let (_, reconciles) = register_metrics(&mut registry);
        reconciles.listed("theirs/lease");
        reconciles.set_old_operators("ours/lease", &["old".to_owned()].into());
        reconciles.set_failing(&ObjectKey { namespace: "theirs".into(), name: "db".into() }, true);
        reference::assert_documented(&registry, include_str!("../../../../docs/metrics.md"), "Every operator");
        reconciles.end_term();
        assert!(!reference::samples(&registry).concat().contains("theirs"));
    }
}
