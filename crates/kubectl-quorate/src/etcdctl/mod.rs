//! `etcdctl`: runs the user's own etcdctl against a cluster.
//!
//! A member's pod has etcdctl too, but no shell. Running that one would put root's password on its command line, and
//! so in the API server's audit log.

mod tunnel;

use std::{collections::BTreeMap, ffi::OsString, io::Write, path::PathBuf};

use clap_complete::ArgValueCandidates;
use kube::ResourceExt;
use quorate_core::{
    api::{EtcdCluster, MemberStatus},
    secret::{self, SecretData},
};
use tempfile::NamedTempFile;
use tokio::process::Command;

use self::tunnel::Tunnel;
use crate::{
    complete,
    exit::{Code, Failure, Outcome},
    output::Format,
    session::Session,
    sources,
};

/// The settings that say which etcd is reached, and as whom. The user's own are for some other etcd.
const OURS: [&str; 7] = ["endpoints", "discovery-srv", "cert", "key", "cacert", "user", "password"];

#[derive(clap::Args)]
pub struct Args {
    /// An EtcdCluster
    #[arg(add = ArgValueCandidates::new(complete::names::<EtcdCluster>))]
    name: String,
    /// Talk to this member only
    #[arg(long)]
    member: Option<String>,
    /// The etcdctl to run, of version 3.5 or later
    #[arg(long, value_name = "PROGRAM", env = "QUORATE_ETCDCTL", default_value = "etcdctl")]
    etcdctl: PathBuf,
    /// Arguments for etcdctl
    #[arg(last = true, required = true, value_name = "ARGS")]
    args: Vec<OsString>,
}

impl Args {
    /// etcdctl exits if a setting comes both as a flag and as a variable.
    fn sets(&self, flag: &str) -> bool {
        let mut words = self.args.iter().map(|word| word.to_string_lossy()).take_while(|word| word != "--");
        words.any(|word| {
            word.strip_prefix("--").is_some_and(|rest| rest.split('=').next() == Some(flag))
                || (flag == "write-out" && word.starts_with("-w"))
        })
    }
}

pub async fn run(session: &Session, args: Args, format: Format) -> Outcome {
    if format == Format::Yaml {
        return Err(Failure::usage("etcdctl prints no YAML"));
    }
    check_version(&args).await?;
    let cluster: EtcdCluster = session.get(&args.name).await?;
    sources::check_awake(&cluster)?;
    let status = cluster.status.clone().unwrap_or_default();
    let members = members(&args, &status.members.details)?;
    let endpoints: Vec<_> = members.iter().map(|member| cluster.client_url(&member.name)).collect();
    let mut settings = BTreeMap::from([("endpoints", OsString::from(endpoints.join(",")))]);
    let files = certificate(session, &cluster, &args).await?;
    settings.extend(files.iter().map(|(flag, file)| (*flag, file.path().into())));
    if let Some(name) = status.auth_secret.as_ref().filter(|_| !args.sets("user")) {
        let password = read(session, name, "status.authSecret").await?.password()?;
        settings.extend([("user", "root".into()), ("password", password.into())]);
    }
    settings.extend((format == Format::Json).then(|| ("write-out", "json".into())));

    let tunnel = Tunnel::open(session, &cluster).await?;
    let mut command = Command::new(&args.etcdctl);
    let variable = |flag: &str| format!("ETCDCTL_{}", flag.to_uppercase().replace('-', "_"));
    for name in OURS.map(variable).into_iter().chain(["NO_PROXY", "no_proxy", "https_proxy"].map(str::to_owned)) {
        command.env_remove(name);
    }
    command
        .envs(settings.into_iter().filter(|(flag, _)| !args.sets(flag)).map(|(flag, value)| (variable(flag), value)));
    command.env("HTTPS_PROXY", tunnel.url()).args(&args.args).kill_on_drop(true);
    let ended = tokio::select! {
        ended = command.status() => ended.map_err(|error| cannot_run(&args, &error))?,
        failure = tunnel.serve() => return Err(failure),
    };
    Ok(ended.code().map_or(Code::INTERRUPTED, |code| code.try_into().map_or(Code::ERROR, Code)))
}

fn members<'a>(args: &Args, all: &'a [MemberStatus]) -> Outcome<Vec<&'a MemberStatus>> {
    if let Some(name) = &args.member {
        let names = || all.iter().map(|member| member.name.as_str()).collect::<Vec<_>>().join(", ");
        let member = all.iter().find(|member| member.name == *name);
        return member
            .map(|member| vec![member])
            .ok_or_else(|| Failure::usage(format!("--member: {name:?} is not one of {}", names())));
    }
    let mut voters: Vec<_> = all.iter().filter(|member| member.takes_clients()).collect();
    voters.sort_by_key(|voter| !voter.healthy);
    // `etcdctl snapshot save` refuses more than one endpoint.
    if args.args.windows(2).any(|pair| pair == ["snapshot", "save"]) {
        voters.truncate(1);
    }
    if voters.is_empty() { Err(Failure::new(format!("{} has no members yet", args.name))) } else { Ok(voters) }
}

