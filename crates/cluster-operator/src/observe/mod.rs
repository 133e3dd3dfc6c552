//! Stage 1: reads a cluster's objects and asks its members. Nothing that a decision rests on comes from a cache.

mod answer;
mod claim_quotas;
mod inherited;
mod login;
mod metrics_port;
mod object;
mod observed;
pub mod pod;
mod pod_view;
mod probe;
mod read;
mod restores;
mod secrets;
mod stored;
mod stranded;
mod version_page;
mod volume;
mod zones;

pub use answer::{Alarm, AlarmKind, Answer, DataHash, EtcdMember, Position, Quorum};
pub use claim_quotas::ClaimQuota;
pub use login::{SESSION_LIFE, Session};
pub use object::{Child, ObjectId, Owner};
pub use observed::Observed;
pub use pod_view::{Crash, ImageCheck, PodState, PodView, SeedState};
pub use read::{Sources, observe};
pub use restores::{Offer, SurvivorRestore, finished_restore};
pub use secrets::{GivenCertificates, Password, RestoredPassword, RootPasswords};
pub use volume::{Binding, VolumeView};
pub use zones::{ZoneCache, Zones};
