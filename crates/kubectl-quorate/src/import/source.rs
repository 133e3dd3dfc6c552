//! What the StatefulSet means: its members, their addresses and their security, and whether others can join them.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        apps::v1::StatefulSetSpec,
        core::v1::{Container, PodSpec, Service, ServicePort},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::ResourceExt;
use quorate_core::api::{CLIENT_PORT, EtcdVersion};

use super::{
    observe::{Answers, Observed},
    settings::{SecretKey, Settings},
};
use crate::exit::{Failure, Outcome};

const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "[::1]"];

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tls {
    Off,
    /// Each member signs its own certificate.
    SelfSigned,
    /// It trusts no CA, so it asks for no certificate.
    ServerOnly,
    Mutual,
}

pub enum Password {
    InSecret(SecretKey),
    /// The variable of this name has it as its literal value.
    InTemplate(String),
    Unknown,
}

pub struct Source<'a> {
    pub observed: &'a Observed,
    pub spec: &'a StatefulSetSpec,
    pub template: &'a PodSpec,
    pub container: &'a Container,
    pub settings: Settings<'a>,
    pub name: String,
    pub namespace: String,
    pub labels: Labels,
    pub replicas: i32,
    pub client_port: u16,
    pub clients: Tls,
    pub peers: Tls,
    pub version: Option<EtcdVersion>,
    pub has_auth: Option<bool>,
}

impl<'a> Source<'a> {
    pub fn of(observed: &'a Observed) -> Outcome<Self> {
        let name = observed.set.name_any();
        let refusal = |why: &str| Failure::new(format!("StatefulSet {name:?} {why}"));
        let spec = observed.set.spec.as_ref().ok_or_else(|| refusal("has no spec"))?;
        let template = spec.template.spec.as_ref().ok_or_else(|| refusal("has no pod template"))?;
        let by_name = template.containers.iter().find(|container| container.name == "etcd");
        let by_image = || template.containers.iter().find(|container| image_of(container).0.contains("etcd"));
        let container =
            by_name.or_else(by_image).ok_or_else(|| refusal("has no container whose name or image is etcd"))?;
        let replicas = spec.replicas.unwrap_or(1);
        if replicas == 0 {
            return Err(refusal("has no replicas, and only a running etcd can be moved"));
        }

        let settings = Settings::of(template, container, &observed.config_maps);
        let port = outer_url(&settings, "listen-client-urls").and_then(|url| url.rsplit(':').next()?.parse().ok());
        let tag = image_of(container).1.split('-').next().map(EtcdVersion::from);
        let mut this = Self {
            observed,
            spec,
            template,
            container,
            namespace: observed.set.namespace().unwrap_or_default(),
            labels: spec.template.metadata.as_ref().and_then(|metadata| metadata.labels.clone()).unwrap_or_default(),
            replicas,
            client_port: port.unwrap_or(CLIENT_PORT),
            clients: tls(&settings, "", "listen-client-urls"),
            peers: tls(&settings, "peer-", "listen-peer-urls"),
            version: tag.filter(|version| version.release().is_some()),
            has_auth: None,
            settings,
            name,
        };
        this.has_auth = (!matches!(this.password(), Password::Unknown)).then_some(true);
        if this.governing_service().is_none() && this.client_services().is_empty() {
            return Err(Failure::new(format!(
                "no Service leads to port {} of StatefulSet {:?}",
                this.client_port, this.name
            )));
        }
        Ok(this)
    }

    pub fn take_answers(&mut self, answers: Answers) {
        self.version = answers.version.or(self.version.take());
        self.has_auth = answers.has_auth.or(self.has_auth);
    }

    pub fn secures_clients(&self) -> bool {
        self.clients != Tls::Off
    }

    /// False where a script in the image works them out.
    pub fn shows_its_settings(&self) -> bool {
        self.settings.get("listen-client-urls").is_some()
    }

    pub fn repository(&self) -> &str {
        image_of(self.container).0
    }

    /// Why no member of ours can join, if so.
    pub fn obstacle(&self) -> Option<String> {
        let is_local = |flag: &str, hosts: &[&str]| {
            let is_local = |url: &str| hosts.iter().any(|host| url.contains(&format!("://{host}:")));
            self.shows_its_settings() && self.settings.get(flag).is_none_or(|urls| urls.split(',').all(is_local))
        };
        let why = if let Some(version) = self.version.as_ref().filter(|version| version.is_before(4, 16)) {
            return Some(format!("it runs etcd {version}, and a join needs 3.4.16 or later"));
        } else if is_local("listen-peer-urls", &LOOPBACK) {
            "it listens for peers only on loopback"
        } else if is_local("initial-advertise-peer-urls", &["localhost", "127.0.0.1", "[::1]", "0.0.0.0"]) {
            "it advertises no peer address that another pod can reach"
        } else if matches!(self.peers, Tls::SelfSigned | Tls::ServerOnly) {
            "its peers use TLS with no CA that ours could share"
        } else if self.clients == Tls::SelfSigned {
            "it serves clients with self-signed certificates, which nothing can check"
        } else if self.clients == Tls::ServerOnly {
            "its clients have no certificates, and members with certificates from your CA ask for one"
        } else {
            return None;
        };
        Some(why.to_owned())
    }

    pub fn first_ordinal(&self) -> i32 {
        self.spec.ordinals.as_ref().and_then(|ordinals| ordinals.start).unwrap_or(0)
    }

