//! `kubectl quorate`, run through kubectl.

mod slow {
    use anyhow::{Context, ensure};
    use quorate_e2e::{AgeKey, Etcd, Journey, Operator, Store, durable, eventually, holds, merged};
    use serde_json::json;

    use crate::shell::Shell;

    #[test]
    fn a_secured_cluster_is_inspected_backed_up_and_taken_back_to_a_revision() {
        Journey::using(Operator::ALL).run(async |ns| {
            let (shell, bucket, key) = (Shell::new(ns)?, ns.bucket(Store::S3).await?, AgeKey::new().await?);
            ns.secret("root", &[("password", "correct-horse")]).await?;
            ns.secret("key", &[("key.txt", &key.private)]).await?;
            ns.secret("wrong", &[("key.txt", &AgeKey::new().await?.private)]).await?;
            let secured = json!({"TLS": {"auto": {}}, "auth": {"rootSecret": "root"}, "recovery": {"recipients": [key.public]}});
            ns.put("EtcdCluster", "db", merged(durable(3), secured)).await?;
            let etcd = Etcd { password: Some("correct-horse".into()), ..ns.auto_tls_etcd("db") };
            etcd.until("authentication", |status| status["authSecret"].is_string()).await?;
            etcd.settled().await?;
            shell.says("$Q status db", 3, "NoSchedule").await?;
            shell.says("$Q status typo", 1, "no EtcdCluster \"typo\"").await?;

            shell.expect("ETCDCTL_USER=stray $Q etcdctl db -- put /data/a", "in the snapshot", 0, "OK").await?;
            assert_eq!(shell.json("$Q -o json etcdctl db -- endpoint status --cluster").await?.as_array().map(Vec::len), Some(3));
            shell.says("$Q etcdctl db -- --user root:wrong get /data/a", 2, "authentication failed").await?;
            shell.says("$Q etcdctl db -- snapshot save by-hand.db && kubectl quorate archive verify by-hand.db", 0, "intact").await?;
            shell.says("timeout 5 $Q etcdctl db -- watch /data/a", 124, "").await?;
            assert_eq!(shell.says("ls -A tmp", 0, "").await?, "", "a key was left behind");

            let schedule = json!({
                "etcdCluster": {"name": "db"}, "compression": "zstd",
                "backupPolicy": {"schedule": "0 0 29 2 *", "continuous": true}, "encryption": {"recipients": [key.public]},
            });
            let mut spec = merged(bucket.backup_spec("db", &[]), schedule);
            spec.as_object_mut().context("no spec")?.remove("etcdEndpoints");
            ns.put("EtcdBackup", "rare", spec).await?;
            ns.succeeded("EtcdBackup", "rare").await?;
            let seen = etcd.put("/data/b", "in the second snapshot").await?;
            let taken = shell.json("$Q backup db -o json").await?;
            assert_eq!(taken["revision"], seen);
            let status = eventually("a sound status", async || shell.json("$Q status db -o json").await).await?;
            assert_eq!(status["backups"][0]["path"], taken["backup"]["path"]);
            assert_eq!(status["leader"], etcd.roles().await?.0.name);
            shell.says("$Q status", 0, "available and backed up").await?;
            let complete = "ln -s $(which kubectl-quorate) kubectl_complete-quorate; PATH=$PWD:$PATH kubectl __complete ${Q#* }";
            shell.says(&format!("{complete} backup r"), 0, "rare\n:4").await?;

            let good = etcd.put("/data/c", "in the log").await?;
            let data = etcd.read("/data/").await?;
            shell.says("$Q etcdctl db -- del --prefix /data/", 0, "3").await?;
            let past = "etcdbackup/rare --decryption-secret key";
            let accident = "Most deletes: 3 keys under /data/";
            let summary = format!("$Q archive log {past} --summary");
            let summary = eventually("the log", async || shell.says(&summary, 0, accident).await).await?;
            ensure!(summary.contains(&format!("after revision {good}.")), "{summary}");
            shell.says(&format!("$Q archive download {past} latest.db --latest"), 0, &format!("revision {}", good + 1)).await?;
            shell.says(&format!("$Q archive download {past} good.db --to-revision {good}"), 0, "Wrote").await?;
            assert_eq!(shell.json("etcdutl snapshot status good.db -w json").await?["revision"], good);
            assert_eq!(shell.says("kubectl quorate archive get good.db /data/c", 0, "").await?, "in the log");

            // The diff's commands are run as they are printed.
            let diff = shell.says(&format!("$Q archive diff {past} --from-revision {good}"), 0, "3 deleted").await?;
            let commands: Vec<_> = diff.lines().filter(|line| line.starts_with("  kubectl")).collect();
            let [put_back, undo] = commands[..] else { anyhow::bail!("{diff}") };
            shell.says(put_back, 0, "OK").await?;
            shell.says("$Q etcdctl db -- get /data/a", 0, "in the snapshot").await?;
            shell.answer(undo, "db", 0, "2 keys put back").await?;
            assert_eq!(etcd.read("/data/").await?, data);

            etcd.put("/data/later", "lost in the restore").await?;
            let restore = format!("$Q restore db --to-revision {good}");
            shell.says(&restore, 2, "--decryption-secret").await?;
            shell.says(&format!("{restore} --decryption-secret wrong --yes"), 3, "DecryptionFailed").await?;
            let restore = &format!("{restore} --decryption-secret key");
            shell.says(restore, 2, "pass --yes").await?;
            shell.says(&format!("{restore} --dry-run | kubectl create --dry-run=server -f -"), 0, "created").await?;
            shell.answer(restore, "yes", 1, "would lose 1 key, change 0 and bring back 0").await?;
            eventually("the dry runs to go", async || {
                let left = ns.kubectl(&["get", "etcdrestores", "--output=name"]).await?;
                holds!(left.lines().count() == 1, "there are {left}")
            })
            .await?;
            shell.answer(restore, "db", 0, &format!("serves the data of revision {good}")).await?;
            assert_eq!(etcd.status().await?["healthy"], 3);
            assert_eq!(etcd.read("/data/").await?, data);

            let secret = format!("kubectl -n {} get secret {} -o jsonpath={{.data.credentials}}", ns.name, bucket.secret);
            shell.expect(&format!("mkdir .aws; {secret} | base64 -d >.aws/credentials; cat >key.txt"), &key.private, 0, "").await?;
            let archive = format!("KUBECONFIG=/absent AWS_ENDPOINT_URL={} kubectl-quorate archive", bucket.endpoint);
            let url = format!("s3://{}", taken["backup"]["path"].as_str().context("no path")?);
            shell.says(&format!("{archive} list s3://{}", bucket.name), 0, &url).await?;
            shell.says(&format!("{archive} verify s3://{}/db --latest -i key.txt", bucket.name), 0, "intact").await?;
            shell.says(&format!("{archive} download {url} taken.db -i key.txt"), 0, "Wrote").await?;
            let stock = "etcdutl snapshot restore taken.db --data-dir data >&2 && etcdutl snapshot status taken.db -w json";
            assert_eq!(shell.json(stock).await?["revision"], seen);

            ns.secret(&bucket.secret, &[("credentials", "aws_access_key_id = no\naws_secret_access_key = no")]).await?;
            shell.says("$Q backup rare", 3, "AccessDenied").await?;
            shell.says("$Q status", 3, "AccessDenied").await.map(drop)
        });
    }

