//! The keys that a restore is about.

use quorate_core::reason::{Finding, Reason};
use quorate_history::Glob;

/// With none, every key matches.
#[derive(Clone, Default)]
pub(super) struct Globs(Vec<Glob>);

impl Globs {
    pub fn parse(typed: &[String]) -> Result<Self, Finding> {
        let globs: Result<_, _> = typed.iter().map(|text| Glob::parse(text)).collect();
        globs.map(Self).map_err(|error| Reason::InvalidSpec.because(format!("spec.keys.match: {error}")))
    }

    pub fn is_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, key: &[u8]) -> bool {
        self.is_all() || self.0.iter().any(|glob| glob.matches(key))
    }

    /// They do not overlap.
    pub fn prefixes(&self) -> Vec<Vec<u8>> {
        let mut prefixes: Vec<_> = self.0.iter().map(Glob::prefix).collect();
        prefixes.sort();
        prefixes.dedup_by(|longer, shorter| longer.starts_with(shorter));
        prefixes
    }
}
