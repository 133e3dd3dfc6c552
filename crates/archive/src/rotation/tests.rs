use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use age::secrecy::ExposeSecret;
use futures::{FutureExt, TryStreamExt};
use tokio::sync::Semaphore;

use super::*;
use crate::{
    Archive, Encoding, Keys, Kit, Merger, Point, Segment, Writer, key_ids,
    store::Store,
    testing::{
        Tiered, archive, at, chunks, keys, logged, origin, private_key, private_keys, public_key, read, segment,
        snapshot, write,
    },
};

const LAST: i64 = 41;

struct Scene {
    tiers: Arc<Tiered>,
    store: Store,
    old: Encoding,
    new_public: Vec<String>,
    new_keys: Keys,
    rotation: Rotation,
}

impl Scene {
    /// A one-shot, and a schedule with two snapshots, merged and loose segments, and a revision in pieces.
    async fn new() -> Self {
        #[allow(deprecated)]
        let identity = age::x25519::Identity::generate();
        let secret = identity.to_string().expose_secret().to_owned();
        let keys_of = |text: String| Keys::read(&[("key".to_owned(), text.into())].into()).unwrap();
        let ((tiers, store), old) = (Tiered::store(), Encoding::new(true, &[public_key()]).unwrap());
        let series = archive(&store).series("ns", "s");
        for revision in [1, 2] {
            series.save(at(revision), logged("c", revision), &old, chunks(snapshot(1024))).await.unwrap();
        }
        let once = Archive::over(store.client.clone(), "bucket/db-once").unwrap();
        once.save(origin(1, 1), &old, chunks(snapshot(1024))).await.unwrap();
        let mut writer = Writer::new(series.chain("c"), old.clone());
        let mut piece = segment(LAST..=LAST);
        piece.revisions[0].is_unfinished = true;
        for part in (2..LAST).map(|number| segment(number..=number)).chain([piece, segment(LAST..=LAST)]) {
            let sealed = writer.seal(&part, None).unwrap().unwrap();
            writer.write(&sealed).await.unwrap();
        }
        merge(&store).await;
        let new_public = vec![identity.to_public().to_string()];
        let rotation = Rotation::new(keys_of(format!("{secret} {}", private_key())), &new_public).unwrap();
        Self { tiers, store, old, new_public, new_keys: keys_of(secret), rotation }
    }

    fn prefix(&self) -> Prefix {
        Prefix::over(self.store.clone(), "db")
    }

    async fn run(&self, report: impl Fn(&Reencrypted)) -> Reencrypted {
        let listed = self.prefix().list().await.unwrap().snapshots;
        self.prefix().reencrypt(&listed, &self.rotation, report).await.unwrap()
    }

    async fn needed(&self) -> Vec<(Option<Vec<String>>, usize, bool)> {
        let listed = self.prefix().list().await.unwrap().snapshots;
        let uses = self.prefix().keys_needed(&listed).await.unwrap();
        uses.into_iter().map(|found| (found.recipients, found.snapshots, found.change_log)).collect()
    }

    /// Reads every snapshot, and the log. Returns its last revision.
    async fn restore(&self, keys: &Keys) -> Result<i64, Error> {
        for listed in self.prefix().list().await?.snapshots.iter().filter(|listed| listed.manifest.is_some()) {
            let mut plain = Vec::new();
            Archive::over(self.store.client.clone(), &listed.path)?.download(&mut plain, keys).await?;
            assert_eq!(plain, snapshot(1024));
        }
        let replay = archive(&self.store).resolve(None, Point::Latest).await?.replay.unwrap();
        let all: Vec<Segment> = archive(&self.store).changes(&replay, 1, keys).try_collect().await?;
        Ok(all.last().unwrap().revisions.last().unwrap().number)
    }
}

async fn merge(store: &Store) {
    Merger::new(archive(store).series("ns", "s").chain("c")).run(&Semaphore::new(Merger::MEMORY)).await.unwrap();
}

