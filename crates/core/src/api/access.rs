//! The parts of an EtcdCluster's spec that say who may use it, and where.

use std::collections::BTreeMap;

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DURATION_PATTERN, NAME_PATTERN};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("self.?tokens.orValue('JWT') == 'JWT' || !(has(self.tokenKeySecret) || has(self.tokenLifetime))").message("tokenKeySecret and tokenLifetime need tokens to be JWT"))]
#[serde(rename_all = "camelCase")]
pub struct AuthPolicy {
    /// A Secret whose key `password` is the password of etcd's user `root`, of at most 72 bytes. A change is followed.
    /// Unset, the operator keeps the password in the Secret `<cluster>-user-root`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    pub root_secret: Option<String>,
    /// Users that the operator keeps as they are declared here. Each gets the Secret `<cluster>-user-<name>`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub users: Vec<UserPolicy>,
    /// `JWT` tokens outlive the member that issued them. Unset, a new cluster has those, and one that already runs
    /// keeps etcd's `Simple` ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<TokenKind>,
    /// A Secret whose key `jwt-token.pem` is the RSA key that signs JWT tokens. Unset, the operator makes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub token_key_secret: Option<String>,
    /// How long a JWT token is valid, from `10s` on. Defaults to `10m`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = DURATION_PATTERN))]
    pub token_lifetime: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TokenKind {
    #[serde(rename = "JWT")]
    Jwt,
    Simple,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("self.name != 'root'").message("root has every permission, and its password is in spec.auth.rootSecret"))]
#[serde(rename_all = "camelCase")]
pub struct UserPolicy {
    /// The user's name in etcd: lower-case letters, digits, `-` and `.`.
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 63))]
    pub name: String,
    /// What the user may do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub permissions: Vec<Permission>,
    /// A Secret whose key `password` is the user's password. A change is followed. Unset, the operator makes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = NAME_PATTERN), length(max = 253))]
    pub password_secret: Option<String>,
    /// With `TLS.auto`: the user's certificate logs it in by itself, for clients that cannot send a password. Such a
    /// certificate does not work on etcd's HTTP gateway, and a change of password does not revoke it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub certificate_login: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Permission {
    /// The start of the keys, such as `/apisix/`. An empty one stands for all keys.
    pub prefix: String,
    /// What the user may do with them.
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Access {
    Read,
    ReadWrite,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServicePolicy {
    /// The Service's type. One that reaches outside needs mutual TLS with no `allowFrom`, or an `ipBlock` there.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub type_: Option<ServiceType>,
    /// Annotations for the Service.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    /// Labels for the Service. `app` and keys that start with `etcd_` are reserved.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum ServiceType {
    ClusterIP,
    NodePort,
    LoadBalancer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ClientCertificates {
    Required,
    Optional,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RecoveryPolicy {
    /// Public keys of age. Whoever has one's private key can read the cluster's CAs, token key and passwords from its
    /// backups.
    #[schemars(length(min = 1, max = 20))]
    pub recipients: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RecoveryStatus {
    /// The operator's Secret whose key `secrets.age` holds the encrypted Secrets.
    pub secret: String,
    /// Changes whenever they do.
    pub id: String,
}
