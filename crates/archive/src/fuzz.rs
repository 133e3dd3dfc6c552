//! Damaged and hostile content of a bucket.

use std::io::{self, Read};

use futures::TryStreamExt;
use prost::Message;
use quorate_fuzz::{Allowance, fuzz, fuzz_text, peak};
use ring::digest::{SHA256, digest};

use crate::{
    Change, Encoding, Keys, Moment, Origin, Point, Prefix, Retention, Segment,
    checksum::Verifier,
    decode::decoded,
    location::Location,
    names,
    store::Store,
    testing::{
        archive, at, chunks, encodings, memory, origin, private_key, private_keys, public_key, read, segment, snapshot,
        write,
    },
};

/// age and zstd each work in buffers of up to 128 KiB.
const DECODING: Allowance = Allowance::USUAL.plus(512 << 10);

fn encoded(encoding: &Encoding, plain: Vec<u8>) -> Vec<u8> {
    let mut encoder = encoding.encoder().unwrap();
    [encoder.push(plain.into()).unwrap(), encoder.finish().unwrap()].concat()
}

/// A segment of revisions 3 to 5 whose checksum is right, so that its body is read.
fn with_valid_header(body: &[u8]) -> Vec<u8> {
    let [first, last] = [3, 5].map(|revision| Moment { revision, time: at(revision) });
    let sha256 = hex::encode(digest(&SHA256, body));
    let header = serde_json::json!({"formatVersion": 1, "first": first, "last": last, "sha256": sha256});
    [format!("{header}\n").as_bytes(), body].concat()
}

/// A zstd frame that declares this window, and decodes to so many blocks of 128 KiB of zeros.
fn zstd_bomb(window_log: u8, blocks: usize) -> Vec<u8> {
    let block = |is_last: bool| [0x02 | u8::from(is_last), 0x00, 0x10, 0x00];
    let blocks = (1..=blocks).flat_map(|number| block(number == blocks));
    [0x28, 0xb5, 0x2f, 0xfd, 0x00, (window_log - 10) << 3].into_iter().chain(blocks).collect()
}

#[test]
fn segments_survive_damage() {
    let (keys, objects) =
        (private_keys(), encodings().map(|encoding| segment(3..=5).to_object(&encoding, None, None).unwrap().unwrap()));
    fuzz(&objects, DECODING, |object| Segment::from_object("p", object, &keys).is_ok());
}

#[test]
fn segments_survive_damage_behind_a_good_checksum() {
    let (keys, plain) = (private_keys(), Segment { leases: [(7, 60)].into(), ..segment(3..=5) }.encode_to_vec());
    // Two input bytes can decode to a change, and a growing vector holds its old and new buffer at once.
    let allowance = Allowance { per_input_byte: 3 * size_of::<Change>() as u64 / 2 + 8, ..DECODING };
    let [_, compressed, ..] = encodings();
    let bodies = [plain.clone(), plain.clone(), encoded(&compressed, plain)];
    fuzz(&bodies, allowance, |body| Segment::from_object("p", &with_valid_header(body), &keys).is_ok());
}

#[test]
fn a_segment_of_millions_of_empty_entries_is_refused_before_they_are_built() {
    let revisions = b"\x0a\x00".repeat(1 << 20);
    let mut changes = vec![0x0a];
    prost::encode_length_delimiter((4 << 20) + 2, &mut changes).unwrap();
    changes.extend(b"\x1a\x00".repeat((2 << 20) + 1));
    for plain in [revisions, changes] {
        let (size, object) = (plain.len() as u64, with_valid_header(&encoded(&encodings()[1], plain)));
        let (outcome, held) = peak(|| Segment::from_object("p", &object, &Keys::default()).map(drop));
        assert!(object.len() < 1000 && held < 4 * size, "{} bytes took {held}", object.len());
        assert!(outcome.unwrap_err().to_string().contains("more than"));
    }
}