#[tokio::test]
async fn after_a_rotation_only_the_new_key_is_needed_and_a_second_run_moves_nothing() {
    let scene = Scene::new().await;
    assert_eq!(scene.needed().await, [(Some(key_ids(&[public_key()])), 3, true)]);
    assert!(matches!(scene.restore(&scene.new_keys).await, Err(Error::Encrypted { .. })));
    assert!(Rotation::new(private_keys(), &scene.new_public).is_err(), "no copy could be verified");
    let names = keys(&scene.store).await;

    assert_eq!(scene.run(|_| {}).await, Reencrypted { snapshots: 3, log_objects: 11, ..Reencrypted::default() });
    assert_eq!(scene.restore(&scene.new_keys).await.unwrap(), LAST);
    assert!(matches!(scene.restore(&private_keys()).await, Err(Error::Encrypted { .. })));
    assert_eq!(scene.needed().await, [(Some(key_ids(&scene.new_public)), 3, true)]);
    assert_eq!(keys(&scene.store).await, names);
    for listed in scene.prefix().list().await.unwrap().snapshots {
        let object = read(&scene.store, scene.prefix().key_of(&listed)).await.unwrap();
        assert_eq!(listed.manifest.unwrap().sha256, hex::encode(ring::digest::digest(&ring::digest::SHA256, &object)));
    }
    assert_eq!(scene.run(|_| {}).await, Reencrypted::default());
}

#[tokio::test]
async fn a_run_that_is_cut_off_at_any_write_loses_nothing_and_the_next_finishes_it() {
    for writes in 0.. {
        let scene = Scene::new().await;
        let names = keys(&scene.store).await;
        let cut = scene.prefix();
        scene.tiers.fail_after(Some(writes));
        let outcome = cut.reencrypt(&cut.list().await.unwrap().snapshots, &scene.rotation, |_| {}).await;
        scene.tiers.fail_after(None);
        assert_eq!(scene.restore(&scene.rotation.keys).await.unwrap(), LAST, "after {writes} writes");
        assert_eq!(scene.run(|_| {}).await.problems, [""; 0]);
        assert_eq!(scene.restore(&scene.new_keys).await.unwrap(), LAST, "after {writes} writes");
        assert_eq!(keys(&scene.store).await, names);
        if outcome.is_ok() {
            return assert!(writes > 15);
        }
    }
}

#[tokio::test]
async fn a_log_that_is_written_and_merged_during_a_run_ends_on_the_new_key() {
    let scene = Scene::new().await;
    let (chain, next) = (archive(&scene.store).series("ns", "s").chain("c"), AtomicUsize::new(1));
    let new = Encoding::new(true, &scene.new_public).unwrap();
    // A store in memory answers at once.
    let schedule = |_: &Reencrypted| {
        for _ in 0..3 {
            let number = LAST + next.fetch_add(1, Relaxed) as i64;
            tokio::task::unconstrained(chain.append(&segment(number..=number), &new)).now_or_never().unwrap().unwrap();
        }
        tokio::task::unconstrained(merge(&scene.store)).now_or_never().unwrap();
    };
    assert_eq!(scene.run(schedule).await.problems, [""; 0]);
    assert_eq!(scene.restore(&scene.new_keys).await.unwrap(), LAST + next.into_inner() as i64 - 1);
    assert_eq!(scene.needed().await.len(), 1);
}

