use std::{
    env::temp_dir,
    io::{Cursor, Read, Write},
};

use flate2::{Compression, write::GzEncoder};
use quorate_fuzz::{Allowance, fuzz, peak};

use crate::{
    Change, Error, Snapshot, State,
    bolt::Writer,
    schema::{self, Position},
    testing::{Builder, delete, put, snapshot, with_entries},
    unpack, unpack_within,
};

fn open(file: &[u8]) -> Result<Snapshot, Error> {
    Snapshot::open(Cursor::new(file.to_vec()))
}

fn latest(file: &[u8]) -> Result<State, Error> {
    let snapshot = open(file)?;
    let revision = snapshot.revision();
    State::at(snapshot, revision, |_| true, &temp_dir())
}

fn written(state: &mut State) -> Result<Vec<u8>, Error> {
    let mut file = Cursor::new(Vec::new());
    state.write(&mut file, 60)?;
    Ok(file.into_inner())
}

/// Revisions 2 to 13, on several leaves below a branch.
fn sample() -> Vec<u8> {
    let (short, long) = ("v".repeat(120), "w".repeat(700));
    let mut revisions = vec![vec![put("a", &short)]; 10];
    revisions.extend([vec![put("b", &long), put("c", "")], vec![delete("a")]]);
    snapshot("m", "3.5.0", &revisions).unwrap()
}

fn refusal<T>(outcome: Result<T, Error>) -> String {
    outcome.err().expect("it was accepted").to_string()
}

#[test]
fn a_revision_in_pieces_folds_as_the_whole_one_does() {
    let changes = [put("x", "1"), delete("b"), put("y", "2"), delete("c")];
    let [mut whole, mut pieced] = [(); 2].map(|()| latest(&sample()).unwrap());
    assert!(refusal(pieced.apply(13, changes)).contains("13 does not follow 13"));
    whole.apply(14, changes).unwrap();
    [&changes[..2], &changes[2..], &[]].iter().for_each(|piece| pieced.apply(14, piece.iter().copied()).unwrap());
    assert!(written(&mut pieced).unwrap() == written(&mut whole).unwrap());
}

#[test]
fn a_fuzzed_database_is_refused_or_folds_into_one_that_opens() {
    let sample = sample();
    let read = |file: &[u8]| {
        let Ok(folded) = latest(file).and_then(|mut state| written(&mut state)) else { return false };
        assert!(open(&folded).unwrap().verify().unwrap().is_some());
        assert_eq!(latest(&folded).unwrap().keys().len(), latest(file).unwrap().keys().len());
        true
    };
    // Damage that changed the length would be refused before any page is read.
    fuzz(&[&sample], Allowance::USUAL.plus(600 << 10), |input| {
        let mut file = input.to_vec();
        file.resize(sample.len(), 0);
        read(&file)
    });
    for at in (1024..sample.len()).filter(|at| at % 512 < 96) {
        for byte in [0, 2, 0xff] {
            let mut file = sample.clone();
            file[at] = byte;
            read(&file);
        }
    }
}

#[test]
fn each_kind_of_damage_is_named() {
    let sample = sample();
    let is_branch = |page: &usize| sample[page * 512 + 8..][..2] == [1, 0] && sample[page * 512] as usize == *page;
    let branch = (2..).find(is_branch).unwrap();
    let first_child = branch * 512 + 24;
    for (at, bytes, words) in [
        (first_child, &[branch as u8][..], "is used twice"),
        (first_child, &[0xff; 8], "refers to page"),
        (1024 + 12, &[0xff; 4], "wrong header"),
        (1024 + 8, &[9], "neither a leaf nor a branch"),
        (1024 + 16 + 12, &[0xff; 4], "out of place"),
        (1024 + 32 + 4, &[0; 4], "out of place"),
        (1024 + 16, &[1], "a bucket in place of a key"),
    ] {
        let mut file = sample.clone();
        file[at..at + bytes.len()].copy_from_slice(bytes);
        let message = refusal(latest(&file));
        assert!(message.contains(words), "{message}");
        assert!(refusal(open(&file).and_then(|mut snapshot| snapshot.verify())).starts_with("is damaged"));
    }
    assert!(refusal(open(&sample[..2048])).contains("cut short"));
    assert!(refusal(open(&sample[..2049])).contains("without etcd's checksum"));
    assert!(refusal(open(&[0; 4096])).contains("no etcd database"));
}

#[test]
fn one_torn_meta_page_is_survived() {
    for page in [0, 512] {
        let mut file = sample();
        file[page + 40] ^= 1;
        assert_eq!(latest(&file).unwrap().revision(), 13);
    }
}

