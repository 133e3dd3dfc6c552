//! Any file is refused, or folds into a snapshot that holds the same keys.

#![no_main]

use std::{env::temp_dir, io::Cursor, sync::LazyLock};

use quorate_history::{
    Change, Error, Snapshot, State,
    testing::{delete, put, snapshot},
};

static SAMPLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let (short, long) = ("v".repeat(120), "w".repeat(700));
    let mut revisions = vec![vec![put("a", &short)]; 8];
    revisions.extend([vec![put("b", &long), Change { lease: 7, ..put("c", "") }], vec![delete("a")]]);
    snapshot("a1", "3.5.0", &revisions).unwrap()
});

fn latest(file: Vec<u8>) -> Result<State, Error> {
    let mut snapshot = Snapshot::open(Cursor::new(file))?;
    let _ = snapshot.check_pages();
    let revision = snapshot.revision();
    State::at(snapshot, revision, |_| true, &temp_dir())
}

fn contents(state: &mut State) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
    let names: Vec<_> = state.keys().map(|(name, _)| name.to_vec()).collect();
    names.into_iter().map(|name| (name.clone(), state.value(&name).unwrap())).collect()
}

fn check(file: Vec<u8>) {
    let (Ok(mut state), mut folded) = (latest(file), Cursor::new(Vec::new())) else { return };
    if state.write(&mut folded, 60).is_ok() {
        let mut again = latest(folded.into_inner()).unwrap();
        assert_eq!((again.revision(), contents(&mut again)), (state.revision(), contents(&mut state)));
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check(input.to_vec());
    // No fuzzer would guess a meta page's checksum, so the input is also read as edits of a sound file.
    let mut file = SAMPLE.clone();
    for &[low, high, byte] in input.as_chunks().0.iter().take(64) {
        file[usize::from(u16::from_le_bytes([low, high])) % SAMPLE.len()] = byte;
    }
    check(file);
});
