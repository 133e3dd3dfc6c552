//! What the charts promise: each works alone, in one namespace or in all, and leaves nothing but its CRD.

use anyhow::Result;
use quorate_e2e::{Install, Journey, Operator, helm, kubectl};
use serde_json::Value;

use crate::work;

async fn render(operator: Operator, values: &[&str]) -> Result<String> {
    helm(&[&["template", operator.name(), &format!("charts/{}", operator.name())], values].concat()).await
}

fn crd(operator: Operator) -> String {
    format!("crd/{}s.etcd.database.coreos.com", operator.kind().to_lowercase())
}

#[test]
fn rendering_twice_gives_the_same() {
    Journey::using([]).run(async |_| {
        for operator in Operator::ALL {
            let first = render(operator, &[]).await?;
            assert!(first.contains("kind: CustomResourceDefinition"), "{first}");
            assert_eq!(first, render(operator, &["--is-upgrade"]).await?);
        }
        Ok(())
    });
}

#[test]
fn a_wrong_value_is_refused_by_name() {
    Journey::using([]).run(async |_| {
        let wrong =
            [("replica=2", "replica"), ("watch=some", "watch"), ("leaderElection.retryPeriod=2", "retryPeriod")];
        for operator in Operator::ALL {
            for (value, name) in wrong {
                let refusal = render(operator, &["--set", value]).await.unwrap_err().to_string();
                let (_, reason) = refusal.split_once("schema").unwrap();
                assert!(reason.contains(name), "{refusal}");
            }
        }
        Ok(())
    });
}

#[test]
fn each_chart_works_alone() {
    Journey::alone().run(async |ns| {
        // The CRD goes first, while there is an operator to see to finalizers.
        let remove = async |operator| {
            kubectl(&["delete", &crd(operator)]).await?;
            ns.operator(operator).uninstall().await
        };
        for operator in Operator::ALL {
            remove(operator).await?;
        }
        for operator in Operator::ALL {
            let install = ns.operator(operator);
            install.deploy(&[]).await?;
            work::answered(ns, operator, "alone").await?;
            assert_eq!(install.holder().await?.restarts, 0);
            remove(operator).await?;
        }
        Ok(())
    });
}

#[test]
fn an_operator_picks_up_a_kind_that_is_installed_after_it_started() {
    Journey::alone().run(async |ns| {
        let (cluster, restore) = (ns.operator(Operator::Cluster), ns.operator(Operator::Restore));
        kubectl(&["delete", &crd(Operator::Restore)]).await?;
        restore.uninstall().await?;
        cluster.scale(0).await?;
        let holder = cluster.scale(1).await?.remove(0);
        let etcd = ns.cluster("db", quorate_e2e::durable(1)).await?;

        restore.deploy(&[]).await?;
        crate::cluster::back_up_and_restore(&etcd).await?;
        let now = cluster.holder().await?;
        assert_eq!((now.name, now.restarts), (holder.name, 0));
        Ok(())
    });
}

#[test]
fn uninstalling_keeps_the_crd_and_its_objects() {
    Journey::using([]).disturbing(Operator::Backup).run(async |ns| {
        work::answered(ns, Operator::Backup, "kept").await?;
        let install = ns.operator(Operator::Backup);
        install.uninstall().await?;
        assert!(install.leases().get_opt(&install.name()).await?.is_none());
        assert!(ns.get("EtcdBackup", "kept").await?["metadata"]["deletionTimestamp"].is_null());
        Ok(())
    });
}

mod slow {
    use super::*;

    #[test]
    fn an_install_for_one_namespace_has_no_rights_elsewhere_and_frees_its_objects() {
        Journey::alone().run(async |ns| {
            for operator in Operator::ALL {
                let shared = ns.operator(operator);
                let own = Install { namespace: ns.name.clone(), ..shared.clone() };
                shared.scale(0).await?;
                own.deploy(&["--set=watch=namespace,crds.install=false"]).await?;
                assert_eq!(work::answered(ns, operator, "mine").await?["managedBy"], own.claim());

                let rights = async |account: &str| {
                    let account = format!("--as=system:serviceaccount:{}:{account}", ns.name);
                    kubectl(&["auth", "can-i", "--list", "--namespace=default", &account]).await
                };
                assert_eq!(rights(&own.name()).await?, rights("default").await?);

                own.uninstall().await?;
                shared.scale(1).await?;
                let taken_over = |status: &Value| status["managedBy"] == shared.claim();
                ns.status(operator.kind(), "mine", "the other install to take over", taken_over).await?;
            }
            Ok(())
        });
    }
}
