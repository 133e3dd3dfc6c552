//! The old operator and ours never work at the same time.

use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use quorate_e2e::{Journey, Namespace, Operator, eventually, kubectl, throughout};
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    legacy::{lock_record, stands_by, while_old_operator_runs},
    work,
};

/// How long the old operator waits for a record that does not change.
const OLD_LEASE: Duration = Duration::from_secs(15);

#[test]
fn a_renewed_lock_stops_work_in_its_namespace_and_a_taken_one_is_kept_until_it_is_deleted() {
    let operator = Operator::Backup;
    Journey::using([]).disturbing(operator).run(async |ns| {
        let shared = ns.operator(operator);
        shared.scale(2).await?;
        let mut answer = Box::pin(work::answered(ns, operator, "waiting"));
        let standing_by = async {
            stands_by(ns, operator, &shared.claim()).await?;
            // This one starts under the lock.
            let own = ns.own(operator, &[]).await?;
            stands_by(ns, operator, &own.claim()).await?;
            let since = Timestamp::now();
            let answered = tokio::time::timeout(OLD_LEASE + Duration::from_secs(5), &mut answer).await;
            ensure!(answered.is_err(), "under the lock: {answered:?}");
            let mut writes = ns.writes_since(since).await?;
            writes.retain(|write| write.resource != "leases");
            ensure!(writes.is_empty(), "{writes:?}");
            let elsewhere = Namespace { name: format!("{}-other", ns.name), ..ns.clone() };
            kubectl(&["create", "namespace", &elsewhere.name]).await?;
            work::answered(&elsewhere, operator, "served").await?;
            kubectl(&["delete", "namespace", &elsewhere.name, "--wait=false"]).await?;
            Ok(own)
        };
        let own = while_old_operator_runs(ns, &[operator], standing_by).await?;
        answer.await?;
        let holder = lock_record(ns, operator).await?["holderIdentity"].take();
        ensure!([&shared, &own].iter().any(|install| holder == format!("quorate:{}", install.claim())), "{holder}");

        // Neither install takes the other for the old operator.
        ns.put_for(&own, "own", ns.get(operator.kind(), "waiting").await?["spec"].take()).await?;
        ns.status(operator.kind(), "own", "an answer", |status| status["managedBy"] == own.claim()).await?;
        own.uninstall().await?;

        // The standby renews it too, so it does not lapse with the lease.
        let frozen = shared.holder().await?;
        ns.testbed.signal(&frozen.pod, "SIGSTOP").await?;
        let mut last = (Value::Null, Instant::now());
        let kept = throughout(OLD_LEASE + Duration::from_secs(5), "the lock to be renewed", async || {
            let record = lock_record(ns, operator).await?;
            if record != last.0 {
                last = (record, Instant::now());
            }
            ensure!(last.1.elapsed() < OLD_LEASE, "the old operator could take {}", last.0);
            Ok(())
        })
        .await;
        ns.testbed.signal(&frozen.pod, "SIGCONT").await?;
        kept?;

        ns.kubectl(&["delete", "endpoints", "etcd-backup-operator"]).await?;
        work::answered(ns, operator, "afterwards").await?;
        eventually("the writes to the lock to end", async || {
            let since = Timestamp::now() - Duration::from_secs(8);
            let writes = ns.writes_since(since).await?;
            ensure!(writes.iter().all(|write| write.resource != "endpoints"), "{writes:?}");
            Ok(())
        })
        .await
    });
}
