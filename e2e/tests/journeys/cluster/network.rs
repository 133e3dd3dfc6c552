//! The whole life cycle on networks that are not the default. `e2e/run networks` starts a testbed for each.

mod slow {
    mod elsewhere {
        use anyhow::Result;
        use quorate_e2e::{Etcd, Journey, Namespace, Operator, durable};
        use serde_json::json;

        use crate::cluster::back_up_and_restore;

        async fn life_cycle(ns: &Namespace) -> Result<Etcd> {
            let etcd = ns.tls_cluster("db", durable(3)).await?;
            let writer = etcd.writer().await?;
            etcd.change(json!({"size": 4})).await?;
            etcd.change(json!({"size": 3, "pod": {"labels": {"tier": "gold"}}})).await?;
            etcd.finish(writer).await?;
            back_up_and_restore(&etcd).await?;
            Ok(etcd)
        }

        #[test]
        fn another_domain_needs_no_setting() {
            Journey::using(Operator::ALL).run(async |ns| {
                assert_eq!(ns.testbed.domain, "corp.test", "this needs a testbed with --domain corp.test");
                life_cycle(ns).await.map(drop)
            });
        }

        #[test]
        fn ipv6_alone_will_do() {
            Journey::using(Operator::ALL).run(async |ns| {
                assert!(ns.testbed.hub.is_ipv6(), "this needs a testbed with --ipv6");
                life_cycle(ns).await?;

                // The store's endpoint is a literal address already. This makes etcd's one too.
                let etcd = ns.cluster("plain", json!({"size": 1})).await?;
                let endpoint = format!("http://[{}]:2379", etcd.members().await?[0].ip);
                let bucket = ns.bucket(quorate_e2e::Store::Azure).await?;
                ns.put("EtcdBackup", "literal", bucket.backup_spec("literal", &[endpoint])).await?;
                ns.succeeded("EtcdBackup", "literal").await?;
                etcd.finish(etcd.writer().await?).await
            });
        }

        #[test]
        fn behind_a_dns_cache_members_with_peer_tls_rejoin_from_new_addresses() {
            Journey::using([Operator::Cluster]).run(async |ns| {
                let settings = std::fs::read_to_string(ns.testbed.state.join("settings"))?;
                assert!(settings.contains("DNS_CACHE=30"), "this needs a testbed with --dns-cache 30");
                let etcd = ns.tls_cluster("db", durable(3)).await?;
                let writer = etcd.writer().await?;
                let members = etcd.membership().await?;
                for name in members.names().iter().cycle().take(10) {
                    let address = async || anyhow::Ok(json!(etcd.pod(name).await?)["status"]["podIP"].clone());
                    let (before, start) = (address().await?, std::time::Instant::now());
                    etcd.delete_pod(name).await?;
                    writer.progress().await?;
                    etcd.settled().await?;
                    println!("{name} was back after {:.0?}", start.elapsed());
                    assert_ne!(address().await?, before);
                }
                assert_eq!(etcd.membership().await?, members);
                etcd.finish(writer).await
            });
        }
    }
}
