//! etcd's command line and environment.
//!
//! etcd exits if a setting comes both as a flag and as a variable, so they are merged here: `etcd.extraArgs` beats
//! `pod.etcdEnv`, which beats our defaults.

use k8s_openapi::api::core::v1::{ConfigMapKeySelector, EnvVar, EnvVarSource};
use quorate_core::api::{MemberSettings, MemberStatus};

use crate::names::{CLIENT_PORT, METRICS_PORT, Names, PEER_PORT, TOKEN_KEY, host_of, join_keys};

pub const DATA_MOUNT: &str = "/var/etcd";
pub const DATA_DIR: &str = "/var/etcd/data";
pub const PEER_TLS_MOUNT: &str = "/etc/etcdtls/member/peer-tls";
pub const SERVER_TLS_MOUNT: &str = "/etc/etcdtls/member/server-tls";

/// Pre-vote keeps a member that comes back from deposing the leader. Only 3.4 has it off.
const DEFAULTS: [(&str, &str); 1] = [("pre-vote", "true")];

/// The settings that decide identity, addresses, trust or the data directory.
const RESERVED: &[&str] = &[
    "advertise-client-urls",
    "auto-tls",
    "cert-file",
    "client-cert-auth",
    "config-file",
    "data-dir",
    "force-new-cluster",
    "initial-advertise-peer-urls",
    "initial-cluster",
    "initial-cluster-state",
    "initial-cluster-token",
    "key-file",
    "listen-client-http-urls",
    "listen-client-urls",
    "listen-metrics-urls",
    "listen-peer-urls",
    "name",
    "peer-auto-tls",
    "peer-cert-file",
    "peer-client-cert-auth",
    "peer-key-file",
    "peer-trusted-ca-file",
    "proxy",
    "strict-reconfig-check",
    "trusted-ca-file",
    "wal-dir",
];

fn flag_name(arg: &str) -> &str {
    let flag = arg.trim_start_matches('-');
    flag.split_once('=').map_or(flag, |(name, _)| name)
}

fn flag_of(variable: &EnvVar) -> Option<String> {
    variable.name.strip_prefix("ETCD_").map(|name| name.to_lowercase().replace('_', "-"))
}

pub fn validate(settings: &MemberSettings) -> Result<(), String> {
    let is_reserved = |flag: &str| RESERVED.contains(&flag) || flag.starts_with("discovery");
    let why = "is set by the operator, because it decides a member's identity, addresses or data";
    for arg in &settings.etcd.extra_args {
        if !arg.starts_with("--") {
            return Err("spec.etcd.extraArgs: each entry must be --name or --name=value".to_owned());
        }
        if is_reserved(flag_name(arg)) {
            return Err(format!("spec.etcd.extraArgs: --{} {why}", flag_name(arg)));
        }
    }
    match settings.pod.etcd_env.iter().find(|variable| flag_of(variable).is_some_and(|flag| is_reserved(&flag))) {
        Some(variable) => Err(format!("spec.pod.etcdEnv: {} {why}", variable.name)),
        None => Ok(()),
    }
}

