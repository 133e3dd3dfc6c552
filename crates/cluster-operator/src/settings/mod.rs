//! What a spec means for each member: the settings of its pod, etcd's flags, and its volume claim.

mod claim;
pub mod flags;
mod member;

pub use claim::{ClaimTemplate, requested_bytes, shape};
pub use member::{check_size, from_spec, named_user, peer_host, peer_url, trusting, validate};