#[tokio::test]
async fn objects_without_recorded_recipients_are_moved_and_a_damaged_one_is_left_and_named() {
    let scene = Scene::new().await;
    // As the release before recipients wrote them.
    let field = format!("\"recipients\":{}", serde_json::json!(scene.old.key_ids));
    for key in keys(&scene.store).await {
        let object = read(&scene.store, &key).await.unwrap();
        if key.ends_with(".json") {
            let mut manifest: serde_json::Value = serde_json::from_slice(&object).unwrap();
            manifest.as_object_mut().unwrap().remove("recipients").unwrap();
            write(&scene.store, &key, manifest.to_string().into()).await;
        } else if key.ends_with(".seg") && !key.contains("merged") {
            let (line, body) = object.split_at(object.iter().position(|byte| *byte == b'\n').unwrap());
            let line = str::from_utf8(line).unwrap().replace(&format!(",{field}"), "");
            write(&scene.store, &key, [line.as_bytes(), body].concat().into()).await;
        }
    }
    assert_eq!(scene.needed().await[0], (None, 3, true));
    let good = read(&scene.store, "db-once").await.unwrap();
    write(&scene.store, "db-once", good.slice(..good.len() - 1)).await;

    let done = scene.run(|_| {}).await;
    assert!(matches!(&done.problems[..], [only] if only.contains("db-once") && only.contains("damaged")), "{done:?}");
    assert_eq!(read(&scene.store, "db-once").await.unwrap(), good[..good.len() - 1]);
    assert_eq!(scene.needed().await, [(None, 1, false), (Some(key_ids(&scene.new_public)), 2, true)]);
}

#[tokio::test]
async fn a_merged_object_tells_the_keys_of_all_its_segments() {
    let scene = Scene::new().await;
    let (chain, new) =
        (archive(&scene.store).series("ns", "s").chain("c"), Encoding::new(true, &scene.new_public).unwrap());
    for number in LAST + 1..LAST + 30 {
        chain.append(&segment(number..=number), if number == LAST + 2 { &new } else { &scene.old }).await.unwrap();
    }
    merge(&scene.store).await;
    assert!(!keys(&scene.store).await.iter().any(|key| key.ends_with(&format!("/{:020}.seg", LAST + 2))));
    assert!(scene.needed().await.contains(&(Some(key_ids(&scene.new_public)), 0, true)));
    assert_eq!(scene.needed().await.len(), 2);
}

#[tokio::test]
async fn the_secrets_in_a_kit_move_only_to_recovery_recipients() {
    let mut scene = Scene::new().await;
    let (archive, secrets) = (archive(&scene.store), scene.old.encode_whole("the CA".into()).unwrap());
    let keys = [archive.series("ns", "s").kit_key(at(1), at(1), ""), "db-once.kit".to_owned()];
    for key in &keys {
        archive
            .write_kit(key, &Kit::new(at(1), "db".into(), "s".into(), Some(secrets.clone())), &scene.old)
            .await
            .unwrap();
    }
    let problems = scene.run(|_| {}).await.problems;
    assert!(problems.len() == 2 && problems[0].contains("no recovery recipient"), "{problems:?}");

    let most = vec![scene.new_public[0].clone(); 20];
    scene.rotation = scene.rotation.with_recovery(&most).unwrap();
    assert_eq!(scene.run(|_| {}).await, Reencrypted { kits: 2, ..Reencrypted::default() });
    for key in &keys {
        let kit = archive.read_kit_beside(&archive, key, &scene.new_keys).await.unwrap().unwrap();
        assert_eq!(kit.open_secrets(key, &scene.new_keys).unwrap().unwrap(), b"the CA");
    }
}

#[tokio::test]
async fn an_encrypted_one_shot_without_a_manifest_still_needs_its_key() {
    let scene = Scene::new().await;
    scene.store.delete(&format!("db-once{}", names::ONE_SHOT_MANIFEST)).await.unwrap();
    write(&scene.store, "db-plain", snapshot(512)).await;
    let problems = scene.run(|_| {}).await.problems;
    assert!(matches!(&problems[..], [only] if only.contains("db-once")), "{problems:?}");
    assert_eq!(scene.needed().await[0], (None, 1, false));
}

