//! An upgrade of the operators from the last release to this tree. Run with `e2e/run from-release`.

mod record;
mod schedule;

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use jiff::Timestamp;
use kube::ResourceExt;
use quorate_e2e::{
    AgeKey, Bucket, ETCD, Etcd, Install, Journey, Namespace, Operator, Store, Written, condition, eventually, helm,
    kubectl, merged,
};
use schedule::Schedule;
use serde_json::{Value, json};

use crate::{
    backup::BACKUP,
    restore::{RESTORE, back_up},
};

const PASSWORD: &str = "throwaway-password";

/// What a user of the release has running. Its specs are spelt out, since they must stay as that release takes them.
struct Workload {
    /// Three members with no volumes, TLS or authentication, and a change log that is not encrypted.
    plain: Schedule,
    /// Three members with volumes, `TLS.auto` and authentication, an encrypted change log, and a drill.
    secure: Schedule,
    /// One member with the user's own certificates.
    own_tls: Etcd,
    /// One member with a volume, which has been restored and written to since.
    restored: Etcd,
    bucket: Bucket,
}

impl Workload {
    async fn create(ns: &Namespace) -> Result<Self> {
        let (bucket, key) = (ns.bucket(Store::S3).await?, AgeKey::new().await?);
        ns.secret("root", &[("password", PASSWORD)]).await?;
        ns.secret("key", &[("key.txt", &key.private)]).await?;
        let bare = |size: usize| json!({"size": size, "version": ETCD});
        let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let with_volumes = |size| merged(bare(size), json!({"pod": {"persistentVolumeClaimSpec": claim}}));

        let plain = async { Schedule::start(ns.cluster("plain", bare(3)).await?, &bucket, None).await };
        let secure = async {
            let etcd = Etcd { password: Some(PASSWORD.into()), ..ns.auto_tls_etcd("secure") };
            let secured = json!({"TLS": {"auto": {}}, "auth": {"rootSecret": "root"}});
            etcd.apply(json!({}), merged(with_volumes(3), secured)).await?;
            etcd.settled().await?;
            let schedule = Schedule::start(etcd, &bucket, Some(&key)).await?;
            let drill = json!({"schedule": "* * * * *"});
            let drill = json!({"drill": drill, "etcdBackup": {"name": "secure"}, "decryptionSecret": "key"});
            ns.put(RESTORE, "drill", drill).await?;
            drill_reaches(ns, 1).await?;
            Ok(schedule)
        };
        let restored = async {
            let etcd = ns.cluster("restored", with_volumes(1)).await?;
            back_up(&etcd, &bucket, "once").await?;
            ns.put(RESTORE, "finished", bucket.restore_spec("once", "restored")).await?;
            ns.succeeded(RESTORE, "finished").await?;
            etcd.settled().await?;
            eventually("a write", async || etcd.put("/data/0", "written since the restore").await).await?;
            Ok(etcd)
        };
        let (plain, secure, own_tls, restored) =
            tokio::try_join!(plain, secure, ns.tls_cluster("own-tls", bare(1)), restored)?;
        Ok(Self { plain, secure, own_tls, restored, bucket })
    }

    fn clusters(&self) -> [&Etcd; 4] {
        [&self.plain.etcd, &self.secure.etcd, &self.own_tls, &self.restored]
    }

    /// All that an upgrade must leave as it is.
    async fn fixed(&self) -> Result<BTreeMap<String, Value>> {
        let (ns, mut fixed) = (&self.restored.namespace, BTreeMap::new());
        for etcd in self.clusters() {
            let name = &etcd.name;
            etcd.settled().await?;
            let claims = etcd.claims().await?;
            let claims: Vec<_> = claims.values().map(|claim| [&claim["metadata"]["uid"], &claim["spec"]]).collect();
            fixed.insert(format!("the claims of {name}"), json!(claims));
            fixed.insert(format!("the pods of {name}"), json!(etcd.incarnations().await?));
            fixed.insert(format!("the members of {name}"), json!(etcd.membership().await?.voters));
            fixed.insert(format!("the CA of {name}"), json!(etcd.identity().await?.map(|tls| tls.authority)));
        }
        let (restore, backup) = (ns.succeeded(RESTORE, "finished").await?, ns.succeeded(BACKUP, "once").await?);
        fixed.insert("the finished restore".into(), json!([restore["id"], restore["phase"], restore["requestedAt"]]));
        fixed.insert("the restored data".into(), json!(self.restored.read("/data/").await?));
        fixed.insert("the one-shot backup".into(), json!([backup["lastSuccessDate"], backup["lastBackup"]["sha256"]]));
        fixed.insert("the NetworkPolicies".into(), json!(policies(ns).await?));
        Ok(fixed)
    }
}

async fn policies(ns: &Namespace) -> Result<String> {
    ns.kubectl(&["get", "networkpolicies", "--output=name"]).await
}

async fn drill_reaches(ns: &Namespace, revision: i64) -> Result<()> {
    let reached = |status: &Value| status["drill"]["lastSuccess"]["revision"].as_i64() >= Some(revision);
    ns.status(RESTORE, "drill", &format!("a drill to reach revision {revision}"), reached).await.map(drop)
}

/// Installs or upgrades all three charts of a folder, and returns once only pods of that image are left.
async fn install(ns: &Namespace, charts: &Path, tag: &str) -> Result<()> {
    let install = async |operator: Operator| {
        let (chart, image) = (charts.join(operator.name()), format!("--set-string=image.tag={tag}"));
        let release = ["upgrade", "--install", operator.name(), &chart.to_string_lossy(), &image];
        helm(&[&release[..], &["--namespace", Install::NAMESPACE, "--values=e2e/values.yaml"]].concat()).await?;
        eventually(&format!("{} to run {tag}", operator.name()), async || {
            let pod = ns.operator(operator).holder().await?.pod;
            let image = json!(pod)["spec"]["containers"][0]["image"].take();
            ensure!(image == format!("quorate:{tag}"), "the holder {} runs {image}", pod.name_any());
            Ok(())
        })
        .await?;
        ns.operator(operator).scale(1).await
    };
    try_join_all(Operator::ALL.map(install)).await.map(drop)
}

