use etcd_client::{DeleteOptions, PutOptions};
use quorate_core::{
    api::{ClusterId, KeysMode, KeysResult},
    reason::Reason,
};

use super::{
    super::{globs::Globs, keys::restore, progress::Report},
    *,
};
use crate::job::KeysJob;

/// A cluster after an accident, and a second one that still has the keys of before.
struct Accident {
    live: Client,
    before: Client,
    job: KeysJob,
    _etcd: ([Child; 2], tempfile::TempDir),
}

impl Accident {
    async fn new(program: &Path, mode: KeysMode) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (a, b) = (folder.path().join("a"), folder.path().join("b"));
        let key = folder.path().join("token.pem");
        std::fs::write(&key, include_str!("../../../../archive/src/store/tests/throwaway-rsa.pem")).unwrap();
        let tokens = format!("--auth-token=jwt,priv-key={},sign-method=RS256,ttl=10m", key.display());
        let flags = [tokens.as_str(), "--bcrypt-cost=4"];
        let ((one, mut live), (other, mut before)) = tokio::join!(alone_with(program, &a, &flags), alone(program, &b));
        for client in [&mut live, &mut before] {
            for key in ["t/gone", "t/same", "t/edited", "t/raced", "other"] {
                client.put(key, "old", None).await.unwrap();
            }
        }
        let lease = before.lease_grant(600, None).await.unwrap().id();
        before.put("t/leased", "old", Some(PutOptions::new().with_lease(lease))).await.unwrap();
        for key in ["t/gone", "t/raced", "other"] {
            live.delete(key, None).await.unwrap();
        }
        live.put("t/edited", "new", None).await.unwrap();
        let since = live.put("t/new", "new", None).await.unwrap().header().unwrap().revision();
        live.put("t/raced", "meanwhile", None).await.unwrap();
        let job = KeysJob { endpoints: Vec::new(), cluster_id: ClusterId(0), since, mode, dry_run: false, quota: None };
        Self { live, before, job, _etcd: ([one, other], folder) }
    }

    async fn restore(&mut self) -> Result<KeysResult, Reason> {
        let (globs, scratch) = (Globs::parse(&["t/*".to_owned()]).unwrap(), env::temp_dir());
        let point = snapshot(&mut self.before).await.replay(globs.clone(), &scratch, &Report::default()).await.unwrap();
        restore(self.live.clone(), point, &globs, &self.job).await.map_err(|finding| finding.reason)
    }
}

fn counts(result: &KeysResult) -> [i64; 5] {
    let KeysResult { put_back, overwritten, deleted, changed_meanwhile, lease_ended, .. } = result;
    [put_back, overwritten, deleted, changed_meanwhile, lease_ended].map(|kind| kind.count)
}

#[tokio::test(flavor = "multi_thread")]
async fn each_mode_writes_its_part_spares_other_writes_and_gives_the_same_result_again() {
    for program in programs() {
        for (mode, expected, edited, new) in [
            (KeysMode::Missing, [1, 0, 0, 1, 1], "t/edited=new", Some("t/new=new")),
            (KeysMode::Overwrite, [1, 1, 0, 1, 1], "t/edited=old", Some("t/new=new")),
            (KeysMode::Exact, [1, 1, 1, 1, 1], "t/edited=old", None),
        ] {
            let mut accident = Accident::new(&program, mode).await;
            let result = accident.restore().await.unwrap();
            assert_eq!((counts(&result), &result.put_back.examples[..]), (expected, &["t/gone".to_owned()][..]));
            let wanted = [Some(edited), Some("t/gone=old"), new, Some("t/raced=meanwhile"), Some("t/same=old")];
            assert_eq!(contents(&mut accident.live).await, wanted.into_iter().flatten().collect::<Vec<_>>());

            assert_eq!(accident.restore().await.unwrap(), result);
            accident.live.delete("t/gone", None).await.unwrap();
            assert_eq!(accident.restore().await.unwrap().put_back.count, 0, "a client has deleted it since");
            let revision = accident.live.put("t/gone", "later", None).await.unwrap().header().unwrap().revision();
            accident.live.compact(revision, None).await.unwrap();
            assert_eq!(accident.restore().await.unwrap().changed_meanwhile.examples, ["t/gone", "t/raced"]);
            assert_eq!(
                accident
                    .live
                    .get("", Some(GetOptions::new().with_all_keys()))
                    .await
                    .unwrap()
                    .header()
                    .unwrap()
                    .revision(),
                revision
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dry_run_or_a_full_quota_writes_nothing_and_many_large_keys_pass_etcds_limits() {
    let mut accident = Accident::new(&programs()[0], KeysMode::Exact).await;
    for number in 0..1200 {
        let size = if number < 5 { 1 << 20 } else { 1 };
        accident.before.put(format!("t/many/{number}"), vec![b'x'; size], None).await.unwrap();
        let stray = accident.live.put(format!("t/stray/{number}"), "", None).await.unwrap();
        accident.job.since = stray.header().unwrap().revision();
    }
    let untouched = contents(&mut accident.live).await;
    (accident.job.dry_run, accident.job.quota) = (true, Some(4 << 20));
    let planned = accident.restore().await.unwrap();
    accident.job.dry_run = false;
    assert_eq!(accident.restore().await, Err(Reason::QuotaTooSmall));
    assert_eq!((counts(&planned), contents(&mut accident.live).await), ([1201, 2, 1201, 0, 1], untouched));
    accident.job.quota = Some(64 << 20);
    assert_eq!(accident.restore().await.unwrap(), planned);
    accident.job.quota = Some(8 << 20);
    assert_eq!(accident.restore().await.unwrap(), planned, "what is written needs no more room");
    assert_eq!(
        accident.live.delete("t/many/", Some(DeleteOptions::new().with_prefix())).await.unwrap().deleted(),
        1200
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_of_users_does_not_end_a_restore_of_keys() {
    for program in programs() {
        let mut accident = Accident::new(&program, KeysMode::Exact).await;
        let live = &mut accident.live;
        live.user_add("root", "secret", None).await.unwrap();
        live.user_grant_role("root", "root").await.unwrap();
        live.auth_enable().await.unwrap();
        live.update_user(Some(("root".into(), "secret".into()))).await.unwrap();
        live.role_add("newcomer").await.unwrap();
        assert!(etcd::is_stale_token(&live.get("t/same", None).await.unwrap_err().to_string()));
        assert_eq!(accident.restore().await.map(|result| counts(&result)), Ok([1, 1, 1, 1, 1]), "{program:?}");
    }
}
