//! `size: 0`, under a continuous backup.

use quorate_e2e::{AgeKey, Journey, Operator, condition};
use serde_json::json;

use super::{
    page::{self, Example},
    schedule,
};
use crate::{
    backup::BACKUP,
    gitops::health::{HEALTHY, SUSPENDED, becomes},
    restore::RESTORE,
    shell::Shell,
};

#[test]
fn a_cluster_hibernates_once_its_log_has_caught_up_and_wakes_with_no_gap() {
    Journey::using(Operator::ALL).run(async |ns| {
        let recovery = json!({"recovery": {"recipients": [AgeKey::new().await?.public]}});
        let (etcd, shell) = (Example::create(ns, recovery).await?.etcd, Shell::new(ns)?);
        schedule(ns, json!({"continuous": true, "flushInterval": "1h"})).await?;
        let (members, last) = (etcd.membership().await?, etcd.put("/shop/last", "only in the log").await?);

        page::run(ns, "Hibernation", 0).await?;
        becomes(ns, "EtcdCluster", "example", "Hibernated", SUSPENDED).await?;
        becomes(ns, BACKUP, "yearly", "Hibernated", SUSPENDED).await?;
        assert_eq!((etcd.pods().await?.len(), etcd.claims().await?.len()), (0, 3));
        let chain = ns.get(BACKUP, "yearly").await?["status"]["continuous"]["chain"].take();
        let drill = json!({"drill": {"schedule": "@every 8760h"}, "etcdBackup": {"name": "yearly"}});
        ns.put(RESTORE, "drill", drill).await?;
        let passed = ns.status(RESTORE, "drill", "a drill", |status| status["drill"]["passed"] == true).await?;
        assert_eq!(passed["drill"]["lastSuccess"]["revision"], last);
        shell.says("$Q status example", 0, "example: hibernated").await?;
        shell.says("$Q restore example --yes", 1, "kubectl scale etcd/example --replicas=3").await?;

        page::run(ns, "Hibernation", 1).await?;
        becomes(ns, "EtcdCluster", "example", "Settled", HEALTHY).await?;
        etcd.ready().await?;
        assert_eq!((etcd.membership().await?, etcd.read("/shop/").await?.len()), (members, 1));
        let is_following = |status: &_| condition(status, "Continuous")["reason"] == "Following";
        let status = ns.status(BACKUP, "yearly", "the log to follow", is_following).await?;
        assert_eq!(condition(&status, "Ready")["reason"], "BackedUp");
        assert_eq!(status["continuous"]["chain"]["name"], chain["name"]);
        assert!(status["lastFailure"].is_null() && status["continuous"]["gaps"][0].is_null(), "{status:#}");
        Ok(())
    });
}
