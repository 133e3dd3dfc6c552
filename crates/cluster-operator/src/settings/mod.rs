//! What a spec means: the settings of each member's pod, etcd's flags, its volume claim, and who may use the cluster.

pub mod access;
mod additions;
mod claim;
pub mod flags;
mod member;
mod metadata;

pub use claim::{ClaimTemplate, requested_bytes, shape};
pub use member::{check_size, from_spec, named_user, peer_host, peer_url, trusting, validate, with_tokens};
pub use metadata::Metadata;
