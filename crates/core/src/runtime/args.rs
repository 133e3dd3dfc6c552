//! The flags that every operator takes.

use std::{path::PathBuf, time::Duration};

use super::{
    go_flags::{Listen, boolean},
    scope::Scope,
};
use crate::{api::parse_duration, election::Timing};

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// Serve objects in every namespace, not only in the operator's own
    #[arg(long)]
    all_namespaces: bool,
    /// The operator's own namespace, which holds its Lease [default: that of the pod or kubeconfig]
    #[arg(long, env = "MY_POD_NAMESPACE")]
    pub(super) namespace: Option<String>,
    /// Run against this kubeconfig [default: $KUBECONFIG, ~/.kube/config, then the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub(super) kubeconfig: Option<PathBuf>,
    /// Where to serve /metrics, /healthz and /readyz [default: port 8080 on all addresses]
    #[arg(long, value_name = "HOST:PORT", value_parser = Listen::parse)]
    pub(super) listen_addr: Option<Listen>,
    /// Install or upgrade this operator's CRD [default: only under a program name of coreos/etcd-operator]
    #[arg(long, value_name = "BOOL", value_parser = boolean)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(super) create_crd: Option<bool>,
    /// The format of the log on stderr. RUST_LOG sets its level
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    pub(super) log_format: LogFormat,
    /// The Lease that this install's replicas compete for [default: quorate-<program>]
    #[arg(long, value_name = "NAME")]
    pub(super) lease_name: Option<String>,
    /// How long a standby waits for a renewal before it takes the lease
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = parse_duration)]
    lease_duration: Duration,
    /// How long the holder goes on working while it cannot renew
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    renew_deadline: Duration,
    /// The time between renewals, and between attempts to take the lease
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_duration)]
    retry_period: Duration,
    #[arg(skip)]
    cluster: Option<ClusterArgs>,
}

/// The flags that only the cluster operator takes, as in coreos/etcd-operator.
#[derive(Clone, Debug, clap::Args)]
pub struct ClusterArgs {
    /// Serve the clusters annotated etcd.database.coreos.com/scope=clusterwide, in every namespace
    #[arg(long, value_name = "BOOL", value_parser = boolean)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    cluster_wide: Option<bool>,
    /// Has no effect, and had none in coreos/etcd-operator
    #[arg(long, value_name = "DURATION")]
    gc_interval: Option<String>,
    /// Has no effect: this operator kills no pods at random
    #[arg(long, value_name = "LEVEL", allow_negative_numbers = true)]
    chaos_level: Option<i64>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

impl Args {
    /// Adds the cluster operator's flags, which also makes the scope annotation apply.
    pub fn for_clusters(self, cluster: ClusterArgs) -> Self {
        Self { cluster: Some(cluster), ..self }
    }

    pub(super) fn scope(&self, namespace: &str) -> Result<Scope, &'static str> {
        match (self.all_namespaces, self.cluster.as_ref().map(|cluster| cluster.cluster_wide == Some(true))) {
            (true, Some(true)) => Err("give only one of --all-namespaces and --cluster-wide"),
            (true, _) => Ok(Scope::All),
            (false, Some(true)) => Ok(Scope::ClusterWide),
            (false, Some(false)) => Ok(Scope::Unannotated(namespace.to_owned())),
            (false, None) => Ok(Scope::Namespace(namespace.to_owned())),
        }
    }

    /// The flags that were given, and that are taken only so that an old Deployment starts.
    pub(super) fn without_effect(&self) -> impl Iterator<Item = &'static str> {
        let given = self.cluster.iter().flat_map(|cluster| {
            [cluster.gc_interval.as_ref().map(|_| "--gc-interval"), cluster.chaos_level.map(|_| "--chaos-level")]
        });
        given.flatten()
    }

    pub(super) fn timing(&self) -> Result<Timing, &'static str> {
        let timing =
            Timing { lease: self.lease_duration, renew_deadline: self.renew_deadline, retry: self.retry_period };
        if timing.retry.is_zero() || timing.retry >= timing.renew_deadline {
            Err("--retry-period must be above zero and shorter than --renew-deadline")
        } else if timing.renew_deadline >= timing.lease {
            Err("--renew-deadline must be shorter than --lease-duration")
        } else if timing.lease > Duration::from_hours(24) {
            Err("--lease-duration must be at most 24h")
        } else {
            Ok(timing)
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::{Parser, error::ErrorKind};
    use quorate_fuzz::{Allowance, fuzz_text};

    use super::*;
    use crate::runtime::go_flags::parse_from;

    #[derive(Debug, Parser)]
    #[command(version)]
    struct Cli {
        #[command(flatten)]
        args: Args,
        #[command(flatten)]
        cluster: ClusterArgs,
    }

    fn parse(line: &str) -> Result<Args, ErrorKind> {
        let words = ["etcd-operator"].into_iter().chain(line.split_whitespace()).map(Into::into);
        parse_from::<Cli>(words).map(|cli| cli.args.for_clusters(cli.cluster)).map_err(|error| error.kind())
    }

    #[test]
    fn the_old_flags_are_read_as_go_reads_them() {
        let args = parse("-cluster-wide -create-crd=F -listen-addr :81 -chaos-level -1 --gc-interval=1.5h").unwrap();
        assert_eq!((args.scope("db"), args.create_crd), (Ok(Scope::ClusterWide), Some(false)));
        assert_eq!(args.without_effect().collect::<Vec<_>>(), ["--gc-interval", "--chaos-level"]);
        assert_eq!(args.listen_addr, Some(Listen::everywhere(81)));

        let args = parse("-cluster-wide --cluster-wide=false -create-crd -version=false").unwrap();
        assert_eq!((args.scope("db"), args.create_crd), (Ok(Scope::Unannotated("db".into())), Some(true)));
        assert!(parse("-cluster-wide --all-namespaces").unwrap().scope("db").is_err());
        for (line, outcome) in [
            ("-version", ErrorKind::DisplayVersion),
            ("-version=true", ErrorKind::DisplayVersion),
            ("-help", ErrorKind::DisplayHelp),
            ("-create-crd=no", ErrorKind::ValueValidation),
            // Go would read this as true, and drop the rest of the line.
            ("-create-crd false", ErrorKind::UnknownArgument),
        ] {
            assert_eq!(parse(line).err(), Some(outcome), "{line}");
        }
    }

    #[test]
    fn a_holder_must_give_up_before_a_standby_takes_over() {
        let timing = |flags: &[&str]| Cli::parse_from(["operator"].iter().chain(flags)).args.timing();
        assert!(timing(&[]).is_ok());
        assert!(timing(&["--lease-duration=10s"]).unwrap_err().starts_with("--renew-deadline"));
        assert!(timing(&["--retry-period=10s"]).unwrap_err().starts_with("--retry-period"));
        assert!(timing(&["--retry-period=0s"]).unwrap_err().starts_with("--retry-period"));
    }

    #[test]
    fn fuzzed_flags_are_read_or_refused() {
        // No -listen-addr, whose host would be looked up.
        let lines =
            ["-cluster-wide=T -create-crd=0 -chaos-level -1 -version=false", "--lease-duration 1m -retry-period=1s"];
        // clap keeps several records of each word.
        fuzz_text(&lines, Allowance { fixed: 256 << 10, per_input_byte: 128 }, |line| {
            parse(line).is_ok_and(|args| args.timing().is_ok() && args.scope("db").is_ok())
        });
    }
}
