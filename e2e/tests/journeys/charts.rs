//! What the charts promise: each works alone, in one namespace or in all, and leaves nothing but its CRD.

use std::fs;

use anyhow::Result;
use quorate_e2e::{Install, Journey, Operator, helm, kubectl, repository};
use serde_json::{Value, json};

use crate::work;

const EVERY_VALUE: &str = "--values=e2e/every-value.yaml";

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
            let first = render(operator, &[EVERY_VALUE]).await?;
            assert!(first.contains("kind: CustomResourceDefinition"), "{first}");
            assert_eq!(first, render(operator, &[EVERY_VALUE, "--is-upgrade"]).await?);
        }
        Ok(())
    });
}

#[test]
fn aliased_dependencies_render_as_the_charts_do_alone() {
    Journey::using([]).run(async |_| {
        let folder = tempfile::tempdir()?;
        let parent = folder.path().join("quorate");
        let path = parent.to_string_lossy();
        // The scaffold's definitions, such as quorate.labels, replace any of the same name in its dependencies.
        helm(&["create", &path]).await?;
        quorate_e2e::stock("cp", &["-r", &repository().join("charts").to_string_lossy(), &path]).await?;
        fs::remove_dir_all(parent.join("charts/etcd-cluster"))?;
        let every: Value = serde_saphyr::from_str(&fs::read_to_string(repository().join("e2e/every-value.yaml"))?)?;
        let (mut dependencies, mut values) = (Vec::new(), json!({}));
        for operator in Operator::ALL {
            let alias = operator.kind().to_lowercase();
            let condition = format!("{alias}.enabled");
            dependencies.push(json!({"name": operator.name(), "version": "*", "alias": alias, "condition": condition}));
            values[alias] = quorate_e2e::merged(every.clone(), json!({"enabled": true}));
        }
        let chart = json!({"apiVersion": "v2", "name": "quorate", "version": "1.0.0", "dependencies": dependencies});
        fs::write(parent.join("Chart.yaml"), chart.to_string())?;
        for operator in Operator::ALL {
            let set = format!("--set-json={values}");
            let together: Vec<Value> =
                serde_saphyr::from_multiple(&helm(&["template", operator.name(), &path, &set]).await?)?;
            for object in serde_saphyr::from_multiple::<Value>(&render(operator, &[EVERY_VALUE]).await?)? {
                assert!(together.contains(&object), "{} {}", object["kind"], object["metadata"]["name"]);
            }
        }
        Ok(())
    });
}

#[test]
fn each_value_reaches_its_object() {
    Journey::using([]).run(async |_| {
        let values = fs::read_to_string(repository().join("e2e/every-value.yaml"))?;
        let values: Value = serde_saphyr::from_str(&values)?;
        for operator in Operator::ALL {
            let objects: Vec<Value> =
                serde_saphyr::from_multiple(&render(operator, &[EVERY_VALUE, "--set=crds.install=false"]).await?)?;
            let of = |kind: &str| objects.iter().find(|object| object["kind"] == kind).unwrap();
            assert!(objects.iter().all(|object| object["metadata"]["labels"]["team"] == "storage"));

            let pod = &of("Deployment")["spec"]["template"];
            for field in [
                "imagePullSecrets",
                "nodeSelector",
                "tolerations",
                "affinity",
                "topologySpreadConstraints",
                "priorityClassName",
            ] {
                assert_eq!(pod["spec"][field], values[field], "{field}");
            }
            assert_eq!(pod["spec"]["containers"][0]["env"][3], values["extraEnv"][0]);
            let containers = pod["spec"]["containers"].to_string() + &pod["spec"]["securityContext"].to_string();
            assert!(!["runAsUser", "runAsGroup", "fsGroup"].iter().any(|id| containers.contains(id)), "{containers}");
            assert_eq!(pod["metadata"]["labels"]["tier"], "2");
            assert_eq!(
                pod["metadata"]["annotations"],
                json!({"example.com/note": "pod", "prometheus.io/scrape": "true", "prometheus.io/port": "8080"})
            );
            assert_eq!(of("ServiceAccount")["metadata"]["annotations"], values["serviceAccount"]["annotations"]);

            let (policy, asked) = (&of("NetworkPolicy")["spec"], &values["networkPolicy"]);
            assert_eq!((&policy["ingress"][0]["from"], &policy["egress"]), (&asked["metricsFrom"], &asked["egress"]));
            assert_eq!(policy["policyTypes"], json!(["Ingress", "Egress"]));
            let pods = &of("Deployment")["spec"]["selector"];
            let selectors = [&of("PodMonitor")["spec"]["selector"], &of("PodDisruptionBudget")["spec"]["selector"]];
            assert_eq!((selectors, &policy["podSelector"]), ([pods, pods], pods));

            for kind in ["PodMonitor", "PrometheusRule"] {
                assert_eq!(of(kind)["metadata"]["labels"]["release"], "prometheus");
            }
            let rules = of("PrometheusRule")["spec"]["groups"][0]["rules"].as_array().unwrap();
            let alert = |name: &str| rules.iter().find(|rule| rule["alert"] == name);
            let down = alert("QuorateOperatorDown").unwrap();
            assert_eq!(
                [
                    &down["for"],
                    &down["labels"]["severity"],
                    &down["labels"]["route"],
                    &down["annotations"]["runbook_url"]
                ],
                ["7m", "page", "pager", "https://wiki.example/etcd#quorateoperatordown"]
            );
            assert_eq!(alert("QuorateReconcileFailing"), None);
        }
        let lone = render(Operator::Backup, &["--set=networkPolicy.enabled=true,crds.install=false"]).await?;
        assert!(!lone.contains("PodDisruptionBudget") && !lone.contains("ingress:"), "{lone}");
        Ok(())
    });
}

