//! Data flows down the list of modules in `lib.rs`, so no module may import one below it.

#![allow(clippy::unwrap_used)]

use std::{fs, path::Path};

/// The text of a module, be it a file or a folder.
fn sources(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path.with_extension("rs")).unwrap(),
    }
}

/// The first segment of each path that begins with `crate::`.
fn imports(source: &str) -> impl Iterator<Item = &str> {
    let paths = source.split("crate::").skip(1).flat_map(|after| {
        let group = after.strip_prefix('{').map(|group| group.split_once(';').unwrap().0);
        let mut depth = 0;
        group.unwrap_or(after.lines().next().unwrap()).split(move |letter| {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            group.is_some() && letter == ',' && depth == 0
        })
    });
    paths.map(|path| path.trim().split(|letter: char| !letter.is_alphabetic()).next().unwrap())
}

#[test]
fn no_stage_imports_a_later_one() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = sources(&root.join("lib"));
    let modules: Vec<_> = lib.lines().filter_map(|line| line.strip_prefix("pub mod ")?.strip_suffix(';')).collect();
    assert!(modules.contains(&"steps"));
    for (index, module) in modules.iter().enumerate() {
        let source = sources(&root.join(module));
        let later: Vec<_> = imports(&source).filter(|import| modules[index + 1..].contains(import)).collect();
        assert!(later.is_empty(), "{module} imports {later:?}");
    }
}
