//! etcd's command line and environment.
//!
//! etcd exits if a setting comes both as a flag and as a variable, so they are merged here: `etcd.extraArgs` beats
//! the other fields of `etcd`, which beat `pod.etcdEnv`, which beats our defaults.

use k8s_openapi::api::core::v1::{ConfigMapKeySelector, EnvVar, EnvVarSource};
use quorate_core::api::{MemberSettings, MemberStatus, parse_bytes, parse_duration};

use crate::names::{
    CLIENT_PORT, METRICS_PORT, Names, PEER_PORT, TOKEN_KEY, host_of, is_client_authority, is_own_authority, join_keys,
};

pub const DATA_MOUNT: &str = "/var/etcd";
pub const DATA_DIR: &str = "/var/etcd/data";
pub const SECRETS_MOUNT: &str = "/etc/etcdtls";
pub const TOKEN_MOUNT: &str = "/etc/etcdtls/member/token";
pub const TOKEN_KEY_FILE: &str = "jwt-token.pem";
pub const PEER_TLS_MOUNT: &str = "/etc/etcdtls/member/peer-tls";
pub const SERVER_TLS_MOUNT: &str = "/etc/etcdtls/member/server-tls";

const QUOTA: &str = "quota-backend-bytes";
const GATES: &str = "feature-gates";
const SNAPSHOT_COUNT: &str = "snapshot-count";
pub const DEFAULT_SNAPSHOT_COUNT: u64 = 10_000;
const SNAPSHOT_COUNT_BEFORE_3_6: u64 = 100_000;
const COMPACTION_MODE: &str = "auto-compaction-mode";
const COMPACTION_RETENTION: &str = "auto-compaction-retention";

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
    if settings
        .etcd
        .quota
        .as_ref()
        .is_some_and(|quota| parse_bytes(quota).is_none_or(|bytes| !(1 << 20..1 << 60).contains(&bytes)))
    {
        return Err("spec.etcd.quota must be a size of at least 1Mi".to_owned());
    }
    if let Some(Err(error)) = settings.etcd.auto_compaction.as_deref().map(parse_duration) {
        return Err(format!("spec.etcd.autoCompaction: {error}"));
    }
    if settings
        .pod
        .etcd_env
        .iter()
        .any(|variable| flag_of(variable).as_deref() == Some(QUOTA) && variable.value_from.is_some())
    {
        return Err("spec.pod.etcdEnv: the operator must know the quota, so give it as spec.etcd.quota".to_owned());
    }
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
        None => validate_compaction(settings),
    }
}

/// A setting of etcd's, as `extraArgs` or `etcdEnv` gives it.
struct Given<'a> {
    field: &'static str,
    /// `None` if only the pod can tell.
    value: Option<&'a str>,
}

impl Given<'_> {
    /// As Go reads it.
    fn is_false(&self) -> bool {
        matches!(self.value, Some("0" | "f" | "F" | "false" | "False" | "FALSE"))
    }
}

fn given<'a>(settings: &'a MemberSettings, flag: &str) -> Option<Given<'a>> {
    if let Some(arg) = settings.etcd.extra_args.iter().rfind(|arg| flag_name(arg) == flag) {
        let value = arg.split_once('=').map_or("true", |(_, value)| value);
        return Some(Given { field: "spec.etcd.extraArgs", value: Some(value).filter(|value| !value.contains("$(")) });
    }
    let variable = variables(settings).rfind(|variable| flag_of(variable).as_deref() == Some(flag))?;
    Some(Given { field: "spec.pod.etcdEnv", value: variable.value.as_deref().filter(|value| !value.contains("$(")) })
}

/// Leaves out empty `ETCD_` variables. etcd ignores them, so they must not take the place of a default.
fn variables(settings: &MemberSettings) -> impl DoubleEndedIterator<Item = &EnvVar> {
    settings.pod.etcd_env.iter().filter(|variable| {
        let is_empty = variable.value_from.is_none() && variable.value.as_ref().is_none_or(String::is_empty);
        !(is_empty && variable.name.starts_with("ETCD_"))
    })
}