#[test]
fn a_wrong_value_is_refused_by_name() {
    Journey::using([]).run(async |_| {
        let wrong = [
            ("replica=2", "replica"),
            ("watch=some", "watch"),
            ("leaderElection.retryPeriod=2", "retryPeriod"),
            ("monitoring.alerts.overrides.QuorateOperatorDown.wait=1m", "wait"),
        ];
        for operator in Operator::ALL {
            for (value, name) in wrong {
                let refusal = render(operator, &["--set", value]).await.unwrap_err().to_string();
                let (_, reason) = refusal.split_once("schema").unwrap();
                assert!(reason.contains(name), "{refusal}");
            }
        }
        for (value, cause) in [("Typo.for=1m", "alerts are Quorate"), ("QuorateOperatorDown.threshold=1", "has none")] {
            let value = format!("--set=monitoring.alerts.overrides.{value}");
            let refusal = render(Operator::Backup, &[&value]).await.unwrap_err().to_string();
            assert!(refusal.contains(cause), "{refusal}");
        }
        Ok(())
    });
}

#[test]
fn view_and_edit_may_read_our_kinds_and_admin_may_also_write_them() {
    Journey::using(Operator::ALL).run(async |ns| {
        let shell = crate::shell::Shell::new(ns)?;
        for role in ["view", "edit", "admin"] {
            ns.kubectl(&["create", "rolebinding", role, "--clusterrole", role, "--user", role]).await?;
            for operator in Operator::ALL {
                let ask =
                    |what| format!("kubectl auth can-i -n {} --as {role} {what} {}", ns.name, &crd(operator)[4..]);
                quorate_e2e::eventually("the role", async || shell.says(&ask("list"), 0, "yes").await).await?;
                shell.says(&ask("create"), i32::from(role != "admin"), "").await?;
                shell.says(&ask("update --subresource=status"), 1, "no").await?;
            }
        }
        for (values, given) in [
            ("--set=aggregateRoles=false", [false, false]),
            ("--set=watch=namespace,crds.install=false", [false, false]),
            ("--set=ambientCredentials=true", [true, false]),
        ] {
            let objects = render(Operator::Backup, &[values]).await?;
            assert_eq!(
                ["view", "admin"].map(|role| objects.contains(&format!("aggregate-to-{role}"))),
                given,
                "{values}"
            );
        }
        Ok(())
    });
}

