//! The flags that every operator takes.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use crate::{api::parse_duration, election::Timing};

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// Serve objects in every namespace, not only in the operator's own
    #[arg(long)]
    pub(super) all_namespaces: bool,
    /// The operator's own namespace, which holds its Lease [default: that of the pod or kubeconfig]
    #[arg(long, env = "MY_POD_NAMESPACE")]
    pub(super) namespace: Option<String>,
    /// Run against this kubeconfig [default: $KUBECONFIG, ~/.kube/config, then the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub(super) kubeconfig: Option<PathBuf>,
    /// Where to serve /metrics, /healthz and /readyz [default: port 8080 on all addresses]
    #[arg(long, value_name = "IP:PORT")]
    pub(super) listen_addr: Option<SocketAddr>,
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
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

impl Args {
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
    use clap::Parser;

    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        args: super::Args,
    }

    #[test]
    fn a_holder_must_give_up_before_a_standby_takes_over() {
        let timing = |flags: &[&str]| Cli::parse_from(["operator"].iter().chain(flags)).args.timing();
        assert!(timing(&[]).is_ok());
        assert!(timing(&["--lease-duration=10s"]).unwrap_err().starts_with("--renew-deadline"));
        assert!(timing(&["--retry-period=10s"]).unwrap_err().starts_with("--retry-period"));
        assert!(timing(&["--retry-period=0s"]).unwrap_err().starts_with("--retry-period"));
    }
}