/// Files that only the user can read, and that are removed when dropped.
async fn certificate(
    session: &Session,
    cluster: &EtcdCluster,
    args: &Args,
) -> Outcome<Vec<(&'static str, NamedTempFile)>> {
    const FLAGS: [&str; 3] = ["cert", "key", "cacert"];
    if !cluster.spec.secures_clients() || FLAGS.iter().all(|flag| args.sets(flag)) {
        return Ok(Vec::new());
    }
    // With `auto`, the operator's own Secret also holds the CAs' keys, which a user should not need the right to read.
    let name = match cluster.spec.auto_tls() {
        Some(_) => Some(format!("{}-client-tls", cluster.name_any())),
        None => cluster.status.as_ref().and_then(|status| status.tls.as_ref()?.operator_secret.clone()),
    };
    let name = name.ok_or_else(|| Failure::new(format!("{} has no certificates yet", args.name)))?;
    let secret = read(session, &name, "the client certificate").await?;
    let save = |(flag, key): (&'static str, String)| {
        let content = quorate_net::clean_pem(secret.require(&key)?);
        let file = NamedTempFile::new().and_then(|mut file| file.write_all(content.as_bytes()).map(|()| file));
        Ok((flag, file.map_err(|error| Failure::new(format!("cannot write a temporary file: {error}")))?))
    };
    FLAGS.into_iter().zip(secret.tls_keys("etcd-client")).map(save).collect()
}

async fn read(session: &Session, name: &str, field: &'static str) -> Outcome<SecretData> {
    Ok(SecretData::new(field, name, session.secret(name).await?))
}

impl From<secret::Error> for Failure {
    fn from(error: secret::Error) -> Self {
        Self::new(error.to_string())
    }
}

/// Before 3.5, etcdctl dials past any proxy.
async fn check_version(args: &Args) -> Outcome<()> {
    let asked = Command::new(&args.etcdctl).arg("version").env("ETCDCTL_API", "3").kill_on_drop(true).output().await;
    let text = String::from_utf8_lossy(&asked.map_err(|error| cannot_run(args, &error))?.stdout).into_owned();
    let version = text.lines().find_map(|line| line.strip_prefix("etcdctl version: ")).unwrap_or_default();
    match version.strip_prefix("3.").and_then(|rest| rest.split('.').next()?.parse::<u32>().ok()) {
        Some(..5) => Err(cannot_run(args, &format!("it is version {version}"))),
        _ => Ok(()),
    }
}

fn cannot_run(args: &Args, cause: &dyn std::fmt::Display) -> Failure {
    Failure::new(format!(
        "cannot run {}: {cause}. Install etcdctl 3.5 or later from https://etcd.io/docs/latest/install/, or name it \
         with --etcdctl",
        args.etcdctl.display()
    ))
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use quorate_core::api::MemberState;
    use serde_json::json;

    use super::*;
    use crate::{Cli, testing::cluster};

    fn args(line: &str) -> Args {
        let line = ["quorate", "etcdctl", "db"].into_iter().chain(line.split_whitespace());
        let crate::Command::Etcdctl(args) = Cli::parse_from(line).command else { unreachable!() };
        args
    }

    #[test]
    fn a_flag_of_the_users_displaces_our_setting() {
        for (line, expected) in [
            ("-- --user=a get k", true),
            ("-- get k --user a", true),
            ("-- user list", false),
            ("-- put k -- --user", false),
        ] {
            assert_eq!(args(line).sets("user"), expected, "{line}");
        }
        assert!(!args("-- get --keys-only k").sets("key"));
    }

    #[test]
    fn a_snapshot_comes_from_one_healthy_voter() {
        let mut all = cluster(json!({})).status.unwrap().members.details;
        all[0].healthy = false;
        all.push(MemberStatus { name: "db-c".into(), state: MemberState::Joining, ..all[1].clone() });
        let chosen =
            |line| members(&args(line), &all).map(|found| found.iter().map(|member| &*member.name).collect::<Vec<_>>());
        assert_eq!(chosen("-- get k").unwrap(), ["db-b", "db-a"]);
        assert_eq!(chosen("-- snapshot save file").unwrap(), ["db-b"]);
        assert_eq!(chosen("--member db-c -- endpoint status").unwrap(), ["db-c"]);
        assert!(chosen("--member typo -- get k").is_err());
    }
}
