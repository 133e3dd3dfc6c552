//! What the operators' metrics share. `docs/metrics.md` lists them all.

mod objects;
mod reconciles;
#[doc(hidden)]
pub mod reference;

pub use objects::{ObjectGauges, Series, Value};
pub(crate) use reconciles::Reconciles;
