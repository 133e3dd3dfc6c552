//! How each Kubernetes object of a cluster is laid out. `observe` compares stored objects with it, and `act` sends it.

mod children;
mod from_spec;
mod inherited;
pub mod network_policy;
mod parent;
mod pod;
mod seed;
pub mod volume;

pub use inherited::little_resources;
pub use parent::Parent;
pub use pod::NewPod;
pub use seed::NewSeed;
pub use volume::{ClaimRecord, RanAs, VolumeState};
