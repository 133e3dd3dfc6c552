//! `kubectl quorate recover`, and the kit that it reads.

mod site;
mod slow;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use quorate_e2e::{AgeKey, Application, Etcd, Journey, Library, Namespace, Operator, durable, eventually, merged};
use serde_json::{Value, json};

use self::site::Site;
use crate::{
    backup::{BACKUP, reports},
    restore::page::Page,
};

/// The page's cluster, with a declared user and with passwords that only its operator knows.
async fn example(ns: &Namespace, size: usize, more: Value) -> Result<Etcd> {
    let user = json!({"name": "app", "permissions": [{"prefix": "/app/", "access": "ReadWrite"}]});
    let (etcd, secure) = (ns.auto_tls_etcd("example"), json!({"TLS": {"auto": {}}, "auth": {"users": [user]}}));
    etcd.apply(json!({}), merged(merged(durable(size), secure), more)).await?;
    etcd.until("authentication", |status| status["authSecret"].is_string()).await?;
    etcd.says("Ready", "Settled", "").await?;
    Ok(etcd)
}

/// Prepares as the page says, has `disaster` happen after the namespace is lost, and recovers as the page says.
async fn lose_and_recover(
    site: &Site<'_>,
    size: usize,
    policy: Value,
    disaster: impl AsyncFnOnce() -> Result<()>,
) -> Result<String> {
    let ns = site.ns;
    let etcd = example(ns, size, json!({})).await?;
    let secret = eventually("the user's Secret", async || ns.secret_data("example-user-app").await).await?;
    let mut client = Application::start(Library::Python, &secret)?;
    client.put("/app/0", "snapshot").await?;
    // The page's own schedule would take another snapshot at the full hour.
    site.page.apply_with("hourly", json!({"backupPolicy": merged(json!({"schedule": "0 0 29 2 *"}), policy)})).await?;
    ns.succeeded(BACKUP, "hourly").await?;

    // The kit follows the spec and the Secrets with no new snapshot.
    let before = site.reports("hourly", "Recoverable", "SecretsNotInKit").await?;
    site.says(&site.command("kubectl patch etcdcluster")?, 0, "patched").await?;
    let after = site.reports("hourly", "Recoverable", "KitStored").await?;
    assert_eq!(before["lastBackup"], after["lastBackup"]);
    assert_eq!(quorate_e2e::condition(&after, "Degraded")["status"], "False", "{after:#}");

    for number in 1..=20 {
        client.put(&format!("/app/{number}"), "log").await?;
    }
    site.wait_for_log("/app/20", "log").await?;
    let spec = ns.get("EtcdCluster", "example").await?["spec"].take();
    site.lose_namespace().await?;
    disaster().await?;

    let recover = site.command("kubectl quorate recover")?;
    let shown = site.shell.answer(&site.with_store(&recover), "example", 0, "EtcdBackup hourly backs it up").await?;
    site.label_namespace().await?;
    for (key, value) in client.written.clone() {
        assert_eq!(client.get(&key).await?, Some(value), "{key}");
    }
    client.put("/app/after", "recovery").await?;
    assert_eq!(client.invalid_tokens(), 0, "{:?}", client.errors);
    assert_eq!(ns.secret_data("example-user-app").await?, secret);
    site.wait_for_log("/app/after", "recovery").await?;
    site.reports("hourly", "Recoverable", "KitStored").await?;
    assert_eq!(etcd.status().await?["healthy"], size);
    assert_eq!(ns.get("EtcdCluster", "example").await?["spec"], merged(spec, json!({"bootstrap": {"restore": true}})));
    let secrets = ns.kubectl(&["get", "secrets", "--output=name"]).await?;
    ensure!(!secrets.contains("-recover-"), "the private key was left behind: {secrets}");

    // A second run replaces nothing.
    site.says(&format!("{recover} --yes"), 0, "nothing is restored").await?;
    assert_eq!(client.get("/app/after").await?.as_deref(), Some("recovery"));
    Ok(shown)
}

