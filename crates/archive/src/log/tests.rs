use std::{
    fmt,
    ops::RangeInclusive,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMode,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, memory::InMemory, path::Path,
};
use tokio::{sync::Semaphore, time::sleep};

use super::{chain::Part, *};
use crate::{
    Encoding, Keys, Moment, Origin, Point, Prefix,
    store::Store,
    testing::{archive, at, chunks, encodings, keys, memory, origin, private_keys, read, segment, snapshot, write},
};

/// A store in memory that records its requests, and can misbehave.
#[derive(Clone, Debug, Default)]
struct Spy {
    inner: Arc<InMemory>,
    state: Arc<Mutex<Spied>>,
}

#[derive(Debug, Default)]
struct Spied {
    requests: Vec<&'static str>,
    ignores_conditions: bool,
    damages_merges: bool,
    /// After so many more writes and deletes, all are refused.
    writes_left: Option<usize>,
}

impl Spy {
    fn store(&self) -> Store {
        Store::new(Arc::new(self.clone()), "bucket", Vec::new())
    }

    fn state(&self) -> std::sync::MutexGuard<'_, Spied> {
        self.state.lock().unwrap()
    }

    fn requests(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.state().requests)
    }

    fn note_write(&self, request: &'static str) -> Result<()> {
        let mut state = self.state();
        state.requests.push(request);
        match &mut state.writes_left {
            Some(0) => return Err(object_store::Error::PermissionDenied { path: String::new(), source: "403".into() }),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(())
    }
}

impl fmt::Display for Spy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("spy")
    }
}

#[async_trait]
impl ObjectStore for Spy {
    async fn put_opts(&self, key: &Path, mut payload: PutPayload, mut options: PutOptions) -> Result<PutResult> {
        self.note_write("PUT")?;
        if self.state().ignores_conditions {
            options.mode = PutMode::Overwrite;
        }
        if self.state().damages_merges && key.as_ref().contains("merged") {
            payload = bytes::Bytes::from(payload.clone()).slice(..payload.content_length() - 1).into();
        }
        self.inner.put_opts(key, payload, options).await
    }

    async fn get_opts(&self, key: &Path, options: GetOptions) -> Result<GetResult> {
        self.state().requests.push(if options.head { "HEAD" } else { "GET" });
        // An answer takes several steps, and later objects take more.
        for _ in 0..2 + key.as_ref().bytes().rfind(u8::is_ascii_digit).unwrap_or_default() % 8 {
            sleep(Duration::from_millis(1)).await;
        }
        self.inner.get_opts(key, options).await
    }

    fn delete_stream(&self, keys: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let spy = self.clone();
        let refusal = spy.note_write("DELETE").err();
        refusal.map_or_else(|| self.inner.delete_stream(keys), |error| futures::stream::iter([Err(error)]).boxed())
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.state().requests.push("LIST");
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.state().requests.push("LIST");
        self.inner.list_with_delimiter(prefix).await
    }

