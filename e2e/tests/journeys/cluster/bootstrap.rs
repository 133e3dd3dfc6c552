//! A cluster begins once, and a member without data never begins another.

use std::time::Duration;

use anyhow::ensure;
use quorate_e2e::{Authority, Etcd, Identity, Journey, condition, durable, member_status, merged, throughout};
use serde_json::json;

use super::{A_WHILE, journey};

#[test]
fn a_late_third_member_joins_the_cluster_that_formed_without_it() {
    journey(async |ns| {
        let etcd = ns.etcd("db");
        let hold = etcd.hold_off("n3").await?;
        etcd.apply(json!({}), merged(durable(3), json!({"pod": {"antiAffinity": true}}))).await?;
        let id = etcd.available().await?["clusterID"].clone();
        etcd.says("Ready", "MemberUnhealthy", "cannot be scheduled").await?;
        let writer = etcd.writer().await?;
        let members = etcd.membership().await?;
        assert_eq!((members.voters.len(), etcd.members().await?.len()), (3, 2));

        hold.release().await?;
        assert_eq!(etcd.settled().await?["clusterID"], id);
        assert_eq!(etcd.membership().await?, members);
        etcd.finish(writer).await
    });
}

#[test]
fn a_wiped_member_waits_for_its_peers_and_a_wiped_cluster_for_a_person() {
    journey(async |ns| {
        let etcd = ns.cluster("db", durable(3)).await?;
        let id = etcd.settled().await?["clusterID"].clone();
        let writer = etcd.writer().await?;
        let names = etcd.membership().await?.names();
        let (wiped, peers) = (&names[0], &names[1..]);

        for peer in peers {
            etcd.signal(peer, "SIGSTOP").await?;
        }
        etcd.damage(wiped, |data| std::fs::remove_dir_all(data)).await?;
        etcd.says("Available", "QuorumLost", &format!("{wiped}: its data is gone")).await?;
        throughout(A_WHILE, "the wiped member to wait", async || {
            let status = etcd.status().await?;
            ensure!(member_status(&status, wiped)["state"] == "Active" && status["healthy"] == 0, "{status:#}");
            ensure!(etcd.serving().await?.iter().all(|member| &member.name != wiped), "it serves");
            Ok(())
        })
        .await?;
        for peer in peers {
            etcd.signal(peer, "SIGCONT").await?;
        }
        assert_eq!(etcd.replaced(wiped).await?["clusterID"], id);
        etcd.finish(writer).await?;

        let names = etcd.membership().await?.names();
        // Frozen first, so that none is replaced before the last is wiped.
        futures::future::try_join_all(names.iter().map(|name| etcd.signal(name, "SIGSTOP"))).await?;
        for name in &names {
            etcd.damage(name, |data| std::fs::remove_dir_all(data)).await?;
        }
        etcd.says("Available", "DataLost", "Only 0 of 3").await?;
        let claims: Vec<_> = etcd.claims().await?.into_keys().collect();
        throughout(A_WHILE, "the cluster to stay down", async || {
            let status = etcd.status().await?;
            ensure!(status["phase"] == "Failed" && condition(&status, "Available")["status"] == "False", "{status:#}");
            ensure!(etcd.put("key", "value").await.is_err(), "an empty cluster took a write");
            ensure!(etcd.claims().await?.keys().eq(&claims), "the claims changed");
            Ok(())
        })
        .await
    });
}

#[test]
fn a_missing_tls_secret_is_named_and_its_arrival_starts_the_cluster() {
    journey(async |ns| {
        let authority = Authority::new()?;
        let tls = authority.secrets(ns, "db").await?;
        ns.kubectl(&["delete", "secret", "db-peer-tls"]).await?;
        let etcd = Etcd { tls: Some(authority.issue("test", &[])?), ..ns.etcd("db") };
        etcd.apply(json!({}), merged(durable(2), json!({"TLS": tls}))).await?;
        etcd.says("Ready", "SecretProblem", "db-peer-tls").await?;
        ns.secret("db-peer-tls", &[("peer.crt", "only this")]).await?;
        etcd.says("Ready", "SecretProblem", "peer.key").await?;
        assert!(etcd.pods().await?.is_empty());

        authority.secrets(ns, "db").await?;
        etcd.settled().await?;
        let writer = etcd.writer().await?;
        etcd.change(json!({"size": 3})).await?;
        let stranger =
            Identity { authority: authority.issue("test", &[])?.authority, ..Authority::new()?.issue("test", &[])? };
        assert!(Etcd { tls: Some(stranger), ..etcd.clone() }.put("key", "value").await.is_err());
        etcd.finish(writer).await
    });
}

mod slow {
    use quorate_e2e::eventually;

    use super::*;

    #[test]
    fn two_late_first_members_that_start_together_both_join() {
        journey(async |ns| {
            ns.kubectl(&["create", "quota", "pods", "--hard=pods=3"]).await?;
            ns.kubectl(&["wait", "quota/pods", "--for=jsonpath={.status.used.pods}=0"]).await?;
            let etcd = ns.etcd("db");
            etcd.apply(json!({}), durable(5)).await?;
            etcd.available().await?;

            // With nobody to answer, neither late member gets ahead of the other.
            let early = etcd.members().await?;
            for member in &early {
                etcd.signal(&member.name, "SIGSTOP").await?;
            }
            ns.kubectl(&["delete", "quota", "pods"]).await?;
            eventually("both late members to listen for peers", async || {
                let members = etcd.members().await?;
                ensure!(members.len() == 5, "{} pods have an address", members.len());
                for member in members {
                    tokio::net::TcpStream::connect((member.ip, 2380)).await?;
                }
                Ok(())
            })
            .await?;
            for member in &early {
                etcd.signal(&member.name, "SIGCONT").await?;
            }
            etcd.settled().await?;
            etcd.finish(etcd.writer().await?).await
        });
    }

    #[test]
    fn a_cluster_created_without_dns_names_the_host_and_forms_when_dns_is_back() {
        Journey::alone().run(async |ns| {
            ns.testbed.stop_dns().await?;
            let (plain, checking) = (ns.etcd("plain"), ns.etcd("checking"));
            plain.apply(json!({}), durable(3)).await?;
            let check = json!({"pod": {"busyboxImage": "local.test/busybox:1", "DNSTimeoutInSecond": 2}});
            checking.apply(json!({}), merged(durable(3), check)).await?;
            for etcd in [&plain, &checking] {
                let words = format!(".{}.{}.svc does not resolve", etcd.name, ns.name);
                etcd.says("Ready", "Bootstrapping", &words).await?;
            }
            throughout(Duration::from_mins(2), "both to wait", async || {
                for status in [plain.status().await?, checking.status().await?] {
                    ensure!(condition(&status, "Available")["reason"] == "Bootstrapping", "{status:#}");
                }
                Ok(())
            })
            .await?;

            ns.testbed.start_dns().await?;
            for etcd in [plain, checking] {
                etcd.finish(etcd.writer().await?).await?;
            }
            assert_eq!(ns.etcd("plain").stopped_since(ns.created).await?, [""; 0]);
            Ok(())
        });
    }
}