#[test]
fn a_version_that_is_not_known_is_copied_but_not_read() {
    let file = snapshot("m", "3.8.0", &[vec![put("a", "1")]]).unwrap();
    assert!(refusal(latest(&file)).contains("etcd 3.8.0"));
    let mut copy = Cursor::new(Vec::new());
    open(&file[..file.len() - 32]).unwrap().copy_to(&mut copy).unwrap();
    assert!(copy.into_inner() == file);
}

#[test]
fn a_log_of_another_history_is_refused() {
    let apply = |revision, change| latest(&sample()).unwrap().apply(revision, [change]);
    assert!(refusal(apply(15, put("a", "1"))).contains("15 does not follow 13"));
    assert!(refusal(apply(14, delete("a"))).contains("does not exist"));
    assert!(refusal(apply(14, put("", "1"))).contains("empty key"));
    assert!(refusal(State::at(open(&sample()).unwrap(), 14, |_| true, &temp_dir())).contains("1 to 13, and not 14"));
}

#[test]
fn memory_and_scratch_follow_the_keys_and_not_the_log() {
    let (mut state, mut file) = (latest(&sample()).unwrap(), tempfile::tempfile().unwrap());
    let value = |revision: i64| vec![revision as u8; 20_000];
    let ((), held) = peak(|| {
        for revision in 14..2014 {
            let key = format!("k{}", revision % 200);
            state.apply(revision, [Change { key: key.as_bytes(), value: Some(&value(revision)), lease: 0 }]).unwrap();
            assert!(state.scratch_size() < 9_000_000);
        }
        state.write(&mut file, 60).unwrap();
    });
    assert!(held < 2 << 20, "{held} bytes held for 4 MB of values");
    assert!(file.metadata().unwrap().len() < 4_500_000);
    let mut folded = State::at(Snapshot::open(file).unwrap(), 2013, |_| true, &temp_dir()).unwrap();
    for revision in 1814..2014 {
        assert!(folded.value(format!("k{}", revision % 200).as_bytes()).unwrap() == Some(value(revision)));
    }
}

#[test]
fn scratch_is_written_anew_only_when_replaced_values_exceed_the_slack() {
    let (mut state, quarter) = (latest(&sample()).unwrap(), "v".repeat(1 << 18));
    let sizes = [14, 15, 16, 17, 18, 19].map(|revision| {
        state.apply(revision, [put("k", &quarter)]).unwrap();
        state.scratch_size() >> 18
    });
    assert_eq!(sizes, [1, 2, 3, 4, 5, 1]);
}

#[test]
fn values_of_any_size_fill_their_pages() {
    for size in [100, 1400, 2100, 4100, 9000] {
        let mut file = Cursor::new(Vec::new());
        let mut writer = Writer::new(&mut file, 4096).unwrap();
        (0..500u32).for_each(|key| writer.put(&key.to_be_bytes(), &vec![0; size]).unwrap());
        writer.end_bucket(b"b").and_then(|()| writer.finish()).unwrap();
        assert!(file.into_inner().len() < 500 * (size + 20) * 8 / 7 + 8 * 4096, "{size}");
    }
}

#[test]
fn only_a_later_snapshot_of_the_same_cluster_carries_on() {
    let of = |member, values: &[&str]| {
        snapshot(member, "3.5.0", &values.iter().map(|value| vec![put(value, "")]).collect::<Vec<_>>()).unwrap()
    };
    let compacted = |file: Vec<u8>| written(&mut latest(&file).unwrap()).unwrap();
    for (later, expected) in [
        (of("m", &["a", "b"]), true),
        (of("m", &["a", "b", "a"]), true),
        (compacted(of("m", &["a", "b", "a"])), true),
        (of("m", &["a"]), false),
        (of("other", &["a", "b", "c"]), false),
        (of("m", &["x", "y", "z"]), false),
        (compacted(of("m", &["x", "y", "z"])), false),
    ] {
        assert_eq!(open(&later).unwrap().carries_on_from(&mut open(&of("m", &["a", "b"])).unwrap()).unwrap(), expected);
    }
}

#[test]
fn a_filter_keeps_the_revision() {
    let mut state = State::at(open(&sample()).unwrap(), 13, |key| key == b"c", &temp_dir()).unwrap();
    state.apply(14, [delete("b"), put("d", "1")]).unwrap();
    let folded = latest(&written(&mut state).unwrap()).unwrap();
    assert_eq!((folded.revision(), folded.keys().map(|(name, _)| name).collect()), (14, vec![&b"c"[..]]));
}