#[tokio::test]
async fn what_is_deleted_while_it_is_written_stays_deleted_and_leaves_no_copy() {
    let (manifest, segment) = (names::manifest("db", "ns/s", at(1)), format!("db.log/ns/s/c/{:020}.seg", LAST - 1));
    let snapshot = "db_v1_1970-01-01-00:00:01.zst.age".to_owned();
    let backup = vec![snapshot.clone(), manifest.clone()];
    for (written, deleted) in [(snapshot, backup.clone()), (manifest, backup), (segment.clone(), vec![segment])] {
        let scene = Scene::new().await;
        let (mut names, store) = (keys(&scene.store).await, scene.store.clone());
        names.retain(|name| !deleted.contains(name));
        scene.tiers.race(&written, async move {
            for key in deleted {
                store.meta(&key).await.unwrap();
                store.delete(&key).await.unwrap();
            }
        });
        assert_eq!(scene.run(|_| {}).await.problems, [""; 0]);
        assert_eq!(keys(&scene.store).await, names, "{written}");
    }
}

#[tokio::test]
async fn a_snapshot_that_outlives_its_manifest_gets_it_back() {
    let (scene, manifest) = (Scene::new().await, names::manifest("db", "ns/s", at(1)));
    let (names, store, key) = (keys(&scene.store).await, scene.store.clone(), manifest.clone());
    scene.tiers.race(&manifest, async move { store.delete(&key).await.unwrap() });
    assert_eq!(scene.run(|_| {}).await.snapshots, 3);
    assert_eq!(keys(&scene.store).await, names);
}

#[tokio::test]
async fn a_one_shot_that_is_taken_again_while_it_is_written_is_not_undone() {
    for written in ["db-once", "db-once.manifest.json"] {
        let scene = Scene::new().await;
        let once = Archive::over(scene.store.client.clone(), "bucket/db-once").unwrap();
        scene.tiers.race(written, async move {
            once.save(origin(9, 9), &Encoding::default(), chunks(snapshot(512))).await.unwrap();
        });
        let problems = scene.run(|_| {}).await.problems;
        assert!(
            matches!(&problems[..], [only] if only.contains("db-once") && only.contains("changed")),
            "{problems:?}"
        );
        assert_eq!(read(&scene.store, "db-once").await.unwrap(), snapshot(512));
        let manifest = crate::Manifest::read(&scene.store, "db-once.manifest.json").await.unwrap().unwrap();
        assert_eq!(manifest.origin.revision, 9);
        assert!(!keys(&scene.store).await.iter().any(|key| key.ends_with(STAGED)));
    }
}

#[tokio::test]
async fn old_segments_that_a_merge_takes_from_under_the_only_pass_are_moved_too() {
    let mut scene = Scene::new().await;
    (scene.tiers, scene.store) = Tiered::store();
    let (series, new) = (archive(&scene.store).series("ns", "s"), Encoding::new(true, &scene.new_public).unwrap());
    series.save(at(1), logged("c", 1), &new, chunks(snapshot(1024))).await.unwrap();
    // Fifteen merged objects, one short of their own merge. Only the last has a segment for the old key.
    let append = async |numbers: std::ops::Range<i64>| {
        for number in numbers {
            let encoding = if number == 240 { &scene.old } else { &new };
            series.chain("c").append(&segment(number..=number), encoding).await.unwrap();
        }
    };
    append(2..244).await;
    merge(&scene.store).await;
    append(244..260).await;
    let reports = AtomicUsize::new(0);
    // One report is for the snapshot, and 18 are for the loose segments. So the merged ones have been listed.
    let merge_once = |_: &Reencrypted| {
        if reports.fetch_add(1, Relaxed) == 20 {
            tokio::task::unconstrained(merge(&scene.store)).now_or_never().unwrap();
        }
    };
    assert_eq!(scene.run(merge_once).await, Reencrypted { log_objects: 1, ..Reencrypted::default() });
    assert_eq!(scene.restore(&scene.new_keys).await.unwrap(), 259);
}
