//! Stage 6: writes status, and then everything else.

mod apply;
mod error;
pub mod etcd;
mod gate;
mod kubernetes;
mod outage;
mod peer_streams;
mod secrets;
mod users;

pub use apply::{Requeue, Writer, apply};
pub use error::WriteError;
pub use kubernetes::ApiWriter;
pub use outage::Remedies;
