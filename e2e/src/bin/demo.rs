//! Creates, backs up and restores an etcd cluster, with the commands that a user would type.

use std::{
    io::Write,
    path::PathBuf,
    process::{Command, ExitCode, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use quorate_core::api::DEFAULT_VERSION;
use quorate_e2e::{Install, Operator, Testbed, chosen_etcd, repository};

const NAMESPACE: &str = "quorate-demo";
/// Marks what an earlier demo made, which is all that this one may replace.
const OURS: &str = "app.kubernetes.io/part-of=quorate-demo";
const TIMEOUT: &str = "--timeout=5m";

/// Creates, backs up and restores an etcd cluster: on the testbed, or on your own Kubernetes.
#[derive(Parser)]
#[command(name = "e2e/run demo", bin_name = "e2e/run demo")]
struct Args {
    /// Use the current context of this kubeconfig in place of the testbed. It needs a default storage class
    #[arg(long, value_name = "FILE", requires = "image")]
    kubeconfig: Option<PathBuf>,
    /// The image from `e2e/run image`, by a name under which that cluster has it or can pull it
    #[arg(long, value_name = "NAME:TAG", requires = "kubeconfig")]
    image: Option<String>,
    /// An image with `minio` on its path [default: the one in examples/store.yaml]
    #[arg(long, value_name = "NAME:TAG", requires = "kubeconfig")]
    store_image: Option<String>,
}

struct Demo {
    kubeconfig: PathBuf,
}

impl Demo {
    /// Returns what a command printed. No word of the commands here has a space in it.
    fn quietly(&self, line: &str, input: &str) -> Result<String> {
        let mut words = line.split_whitespace();
        let mut child = Command::new(words.next().context("no command")?)
            .args(words)
            .env("KUBECONFIG", &self.kubeconfig)
            .current_dir(repository())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start `{line}`"))?;
        child.stdin.take().context("no pipe")?.write_all(input.as_bytes())?;
        let output = child.wait_with_output()?;
        ensure!(output.status.success(), "`{line}` failed");
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn run(&self, line: &str) -> Result<String> {
        self.run_with(line, "")
    }

    fn run_with(&self, line: &str, input: &str) -> Result<String> {
        println!("  $ {line}");
        let output = self.quietly(line, input)?;
        output.lines().for_each(|line| println!("    {line}"));
        Ok(output)
    }

    fn kubectl(&self, args: &str) -> Result<String> {
        self.run(&format!("kubectl -n {NAMESPACE} {args}"))
    }

    /// Runs etcdctl in a ready member's pod.
    fn etcdctl(&self, args: &str) -> Result<String> {
        let ready = "jsonpath={.status.members.ready[*]}";
        let pods = self.quietly(&format!("kubectl -n {NAMESPACE} get etcdcluster/example -o {ready}"), "")?;
        let pod = pods.split_whitespace().next().context("the cluster has no ready member")?;
        self.kubectl(&format!("exec {pod} -- etcdctl {args}"))
    }

    fn install(&self, image: &str) -> Result<()> {
        let (repository, tag) = (image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')))
            .with_context(|| format!("--image {image} has no tag"))?;
        let namespace = Install::NAMESPACE;
        let releases = |filter: &str| self.quietly(&format!("helm list -n {namespace} --short {filter}"), "");
        let (all, ours) = (releases("")?, releases(&format!("--selector {OURS}"))?);
        for name in Operator::ALL.map(Operator::name) {
            let among = |releases: &str| releases.lines().any(|release| release == name);
            if among(&all) && !among(&ours) {
                println!("  {name} was installed by other means, and is used as it is.");
                continue;
            }
            let line = format!(
                "helm upgrade --install {name} charts/{name} -n {namespace} --create-namespace --labels {OURS} \
                 --set-string image.repository={repository},image.tag={tag}"
            );
            println!("  $ {line}");
            self.quietly(&line, "")?;
        }
        self.run(&format!("kubectl -n {namespace} rollout status deployment {TIMEOUT}")).map(drop)
    }

    fn start_store(&self, image: Option<&str>) -> Result<()> {
        let found = |filter: &str| {
            self.quietly(&format!("kubectl get ns --field-selector metadata.name={NAMESPACE} {filter} -o name"), "")
        };
        if !found("")?.is_empty() {
            ensure!(!found(&format!("-l {OURS}"))?.is_empty(), "the namespace {NAMESPACE} exists, and is not a demo's");
            self.run(&format!("kubectl delete namespace {NAMESPACE} {TIMEOUT}"))?;
        }
        if let Some(image) = image {
            let manifest = std::fs::read_to_string(repository().join("examples/store.yaml"))?;
            let usual = manifest.lines().find_map(|line| line.trim().strip_prefix("image: ")).context("no image")?;
            self.run_with("kubectl apply -f -", &manifest.replace(usual, image))?;
        } else {
            self.run("kubectl apply -f examples/store.yaml")?;
        }
        self.kubectl(&format!("rollout status deployment/store {TIMEOUT}")).map(drop)
    }

    fn create_cluster(&self, version: &str) -> Result<()> {
        if version == DEFAULT_VERSION {
            return self.run("kubectl apply -f examples/cluster.yaml").map(drop);
        }
        println!("  This is examples/cluster.yaml, with a version of etcd that the testbed has:");
        let manifest = std::fs::read_to_string(repository().join("examples/cluster.yaml"))?;
        let manifest = format!("{manifest}  version: {version}\n");
        manifest.lines().filter(|line| !line.starts_with('#')).for_each(|line| println!("    {line}"));
        self.run_with("kubectl apply -f -", &manifest).map(drop)
    }

    fn await_members(&self) -> Result<()> {
        self.kubectl(&format!("wait etcdcluster/example --for=condition=Ready {TIMEOUT}"))?;
        self.kubectl("get etcdclusters,pods,persistentvolumeclaims,networkpolicies").map(drop)
    }

    /// Applies `examples/<what>.yaml` and waits for it to succeed.
    fn perform(&self, what: &str) -> Result<()> {
        self.run(&format!("kubectl apply -f examples/{what}.yaml"))?;
        self.kubectl(&format!("wait etcd{what}/example --for=jsonpath={{.status.succeeded}}=true {TIMEOUT}"))?;
        self.kubectl(&format!("get etcd{what}s")).map(drop)
    }

    fn play(&self, args: &Args) -> Result<()> {
        step("1. Install the three operators.");
        self.install(args.image.as_deref().unwrap_or("quorate:dev"))?;

        step("2. Start a throwaway S3 store.");
        self.start_store(args.store_image.as_deref())?;

        step("3. Create an etcd cluster of three members.");
        self.create_cluster(if args.kubeconfig.is_some() { DEFAULT_VERSION } else { chosen_etcd() })?;
        self.await_members()?;

        step("4. Write some keys.");
        for pair in ["/planets/3 Earth", "/planets/4 Mars", "/planets/5 Jupiter"] {
            self.etcdctl(&format!("put {pair}"))?;
        }
        let read = || self.etcdctl("get --prefix /planets/");
        let written = read()?;
        ensure!(written.lines().count() == 6, "the keys were not all written");

        step("5. Back it up.");
        self.perform("backup")?;

        step("6. Delete the keys.");
        self.etcdctl("del --prefix /planets/")?;
        ensure!(read()?.is_empty(), "the keys are still there");

        step("7. Restore the backup into the running cluster.");
        self.perform("restore")?;
        self.await_members()?;

        step("8. Read the keys again.");
        ensure!(read()? == written, "these are not the keys that were backed up");
        Ok(())
    }
}

fn step(title: &str) {
    println!("\n{title}");
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    // Returning the error would add a backtrace wherever RUST_BACKTRACE is set.
    let outcome = demo(Args::parse()).await.inspect_err(|error| eprintln!("error: {error:#}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn demo(args: Args) -> Result<()> {
    let (kubeconfig, prefix) = match &args.kubeconfig {
        Some(file) => {
            let file = file.canonicalize().with_context(|| format!("--kubeconfig {}", file.display()))?;
            let prefix = format!("KUBECONFIG={}", file.display());
            (file, prefix)
        }
        None => (Testbed::connect().await?.state.join("kubeconfig"), "e2e/run inside".to_owned()),
    };
    let outcome = Demo { kubeconfig }.play(&args);

    step(if outcome.is_ok() { "The keys are back. All is still running; to look around:" } else { "To see why:" });
    println!("  {prefix} kubectl -n {NAMESPACE} get etcdclusters,etcdbackups,etcdrestores,pods -o wide");
    println!("  {prefix} kubectl -n {NAMESPACE} events");
    println!("  {prefix} kubectl -n {} get pods", Install::NAMESPACE);
    println!("To remove it:");
    if args.kubeconfig.is_some() {
        let releases = Operator::ALL.map(Operator::name).join(" ");
        println!("  {prefix} kubectl delete namespace {NAMESPACE}");
        println!("  {prefix} helm uninstall -n {} {releases}    # leaves the three CRDs", Install::NAMESPACE);
    } else {
        println!("  e2e/run down");
    }
    outcome
}
