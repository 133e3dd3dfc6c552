//! The donor: a pod with the backup's data, a Service that gives it a stable name, and a Secret with its certificates.

mod capacity;
mod check;
mod commands;
mod health;
mod objects;
mod pod;
mod protocol;
mod spec;
pub mod tls;

pub use capacity::Capacity;
pub use check::{CheckError, Contents, clear_alarms};
pub use health::{Health, health, is_overdue, is_stuck, staging};
pub use objects::{Donor, LABEL};
pub use pod::FINGERPRINT;
pub use protocol::{CLIENT_PORT, DonorProgress, Fetched, Job, Log, Object, Outcome, PROGRESS_PORT, mount};
pub use spec::{AMBIENT_ENDPOINTS, DonorSpec, PodInputs, Settings};
