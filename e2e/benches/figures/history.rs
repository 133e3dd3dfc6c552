//! Reading the past with the plugin, from a bucket on disk, and what a day of log costs.

use std::{
    env,
    fs::File,
    path::Path,
    pin::pin,
    process::{Command, Stdio},
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use object_store::{ObjectStore, memory::InMemory};
use quorate_archive::{
    Archive, Change, Encoding, Format, Keys, Merger, Moment, Origin, Point, Revision, Segment, Writer,
};
use quorate_e2e::LocalEtcd;
use quorate_history::testing::{Builder, append_checksum};
use tempfile::TempDir;
use tokio::sync::Semaphore;
use tokio_util::io::ReaderStream;

use crate::{
    counted::{Counted, Traffic},
    process::Process,
    report::{Report, Samples, Target},
};

const KEYS: i64 = 200_000;
const DAY: i64 = 86_400;

fn run(section: impl Future<Output = Result<()>>) {
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| runtime.block_on(section));
    outcome.unwrap_or_else(|error| panic!("{error:?}"));
}

/// Spread over the keys in no order.
fn key(number: i64) -> String {
    format!("/registry/objects/default/object-{:08}", number * 7919 % KEYS)
}

/// Writes a snapshot of so many puts, and returns its revision.
fn snapshot(path: &Path, puts: i64, size: usize) -> Result<i64> {
    let (file, value) = (File::create_new(path)?, vec![b'v'; size]);
    let mut builder = Builder::new(&file, 4096)?;
    for number in 0..puts {
        builder.commit([quorate_history::Change { key: key(number).as_bytes(), value: Some(&value), lease: 0 }])?;
    }
    builder.finish("a1", "3.5.0")?;
    append_checksum(&file)?;
    Ok(puts + 1)
}

/// Makes the file the base of a schedule's chain, at the start of 1970.
async fn back_up(archive: &Archive, file: &Path, revision: i64) -> Result<()> {
    let time = Timestamp::UNIX_EPOCH;
    let origin = Origin {
        started_at: time,
        revision,
        etcd_version: "3.5.30".into(),
        cluster_id: "c".into(),
        member_id: "a1".into(),
        at_most: Some(Moment { revision, time }),
        possibly_stale: false,
        unscheduled: false,
        schedule_age: None,
        chain: Some("c".into()),
        auth_version: None,
        recipients: Vec::new(),
        format: Format::default(),
    };
    let chunks = ReaderStream::with_capacity(tokio::fs::File::open(file).await?, 1 << 20);
    Ok(archive.series("ns", "s").save(time, origin, &Encoding::default(), chunks).await.map(drop)?)
}

/// Logs a segment for each second, with so many puts of 256 bytes, and merges as the operator does.
async fn log(archive: &Archive, base: i64, seconds: i64, rate: i64) -> Result<()> {
    let (chain, memory) = (archive.series("ns", "s").chain("c"), Semaphore::new(Merger::MEMORY));
    let (mut merger, mut lacking) = (Merger::new(chain.clone()), 1);
    let mut writer = Writer::new(chain, Encoding::default());
    for second in 0..seconds {
        let revision = |number| {
            let changes = vec![Change { key: key(number).into(), value: Some(vec![1; 256]), lease: 0 }];
            Revision { number: base + 1 + number, seen_at: (second + 1) * 1000, changes, ..Revision::default() }
        };
        let revisions = (second * rate..(second + 1) * rate).map(revision).collect();
        let sealed = writer.seal(&Segment { revisions, ..Segment::default() }, None)?.context("an empty segment")?;
        writer.write(&sealed).await?;
        lacking = if lacking == 1 { merger.run(&memory).await? } else { lacking - 1 };
    }
    Ok(())
}

/// Runs the plugin in `folder`, and returns its seconds and its peak memory in MiB.
fn plugin(folder: &Path, words: &str) -> Result<(f64, f64)> {
    let program = env::current_exe()?.ancestors().nth(2).context("no target folder")?.join("kubectl-quorate");
    let (start, mut peak) = (Instant::now(), 0.0);
    let mut command = Command::new(program);
    command.args(words.split(' ')).current_dir(folder).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn()?;
    while child.try_wait()?.is_none() {
        peak = Process::with_id(child.id()).peak_mib().unwrap_or(peak);
        sleep(Duration::from_millis(5));
    }
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
    Ok((start.elapsed().as_secs_f64(), peak))
}

/// A folder with `base.db`, and a schedule at `db` that has it and this log.
async fn bucket(puts: i64, size: usize, revisions: i64) -> Result<TempDir> {
    let folder = TempDir::new()?;
    let (file, archive) = (folder.path().join("base.db"), Archive::local(&format!("{}/db", folder.path().display()))?);
    let base = snapshot(&file, puts, size)?;
    back_up(&archive, &file, base).await?;
    log(&archive, base, revisions / 1000, 1000).await.map(|()| folder)
}