/// In the mode `revision` etcd reads a duration as that many nanoseconds' worth of revisions, and never compacts.
fn validate_compaction(settings: &MemberSettings) -> Result<(), String> {
    let Some(Given { field, value: mode }) = given(settings, COMPACTION_MODE) else { return Ok(()) };
    let retention = given(settings, COMPACTION_RETENTION);
    let is_count = |retention: &Given| retention.value.is_none_or(|value| value.parse::<u64>().is_ok());
    match mode {
        Some("revision") if settings.etcd.auto_compaction.is_some() => {
            Err(format!("{field}: the {COMPACTION_MODE} revision contradicts spec.etcd.autoCompaction: remove one"))
        }
        Some("revision") if !retention.as_ref().is_some_and(is_count) => Err(format!(
            "{field}: the {COMPACTION_MODE} revision needs a number of revisions as {COMPACTION_RETENTION}"
        )),
        None if retention.is_none() && settings.etcd.auto_compaction.is_none() => {
            Err(format!("{field}: the operator cannot read the {COMPACTION_MODE}, so give {COMPACTION_RETENTION} too"))
        }
        _ => Ok(()),
    }
}

/// Whether members may hold keys of the v2 API, which are in no snapshot. It is on by default before etcd 3.4.
pub fn serves_v2(settings: &MemberSettings) -> bool {
    match given(settings, "enable-v2") {
        Some(given) => !given.is_false(),
        None => !settings.version.has_learners(),
    }
}

/// Whether the user has chosen the kind of tokens with etcd's own flag.
pub fn sets_tokens(settings: &MemberSettings) -> bool {
    given(settings, "auth-token").is_some()
}

pub fn command(member: &MemberStatus, settings: &MemberSettings, keeps_history: bool) -> Vec<String> {
    let [client, peer] = [settings.tls.clients, settings.tls.peers].map(|is_on| if is_on { "https" } else { "http" });
    // Go listens on both address families when given 0.0.0.0.
    let mut command = vec![
        "/usr/local/bin/etcd".to_owned(),
        format!("--name={}", member.name),
        format!("--data-dir={DATA_DIR}"),
        format!("--listen-client-urls={client}://0.0.0.0:{CLIENT_PORT}"),
        format!("--listen-peer-urls={peer}://0.0.0.0:{PEER_PORT}"),
        format!("--advertise-client-urls={client}://{}:{CLIENT_PORT}", host_of(&member.peer_url)),
        format!("--initial-advertise-peer-urls={}", member.peer_url),
    ];
    if settings.version.has_metrics_port() {
        command.push(format!("--listen-metrics-urls=http://0.0.0.0:{METRICS_PORT}"));
    }
    for (is_on, is_mutual, prefix, files) in [
        (settings.tls.clients, !settings.tls.server_only, "", format!("{SERVER_TLS_MOUNT}/server")),
        (settings.tls.peers, true, "peer-", format!("{PEER_TLS_MOUNT}/peer")),
    ] {
        // With a CA to trust, etcd demands a certificate whatever the other flag says.
        let flags = [
            (is_mutual, format!("--{prefix}client-cert-auth=true")),
            (true, format!("--{prefix}cert-file={files}.crt")),
            (true, format!("--{prefix}key-file={files}.key")),
            (is_mutual, format!("--{prefix}trusted-ca-file={files}-ca.crt")),
        ];
        command.extend(flags.into_iter().filter_map(|(is_needed, flag)| (is_on && is_needed).then_some(flag)));
    }
    command.extend(settings.tokens.iter().map(|tokens| {
        format!("--auth-token=jwt,priv-key={TOKEN_MOUNT}/{TOKEN_KEY_FILE},sign-method=RS256,ttl={}s", tokens.seconds)
    }));
    let asked_for = asked_for(settings).into_iter().map(|arg| match arg.strip_prefix("--feature-gates=") {
        Some(gates) => format!("--{GATES}={}", with_our_gates(gates, settings)),
        None => arg,
    });
    command.extend(defaults(settings, keeps_history).into_iter().chain(asked_for));
    command
}

