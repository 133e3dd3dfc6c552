//! Keys and certificates: those that the user gives, those that we issue, and the keyring that members get them from.

pub mod given;
mod issue;
pub mod keyring;
mod material;
pub mod recipients;
mod summary;
mod token_key;

pub use keyring::KeyringStep;
pub use material::{Authority, CertificateSpec, DEFAULT_LIFETIME, Given, Pair};
pub use summary::{KeyringView, Stage};
pub use token_key::TokenKey;
