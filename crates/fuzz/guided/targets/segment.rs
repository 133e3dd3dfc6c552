//! Any object of a change log is refused, or is applied to a snapshot.

#![no_main]

use std::{env::temp_dir, io::Cursor, sync::Arc};

use futures::StreamExt;
use object_store::{ObjectStoreExt, memory::InMemory};
use quorate_archive::{Archive, Keys, Replay};
use quorate_history::{
    Change, Snapshot, State,
    testing::{put, snapshot},
};
use ring::digest::{SHA256, digest};

async fn check(key: &str, object: Vec<u8>, last: i64) {
    let store = Arc::new(InMemory::new());
    store.put(&key.into(), object.into()).await.unwrap();
    let replay = Replay { folder: "log".into(), revision: last, time: None, base_at_least: 2, base_at_most: None };
    let mut segments = Box::pin(Archive::over(store, "bucket/db").unwrap().changes(&replay, 2, &Keys::default()));
    let Some(Ok(segment)) = segments.next().await else { return };
    let base = Snapshot::open(Cursor::new(snapshot("a1", "3.5.0", &[vec![put("a", "")]]).unwrap())).unwrap();
    let mut state = State::at(base, 2, |_| true, &temp_dir()).unwrap();
    for revision in &segment.revisions {
        let changes = revision.changes.iter();
        let changes =
            changes.map(|change| Change { key: &change.key, value: change.value.as_deref(), lease: change.lease });
        if state.apply(revision.number, changes).is_err() {
            return;
        }
    }
    let mut folded = Cursor::new(Vec::new());
    state.write(&mut folded, 60).unwrap();
    assert_eq!(Snapshot::open(folded).unwrap().revision(), state.revision());
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, body)) = input.split_first() else { return };
    let last = 3 + i64::from(choice % 3);
    let (loose, merged) = (format!("log/{:020}.seg", 3), format!("log/merged/{last:020}-{:020}-1.seg", 3));
    // No fuzzer would guess the checksum, so the input is also read as a body under a sound header.
    let (moment, sha256) =
        (|revision| format!(r#"{{"revision":{revision},"time":"1970-01-01T00:00:00Z"}}"#), digest(&SHA256, body));
    let (first, end, sha256) = (moment(3), moment(last), hex::encode(sha256));
    let header = format!("{{\"formatVersion\":1,\"first\":{first},\"last\":{end},\"sha256\":\"{sha256}\"}}\n");
    let (key, object) = match choice >> 6 {
        0 => (loose, body.to_vec()),
        1 => (merged, [header.as_bytes(), body].concat()),
        _ => (loose, [header.as_bytes(), body].concat()),
    };
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(check(&key, object, last));
});
