//! Holds what we read and write against each etcd program that `ETCD_PROGRAMS` lists. `HISTORY_SEEDS` asks for more.

mod server;
mod workload;

use std::{
    collections::BTreeMap,
    env::{self, temp_dir},
    fs,
    io::Cursor,
    path::Path,
};

use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Client, CompactionOptions, ConnectOptions, DeleteOptions, GetOptions,
};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus as Random};
use server::{Row, Server, programs, snapshot_tool};
use tempfile::NamedTempFile;
use workload::Record;

use crate::{Change, Error, Snapshot, State, testing::put};

const UNKNOWN_TTL: i64 = 77_777;

fn open(file: &[u8]) -> Snapshot {
    Snapshot::open(Cursor::new(file.to_vec())).unwrap()
}

fn state(file: &[u8], revision: i64) -> State {
    State::at(open(file), revision, |_| true, &temp_dir()).unwrap()
}

fn rows(state: &mut State) -> Vec<Row> {
    let keys: Vec<_> = state.keys().map(|(name, key)| (name.to_vec(), *key)).collect();
    let row = |(name, key): (Vec<u8>, crate::Key)| {
        let value = state.value(&name).unwrap().unwrap();
        assert_eq!(value.len(), key.size);
        (name, value, [key.create_revision, key.mod_revision, key.version, key.lease])
    };
    keys.into_iter().map(row).collect()
}

fn advance(state: &mut State, record: &Record, to: i64) {
    for revision in state.revision() + 1..=to {
        let changes = record.log[&revision].iter();
        let changes = changes.map(|(key, value, lease)| Change { key, value: value.as_deref(), lease: *lease });
        state.apply(revision, changes).unwrap();
    }
    record.ttls.iter().for_each(|(&id, &ttl)| state.note_lease(id, ttl));
}

/// Writes the state, and has stock tools check and restore it.
async fn restored(program: &Path, state: &mut State, flags: &[&str]) -> Server {
    let file = NamedTempFile::new().unwrap();
    state.write(file.as_file(), UNKNOWN_TTL).unwrap();
    // This runs bbolt's own consistency check.
    let status = snapshot_tool(program, "status", file.path(), &["--write-out=json".into()]).await;
    assert!(state.revision() == 1 || status.contains(&format!("\"revision\":{},", state.revision())), "{status}");
    Server::start(program, Some((file.path(), flags))).await
}

async fn check_in_etcd(program: &Path, mut state: State, record: &Record) {
    let (revision, unknown) = (state.revision(), state.unknown_leases().unwrap());
    let expected = &record.points[&revision];
    let mut server = restored(program, &mut state, &[]).await;
    assert!(server.contents().await == (revision, expected.clone()), "etcd differs at revision {revision}");
    let mut leased = BTreeMap::<_, usize>::new();
    expected.iter().filter(|row| row.2[3] != 0).for_each(|row| *leased.entry(row.2[3]).or_default() += 1);
    for (id, keys) in leased {
        let options = etcd_client::LeaseTimeToLiveOptions::new().with_keys();
        let lease = server.client.lease_time_to_live(id, Some(options)).await.unwrap();
        let ttl = if unknown.contains(&id) { UNKNOWN_TTL } else { record.ttls[&id] };
        assert_eq!((lease.granted_ttl(), lease.keys().len()), (ttl, keys));
    }
    if revision > 2 {
        let earlier = server.kv().get("k", Some(GetOptions::new().with_revision(revision - 1))).await;
        assert!(earlier.unwrap_err().to_string().contains("compacted"));
    }

    // It takes writes. The compaction then empties and merges our pages.
    let mut kv = server.kv();
    let (name, _, [created, _, version, _]) = expected.last().cloned().unwrap_or(("k".into(), vec![], [0; 4]));
    kv.put(name.clone(), "again", None).await.unwrap();
    kv.delete([0], Some(DeleteOptions::new().with_range("/f"))).await.unwrap();
    let before = server.contents().await;
    if let Some((.., numbers)) = before.1.iter().find(|row| row.0 == name && created > 0) {
        assert_eq!(*numbers, [created, revision + 1, version + 1, 0]);
    }
    kv.compact(before.0, Some(CompactionOptions::new().with_physical())).await.unwrap();
    let compacted = server.snapshot().await;
    server.client.defragment().await.unwrap();
    assert!(server.contents().await == before);
    assert!(rows(&mut self::state(&compacted, before.0)) == before.1);
}