#[test]
fn a_lease_that_has_ended_since_is_named_as_unknown() {
    let mut file = Cursor::new(Vec::new());
    let mut builder = Builder::new(&mut file, 512).unwrap();
    builder.commit([Change { lease: 7, ..put("a", "") }, Change { lease: 8, ..put("b", "") }]).unwrap();
    builder.finish("m", "3.5.0").unwrap();
    let mut state = latest(file.get_ref()).unwrap();
    state.note_lease(8, 30);
    assert_eq!(state.unknown_leases().unwrap(), [7].into());
    assert_eq!(latest(&written(&mut state).unwrap()).unwrap().unknown_leases().unwrap(), [].into());
}

#[test]
fn a_log_gives_the_keys_and_the_file_that_a_snapshot_of_its_end_does() {
    let revisions = [
        vec![put("a", "1"), put("b", "1")],
        vec![put("a", "22"), delete("b")],
        vec![put("b", "333"), put("a", "4444"), put("c", ""), put("d", "")],
        vec![delete("c"), delete("d"), Change { lease: 7, ..put("d", "5") }, put("a", "6")],
    ];
    let file = snapshot("m", "3.5.0", &revisions).unwrap();
    let facts = |state: &State| {
        let row =
            |(_, key): (_, &crate::Key)| (key.create_revision, key.mod_revision, key.version, key.lease, key.size);
        state.keys().map(row).collect::<Vec<_>>()
    };
    let mut state = State::at(open(&file).unwrap(), 3, |_| true, &temp_dir()).unwrap();
    assert_eq!((facts(&state), state.value(b"a").unwrap()), (vec![(2, 3, 2, 0, 2)], Some(b"22".to_vec())));
    assert!(state.key(b"a").is_some() && state.key(b"b").is_none());
    (4..).zip(&revisions[2..]).for_each(|(revision, changes)| state.apply(revision, changes.clone()).unwrap());
    let folded = written(&mut state).unwrap();
    assert!(folded == written(&mut latest(&file).unwrap()).unwrap());
    assert_eq!(facts(&latest(&folded).unwrap()), [(2, 5, 4, 0, 1), (4, 4, 1, 0, 3), (5, 5, 1, 7, 1)]);

    let mut changes = Vec::new();
    let note = |revision, Change { key, value, .. }: Change| {
        changes.push((revision, key[0], value.map(<[u8]>::len)));
        Ok::<_, Error>(())
    };
    open(&folded).unwrap().for_each_change(note).unwrap();
    assert_eq!(changes, [(4, b'b', Some(3)), (5, b'c', None), (5, b'd', Some(1)), (5, b'a', Some(1))]);
}

#[test]
fn an_empty_cluster_is_written_with_no_entry_and_no_compaction() {
    let mut folded = open(&written(&mut latest(&snapshot("m", "3.7.0", &[]).unwrap()).unwrap()).unwrap()).unwrap();
    assert_eq!([schema::KEYS, schema::META].map(|bucket| folded.names(bucket).unwrap().len()), [0, 0]);
    assert_eq!(folded.cluster_version().unwrap().as_deref(), Some("3.7.0"));
}

#[test]
fn the_checksum_covers_what_no_tree_holds() {
    let mut file = sample();
    let digest = open(&file).unwrap().verify().unwrap().unwrap();
    let sha256 = hex::encode(ring::digest::digest(&ring::digest::SHA256, &file));
    assert_eq!((digest.size, digest.sha256), (file.len() as u64, sha256));
    assert_eq!([0, 32].map(|cut| open(&file[..file.len() - cut]).unwrap().has_checksum()), [true, false]);
    assert!(refusal(open(&file[..32])).contains("without etcd's checksum"));
    assert!(refusal(open(&file[..512])).contains("cut short"));

    file[500] ^= 1;
    open(&file).unwrap().check_pages().unwrap();
    assert!(refusal(open(&file).unwrap().verify()).contains("SHA-256"));
    file[1024] ^= 1;
    assert!(refusal(open(&file).unwrap().check_pages()).contains("page at byte 1024 that has a wrong header"));
}

#[test]
fn only_a_position_that_etcd_writes_is_read() {
    let position = |revision, sub| Position { revision, sub, is_deletion: true };
    assert_eq!(Position::parse(&position(0, 0).to_bytes()).unwrap(), position(0, 0));
    let marked = [Position::start_of(1).to_bytes(), b"x".to_vec()].concat();
    let bad = [position(-1, 0), position(i64::MAX, 0), position(1, -1)].map(Position::to_bytes);
    assert!(bad.iter().chain([&marked]).all(|bytes| Position::parse(bytes).is_err()));
}

