//! A second replica of each operator, outside any pod. It is frozen but never killed, so a leak would show in it.

use std::{cell::Cell, fs::File, process::Stdio};

use anyhow::{Context, Result, ensure};
use quorate_e2e::{Install, Namespace, Operator, stock};
use tokio::process::{Child, Command};

/// As `e2e/values.yaml` sets them for the pods.
const LEASE_FLAGS: [&str; 3] = ["--lease-duration=10s", "--renew-deadline=7s", "--retry-period=1s"];

pub struct Operators(Vec<Outsider>);

struct Outsider {
    operator: Operator,
    process: Child,
    /// In MiB, after each storm.
    heaps: Vec<f64>,
    /// A standby does no work, and so leaks nothing.
    has_held: Cell<bool>,
}

impl Operators {
    pub fn start(ns: &Namespace) -> Result<Self> {
        let programs = crate::programs()?;
        let start = |operator: Operator| {
            let mut command = Command::new(programs.join(operator.name()));
            command.args(["--all-namespaces", "--namespace", Install::NAMESPACE, "--listen-addr=127.0.0.1:0"]);
            command.args(LEASE_FLAGS).arg("--kubeconfig").arg(ns.testbed.state.join("kubeconfig"));
            command.envs(Operator::ENVIRONMENT);
            if operator == Operator::Restore {
                command.arg("--image=quorate:dev");
            }
            let log = File::create(ns.testbed.state.join(format!("log/{}.log", operator.name())))?;
            let process = command.stdout(Stdio::null()).stderr(log).kill_on_drop(true).spawn()?;
            anyhow::Ok(Outsider { operator, process, heaps: Vec::new(), has_held: Cell::new(false) })
        };
        Operator::ALL.into_iter().map(start).collect::<Result<_>>().map(Self)
    }

    pub async fn signal(&self, operator: Operator, signal: &str) -> Result<()> {
        let id = self.0.iter().find(|replica| replica.operator == operator).and_then(|replica| replica.process.id());
        stock("kill", &["-s", signal, &id.context("it has ended")?.to_string()]).await.map(drop)
    }

    /// Records the memory of each, and fails if one has ended.
    pub fn weigh(&mut self) -> Result<String> {
        let mut sizes = Vec::new();
        for Outsider { operator, process, heaps, .. } in &mut self.0 {
            let ended = process.try_wait()?;
            ensure!(ended.is_none(), "{} has ended: {ended:?}", operator.name());
            let status = std::fs::read_to_string(format!("/proc/{}/status", process.id().context("no process")?))?;
            let kib = status.split_once("RssAnon:").and_then(|(_, rest)| rest.split_whitespace().next());
            let heap = kib.context("no RssAnon")?.parse::<f64>()? / 1024.0;
            heaps.push(heap);
            sizes.push(format!("{} {heap:.1} MiB", operator.name()));
        }
        Ok(sizes.join(", "))
    }

    pub fn note_holder(&self, operator: Operator) {
        self.0.iter().filter(|replica| replica.operator == operator).for_each(|replica| replica.has_held.set(true));
    }

    /// Fails if one ends well above its peak in the first half of the run.
    pub fn check_growth(&self) -> Result<()> {
        for Outsider { operator, heaps, has_held, .. } in &self.0 {
            let name = operator.name();
            if heaps.len() < 2 || !has_held.get() {
                println!("{name}: memory not checked, which takes two storms and a turn at the lease");
                continue;
            }
            let early = heaps[..heaps.len().div_ceil(2)].iter().copied().fold(0.0, f64::max);
            ensure!(heaps.last() <= Some(&(early * 1.25 + 2.0)), "the memory of {name} grew: {heaps:.1?} MiB");
            println!("{name}: {heaps:.1?} MiB after each storm");
        }
        Ok(())
    }
}