async fn check(program: &Path, seed: u64) {
    println!("{} with seed {seed}", program.display());
    let mut random = Random::seed_from_u64(seed);
    let record = workload::run(&mut Server::start(program, None).await, &mut random, 240).await;
    for (revision, file) in &record.snapshots {
        let mut snapshot = open(file);
        assert_eq!(snapshot.verify().unwrap().unwrap().size, file.len() as u64);
        assert_eq!(snapshot.revision(), *revision);
        assert!(open(&record.snapshots[3].1).carries_on_from(&mut snapshot).unwrap());
        let (oldest, mut held) = (snapshot.oldest_revision(), BTreeMap::<_, Vec<_>>::new());
        let visit = |revision, Change { key, value, lease }: Change| {
            held.entry(revision).or_default().push((key.to_vec(), value.map(<[u8]>::to_vec), lease));
            Ok::<_, Error>(())
        };
        snapshot.for_each_change(visit).unwrap();
        assert!(held.range(oldest + 1..).eq(record.log.iter().filter(|(at, _)| (oldest + 1..=*revision).contains(at))));
        for (point, expected) in record.points.range(oldest..=*revision) {
            assert!(rows(&mut state(file, *point)) == *expected, "revision {point} within the snapshot of {revision}");
        }
        let mut state = state(file, *revision);
        for (point, expected) in record.points.range(revision..) {
            advance(&mut state, &record, *point);
            assert!(rows(&mut state) == *expected, "revision {point} from the snapshot of {revision}");
        }
    }

    let (base, file) = &record.snapshots[random.random_range(0..3)];
    let later: Vec<_> = record.points.range(base..).map(|(point, _)| *point).collect();
    let mut folded = state(file, *base);
    advance(&mut folded, &record, later[random.random_range(0..later.len())]);
    check_in_etcd(program, folded, &record).await;

    let (_, file) = &record.snapshots[3];
    let (earliest, _) = record.points.range(open(file).oldest_revision()..).next().unwrap();
    check_in_etcd(program, state(file, *earliest), &record).await;
}

#[tokio::test]
async fn every_point_is_what_etcd_answered_and_stock_etcd_serves_it_again() {
    let seeds = env::var("HISTORY_SEEDS").map_or(1, |text| text.parse().unwrap());
    for (index, program) in (0..).zip(programs()) {
        for seed in 0..seeds {
            check(&program, seed * 10 + index).await;
        }
    }
}

#[tokio::test]
async fn a_revision_that_no_key_shows_is_kept() {
    const BUMP: [&str; 2] = ["--bump-revision=1000", "--mark-compacted"];
    for program in programs() {
        let mut server = Server::start(&program, None).await;
        let empty = server.snapshot().await;
        assert_eq!(restored(&program, &mut state(&empty, 1), &[]).await.contents().await, (1, vec![]));
        server.client.put("stays", "1", None).await.unwrap();
        server.client.put("goes", "2", None).await.unwrap();
        server.client.delete("goes", None).await.unwrap();
        server.client.compact(4, Some(CompactionOptions::new().with_physical())).await.unwrap();
        let (file, (_, kept)) = (server.snapshot().await, server.contents().await);
        assert_eq!(restored(&program, &mut state(&file, 4), &[]).await.contents().await, (4, kept.clone()));

        // Only newer tools can move the revision on.
        if program.with_file_name("etcdutl").exists() {
            let bumped = restored(&program, &mut state(&file, 4), &BUMP).await.snapshot().await;
            assert_eq!(rows(&mut state(&bumped, 1004)), kept);
            assert_eq!(restored(&program, &mut state(&bumped, 1004), &BUMP).await.contents().await, (2004, kept));
        }
    }
}

#[tokio::test]
async fn a_dead_members_file_keeps_its_users_and_loses_its_space_alarm() {
    for program in programs() {
        let mut server = Server::start(&program, None).await;
        let client = &mut server.client;
        client.put("a", "1", None).await.unwrap();
        client.user_add("root", "secret", None).await.unwrap();
        client.role_add("root").await.unwrap();
        client.user_grant_role("root", "root").await.unwrap();
        let mut member = AlarmOptions::new();
        member.with_member(client.status().await.unwrap().header().unwrap().member_id());
        client.alarm(AlarmAction::Activate, AlarmType::Nospace, Some(member)).await.unwrap();
        assert!(client.put("refused", "", None).await.is_err());
        client.auth_enable().await.unwrap();
        let login = || Some(ConnectOptions::new().with_user("root", "secret"));
        server.client = Client::connect([&server.url], login()).await.unwrap();
        // A snapshot makes etcd commit to its file.
        server.snapshot().await;
        server.process.kill().await.unwrap();

        let file = fs::read(server.folder.path().join("data/member/snap/db")).unwrap();
        assert_eq!(open(&file).verify().unwrap(), None);
        open(&file).check_pages().unwrap();
        let mut state = state(&file, 2);
        state.apply(3, [put("b", "2")]).unwrap();
        let mut copy = restored(&program, &mut state, &[]).await;
        assert!(copy.client.get("a", None).await.is_err());
        copy.client = Client::connect([&copy.url], login()).await.unwrap();
        copy.client.put("c", "3", None).await.unwrap();
        assert_eq!(copy.contents().await.1.len(), 3);
    }
}