/// The flags that the spec's `etcd` gives.
fn asked_for(settings: &MemberSettings) -> Vec<String> {
    let etcd = &settings.etcd;
    let quota = etcd.quota.as_ref().and_then(parse_bytes).map(|bytes| format!("--{QUOTA}={bytes}"));
    let compaction = etcd
        .auto_compaction
        .iter()
        .flat_map(|kept| [format!("--{COMPACTION_MODE}=periodic"), format!("--{COMPACTION_RETENTION}={kept}")]);
    let is_overridden = |flag: &String| etcd.extra_args.iter().any(|arg| flag_name(arg) == flag_name(flag));
    quota
        .into_iter()
        .chain(compaction)
        .filter(|flag| !is_overridden(flag))
        .chain(etcd.extra_args.iter().cloned())
        .collect()
}

/// They are not part of the settings' hash, so a change here reaches a member only when it next gets a new pod.
fn defaults(settings: &MemberSettings, keeps_history: bool) -> Vec<String> {
    let version = &settings.version;
    if !version.has_learners() {
        return Vec::new();
    }
    let is_periodic = given(settings, COMPACTION_MODE).is_none_or(|mode| mode.value == Some("periodic"));
    let asked_for = asked_for(settings);
    let given = asked_for.iter().map(|arg| flag_name(arg).to_owned()).chain(variables(settings).filter_map(flag_of));
    let given: Vec<_> = given.map(|flag| flag.trim_start_matches("experimental-").to_owned()).collect();
    let is_given = |flag: &str| given.iter().any(|given| given == flag.trim_start_matches("experimental-"));
    let experimental = if version.has_feature_gates() { "" } else { "experimental-" };
    // Pre-vote keeps a member that comes back from deposing the leader. Only 3.4 has it off.
    let mut flags = vec!["pre-vote=true".to_owned(), format!("{experimental}corrupt-check-time=1h")];
    // etcd's check at start stays off, because it stops a member that differs from any peer, even a corrupt one.
    if !version.has_feature_gates() && !version.is_before(5, 5) {
        flags.push("experimental-compact-hash-check-enabled=true".to_owned());
    }
    flags.extend(our_gate(settings).map(|gate| format!("{GATES}={gate}")));
    // The clients of an adopted or joined cluster may always have had all of its history.
    if is_periodic && !keeps_history {
        flags.push(format!("{COMPACTION_RETENTION}=1h"));
    }
    // The check goes through DNS, which lags. With a CA of the cluster's own, a valid certificate is proof enough.
    if settings.tls.peers && settings.tls.trust.split('-').all(|id| is_own_authority(id) || is_client_authority(id)) {
        flags.push(format!("{experimental}peer-skip-client-san-verification=true"));
    }
    flags.into_iter().filter(|flag| !is_given(flag_name(flag))).map(|flag| format!("--{flag}")).collect()
}

/// From 3.6 on. etcd exits if it is given beside the older flag.
fn our_gate(settings: &MemberSettings) -> Option<&'static str> {
    let variables = settings.pod.etcd_env.iter().filter_map(flag_of);
    let mut given = settings.etcd.extra_args.iter().cloned().chain(variables);
    (settings.version.has_feature_gates() && !given.any(|flag| flag.contains("compact-hash-check-enabled")))
        .then_some("CompactHashCheck=true")
}

fn with_our_gates(gates: &str, settings: &MemberSettings) -> String {
    let ours = our_gate(settings).filter(|_| !gates.contains("CompactHashCheck"));
    ours.into_iter().chain([gates]).filter(|gates| !gates.is_empty()).collect::<Vec<_>>().join(",")
}

/// How many raft entries etcd applies between two snapshots of its own. `None` if only the pod can tell.
pub fn snapshot_count(settings: &MemberSettings) -> Option<u64> {
    let default = if settings.version.minor() < Some(6) { SNAPSHOT_COUNT_BEFORE_3_6 } else { DEFAULT_SNAPSHOT_COUNT };
    let mut args = settings.etcd.extra_args.iter().filter(|arg| flag_name(arg) == SNAPSHOT_COUNT);
    let variable = settings.pod.etcd_env.iter().rfind(|variable| flag_of(variable).as_deref() == Some(SNAPSHOT_COUNT));
    let given = match (args.next_back(), variable) {
        (Some(arg), _) => arg.split_once('=')?.1,
        (None, Some(variable)) => variable.value.as_deref()?,
        (None, None) => return Some(default),
    };
    given.parse().ok().map(|count| if count == 0 { default } else { count })
}