#[test]
fn a_zstd_bomb_in_a_segment_stops_at_the_limit() {
    let gibibyte = with_valid_header(&zstd_bomb(17, 8192));
    let (outcome, held) = peak(|| Segment::from_object("p", &gibibyte, &Keys::default()).map(drop));
    assert!(outcome.unwrap_err().to_string().ends_with("holds more than 67108864 bytes"));
    // The byte past the limit doubles the vector, and both its old and new buffer are counted.
    assert!(held < 4 * Segment::LIMIT as u64, "{held}");
}

#[test]
fn a_zstd_bomb_in_a_snapshot_streams_and_cannot_ask_for_any_window() {
    let unpack =
        |bomb: Vec<u8>| peak(|| io::copy(&mut decoded("p", &bomb[..], &Keys::default()).unwrap(), &mut io::sink()));
    let (size, held) = unpack(zstd_bomb(17, 512));
    assert!(size.unwrap() == 64 << 20 && held < DECODING.fixed, "{held}");
    // The window is allocated in C, where it cannot be counted.
    assert!(unpack(zstd_bomb(28, 1)).0.unwrap_err().to_string().contains("too much memory"));
}

#[test]
fn snapshots_survive_damage() {
    let (keys, objects) = (private_keys(), encodings().map(|encoding| encoded(&encoding, snapshot(512).into())));
    fuzz(&objects, DECODING, |object| {
        let Ok(mut plain) = decoded("p", object, &keys) else { return false };
        let (mut verifier, mut chunk) = (Verifier::new(), [0; 4096]);
        while let Ok(length @ 1..) = plain.read(&mut chunk) {
            verifier.update(&chunk[..length]);
        }
        verifier.finish().is_ok()
    });
}

#[test]
fn an_endless_age_header_is_refused_early() {
    for filler in [b"aaaaaa".repeat(1 << 20), b"\n-> a\n".repeat(2000)] {
        let object = [b"age-encryption.org/v1\n-> a", &filler[..]].concat();
        let mut unread = &object[..];
        let (outcome, held) = peak(|| decoded("p", &mut unread, &private_keys()).map(drop));
        assert!(!unread.is_empty() && held < DECODING.fixed, "{held}");
        assert_eq!(outcome.unwrap_err().reason(), "ObjectDamaged");
    }
}

#[test]
fn the_largest_age_header_that_a_spec_allows_is_read() {
    let identity = age::pq::Identity::generate();
    let encoding = Encoding::new(false, &vec![identity.to_public().to_string(); 16]).unwrap();
    let private = age::secrecy::ExposeSecret::expose_secret(&identity.to_string()).into();
    let (object, keys) =
        (encoded(&encoding, "text".into()), Keys::read(&[("key".to_owned(), private)].into()).unwrap());
    assert_eq!(io::read_to_string(decoded("p", &object[..], &keys).unwrap()).unwrap(), "text");
}

#[test]
fn age_keys_survive_damage() {
    let file = format!("# public key: {}\n{}\n", public_key(), private_key());
    fuzz(&[file], Allowance::USUAL, |file| Keys::read(&[("key".to_owned(), file.into())].into()).is_ok());
    fuzz_text(&[public_key()], Allowance::USUAL, |text| Encoding::new(false, &[text.to_owned()]).is_ok());
}

#[test]
fn paths_and_names_survive_damage() {
    let paths = ["s3://bucket/a/db_v12_2026-01-02-03:04:05.stale.zst.age", "b/\u{e9}_v0_1970-01-01-00:00:00"];
    fuzz_text(&paths, Allowance::USUAL, |path| names::parse_snapshot(path).is_some() & Location::parse(path).is_ok());
}

fn base(revision: i64) -> Origin {
    let at_most = Some(Moment { revision, time: at(revision) });
    Origin { chain: Some("c".into()), at_most, ..origin(revision, revision) }
}

/// Backups at revisions 2 and 4, and a log of 3 to 5.
async fn bucket() -> Store {
    let (store, plain) = (memory(), Encoding::default());
    let series = archive(&store).series("ns", "s");
    for revision in [2, 4] {
        series.save(at(revision), base(revision), &plain, chunks(snapshot(512))).await.unwrap();
    }
    series.chain("c").append(&segment(3..=5), &plain).await.unwrap();
    store
}