#[test]
fn a_client_goes_on_after_its_namespace_and_the_operators_are_lost() {
    Operator::ALL.into_iter().fold(Journey::using([]), Journey::disturbing).run(async |ns| {
        let site = Site::open(ns, Page::open(ns).await?).await?;
        let reinstall = async |operator| {
            let install = ns.operator(operator);
            install.uninstall().await?;
            install.deploy(&[]).await
        };
        lose_and_recover(&site, 1, json!({}), async || try_join_all(Operator::ALL.map(reinstall)).await.map(drop))
            .await
            .map(drop)
    });
}

#[test]
fn the_author_of_a_backup_gets_neither_the_cas_key_nor_roots_password() {
    Journey::using([Operator::Cluster, Operator::Backup]).run(async |ns| {
        let (site, own) = (Site::open(ns, Page::open(ns).await?).await?, AgeKey::new().await?);
        let etcd = example(ns, 1, json!({"recovery": {"recipients": [site.page.recipient]}})).await?;
        let status = etcd.until("encrypted Secrets", |status| status["recovery"].is_object()).await?;
        let (kubectl, bucket) = (format!("kubectl -n {}", ns.name), &site.page.bucket);
        let role = format!("{kubectl} create role author --verb create --resource etcdbackups");
        site.says(&format!("{role} && {kubectl} create rolebinding author --role author --user ann"), 0, "").await?;
        let create = async |name: &str, spec: Value| {
            let version = "etcd.database.coreos.com/v1beta2";
            let backup =
                json!({"apiVersion": version, "kind": BACKUP, "metadata": {"name": name}, "spec": spec}).to_string();
            let line = format!("{kubectl} --as ann create -f -");
            eventually("the role", async || site.shell.expect(&line, &backup, 0, "created").await).await
        };

        // With her own key she reads the specs, and the Secrets stay closed.
        let mut spec = site.page.object("hourly")?["spec"].take();
        (spec["encryption"]["recipients"], spec["backupPolicy"]) = (json!([own.public]), json!({}));
        create("hers", spec).await?;
        let kit = site.reports("hers", "Recoverable", "KitStored").await?["kit"].take();
        std::fs::write(site.shell.folder.path().join("own.txt"), &own.private)?;
        std::fs::write(site.shell.folder.path().join("kit"), bucket.read("example.kit").await?)?;
        let mut opened = site.shell.json("age -d -i own.txt kit | zstd -d").await?;
        assert_eq!(
            (&opened["cluster"]["metadata"]["name"], &kit["secrets"]),
            (&json!("example"), &status["recovery"]["id"])
        );
        let sealed = opened["secrets"].take();
        site.shell
            .expect("base64 -d | age -d -i own.txt", sealed.as_str().unwrap_or_default(), 1, "no identity matched")
            .await?;
        let password = site
            .says(&format!("{kubectl} get secret example-user-root -o jsonpath={{.data.password}} | base64 -d"), 0, "")
            .await?;
        assert!(!opened.to_string().contains(&password) && !opened.to_string().contains("PRIVATE KEY"));
        let dry_run = format!("kubectl quorate recover s3://{}/example --dry-run -i own.txt", bucket.name);
        site.says(&dry_run, 1, "recovery.recipients").await?;
        let manifests = site.says(&format!("{dry_run} -i key.txt"), 0, "example-user-root").await?;
        assert!(!manifests.contains(&password) && !manifests.contains("kind: Secret"), "{manifests}");
        site.shell.expect(&format!("{kubectl} apply --dry-run=server -f -"), &manifests, 0, "example-recover").await?;

        // Nor does the operator log in with the cluster's passwords anywhere else.
        let listener = tokio::net::TcpListener::bind((ns.testbed.hub, 0)).await?;
        let elsewhere = bucket.backup_spec("elsewhere", &[ns.testbed.url(listener.local_addr()?.port())]);
        for (name, secret) in [("root", &json!("example-user-root")), ("operator", &status["authSecret"])] {
            create(name, merged(elsewhere.clone(), json!({"authSecret": secret}))).await?;
            reports(ns, BACKUP, name, "PasswordWithheld", "spec.authSecret").await?;
        }
        ensure!(listener.into_std()?.accept().is_err(), "the operator connected to her server");
        Ok(())
    });
}