/// Whether the user has left on etcd's check of a peer's address against its certificate.
pub fn checks_peer_addresses(settings: &MemberSettings) -> bool {
    ["peer-skip-client-san-verification", "experimental-peer-skip-client-san-verification"]
        .into_iter()
        .all(|flag| given(settings, flag).is_none_or(|given| given.is_false()))
}

/// `settings` with the quota of `other`, if that is larger.
pub fn with_quota_of(settings: &MemberSettings, other: &MemberSettings) -> Option<MemberSettings> {
    let wanted = other.quota();
    (settings.quota()? < wanted.unwrap_or(i64::MAX)).then(|| {
        let mut settings = settings.clone();
        settings.etcd.extra_args.retain(|arg| flag_name(arg) != QUOTA);
        settings.etcd.extra_args.push(format!("--{QUOTA}={}", wanted.unwrap_or(-1)));
        settings
    })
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
    let flags = asked_for(settings);
    let is_shadowed =
        |variable: &&EnvVar| flag_of(variable).is_some_and(|name| flags.iter().any(|flag| flag_name(flag) == name));
    let given = variables(settings).filter(|variable| !is_shadowed(variable)).map(|variable| {
        let gates = variable.value.as_ref().filter(|_| flag_of(variable).as_deref() == Some(GATES));
        let value = gates.map(|gates| with_our_gates(gates, settings)).or(variable.value.clone());
        EnvVar { value, ..variable.clone() }
    });
    joining.chain(given).collect()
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
            let flags = command(&member, &settings, false).into_iter().filter(|flag| flag.starts_with("--pre-vote"));
            let variables = environment(&names, &member, &settings).into_iter().filter_map(|variable| variable.value);
            flags.chain(variables).collect::<Vec<_>>()
        };
        assert_eq!(pre_vote(&[], &[]), ["--pre-vote=true"]);
        assert_eq!(pre_vote(&["ETCD_PRE_VOTE"], &[]), ["env"]);
        assert_eq!(pre_vote(&["ETCD_PRE_VOTE"], &["--pre-vote=false"]), ["--pre-vote=false"]);
    }

    #[test]
    fn a_check_that_is_skipped_with_false_is_on() {
        for (arg, checks) in [("", false), ("=true", false), ("=false", true)] {
            let flag = format!("--experimental-peer-skip-client-san-verification{arg}");
            assert_eq!(checks_peer_addresses(&settings(&[], &[&flag])), checks, "{flag}");
        }
    }

    #[test]
    fn the_snapshot_count_is_the_one_that_etcd_gets() {
        for (version, count) in [("3.5.33", 100_000), ("3.6.14", 10_000)] {
            assert_eq!(snapshot_count(&MemberSettings { version: version.into(), ..settings(&[], &[]) }), Some(count));
        }
        assert_eq!(snapshot_count(&settings(&[], &["--snapshot-count=$(COUNT)"])), None);
        let mut settings = settings(&["ETCD_SNAPSHOT_COUNT"], &[]);
        assert_eq!(snapshot_count(&settings), None);
        settings.pod.etcd_env[0].value = Some("500".into());
        assert_eq!(snapshot_count(&settings), Some(500));
        settings.etcd.extra_args = vec!["--snapshot-count=7".into(), "--snapshot-count=70000".into()];
        assert_eq!(snapshot_count(&settings), Some(70_000));
    }

    #[test]
    fn the_users_feature_gates_are_merged_with_ours() {
        let names = Names { cluster: "db".into(), namespace: "ns".into() };
        let gates = |env, args| {
            let (member, settings) =
                (MemberStatus::default(), MemberSettings { version: "3.6.14".into(), ..settings(env, args) });
            let flags = command(&member, &settings, false).into_iter();
            let flags = flags.filter_map(|flag| Some(flag.strip_prefix("--feature-gates=")?.to_owned()));
            flags
                .chain(environment(&names, &member, &settings).into_iter().filter_map(|variable| variable.value))
                .collect::<Vec<_>>()
        };
        assert_eq!(gates(&[], &[]), ["CompactHashCheck=true"]);
        assert_eq!(gates(&[], &["--feature-gates=A=true"]), ["CompactHashCheck=true,A=true"]);
        assert_eq!(gates(&["ETCD_FEATURE_GATES"], &[]), ["CompactHashCheck=true,env"]);
        assert_eq!(gates(&[], &["--feature-gates=CompactHashCheck=false"]), ["CompactHashCheck=false"]);
        assert_eq!(gates(&[], &["--experimental-compact-hash-check-enabled=false"]), [""; 0]);
    }

    #[test]
    fn the_quota_is_the_one_that_etcd_gets() {
        let mut settings = settings(&[], &[]);
        assert_eq!(settings.quota(), Some(2 << 30));
        settings.pod.etcd_env =
            serde_json::from_value(json!([{"name": "ETCD_QUOTA_BACKEND_BYTES", "value": "5"}])).unwrap();
        assert_eq!(settings.quota(), Some(5));
        settings.etcd.quota = serde_json::from_value(json!("64Mi")).unwrap();
        assert_eq!(settings.quota(), Some(64 << 20));
        settings.etcd.extra_args = vec!["--quota-backend-bytes=-1".into()];
        assert_eq!((settings.quota(), asked_for(&settings).len()), (None, 1));
    }

    fn with_variables(variables: &[(&str, &str)], etcd: serde_json::Value) -> MemberSettings {
        let env: Vec<_> = variables.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        serde_json::from_value(json!({"version": "3.5.30", "image": "i", "pod": {"etcdEnv": env}, "etcd": etcd}))
            .unwrap()
    }

    const MODE: &str = "ETCD_AUTO_COMPACTION_MODE";
    const RETENTION: &str = "ETCD_AUTO_COMPACTION_RETENTION";

    #[test]
    fn half_of_the_compaction_settings_keeps_the_default_of_the_other() {
        let names = Names { cluster: "db".into(), namespace: "ns".into() };
        for settings in [
            with_variables(&[(MODE, "periodic")], json!({})),
            with_variables(&[], json!({"extraArgs": ["--auto-compaction-mode=periodic"]})),
            with_variables(&[(RETENTION, "")], json!({})),
        ] {
            let member = MemberStatus::default();
            assert_eq!(validate(&settings), Ok(()));
            assert!(
                command(&member, &settings, false).contains(&"--auto-compaction-retention=1h".into()),
                "{settings:?}"
            );
            assert!(environment(&names, &member, &settings).iter().all(|variable| variable.name != RETENTION));
        }
    }

    #[test]
    fn compaction_by_revision_needs_a_count_and_no_duration() {
        let by_revision = json!({"autoCompaction": "1h", "extraArgs": ["--auto-compaction-mode=revision"]});
        for (settings, words) in [
            (with_variables(&[], by_revision), "spec.etcd.extraArgs: the auto-compaction-mode revision contradicts"),
            (with_variables(&[(MODE, "revision")], json!({"autoCompaction": "1h"})), "spec.etcd.autoCompaction"),
            (with_variables(&[(MODE, "revision")], json!({})), "a number of revisions"),
            (with_variables(&[(MODE, "revision"), (RETENTION, "1h")], json!({})), "a number of revisions"),
            (with_variables(&[(MODE, "$(OTHER)")], json!({})), "give auto-compaction-retention too"),
        ] {
            assert!(validate(&settings).is_err_and(|error| error.contains(words)), "{settings:?}");
        }
        assert_eq!(validate(&with_variables(&[(MODE, "revision"), (RETENTION, "1000")], json!({}))), Ok(()));
    }

    #[test]
    fn identity_and_addresses_are_refused_by_name() {
        assert!(validate(&settings(&["ETCD_DATA_DIR"], &[])).unwrap_err().contains("etcdEnv: ETCD_DATA_DIR"));
        assert!(validate(&settings(&[], &["--force-new-cluster"])).unwrap_err().contains("--force-new-cluster"));
        assert!(validate(&settings(&[], &["--discovery-srv=x"])).unwrap_err().contains("--discovery-srv"));
        assert_eq!(validate(&settings(&["NAME", "ETCD_SNAPSHOT_COUNT"], &["--initial-election-tick-advance"])), Ok(()));
    }
}
