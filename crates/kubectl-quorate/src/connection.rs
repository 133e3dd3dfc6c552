//! kubectl's flags for finding a Kubernetes cluster.

use std::{path::PathBuf, time::Duration};

use clap::ValueHint;
use kube::{
    Config,
    config::{Context, KubeConfigOptions, Kubeconfig, KubeconfigError, NamedCluster, NamedContext},
};

use crate::{
    exit::{Failure, Outcome},
    session::{Session, causes},
    time::duration,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Kubernetes, as in kubectl")]
pub struct Connection {
    /// The namespace, in place of the context's
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// The kubeconfig, in place of $KUBECONFIG or ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig's cluster
    #[arg(long, global = true, value_name = "NAME", hide_short_help = true)]
    cluster: Option<String>,
    /// The kubeconfig's user
    #[arg(long, global = true, value_name = "NAME", hide_short_help = true)]
    user: Option<String>,
    /// The API server's address
    #[arg(short, long, global = true, value_name = "URL", hide_short_help = true)]
    server: Option<String>,
    /// The CA of the API server
    #[arg(long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath, hide_short_help = true)]
    certificate_authority: Option<String>,
    /// The name to expect in the API server's certificate
    #[arg(long, global = true, value_name = "NAME", hide_short_help = true)]
    tls_server_name: Option<String>,
    /// Do not check the API server's certificate
    #[arg(long, global = true, hide_short_help = true)]
    insecure_skip_tls_verify: bool,
    /// A bearer token
    #[arg(long, global = true, hide_short_help = true)]
    token: Option<String>,
    /// A client certificate
    #[arg(long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath, hide_short_help = true)]
    client_certificate: Option<String>,
    /// Its key
    #[arg(long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath, hide_short_help = true)]
    client_key: Option<String>,
    /// A user to impersonate
    #[arg(long = "as", global = true, value_name = "USER", hide_short_help = true)]
    as_user: Option<String>,
    /// A group to impersonate; may be repeated
    #[arg(long, global = true, value_name = "GROUP", hide_short_help = true)]
    as_group: Vec<String>,
    /// How long one request may take; 0 is no limit [default: 30s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration, hide_short_help = true)]
    request_timeout: Option<Duration>,
}

impl Connection {
    pub async fn open(&self) -> Outcome<Session> {
        let config = self.config().await?;
        let (server, namespace) = (config.cluster_url.to_string(), config.default_namespace.clone());
        let client = quorate_core::kubernetes::client(&config)
            .map_err(|error| Failure::new(format!("cannot connect to {server}: {}", causes(&*error))))?;
        Ok(Session { client, server, namespace, deadline: self.request_timeout.unwrap_or(REQUEST_TIMEOUT) })
    }

    /// The flags that lead another command to the same cluster as the same user. They hold no secret.
    pub fn flags(&self, namespace: &str) -> Vec<String> {
        let named = [
            ("--namespace", Some(namespace.to_owned())),
            ("--kubeconfig", self.kubeconfig.as_ref().map(|path| path.display().to_string())),
            ("--context", self.context.clone()),
            ("--cluster", self.cluster.clone()),
            ("--server", self.server.clone()),
            ("--user", self.user.clone()),
            ("--as", self.as_user.clone()),
        ];
        named.into_iter().filter_map(|(flag, value)| Some([flag.to_owned(), value?])).flatten().collect()
    }

    async fn config(&self) -> Outcome<Config> {
        let read = self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let is_absent = |error: &KubeconfigError| match error {
            KubeconfigError::ReadConfig(cause, _) => cause.kind() == std::io::ErrorKind::NotFound,
            other => matches!(other, KubeconfigError::FindPath),
        };
        let needs_file = [&self.context, &self.cluster, &self.user, &self.certificate_authority];
        let mut config = match read {
            Ok(file) => self.resolve(file).await?,
            Err(error) if self.kubeconfig.is_some() || !is_absent(&error) => return Err(unusable(&error)),
            Err(_) if self.server.is_some() => self.resolve(Kubeconfig::default()).await?,
            Err(error) if needs_file.iter().any(|flag| flag.is_some()) => return Err(unusable(&error)),
            Err(error) => Config::incluster().map_err(|_| unusable(&error))?,
        };
        self.adjust(&mut config);
        Ok(config)
    }

    async fn resolve(&self, mut file: Kubeconfig) -> Outcome<Config> {
        // kube would go on as nobody.
        if let Some(user) = self.user.as_ref().filter(|user| file.auth_infos.iter().all(|named| named.name != **user)) {
            return Err(Failure::new(format!("--user: the kubeconfig has no user {user:?}")));
        }
        if self.server.is_some() && file.current_context.as_deref().is_none_or(str::is_empty) {
            file.current_context = Some(String::new());
            file.contexts.push(NamedContext { context: Some(Context::default()), ..NamedContext::default() });
            file.clusters.push(NamedCluster::default());
        }
        for cluster in file.clusters.iter_mut().map(|named| named.cluster.get_or_insert_default()) {
            cluster.server = self.server.clone().or(cluster.server.take());
            if self.certificate_authority.is_some() {
                cluster.certificate_authority.clone_from(&self.certificate_authority);
                (cluster.certificate_authority_data, cluster.insecure_skip_tls_verify) = (None, None);
            }
        }
        let options =
            KubeConfigOptions { context: self.context.clone(), cluster: self.cluster.clone(), user: self.user.clone() };
        Config::from_custom_kubeconfig(file, &options).await.map_err(|error| unusable(&error))
    }

    fn adjust(&self, config: &mut Config) {
        if let Some(namespace) = self.namespace.as_ref().filter(|name| !name.is_empty()) {
            config.default_namespace.clone_from(namespace);
        }
        config.tls_server_name = self.tls_server_name.clone().or(config.tls_server_name.take());
        config.accept_invalid_certs |= self.insecure_skip_tls_verify;
        let user = &mut config.auth_info;
        if let Some(token) = &self.token {
            (user.token, user.token_file) = (Some(token.clone().into()), None);
            (user.exec, user.auth_provider, user.username, user.password) = (None, None, None, None);
        }
        if self.client_certificate.is_some() {
            (user.client_certificate, user.client_certificate_data) = (self.client_certificate.clone(), None);
        }
        if self.client_key.is_some() {
            (user.client_key, user.client_key_data) = (self.client_key.clone(), None);
        }
        user.impersonate = self.as_user.clone().or(user.impersonate.take());
        if !self.as_group.is_empty() {
            user.impersonate_groups = Some(self.as_group.clone());
        }
    }
}

fn unusable(error: &KubeconfigError) -> Failure {
    match error {
        // The parser quotes the lines around the fault, which may hold a key.
        KubeconfigError::Parse(_) => Failure::new("the kubeconfig cannot be parsed; `kubectl config view` says where"),
        _ => Failure::new(format!("cannot use the kubeconfig: {}", causes(error))),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    const FILE: &str = "
current-context: a
clusters: [{name: a, cluster: {server: 'https://127.0.0.1:1'}}, {name: b, cluster: {server: 'https://127.0.0.1:2'}}]
users: [{name: a, user: {tokenFile: /a}}, {name: b, user: {tokenFile: /b}}]
contexts: [{name: a, context: {cluster: a, user: a}}, {name: b, context: {cluster: b, user: b, namespace: there}}]";

    async fn config(file: &str, flags: &str) -> Outcome<Config> {
        let kubeconfig = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&kubeconfig, file).unwrap();
        let line = ["quorate", "--kubeconfig", kubeconfig.path().to_str().unwrap(), "status"];
        crate::Cli::parse_from(line.into_iter().chain(flags.split_whitespace())).connection.config().await
    }

    #[tokio::test]
    async fn flags_beat_the_kubeconfig() {
        for (file, flags, expected) in [
            (FILE, "", (1, "default", Some("/a"))),
            (FILE, "--context b", (2, "there", Some("/b"))),
            (FILE, "--context b -n here --user a", (2, "here", Some("/a"))),
            (FILE, "--cluster b", (2, "default", Some("/a"))),
            (FILE, "-s https://127.0.0.1:3 --token t", (3, "default", None)),
            ("kind: Config", "-s https://127.0.0.1:3", (3, "default", None)),
        ] {
            let config = config(file, flags).await.unwrap();
            let port = config.cluster_url.port_u16().unwrap();
            assert_eq!((port, &*config.default_namespace, config.auth_info.token_file.as_deref()), expected, "{flags}");
        }
        let user = config(FILE, "--as u --as-group g --as-group h").await.unwrap().auth_info;
        assert_eq!((user.impersonate.unwrap(), user.impersonate_groups.unwrap().join(",")), ("u".into(), "g,h".into()));
    }

    #[tokio::test]
    async fn what_is_wrong_is_named_and_no_key_is_quoted() {
        for (file, flags, words) in [
            (FILE, "--context typo", "typo"),
            (FILE, "--user typo", "no user \"typo\""),
            ("users: [{name: a, user: {token: hunter2}", "", "cannot be parsed"),
        ] {
            let message = config(file, flags).await.unwrap_err().message;
            assert!(message.contains(words) && !message.contains("hunter2"), "{message}");
        }
    }
}
