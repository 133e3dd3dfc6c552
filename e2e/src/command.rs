//! Running kubectl, Helm and the testbed's script.

use std::{ffi::OsStr, path::Path, process::Stdio};

use anyhow::{Context, Result, ensure};
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

use crate::{PATIENCE, testbed};

/// The root of the source tree.
pub fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// Runs kubectl against the testbed and returns what it printed. An error holds what it complained of.
pub async fn kubectl(args: &[&str]) -> Result<String> {
    against_testbed("kubectl", args, "").await
}

/// Like [`kubectl`]. Paths are relative to the [`repository`].
pub async fn helm(args: &[&str]) -> Result<String> {
    against_testbed("helm", args, "").await
}

pub(crate) async fn against_testbed(program: impl AsRef<OsStr>, args: &[&str], input: &str) -> Result<String> {
    let line = format!("`{} {}`", program.as_ref().display(), args.join(" "));
    let mut child = Command::new(program)
        .args(args)
        .env("KUBECONFIG", testbed::state()?.join("kubeconfig"))
        .current_dir(repository())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .with_context(|| format!("starting {line}"))?;
    let mut stdin = child.stdin.take().context("no pipe")?;
    let feed = async move { stdin.write_all(input.as_bytes()).await };
    let (fed, output) = timeout(PATIENCE * 2, async { tokio::join!(feed, child.wait_with_output()) })
        .await
        .with_context(|| format!("{line} never ended"))?;
    let output = output?;
    ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr).trim());
    fed?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
