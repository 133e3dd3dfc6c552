//! Certificates: those that the user gives, those that we issue, and the keyring that members get them from.

pub mod given;
pub mod issue;
pub mod keyring;
