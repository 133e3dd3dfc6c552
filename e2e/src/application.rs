//! Applications on other people's client libraries, which know only what is in a user's Secret.
//!
//! Each is a program of `e2e/clients`. It reads a line `{key, value, seconds}`, where no value means a read, retries for
//! so many seconds, and prints `{value}` or `{failure}`, with the `errors` on the way.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Secret;
use serde::Deserialize;
use serde_json::json;
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
    time::{sleep, timeout},
};

use crate::{Namespace, PATIENCE, repository};

const PACE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug)]
pub enum Library {
    /// etcd3gw, on the HTTP gateway.
    Python,
    /// etcd3, on gRPC.
    Node,
}

/// It keeps its connection and its token for as long as etcd lets it.
pub struct Application {
    /// Every error after which it tried again.
    pub errors: Vec<String>,
    /// What etcd has acknowledged.
    pub written: BTreeMap<String, String>,
    library: Library,
    requests: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
    _process: Child,
    _folder: TempDir,
}

#[derive(Deserialize)]
struct Answer {
    value: Option<String>,
    failure: Option<String>,
    errors: Vec<String>,
}

impl Namespace {
    pub async fn secret_data(&self, name: &str) -> Result<BTreeMap<String, String>> {
        let data = self.api::<Secret>().get(name).await?.data.into_iter().flatten();
        data.map(|(key, value)| Ok((key, String::from_utf8(value.0)?))).collect()
    }
}

impl Application {
    /// `secret` is the [data](Namespace::secret_data) of a `<cluster>-user-<name>`.
    pub fn start(library: Library, secret: &BTreeMap<String, String>) -> Result<Self> {
        let (folder, tools) = (TempDir::new()?, PathBuf::from(std::env::var("TOOLS").context("TOOLS is not set")?));
        secret.iter().try_for_each(|(key, value)| std::fs::write(folder.path().join(key), value))?;
        let (program, script, variable, packages) = match library {
            Library::Python => ("python/bin/python", "gateway.py", "PYTHONPATH", "etcd3gw"),
            Library::Node => ("servers/bin/node", "grpc.js", "NODE_PATH", "etcd3/node_modules"),
        };
        let mut process = Command::new(tools.join(program))
            .arg(repository().join("e2e/clients").join(script))
            .env_clear()
            .env(variable, tools.join(packages))
            .current_dir(&folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("starting {program}"))?;
        let (requests, answers) = process.stdin.take().zip(process.stdout.take()).context("no pipe")?;
        let (answers, errors, written) = (BufReader::new(answers).lines(), Vec::new(), BTreeMap::new());
        Ok(Self { errors, written, library, requests, answers, _process: process, _folder: folder })
    }

    /// Fails at once if the permission is denied, and retries anything else.
    pub async fn put(&mut self, key: &str, value: &str) -> Result<()> {
        self.call(key, Some(value)).await?;
        self.written.insert(key.to_owned(), value.to_owned());
        Ok(())
    }

    pub async fn get(&mut self, key: &str) -> Result<Option<String>> {
        self.call(key, None).await
    }

    /// Writes new keys under `prefix` before, during and after `work`. Fails if any of the writes does.
    pub fn writing<T>(
        &mut self,
        prefix: &str,
        work: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        // A debug build keeps several copies of `work`, and nested calls would overflow the stack.
        self.write_beside(prefix, Box::pin(work))
    }

    async fn write_beside<T>(&mut self, prefix: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let is_done = AtomicBool::new(false);
        self.put_next(prefix).await?;
        let writes = async {
            while !is_done.load(Relaxed) {
                sleep(PACE).await;
                self.put_next(prefix).await?;
            }
            Ok(())
        };
        let work = async { work.await.inspect(|_| is_done.store(true, Relaxed)) };
        Ok(tokio::try_join!(work, writes)?.0)
    }

    /// How often etcd has not known its token.
    pub fn invalid_tokens(&self) -> usize {
        self.errors.iter().filter(|error| error.contains("invalid auth token")).count()
    }

    async fn put_next(&mut self, prefix: &str) -> Result<()> {
        let number = self.written.len();
        self.put(&format!("{prefix}{number:06}"), &number.to_string()).await
    }

    async fn call(&mut self, key: &str, value: Option<&str>) -> Result<Option<String>> {
        let (library, request) = (self.library, json!({"key": key, "value": value, "seconds": PATIENCE.as_secs()}));
        self.requests.write_all(format!("{request}\n").as_bytes()).await?;
        let line =
            timeout(PATIENCE * 2, self.answers.next_line()).await.with_context(|| format!("{library:?} hangs"))?;
        let answer: Answer = serde_json::from_str(&line?.with_context(|| format!("{library:?} has ended"))?)?;
        self.errors.extend(answer.errors);
        match answer.failure {
            Some(failure) => bail!("{library:?}, with {key}: {failure}"),
            None => Ok(answer.value),
        }
    }
}