/// Runs every operation that reads a bucket. Returns whether every point could be restored.
async fn use_in_every_way(store: &Store) -> bool {
    let (archive, mut is_whole) = (archive(store), true);
    for point in [Point::Latest, Point::Revision(3), Point::Time(at(3))] {
        let Ok(found) = archive.resolve(None, point).await.inspect_err(|_| is_whole = false) else { continue };
        if let Some(replay) = found.replay {
            let changes = archive.changes(&replay, replay.base_at_least, &Keys::default());
            is_whole &= changes.try_collect::<Vec<_>>().await.is_ok();
        }
    }
    is_whole &= Prefix::over(store.clone(), "db").list().await.is_ok();
    let series = archive.series("ns", "s");
    let current = series.save(at(9), base(9), &Encoding::default(), chunks(snapshot(512))).await.unwrap();
    let count = crate::Count::Tiers { counts: [1; 4], zone: jiff::tz::TimeZone::UTC };
    let _ = series.restorable_ranges(at(9)).await;
    series.prune(&current, &Retention { count, ..crate::testing::keeping(1, 5) }).await;
    is_whole
}

/// Gives each input to a new bucket, as the key and the content of one more object.
fn fuzz_bucket(sample: &[u8], object: impl Fn(&[u8]) -> (String, Vec<u8>)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    // An upload takes its part's buffer of 5 MiB, which an object in memory keeps.
    fuzz(&[sample], Allowance::USUAL.plus(16 << 20), |input| {
        runtime.block_on(async {
            let (store, (key, content)) = (bucket().await, object(input));
            if store.path(&key).is_err() {
                return false;
            }
            write(&store, &key, content.into()).await;
            use_in_every_way(&store).await
        })
    });
}

#[tokio::test]
async fn manifests_survive_damage() {
    let sample = read(&bucket().await, &names::manifest("db", "ns/s", at(2))).await.unwrap();
    // Fields that are not known are held until the flattened ones have been found.
    let allowance = Allowance { per_input_byte: 128, ..Allowance::USUAL };
    fuzz(&[sample], allowance, |json| crate::Manifest::parse(json).is_ok());
}

#[test]
fn the_catalogue_survives_a_damaged_manifest() {
    let (key, runtime) = (names::manifest("db", "ns/s", at(2)), tokio::runtime::Runtime::new().unwrap());
    let sample = runtime.block_on(async { read(&bucket().await, &key).await.unwrap() });
    fuzz_bucket(&sample, |json| (key.clone(), json.into()));
}

#[test]
fn the_catalogue_survives_a_damaged_segment_header() {
    let object = segment(6..=7).to_object(&Encoding::default(), None, None).unwrap().unwrap();
    fuzz_bucket(&object, |object| (format!("db.log/ns/s/c/{:020}.seg", 6), object.into()));
}

#[test]
fn the_catalogue_survives_a_damaged_merged_object() {
    let object = segment(3..=5).to_object(&Encoding::default(), None, None).unwrap().unwrap();
    let header = object.split_inclusive(|&byte| byte == b'\n').next().unwrap();
    let merged = [header, &(object.len() as u32).to_be_bytes(), &object].concat();
    fuzz_bucket(&merged, |merged| (format!("db.log/ns/s/c/merged/{:020}-{:020}-1.seg", 5, 3), merged.into()));
}

#[test]
fn the_catalogue_survives_an_unexpected_name() {
    let object = segment(6..=7).to_object(&Encoding::default(), None, None).unwrap().unwrap();
    for (folder, name) in [("db.log/ns/s/c/", "00000000000000000006.seg"), ("db", "_v1_1970-01-01-00:00:01")] {
        fuzz_bucket(name.as_bytes(), |name| (format!("{folder}{}", String::from_utf8_lossy(name)), object.to_vec()));
    }
}
