//! The versions of etcd that tests name.

use std::sync::LazyLock;

/// The newest etcd that every testbed has.
pub const ETCD: &str = "3.5.30";
/// An earlier patch of the same minor version.
pub const ETCD_OLDER_PATCH: &str = "3.5.16";
/// The minor version before. It has no `etcdutl` and no `/readyz`.
pub const ETCD_3_4: &str = "3.4.23";

/// The etcd that tests use unless the version is their subject: that of `JOURNEY_ETCD`, or else [`ETCD`].
pub fn chosen_etcd() -> &'static str {
    // Not ETCD_VERSION, which the etcd programs that tests start would read as a flag.
    static CHOSEN: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("JOURNEY_ETCD").ok());
    CHOSEN.as_deref().unwrap_or(ETCD)
}

/// The 5 of 3.5.30.
pub fn chosen_minor() -> u64 {
    chosen_etcd().split('.').nth(1).and_then(|minor| minor.parse().ok()).expect("JOURNEY_ETCD must be like 3.6.14")
}
