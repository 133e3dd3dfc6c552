//! The words for what a restore does to keys.

use indicatif::HumanCount;
use quorate_core::api::{EtcdRestore, KeyCount, KeysMode, KeysResult, RestoreKeys};

use crate::output::{command, count, plain, prefix_advice, table};

pub fn result(restore: &EtcdRestore) -> Option<&KeysResult> {
    restore.status.as_ref()?.keys.as_ref()?.result.as_ref()
}

pub fn changes_any(result: &KeysResult) -> bool {
    [&result.put_back, &result.overwritten, &result.deleted].iter().any(|keys| keys.count > 0)
}

/// The counts of a restore of keys, or of its dry run.
pub fn report(asked: &RestoreKeys, result: &KeysResult) -> String {
    let row = |(fate, keys): (&str, &KeyCount)| {
        let more = if keys.count > keys.examples.len() as i64 { ", ..." } else { "" };
        format!("  {} {fate}\t{}{more}", count(keys.count, "key"), plain(&keys.examples.join(", ")))
    };
    let [put_back, overwritten, deleted, nothing] = match asked.dry_run {
        true => ["to put back", "to overwrite", "to delete", "would change"],
        false => ["put back", "overwritten", "deleted", "was changed"],
    };
    let kinds = [
        (put_back, &result.put_back),
        (overwritten, &result.overwritten),
        (deleted, &result.deleted),
        ("left alone, because of a write meanwhile", &result.changed_meanwhile),
        ("skipped, because the lease has ended", &result.lease_ended),
    ];
    let rows = table(kinds.into_iter().filter(|(_, keys)| keys.count > 0).map(row));
    let advice = match (result.matched, asked.mode.unwrap_or_default()) {
        (0, _) => asked.globs.iter().map(|glob| prefix_advice(glob)).collect(),
        (_, KeysMode::Missing) => " --mode Overwrite also restores the keys that differ.".to_owned(),
        _ => String::new(),
    };
    let end = if changes_any(result) { String::new() } else { format!("Nothing {nothing}.{advice}\n") };
    format!("Revision {} has {}.\n{rows}{end}", result.revision, count(result.matched, "matching key"))
}

/// What replacing all the data costs, from a dry run of every key in the mode `Exact`.
pub fn losses(result: &KeysResult) -> String {
    let lost = count(result.deleted.count, "key");
    let changed = HumanCount((result.overwritten.count + result.changed_meanwhile.count).unsigned_abs());
    // A whole restore brings leases back too.
    let back = HumanCount((result.put_back.count + result.lease_ended.count).unsigned_abs());
    format!("As the cluster is now, this would lose {lost}, change {changed} and bring back {back}.")
}

/// The command that restores these keys to how they were at `since`. `source` has the flags that lead to their log.
pub fn undo(cluster: &str, keys: &RestoreKeys, since: i64, source: &[String]) -> String {
    let globs = keys.globs.iter().flat_map(|glob| ["--keys", glob]);
    let since = since.to_string();
    let words = ["kubectl", "quorate", "restore", cluster].into_iter().chain(globs);
    command(words.chain(["--mode", "Exact", "--to-revision", &since]).chain(source.iter().map(String::as_str)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::object;

    fn keys(count: i64, examples: &[&str]) -> KeyCount {
        KeyCount { count, examples: examples.iter().map(ToString::to_string).collect() }
    }

    #[test]
    fn each_kind_of_key_is_counted_with_its_examples() {
        let result = KeysResult {
            revision: 7,
            matched: 5000,
            put_back: keys(4000, &["/a", "/b\u{1b}[2J"]),
            deleted: keys(1, &["/new"]),
            lease_ended: keys(2, &["/l", "/m"]),
            ..KeysResult::default()
        };
        let text = report(&object(json!({"match": ["/*"], "dryRun": true})), &result);
        let lines: Vec<_> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        let expected = [
            "Revision 7 has 5,000 matching keys.",
            "4,000 keys to put back /a, /b [2J, ...",
            "1 key to delete /new",
            "2 keys skipped, because the lease has ended /l, /m",
        ];
        assert_eq!(lines, expected);
        assert_eq!(losses(&result), "As the cluster is now, this would lose 1 key, change 0 and bring back 4,002.");
    }

    #[test]
    fn a_restore_that_changes_nothing_names_the_likely_cause() {
        let asked = object(json!({"match": ["/app/"]}));
        assert!(report(&asked, &KeysResult::default()).contains("Nothing was changed. For a prefix, write '/app/*'"));
        assert!(report(&asked, &KeysResult { matched: 1, ..KeysResult::default() }).contains("--mode Overwrite"));
    }
}