fn download(folder: &Path, flag: &str) -> Result<(f64, f64)> {
    let measured = plugin(folder, &format!("archive download ./db folded.db {flag}"))?;
    std::fs::remove_file(folder.join("folded.db"))?;
    Ok(measured)
}

pub fn fold(report: &mut Report) {
    const REPLAYED: i64 = 5000;
    run(async {
        let folder = bucket(1, 1, 1_000_000).await?;
        let mut etcd = LocalEtcd::start(&LocalEtcd::usual_program()?, None, &["--unsafe-no-fsync"]).await?;
        let mut folding = Samples::new("Folding 1,000,000 revisions of 256 bytes", "s");
        let mut replaying = Samples::new("Putting them into etcd, at the rate of 5,000", "s");
        for _ in 0..report.repeats {
            folding.add(download(folder.path(), "--latest")?.0);
            let start = Instant::now();
            for number in 0..REPLAYED {
                etcd.client.put(key(number), [1; 256], None).await?;
            }
            replaying.add(start.elapsed().as_secs_f64() * 1e6 / REPLAYED as f64);
        }
        report.add(&folding, &replaying, Target::Ratio(0.01));
        Ok(())
    });
}

pub fn large(report: &mut Report) {
    run(async {
        let folder = bucket(KEYS, 5000, 10 * KEYS).await?;
        let (file, wanted) = (folder.path().join("base.db"), key(1));
        let mut ours = Samples::new("`get` of one key from a snapshot of 1 GB", "s");
        let mut stock = Samples::new("Restoring it, starting etcd and asking", "s");
        for _ in 0..report.repeats {
            ours.add(plugin(folder.path(), &format!("archive get base.db {wanted}"))?.0);
            let start = Instant::now();
            let mut etcd = LocalEtcd::start(&LocalEtcd::usual_program()?, Some(&file), &[]).await?;
            ensure!(etcd.client.get(&*wanted, None).await?.count() == 1, "etcd lacks the key");
            stock.add(start.elapsed().as_secs_f64());
        }
        report.add(&ours, &stock, Target::Ratio(0.3));
        let size = Samples::fixed("The snapshot", "MiB", (file.metadata()?.len() >> 20) as f64);
        for (what, flag) in [
            ("Peak memory, folding 200,000 revisions into 200,000 keys", format!("--to-revision {}", 2 * KEYS + 1)),
            ("The same for 2,000,000 revisions", "--latest".to_owned()),
        ] {
            report.add(&Samples::fixed(what, "MiB", download(folder.path(), &flag)?.1), &size, Target::AtMost(128.0));
        }
        Ok(())
    });
}

pub fn day(report: &mut Report) {
    run(async {
        let (store, folder, traffic) = (Arc::new(InMemory::new()), TempDir::new()?, Arc::new(Traffic::default()));
        let archive = Archive::over(Arc::new(Counted { inner: store.clone(), traffic: traffic.clone() }), "bucket/db")?;
        let file = folder.path().join("base.db");
        let base = snapshot(&file, 1, 1)?;
        back_up(&archive, &file, base).await?;
        traffic.take();
        log(&archive, base, DAY, 10).await?;
        let [reads, listings, writes, deletes, bytes_read, bytes_written] = traffic.take().map(|count| count as f64);
        let segments = Samples::fixed("One a second", "segments", DAY as f64);
        let kept = Samples::fixed(
            "Objects kept for a day of 10 writes a second",
            "objects",
            store.list(None).count().await as f64,
        );
        report.add(&kept, &segments, Target::AtMost(4000.0));

        for (what, count) in [("PUTs", writes), ("GETs and HEADs", reads), ("LISTs", listings), ("DELETEs", deletes)] {
            report.add(&Samples::fixed(what, "requests", count), &segments, Target::None);
        }
        let values = Samples::fixed("The values", "MB", (DAY * 10 * 256) as f64 / 1e6);
        let stored = store.list(None).try_fold(0, async |sum, object| Ok(sum + object.size)).await? as f64;
        for (what, bytes) in [("Uploaded", bytes_written), ("Downloaded", bytes_read), ("Kept", stored)] {
            report.add(&Samples::fixed(what, "MB", bytes / 1e6), &values, Target::None);
        }

        traffic.take();
        let found = archive.resolve(None, Point::Time(Timestamp::from_second(DAY - 1)?)).await?;
        let (replay, mut reached) = (found.replay.context("nothing to replay")?, base);
        let mut changes = pin!(archive.changes(&replay, base, &Keys::default()));
        while let Some(segment) = changes.try_next().await? {
            reached += segment.revisions.len() as i64;
        }
        ensure!(reached == base + (DAY - 1) * 10, "it reached revision {reached}");
        // One more fetches the snapshot.
        let used = Samples::fixed(
            "Requests to find and fetch its last second",
            "requests",
            (traffic.take()[..2].iter().sum::<usize>() + 1) as f64,
        );
        report.add(&used, &segments, Target::AtMost(100.0));
        Ok(())
    });
}
