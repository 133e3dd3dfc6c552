//! Verified etcd snapshots in object stores.
//!
//! An [`Archive`] is one `<bucket>/<key>` path in an object store. It holds either a single snapshot, or the
//! [`Series`] that a schedule writes next to it. A snapshot becomes visible in the store only once etcd's trailing
//! SHA-256 has matched, and is checked again on the way back.
//!
//! Only the feature `spec` knows Kubernetes. Credentials arrive as the bytes of a Secret's keys, and the environment's
//! are used only if [`Access::ambient`] allows it.

mod archive;
mod catalogue;
mod checksum;
mod decode;
mod download;
mod encode;
mod error;
mod fetch;
#[cfg(test)]
mod fuzz;
mod kit;
mod lineage;
mod location;
mod log;
mod manifest;
mod names;
mod occupant;
mod pin;
mod point;
mod retention;
mod rotation;
mod search;
mod secret;
mod series;
#[cfg(feature = "spec")]
pub mod spec;
mod store;
mod succession;
#[cfg(test)]
mod testing;
mod upload;
mod versioned;

pub use archive::{Archive, Saved};
pub use catalogue::{History, Listed, Listing, Prefix, ResolvedPoint, Window};
pub use checksum::Verified;
pub use decode::{Keys, decoded, recipients_of};
pub use download::decode_file;
pub use encode::{Encoding, Format, key_ids};
pub use error::Error;
pub use fetch::Progress;
pub use kit::Kit;
pub use lineage::is_restored_past;
pub use log::{Chain, Change, Fingerprint, Merger, Replay, Revision, Sealed, Segment, UNKNOWN_TTL, Writer};
pub use manifest::{AuthVersion, Manifest, Origin};
pub use names::{chain_name, schedule_path, snapshot_time};
pub use occupant::{Reservation, Room};
pub use point::{Moment, Point};
pub use retention::{Count, InUse, Retention};
pub use rotation::{KeyUse, Reencrypted, Rotation};
pub use secret::SecretData;
pub use series::{KitName, Neighbour, Pruned, RestorableRange, Series, Trimmed};
pub use store::{Access, Provider, ServerSideEncryption};