    pub fn pod(&self, index: i32) -> String {
        format!("{}-{}", self.name, self.first_ordinal().saturating_add(index))
    }

    /// The cluster's domain with its leading dot, if the members advertise it.
    pub fn domain(&self) -> Option<&str> {
        let (_, rest) = self.settings.get("advertise-client-urls")?.split_once(".svc")?;
        rest.split(':').next().filter(|domain| domain.starts_with('.') && !domain.contains('$'))
    }

    /// The names under which its certificate is most likely valid.
    pub fn endpoints(&self) -> Vec<String> {
        let scheme = if self.secures_clients() { "https" } else { "http" };
        let url = |host: String, port: i32| {
            format!("{scheme}://{host}.{}.svc{}:{port}", self.namespace, self.domain().unwrap_or_default())
        };
        match self.governing_service() {
            Some(service) => {
                let hosts =
                    (0..self.replicas.min(9)).map(|index| format!("{}.{}", self.pod(index), service.name_any()));
                hosts.map(|host| url(host, self.client_port.into())).collect()
            }
            None => self
                .client_services()
                .into_iter()
                .map(|(service, _, port)| url(service.name_any(), port.port))
                .take(1)
                .collect(),
        }
    }

    /// The headless Service that gives the pods their names.
    pub fn governing_service(&self) -> Option<&'a Service> {
        self.observed.services.iter().find(|service| {
            let is_headless = service.spec.as_ref().is_some_and(|spec| spec.cluster_ip.as_deref() == Some("None"));
            is_headless && service.metadata.name == self.spec.service_name
        })
    }

    /// Each other Service that leads to the client port, with that port and its index.
    pub fn client_services(&self) -> Vec<(&'a Service, usize, &'a ServicePort)> {
        let leads_to_clients = |port: &ServicePort| {
            let mut declared = self.container.ports.iter().flatten();
            let target = match &port.target_port {
                Some(IntOrString::String(name)) => {
                    declared.find(|port| port.name.as_ref() == Some(name)).map(|port| port.container_port)
                }
                Some(IntOrString::Int(number)) => Some(*number),
                None => Some(port.port),
            };
            target == Some(self.client_port.into())
        };
        let with_port = |service: &'a Service| {
            let (index, port) =
                service.spec.as_ref()?.ports.iter().flatten().enumerate().find(|(_, port)| leads_to_clients(port))?;
            Some((service, index, port))
        };
        let services = self.observed.services.iter().filter(|service| Some(*service) != self.governing_service());
        services.filter(|service| selects(service, &self.labels)).filter_map(with_port).collect()
    }

    pub fn password(&self) -> Password {
        if let Some(file) = self.settings.get("root-password-file").and_then(|path| self.settings.secret_at(path)) {
            return Password::InSecret(file);
        }
        let Some(variable) =
            self.container.env.iter().flatten().find(|variable| variable.name.ends_with("ROOT_PASSWORD"))
        else {
            return Password::Unknown;
        };
        match (variable.value_from.as_ref().and_then(|from| from.secret_key_ref.as_ref()), variable.value.as_deref()) {
            (Some(named), _) => Password::InSecret(SecretKey { secret: named.name.clone(), key: named.key.clone() }),
            (None, None | Some("")) => Password::Unknown,
            (None, Some(_)) => Password::InTemplate(variable.name.clone()),
        }
    }

    /// The options of its JWT tokens. `None` with simple ones.
    pub fn jwt(&self) -> Option<BTreeMap<&str, &str>> {
        let options = self.settings.get("auth-token")?.strip_prefix("jwt")?;
        Some(options.split(',').filter_map(|option| option.split_once('=')).collect())
    }

    /// The key of its tokens, if our members can use it.
    pub fn token_key(&self) -> Option<SecretKey> {
        let options = self.jwt().filter(|options| options.get("sign-method") == Some(&"RS256"))?;
        self.settings.secret_at(options.get("priv-key")?)
    }
}

pub fn selects(service: &Service, labels: &Labels) -> bool {
    let selector =
        service.spec.as_ref().and_then(|spec| spec.selector.as_ref()).filter(|selector| !selector.is_empty());
    selector.is_some_and(|selector| selector.iter().all(|(key, value)| labels.get(key) == Some(value)))
}

/// The repository and the tag.
fn image_of(container: &Container) -> (&str, &str) {
    let image = container.image.as_deref().and_then(|image| image.split('@').next()).unwrap_or_default();
    image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((image, ""))
}

/// The first of a flag's URLs that is not on loopback, where a plain one often serves the probes.
fn outer_url<'a>(settings: &'a Settings, flag: &str) -> Option<&'a str> {
    settings.get(flag)?.split(',').min_by_key(|url| LOOPBACK.iter().any(|host| url.contains(&format!("://{host}:"))))
}

fn tls(settings: &Settings, prefix: &str, urls: &str) -> Tls {
    let has = |flag: &str| settings.get(&format!("{prefix}{flag}")).is_some();
    // etcd ignores certificates on a URL that says http.
    if outer_url(settings, urls).is_some_and(|url| url.starts_with("http://")) {
        Tls::Off
    } else if has("cert-file") {
        if has("trusted-ca-file") { Tls::Mutual } else { Tls::ServerOnly }
    } else if settings.is_on(&format!("{prefix}auto-tls")) {
        Tls::SelfSigned
    } else {
        Tls::Off
    }
}