#[test]
fn a_tree_of_any_size_has_no_branch_with_one_child_and_is_read_back_in_order() {
    for (count, length) in (1..40).map(|count| (count, 100)).chain([(9, 600), (900, 4)]) {
        let keys: Vec<_> = (0..count).map(|number| format!("{number:0length$}").into_bytes()).collect();
        let entries: Vec<_> = keys.iter().map(|key| (&b"b"[..], &key[..], &[0; 340][..])).collect();
        let mut snapshot = with_entries(&[], &entries);
        assert!(snapshot.names(b"b").unwrap().iter().eq(&keys));
        let mut file = Cursor::new(Vec::new());
        snapshot.copy_to(&mut file).unwrap();
        for (id, page) in (0u64..).zip(file.get_ref().chunks(512)) {
            if page[..8] == id.to_le_bytes() && page[8..10] == [1, 0] {
                assert!(page[10] >= 2 && (length > 4 || page[12] == 0), "page {id} of {count} keys");
            }
        }
    }
}

#[test]
fn a_key_that_comes_twice_and_too_many_buckets_are_damage() {
    let mut twice = with_entries(&[], &[(b"b", b"k", b"1"), (b"b", b"k", b"2")]);
    assert!(refusal(twice.check_pages()).contains("out of order"));
    for (others, is_accepted) in [(255u16, true), (256, false)] {
        let mut file = Cursor::new(Vec::new());
        let mut writer = Writer::new(&mut file, 512).unwrap();
        (0..others).for_each(|name| writer.end_bucket(&name.to_be_bytes()).unwrap());
        writer.end_bucket(schema::KEYS).and_then(|()| writer.finish()).unwrap();
        assert_eq!(Snapshot::open(file).is_ok(), is_accepted);
    }
}

#[test]
fn carrying_on_needs_the_members_and_every_key_with_its_value() {
    let (member, removed) = ((schema::MEMBERS, &b"m"[..], &b""[..]), (schema::REMOVED_MEMBERS, &b"m"[..], &b""[..]));
    let both = [vec![put("a", "1")], vec![put("b", "1")]];
    let carries_on = |later: &[Vec<Change>], ours, theirs: &[_]| {
        with_entries(later, &[ours]).carries_on_from(&mut with_entries(&both, theirs)).unwrap()
    };
    assert!(carries_on(&both, removed, &[member]));
    assert!(!carries_on(&both, member, &[]));
    assert!(!carries_on(&[both[0].clone(), vec![put("b", "2")]], member, &[member]));
    assert!(!carries_on(&[both[0].clone(), vec![], vec![put("c", "1")]], member, &[member]));
}

#[test]
fn unpacking_stops_at_its_limit_and_names_a_short_file() {
    let (sample, size) = (sample(), sample().len() as u64);
    unpack_within(&sample[..], &temp_dir(), size).unwrap();
    assert!(refusal(unpack_within(&sample[..], &temp_dir(), size - 1)).contains("unpacks to more than"));
    assert!(refusal(unpacked(&[0; 511])).contains("ends after 511 bytes"));
    assert!(refusal(unpacked(&[0; 512])).ends_with("it holds no etcd database"));
}

fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

fn tar(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        builder.append_data(&mut header, name, *content).unwrap();
    }
    builder.into_inner().unwrap()
}

/// As a stream, with the sizes after each file, which is how Go writes one.
fn zip(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new_stream(Vec::new());
    for (name, content) in files {
        writer.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        writer.write_all(content).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn unpacked(packed: &[u8]) -> Result<Vec<u8>, Error> {
    let mut content = Vec::new();
    unpack(packed, &temp_dir())?.read_to_end(&mut content).unwrap();
    Ok(content)
}

#[test]
fn a_database_is_found_in_what_other_tools_pack_and_fuzzed_packs_are_refused() {
    let (sample, long_name) = (sample(), format!("{}/snap/db", "d".repeat(120)));
    let files: [(&str, &[u8]); 3] = [("state.json", b"{}"), (&long_name, &sample), ("wal", &[1; 600])];
    let packs = [sample.clone(), gzip(&sample), tar(&files), gzip(&tar(&files)), zip(&files)];
    fuzz(&packs, Allowance::USUAL.plus(1 << 20), |packed| unpacked(packed).is_ok_and(|content| content == sample));

    for pack in [tar, zip] {
        assert!(refusal(unpacked(&pack(&[("one", &sample), ("two", &sample)]))).contains("\"one\" and \"two\""));
        assert!(refusal(unpacked(&pack(&files[..1]))).contains("no etcd database"));
    }
    for whole in [&packs[1], &packs[3], &packs[4]] {
        assert!(refusal(unpacked(&whole[..whole.len() - 6])).contains("cannot be decoded"));
    }
}