    async fn put_multipart_opts(&self, key: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(key, options).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}

async fn chain_of(store: &Store, ranges: &[(i64, i64)]) -> Chain {
    let chain = Chain::new(store.clone(), "log".into());
    for &(first, last) in ranges {
        assert!(chain.append(&segment(first..=last), &Encoding::default()).await.unwrap());
    }
    chain
}

fn singles(revisions: RangeInclusive<i64>) -> Vec<(i64, i64)> {
    revisions.map(|revision| (revision, revision)).collect()
}

fn replay(revision: i64, time: Option<i64>) -> Replay {
    Replay { folder: "log".into(), revision, time: time.map(at), base_at_least: 0, base_at_most: None }
}

async fn replayed(store: &Store, after: i64, revision: i64, time: Option<i64>) -> Result<Vec<i64>, String> {
    let segments = archive(store).changes(&replay(revision, time), after, &private_keys());
    let segments: Vec<_> = segments.try_collect().await.map_err(|error| error.to_string())?;
    Ok(segments.into_iter().flat_map(|segment| segment.revisions).map(|revision| revision.number).collect())
}

async fn merge(chain: &Chain) -> Result<usize, crate::Error> {
    Merger::new(chain.clone()).run(&Semaphore::new(Merger::MEMORY)).await
}

/// Each object's level, and the revisions in its name.
async fn parts(chain: &Chain) -> Vec<(u8, i64, i64)> {
    let all = chain.merged(0).chain(chain.loose(0, i64::MAX));
    all.map_ok(|part| (part.level, part.first, part.last)).try_collect().await.unwrap()
}

#[tokio::test]
async fn a_late_writer_cannot_repeat_revisions_and_finds_the_end() {
    let chain = chain_of(&memory(), &[(8, 9), (10, 12)]).await;
    assert!(!chain.append(&segment(10..=11), &Encoding::default()).await.unwrap());
    assert_eq!(chain.end_after(9).await.unwrap(), Some(Moment { revision: 12, time: at(12) }));
    assert_eq!(chain.end_after(12).await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_segment_costs_one_request_where_the_store_honours_conditions() {
    for (ignores_conditions, expected) in [(false, &["PUT"][..]), (true, &["HEAD", "PUT"])] {
        let spy = Spy::default();
        spy.state().ignores_conditions = ignores_conditions;
        let mut writer = Writer::new(chain_of(&spy.store(), &[]).await, Encoding::default());
        let mut append = async |revisions| {
            let sealed = writer.seal(&segment(revisions), None).unwrap().unwrap();
            (writer.write(&sealed).await.unwrap(), spy.requests())
        };
        assert!(append(2..=3).await.0);
        assert_eq!(append(4..=5).await, (true, expected.to_vec()));
        assert!(!append(4..=4).await.0);
        assert_eq!(replayed(&spy.store(), 1, 5, None).await, Ok(vec![2, 3, 4, 5]));
    }
}

#[tokio::test]
async fn every_range_comes_back_exactly_before_and_after_a_merge() {
    let store = memory();
    let chain = chain_of(&store, &[&[(8, 9), (10, 10), (11, 14)][..], &singles(15..=30)].concat()).await;
    let ends = || (7..=15).chain(26..=30);
    for objects in [19, 4] {
        assert_eq!(keys(&store).await.len(), objects);
        for (after, last) in ends().flat_map(|after| ends().map(move |last| (after, last))) {
            let expected = Ok((after + 1..=last).collect());
            assert_eq!(replayed(&store, after, last, None).await, expected);
            assert_eq!(replayed(&store, after, 30, Some(last)).await, expected);
        }
        assert_eq!(chain.extent().await.unwrap(), Some((8, Moment { revision: 30, time: at(30) })));
        assert_eq!(merge(&chain).await.unwrap(), 15);
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_log_is_merged_without_a_key_and_read_with_few_requests() {
    let (spy, [.., both]) = (Spy::default(), encodings());
    let (chain, memory) = (chain_of(&spy.store(), &[]).await, Semaphore::new(Merger::MEMORY));
    let (mut merger, mut lacking) = (Merger::new(chain.clone()), 1);
    for revision in 1..=4096 + 256 + 16 + 2 {
        let encoding = if revision % 500 == 0 { both.clone() } else { Encoding::default() };
        chain.append(&segment(revision..=revision), &encoding).await.unwrap();
        lacking = if lacking == 1 { merger.run(&memory).await.unwrap() } else { lacking - 1 };
    }
    let expected = [(3, 1, 4096), (2, 4097, 4352), (1, 4353, 4368), (0, 4369, 4369), (0, 4370, 4370)];
    assert_eq!(parts(&chain).await, expected);
    spy.requests();
    assert_eq!(replayed(&spy.store(), 0, 4370, None).await, Ok((1..=4370).collect()));
    assert_eq!(spy.requests().len(), 9);
    assert_eq!(replayed(&spy.store(), 4100, 4200, None).await.unwrap().len(), 100);
    assert_eq!(spy.requests(), ["LIST", "GET"]);
}

#[tokio::test(start_paused = true)]
async fn a_log_that_was_never_merged_is_searched_and_not_listed() {
    let spy = Spy::default();
    let chain = chain_of(&spy.store(), &[]).await;
    // The names are enough.
    let starts: Vec<_> = (0..6000).map(|index| 5 + index * 3).chain([900_000, 900_001]).collect();
    for &first in &starts {
        write(&spy.store(), &chain.key(Part::loose(first)), "".into()).await;
    }
    for revision in [1, 5, 7, 3002, 3003, 18_002, 30_000, 899_999, 900_000, i64::MAX] {
        let expected = starts.iter().copied().rfind(|&first| first <= revision);
        spy.requests();
        assert_eq!(chain.last_loose(0, revision, 0).await.unwrap().map(|part| part.first), expected, "{revision}");
        assert!(spy.requests().len() < 12, "{revision}");
        assert_eq!(chain.loose_around(revision).await.unwrap().map(|part| part.first), expected, "{revision}");
        assert!(revision > 18_002 || spy.requests().len() == 1, "{revision}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_merge_that_stops_at_any_write_loses_nothing_and_is_finished_later() {
    // The last sixteen segments make a merge of the first level, and that one of the second.
    for writes in 0..34 {
        let spy = Spy::default();
        let chain = chain_of(&spy.store(), &singles(1..=242)).await;
        merge(&chain).await.unwrap();
        chain_of(&spy.store(), &singles(243..=258)).await;
        spy.state().writes_left = Some(writes);
        assert_eq!(merge(&chain).await.unwrap_err().reason(), "AccessDenied");
        for after in [0, 100, 250] {
            assert_eq!(replayed(&spy.store(), after, 258, None).await, Ok((after + 1..=258).collect()), "{writes}");
        }
        let whole = (1, Moment { revision: 258, time: at(258) });
        assert_eq!(chain.runs().await.unwrap(), Runs { extents: vec![whole], is_checked: true });
        assert_eq!(chain.extent().await.unwrap(), Some(whole));
        spy.state().writes_left = None;
        merge(&chain).await.unwrap();
        assert_eq!(parts(&chain).await, [(2, 1, 256), (0, 257, 257), (0, 258, 258)], "{writes}");
    }
}

#[tokio::test(start_paused = true)]
async fn keys_that_may_not_delete_leave_one_merged_object_and_no_more() {
    let spy = Spy::default();
    let chain = chain_of(&spy.store(), &singles(1..=60)).await;
    spy.state().writes_left = Some(1);
    merge(&chain).await.unwrap_err();
    spy.requests();
    merge(&chain).await.unwrap_err();
    assert!(!spy.requests().contains(&"PUT"));
}

#[tokio::test(start_paused = true)]
async fn parts_stay_if_the_store_damages_the_merged_object() {
    let spy = Spy::default();
    let chain = chain_of(&spy.store(), &singles(1..=18)).await;
    let before = parts(&chain).await;
    spy.state().damages_merges = true;
    assert_eq!(merge(&chain).await.unwrap_err().reason(), "ObjectDamaged");
    assert_eq!(parts(&chain).await, before);
}

#[tokio::test]
async fn a_merge_goes_around_a_gap_a_damaged_segment_and_a_huge_one() {
    let store = memory();
    let chain = chain_of(&store, &[singles(1..=3), singles(5..=9), singles(11..=28)].concat()).await;
    let mut huge = segment(10..=10);
    huge.revisions[0].changes[0].value = Some(vec![0; Merger::MEMORY]);
    chain.append(&huge, &Encoding::default()).await.unwrap();
    let damaged = chain.key(Part::loose(7));
    write(&store, &damaged, [&read(&store, &damaged).await.unwrap()[..], b"x"].concat().into()).await;
    merge(&chain).await.unwrap();
    let merged = [(1, 1, 3), (1, 5, 6), (1, 8, 9), (1, 11, 26)];
    assert_eq!(parts(&chain).await, [&merged[..], &[7, 10, 27, 28].map(|first| (0, first, first))].concat());
    assert_eq!(replayed(&store, 7, 28, None).await, Ok((8..=28).collect()));
    assert!(replayed(&store, 0, 28, None).await.unwrap_err().ends_with("lacks revision 4"));
    assert!(replayed(&store, 4, 28, None).await.unwrap_err().ends_with("does not match its SHA-256 checksum"));
    chain.trim(Some(12)).await.unwrap();
    assert_eq!(parts(&chain).await, [(1, 11, 26), (0, 27, 27), (0, 28, 28)]);
}

#[tokio::test(start_paused = true)]
async fn a_reader_may_be_slow_and_have_its_segments_merged_under_it() {
    let store = Spy::default().store();
    let chain = chain_of(&store, &singles(1..=70)).await;
    let mut segments = pin!(archive(&store).changes(&replay(70, None), 0, &Keys::default()));
    for revision in 1..=70 {
        assert_eq!(segments.try_next().await.unwrap(), Some(segment(revision..=revision)));
        sleep(Duration::from_mins(1)).await;
        if revision == 10 {
            merge(&chain).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_revision_in_pieces_comes_back_whole_or_not_at_all() {
    let (store, [.., encoding]) = (memory(), encodings());
    let piece = |key: &str, is_unfinished| {
        let mut piece = segment(3..=3);
        (piece.revisions[0].changes[0].key, piece.revisions[0].is_unfinished) = (key.into(), is_unfinished);
        piece
    };
    let chain = chain_of(&store, &[(2, 2)]).await;
    let append = async |segments: &[Segment]| {
        let mut writer = Writer::new(chain.clone(), encoding.clone());
        for segment in segments {
            let sealed = writer.seal(segment, None).unwrap().unwrap();
            assert!(writer.write(&sealed).await.unwrap());
        }
    };
    append(&[piece("of a writer that died", true)]).await;
    assert_eq!(chain.end_after(0).await.unwrap().unwrap().revision, 2);
    let written = [piece("a", true), piece("b", true), piece("c", false)];
    append(&written).await;
    chain_of(&store, &singles(4..=20)).await;
    merge(&chain).await.unwrap();

    let found: Vec<_> = archive(&store).changes(&replay(3, None), 2, &private_keys()).try_collect().await.unwrap();
    assert_eq!(found, written);
    assert_eq!(replayed(&store, 1, 20, Some(2)).await, Ok(vec![2]));
    let pieces = async || keys(&store).await.into_iter().filter(|key| key.ends_with(".piece")).collect::<Vec<_>>();
    chain.trim(Some(2)).await.unwrap();
    store.delete(pieces().await.iter().find(|key| key.ends_with("-1.piece")).unwrap()).await.unwrap();
    assert!(replayed(&store, 1, 3, None).await.unwrap_err().contains("lacks the piece"));
    chain.trim(Some(3)).await.unwrap();
    assert!(!pieces().await.is_empty(), "the merged object still names them");
    assert_eq!(replayed(&store, 3, 4, None).await, Ok(vec![4]));
    chain.trim(Some(19)).await.unwrap();
    assert_eq!(pieces().await, [""; 0]);
}

#[tokio::test]
async fn a_time_within_an_outage_is_refused() {
    let (store, mut caught_up) = (memory(), segment(10..=11));
    for revision in &mut caught_up.revisions {
        (revision.seen_at, revision.is_caught_up, revision.committed_after) = (100_000, true, 40_000);
    }
    chain_of(&store, &[(8, 9)]).await.append(&caught_up, &Encoding::default()).await.unwrap();
    assert_eq!(replayed(&store, 7, 11, Some(8)).await, Ok(vec![8]));
    assert_eq!(replayed(&store, 7, 11, Some(40)).await, Ok(vec![8, 9]));
    assert!(replayed(&store, 7, 11, Some(50)).await.unwrap_err().contains("are revision 9, and revision 10 at"));
    assert_eq!(replayed(&store, 7, 11, Some(100)).await, Ok(vec![8, 9, 10, 11]));
}

#[tokio::test]
async fn a_missing_revision_is_named() {
    let store = memory();
    chain_of(&store, &[(8, 9), (11, 14)]).await;
    for (after, last, missing) in [(5, 9, 6), (8, 12, 10), (9, 12, 10), (12, 15, 15)] {
        assert!(replayed(&store, after, last, None).await.unwrap_err().ends_with(&format!("lacks revision {missing}")));
    }
}

#[tokio::test]
async fn trimming_keeps_what_the_snapshot_needs_and_the_end() {
    let store = memory();
    let chain = chain_of(&store, &[(8, 9), (10, 12), (13, 14)]).await;
    chain.mark_quiet(Moment { revision: 14, time: at(99) }).await.unwrap();
    for (snapshot, first) in [(8, 8), (9, 10), (11, 10), (99, 13)] {
        chain.trim(Some(snapshot)).await.unwrap();
        assert_eq!(chain.extent().await.unwrap().unwrap().0, first);
    }
    chain.trim(None).await.unwrap();
    assert_eq!(keys(&store).await, [""; 0]);
}

/// A schedule with snapshots at these revisions, each taken at the second of the same number.
async fn scheduled(store: &Store, revisions: &[i64]) -> Chain {
    let series = archive(store).series("ns", "s");
    for &revision in revisions {
        let at_most = Some(Moment { revision, time: at(revision) });
        let base = Origin { chain: Some("c".into()), at_most, ..origin(revision, revision) };
        series.save(at(revision), base, &Encoding::default(), chunks(snapshot(512))).await.unwrap();
    }
    series.chain("c")
}

#[tokio::test]
async fn a_time_after_the_last_write_resolves_as_far_as_the_cluster_was_seen_to_be_quiet() {
    let store = memory();
    let chain = scheduled(&store, &[2]).await;
    let end = async |second| {
        let found = archive(&store).resolve(None, Point::Time(at(second))).await.ok()?;
        Some(found.replay.map_or(2, |replay| replay.revision))
    };
    assert_eq!(end(3).await, None);
    chain.mark_quiet(Moment { revision: 2, time: at(3) }).await.unwrap();
    assert_eq!((end(3).await, end(4).await), (Some(2), None));
    chain.append(&segment(3..=5), &Encoding::default()).await.unwrap();
    chain.mark_quiet(Moment { revision: 5, time: at(90) }).await.unwrap();
    assert_eq!((end(90).await, end(91).await), (Some(5), None));
    // A mark says nothing of a log that has lost its end.
    chain.mark_quiet(Moment { revision: 6, time: at(200) }).await.unwrap();
    assert_eq!(end(90).await, None);
}

#[tokio::test]
async fn a_listing_shows_the_gaps_in_the_middle_of_a_chain() {
    let store = memory();
    let chain = scheduled(&store, &[2, 30]).await;
    for revision in (3..=50).filter(|revision| ![20, 21, 48].contains(revision)) {
        chain.append(&segment(revision..=revision), &Encoding::default()).await.unwrap();
    }
    for _ in 0..2 {
        let windows = Prefix::over(store.clone(), "db").list().await.unwrap().windows;
        let found = windows.iter().map(|window| (window.from.revision, window.to.revision, window.lacks.clone()));
        assert_eq!(found.collect::<Vec<_>>(), [(2, 19, Some(20..=21)), (30, 47, Some(48..=48))]);
        merge(&chain).await.unwrap();
    }
}
