//! For each crate's tests: checks a registry against `docs/metrics.md`. It is no stable interface.

use std::collections::BTreeSet;

use prometheus_client::{encoding::text::encode, registry::Registry};

fn exposition(registry: &Registry) -> String {
    let mut text = String::new();
    assert!(encode(&mut text, registry).is_ok(), "cannot encode the metrics");
    text
}

/// The lines of a scrape that are not comments.
pub fn samples(registry: &Registry) -> Vec<String> {
    exposition(registry).lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
}

/// The value of the first series that starts with `name` and holds `label`.
pub fn value(registry: &Registry, name: &str, label: &str) -> Option<f64> {
    let is_wanted = |line: &&String| line.split(['{', ' ']).next() == Some(name) && line.contains(label);
    samples(registry).iter().find(is_wanted)?.rsplit(' ').next()?.parse().ok()
}

/// Panics unless the tables under `heading` have exactly the names, types and labels that `registry` shows now.
pub fn assert_documented(registry: &Registry, page: &str, heading: &str) {
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap_or_default();
    let rows = section.lines().filter(|line| line.starts_with("| `"));
    let documented: BTreeSet<_> = rows
        .map(|row| row.replace('`', "").split('|').skip(1).take(3).map(str::trim).collect::<Vec<_>>().join(" "))
        .collect();

    let (mut served, mut family) = (BTreeSet::new(), String::new());
    for line in exposition(registry).lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            family = name_and_type.replace(" counter", "_total counter");
        } else if !line.starts_with('#') {
            let pairs = line.split_once('{').map_or("", |(_, pairs)| pairs).split(',');
            let labels: Vec<_> =
                pairs.filter_map(|pair| Some(pair.split_once('=')?.0)).filter(|label| *label != "le").collect();
            served.insert(format!("{family} {}", labels.join(", ")));
        }
    }
    let (missing, surplus): (Vec<_>, Vec<_>) =
        (served.difference(&documented).collect(), documented.difference(&served).collect());
    assert!(missing.is_empty() && surplus.is_empty(), "{heading:?} lacks {missing:#?}, and wrongly has {surplus:#?}");
}