#[test]
fn each_chart_works_alone() {
    Journey::alone().run(async |ns| {
        // The CRD goes first, while there is an operator to remove finalizers.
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
    use quorate_e2e::{durable, eventually, holds, merged};

    use super::*;

    #[test]
    fn an_upgrade_restarts_no_member_and_an_uninstall_deletes_no_cluster() {
        Journey::using([]).disturbing(Operator::Cluster).run(async |ns| {
            let (install, etcd) = (ns.operator(Operator::Cluster), ns.auto_tls_etcd("db"));
            etcd.apply(json!({}), merged(durable(3), json!({"TLS": {"auto": {}}}))).await?;
            etcd.settled().await?;
            let (pods, writer, old) = (etcd.incarnations().await?, etcd.writer().await?, install.holder().await?);
            let has_looked = async || {
                let series = format!(r#"quorate_cluster_ready{{namespace="{}",name="db"}}"#, ns.name);
                eventually("a new holder to find the cluster settled", async || {
                    let holder = install.holder().await?;
                    holds!(holder.name != old.name && holder.metric(&series).await? == 1.0, "{} holds", holder.name)
                })
                .await
            };

            // The testbed has no Prometheus operator.
            let plain = "--set=monitoring.podMonitor.enabled=false,monitoring.alerts.kind=ConfigMap,probePeriod=2s";
            let (release, place) =
                (["cluster-operator", "charts/cluster-operator"], ["--namespace", &install.namespace]);
            let values = ["--values=e2e/values.yaml", EVERY_VALUE, plain, "--force-conflicts"];
            let notes = helm(&[&["upgrade"][..], &release, &place, &values].concat()).await?;
            let wait = notes.lines().find_map(|line| line.strip_prefix("  kubectl --namespace")).unwrap();
            kubectl(&[vec!["--namespace"], wait.split_whitespace().collect()].concat()).await?;
            let replicas = install.scale(2).await?;
            has_looked().await?;
            assert_eq!(etcd.incarnations().await?, pods);

            let evict = async |name: &str| install.pods().evict(name, &Default::default()).await;
            eventually("the budget to allow one eviction", async || Ok(evict(&replicas[0].name).await?)).await?;
            let refusal = evict(&replicas[1].name).await.unwrap_err().to_string();
            assert!(refusal.contains("disruption budget"), "{refusal}");

            install.uninstall().await?;
            assert!(ns.get("EtcdCluster", "db").await?["metadata"]["deletionTimestamp"].is_null());
            etcd.put("/without", "an operator").await?;
            install.deploy(&[]).await?;
            has_looked().await?;
            assert_eq!(etcd.incarnations().await?, pods);
            etcd.finish(writer).await
        });
    }

    #[test]
    fn the_plain_manifests_install_all_three_and_removing_them_deletes_no_cluster() {
        Journey::alone().run(async |ns| {
            let folder = tempfile::tempdir()?;
            let path = folder.path().to_string_lossy();
            quorate_e2e::stock(repository().join("tools/manifests"), &[&path, "quorate:dev"]).await?;
            for operator in Operator::ALL {
                kubectl(&["delete", &crd(operator)]).await?;
                ns.operator(operator).uninstall().await?;
            }
            // The second time is an upgrade.
            for _ in 0..2 {
                kubectl(&["apply", "--filename", &path]).await?;
            }
            for operator in Operator::ALL {
                ns.operator(operator).holder().await?;
                work::answered(ns, operator, "plain").await?;
            }
            for operator in Operator::ALL {
                kubectl(&["delete", "--cascade=foreground", &format!("--filename={path}/{}.yaml", operator.name())])
                    .await?;
            }
            assert!(ns.get("EtcdCluster", "plain").await?["metadata"]["deletionTimestamp"].is_null());
            ns.etcd("plain").put("/without", "an operator").await?;

            // As docs/install.md says for a move to Helm.
            for operator in Operator::ALL {
                ns.operator(operator).deploy(&["--take-ownership", "--force-conflicts"]).await?;
            }
            ns.etcd("plain").settled().await.map(drop)
        });
    }

    #[test]
    fn an_install_for_one_namespace_has_no_permissions_elsewhere_and_frees_its_objects() {
        Journey::alone().run(async |ns| {
            for operator in Operator::ALL {
                let shared = ns.operator(operator);
                let own = Install { namespace: ns.name.clone(), ..shared.clone() };
                shared.scale(0).await?;
                own.deploy(&["--set=watch=namespace,crds.install=false"]).await?;
                assert_eq!(work::answered(ns, operator, "mine").await?["managedBy"], own.claim());

                let permissions = async |account: &str| {
                    let account = format!("--as=system:serviceaccount:{}:{account}", ns.name);
                    kubectl(&["auth", "can-i", "--list", "--namespace=default", &account]).await
                };
                assert_eq!(permissions(&own.name()).await?, permissions("default").await?);

                own.uninstall().await?;
                shared.scale(1).await?;
                let taken_over = |status: &Value| status["managedBy"] == shared.claim();
                ns.status(operator.kind(), "mine", "the other install to take over", taken_over).await?;
            }
            Ok(())
        });
    }
}