    #[test]
    fn the_documented_rights_are_enough_and_a_missing_operator_is_noticed() {
        Journey::using([]).disturbing(Operator::Cluster).run(async |ns| {
            // Its certificates name the members, and not localhost.
            let (shell, etcd) = (Shell::new(ns)?, ns.tls_cluster("db", durable(1)).await?);
            let secret = etcd.settled().await?["TLS"]["operatorSecret"].as_str().context("no Secret")?.to_owned();
            let grant = async |role: &str, rule: &str| {
                let create = format!("kubectl -n {} create", ns.name);
                let line =
                    format!("{create} role {role} {rule} && {create} rolebinding {role} --role {role} --user ann");
                shell.says(&line, 0, "").await
            };
            shell.says("$Q --as ann status", 1, "forbidden").await?;
            grant("read", "--verb get,list --resource etcdclusters,etcdbackups,etcdrestores").await?;
            eventually("the role", async || shell.says("$Q --as ann status db", 3, "OperatorUnknown").await).await?;
            grant("secret", &format!("--verb get --resource secrets --resource-name {secret}")).await?;
            // The members' names resolve here too, so this shows that etcdctl does not go round the tunnel.
            let put = "$Q --as ann etcdctl db -- put k v";
            eventually("the role", async || shell.says(put, 1, "pods/portforward").await).await?;
            grant("forward", "--verb get,create --resource pods/portforward").await?;
            eventually("the role", async || shell.says(put, 0, "OK").await).await?;

            ns.operator(Operator::Cluster).scale(0).await?;
            shell.says("$Q status db", 3, "OperatorDown").await.map(drop)
        });
    }
}
