//! Certificates: those that the user gives, those that we issue, and the keyring that members get them from.

pub mod given;
mod issue;
pub mod keyring;
mod material;
mod summary;

pub use keyring::KeyringStep;
pub use material::{CertificateSpec, DEFAULT_LIFETIME, Given};
pub use summary::{KeyringView, Stage};