/// The pause holds the restore where the release has staged its data, and the cluster has not taken it.
async fn begin_restore(ns: &Namespace, bucket: &Bucket) -> Result<Etcd> {
    let etcd = ns.cluster("midway", json!({"size": 1, "version": ETCD})).await?;
    back_up(&etcd, bucket, "midway-backup").await?;
    etcd.put("/later", "").await?;
    ns.kubectl(&["patch", "etcdcluster/midway", "--type=merge", r#"--patch={"spec": {"paused": true}}"#]).await?;
    ns.put(RESTORE, "midway", bucket.restore_spec("midway-backup", "midway")).await?;
    ns.status(RESTORE, "midway", "the data to be staged", |status| status["phase"] == "Staged").await?;
    Ok(etcd)
}

async fn finish_restore(etcd: &Etcd) -> Result<()> {
    let ns = &etcd.namespace;
    ensure!(etcd.read("/later").await?.len() == 1, "the upgrade replaced a paused cluster's data");
    ns.kubectl(&["patch", "etcdcluster/midway", "--type=merge", r#"--patch={"spec": {"paused": false}}"#]).await?;
    ns.succeeded(RESTORE, "midway").await?;
    etcd.settled().await?;
    let all = eventually("a read", async || etcd.read("/").await).await?;
    ensure!(all.contains_key("/data/0") && !all.contains_key("/later"), "midway came back with {:?}", all.keys());
    let pods = ns.kubectl(&["get", "pods", "--output=name"]).await?;
    ensure!(!pods.contains("donor-midway"), "the release's pod is left: {pods}");
    Ok(())
}

/// Takes a cluster back to a revision. It must have what was written up to there, and nothing later.
async fn check_restores(schedule: &Schedule, revision: i64, written: &Written) -> Result<()> {
    let (etcd, ns, name) = (&schedule.etcd, &schedule.etcd.namespace, &schedule.etcd.name);
    let mut spec = json!({"etcdCluster": {"name": name}, "etcdBackup": {"name": name}, "to": {"revision": revision}});
    if schedule.is_encrypted() {
        spec["decryptionSecret"] = json!("key");
    }
    ns.put(RESTORE, name, spec).await?;
    ns.succeeded(RESTORE, name).await?;
    etcd.settled().await?;
    let point = eventually("a read", async || etcd.read("/point").await).await?;
    ensure!(point.get("/point").is_some_and(|value| value == "wanted"), "{name} came back with {point:?}");
    let mut earlier = written.clone();
    earlier.revisions.retain(|&acknowledged| acknowledged <= revision);
    etcd.check(&earlier).await
}

#[test]
fn an_upgrade_under_writers_restarts_nothing_and_keeps_every_point() {
    Journey::alone().run(async |ns| {
        let folder = std::env::var("RELEASE_DIR").context("run this with `e2e/run from-release`")?;
        let folder = Path::new(&folder);
        let release = folder.file_name().context("RELEASE_DIR has no name")?.to_string_lossy();
        for operator in Operator::ALL {
            kubectl(&["delete", &format!("crd/{}s.etcd.database.coreos.com", operator.kind().to_lowercase())]).await?;
        }
        try_join_all(Operator::ALL.map(async |operator| ns.operator(operator).uninstall().await)).await?;
        install(ns, &folder.join("charts"), &release).await?;

        let workload = Workload::create(ns).await?;
        record::save(&workload, &folder.join("written")).await?;
        let midway = begin_restore(ns, &workload.bucket).await?;
        let before = workload.fixed().await?;
        let schedules = [&workload.plain, &workload.secure];
        let writers = try_join_all(schedules.map(|schedule| schedule.etcd.writer())).await?;
        let points = try_join_all(schedules.map(Schedule::mark_point)).await?;

        let began = Timestamp::now();
        install(ns, Path::new("charts"), "dev").await?;
        let ended = Timestamp::now();
        drill_reaches(ns, workload.secure.etcd.put("/upgraded", "").await?).await?;
        try_join_all(schedules.map(|schedule| schedule.check_no_slot_is_missed(began, ended))).await?;
        let written = try_join_all(writers.into_iter().map(|writer| writer.stop())).await?;
        for (schedule, written) in schedules.iter().zip(&written) {
            schedule.etcd.check(written).await?;
            schedule.check_log_has(written).await?;
        }
        let after = workload.fixed().await?;
        for (what, before) in &before {
            assert_eq!(&after[what], before, "the upgrade changed {what}");
        }
        let status = workload.plain.etcd.status().await?;
        finish_restore(&midway).await?;

        ns.kubectl(&["delete", "etcdrestore/drill"]).await?;
        try_join_all([0, 1].map(|index| check_restores(schedules[index], points[index], &written[index]))).await?;
        // A restore does not make a cluster new.
        assert!(workload.plain.etcd.claims().await?.is_empty());
        assert_eq!(policies(ns).await?, "");

        // Status names the edits that make such a cluster safe.
        for (kind, edit) in [("Durable", "spec.ephemeral: false"), ("Protected", "spec.allowFrom: []")] {
            let condition = condition(&status, kind);
            assert!(condition["status"] == "False" && condition["message"].to_string().contains(edit), "{status:#}");
        }
        Ok(())
    });
}