pub fn command(member: &MemberStatus, settings: &MemberSettings) -> Vec<String> {
    let scheme = |secret: Option<&str>| if secret.is_some() { "https" } else { "http" };
    let (client, peer) = (scheme(settings.tls.server_secret()), scheme(settings.tls.peer_secret()));
    // Go listens on both address families when given 0.0.0.0.
    let mut command = vec![
        "/usr/local/bin/etcd".to_owned(),
        format!("--name={}", member.name),
        format!("--data-dir={DATA_DIR}"),
        format!("--listen-client-urls={client}://0.0.0.0:{CLIENT_PORT}"),
        format!("--listen-peer-urls={peer}://0.0.0.0:{PEER_PORT}"),
        format!("--listen-metrics-urls=http://0.0.0.0:{METRICS_PORT}"),
        format!("--advertise-client-urls={client}://{}:{CLIENT_PORT}", host_of(&member.peer_url)),
        format!("--initial-advertise-peer-urls={}", member.peer_url),
    ];
    for (secret, prefix, files) in [
        (settings.tls.server_secret(), "", format!("{SERVER_TLS_MOUNT}/server")),
        (settings.tls.peer_secret(), "peer-", format!("{PEER_TLS_MOUNT}/peer")),
    ] {
        if secret.is_some() {
            command.extend([
                format!("--{prefix}client-cert-auth=true"),
                format!("--{prefix}cert-file={files}.crt"),
                format!("--{prefix}key-file={files}.key"),
                format!("--{prefix}trusted-ca-file={files}-ca.crt"),
            ]);
        }
    }
    let is_given = |flag: &str| {
        is_extra_arg(settings, flag) || settings.pod.etcd_env.iter().any(|it| flag_of(it).as_deref() == Some(flag))
    };
    command
        .extend(DEFAULTS.iter().filter(|(flag, _)| !is_given(flag)).map(|(flag, value)| format!("--{flag}={value}")));
    command.extend(settings.etcd.extra_args.iter().cloned());
    command
}

fn is_extra_arg(settings: &MemberSettings, flag: &str) -> bool {
    settings.etcd.extra_args.iter().any(|arg| flag_name(arg) == flag)
}

/// The kubelet reads the join list at each container start, so it cannot go stale in the pod.
pub fn environment(names: &Names, member: &MemberStatus, settings: &MemberSettings) -> Vec<EnvVar> {
    let [peers, state] = join_keys(&member.name);
    let joining = [("CLUSTER", peers), ("CLUSTER_STATE", state), ("CLUSTER_TOKEN", TOKEN_KEY.to_owned())];
    let joining = joining.into_iter().map(|(name, key)| EnvVar {
        name: format!("ETCD_INITIAL_{name}"),
        value: None,
        value_from: Some(EnvVarSource {
            config_map_key_ref: Some(ConfigMapKeySelector { name: names.join_list(), key, optional: None }),
            ..EnvVarSource::default()
        }),
    });
    let is_shadowed = |variable: &&EnvVar| flag_of(variable).is_some_and(|flag| is_extra_arg(settings, &flag));
    joining.chain(settings.pod.etcd_env.iter().filter(|variable| !is_shadowed(variable)).cloned()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn settings(env: &[&str], args: &[&str]) -> MemberSettings {
        let env: Vec<_> = env.iter().map(|name| json!({"name": name, "value": "env"})).collect();
        let json = json!({"version": "3.5.30", "image": "i", "pod": {"etcdEnv": env}, "etcd": {"extraArgs": args}});
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn each_setting_reaches_etcd_once() {
        let names = Names { cluster: "db".into(), namespace: "ns".into() };
        let pre_vote = |env, args| {
            let (member, settings) = (MemberStatus::default(), settings(env, args));
            let flags = command(&member, &settings).into_iter().filter(|flag| flag.starts_with("--pre-vote"));
            let variables = environment(&names, &member, &settings).into_iter().filter_map(|variable| variable.value);
            flags.chain(variables).collect::<Vec<_>>()
        };
        assert_eq!(pre_vote(&[], &[]), ["--pre-vote=true"]);
        assert_eq!(pre_vote(&["ETCD_PRE_VOTE"], &[]), ["env"]);
        assert_eq!(pre_vote(&["ETCD_PRE_VOTE"], &["--pre-vote=false"]), ["--pre-vote=false"]);
    }

    #[test]
    fn identity_and_addresses_are_refused_by_name() {
        assert!(validate(&settings(&["ETCD_DATA_DIR"], &[])).unwrap_err().contains("etcdEnv: ETCD_DATA_DIR"));
        assert!(validate(&settings(&[], &["--force-new-cluster"])).unwrap_err().contains("--force-new-cluster"));
        assert!(validate(&settings(&[], &["--discovery-srv=x"])).unwrap_err().contains("--discovery-srv"));
        assert_eq!(validate(&settings(&["NAME", "ETCD_SNAPSHOT_COUNT"], &["--initial-election-tick-advance"])), Ok(()));
    }
}
