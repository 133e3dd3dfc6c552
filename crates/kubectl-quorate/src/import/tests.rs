use quorate_core::api::EtcdCluster;
use serde_json::{Value, json};

use super::{
    observe::{Answers, Observed},
    script::{Plan, Way},
    source::Source,
    steps,
};
use crate::{exit::Outcome, testing::object};

fn env(pairs: &[(&str, &str)]) -> Value {
    pairs.iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
}

fn observed(labels: Value, container: Value, volumes: Value) -> Observed {
    let service = |name: &str, address: &str| {
        let spec = json!({"clusterIP": address, "selector": labels, "ports": [{"port": 2380}, {"port": 2379}]});
        object(json!({"metadata": {"name": name}, "spec": spec}))
    };
    let claim = json!({"storageClassName": "fast", "resources": {"requests": {"storage": "8Gi"}}});
    let set = object(json!({
        "metadata": {"name": "old", "namespace": "ns"},
        "spec": {
            "replicas": 3, "serviceName": "old-headless", "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [container], "volumes": volumes}},
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
        },
        "status": {"replicas": 3, "currentRevision": "old-abc"},
    }));
    Observed { set, services: vec![service("old", "10.0.0.1"), service("old-headless", "None")], ..Observed::default() }
}

/// In the shape that Bitnami's chart gives it.
fn charted(more: &[(&str, &str)]) -> Observed {
    let usual = [
        ("ETCD_ON_K8S", "yes"),
        ("ETCD_ROOT_PASSWORD_FILE", "/secrets/etcd-root-password"),
        ("ETCD_AUTH_TOKEN", "jwt,priv-key=/token/jwt-token.pem,sign-method=RS256,ttl=10m"),
        ("ETCD_LISTEN_CLIENT_URLS", "http://0.0.0.0:2379"),
        ("ETCD_ADVERTISE_CLIENT_URLS", "http://$(MY_POD_NAME).old-headless.ns.svc.corp.test:2379"),
        ("ETCD_LISTEN_PEER_URLS", "http://0.0.0.0:2380"),
        ("ETCD_INITIAL_ADVERTISE_PEER_URLS", "http://$(MY_POD_NAME).old-headless.ns.svc.corp.test:2380"),
    ];
    let container = json!({
        "name": "etcd", "image": "docker.io/bitnami/etcd:3.5.21-debian-12-r3", "env": env(&[&usual, more].concat()),
        "resources": {"limits": {"memory": "384Mi"}},
        "volumeMounts": [{"name": "token", "mountPath": "/token/"}, {"name": "secrets", "mountPath": "/secrets"}],
    });
    let volumes = json!([
        {"name": "token", "secret": {"secretName": "old-jwt-token"}},
        {"name": "secrets", "projected": {"sources": [{"secret": {"name": "old"}}]}},
    ]);
    let mut observed = observed(json!({"app.kubernetes.io/name": "etcd"}), container, volumes);
    observed.set.metadata.labels = object(json!({"helm.sh/chart": "etcd-12.0.20"}));
    observed
}

fn scripted(flags: &str) -> Observed {
    let script = format!(
        "# Don't fork.\nexec etcd --name ${{HOSTNAME}} \\\n --listen-client-urls http://0.0.0.0:2379 \\\n \
         --listen-peer-urls=http://0.0.0.0:2380 --initial-advertise-peer-urls http://${{HOSTNAME}}.old-headless:2380 {flags}"
    );
    let variables = env(&[("QUOTA", "8589934592"), ("ROOT_PASSWORD", "planted")]);
    let container = json!({"name": "db", "image": "mirror:5000/coreos/etcd:v3.6.4", "command": ["sh", "-c", script], "env": variables});
    observed(json!({"app": "etcd"}), container, json!([]))
}

fn named(observed: &Observed, name: &str) -> Outcome<Plan> {
    let plan =
        steps::plan(&Source::of(observed)?, Some(name.to_owned()), &["--namespace".to_owned(), "ns".to_owned()])?;
    assert_eq!(json!(object::<EtcdCluster>(plan.cluster.clone()))["spec"]["auth"], plan.cluster["spec"]["auth"]);
    let check = std::process::Command::new("bash").args(["-n", "-c", &plan.render()]).output().unwrap();
    assert!(check.status.success() && check.stderr.is_empty(), "{check:?}");
    Ok(plan)
}

fn plan(observed: &Observed) -> Plan {
    named(observed, "new").unwrap()
}

#[track_caller]
fn says(observed: &Observed, words: &[&str]) {
    let text = plan(observed).render();
    words.iter().for_each(|words| assert!(text.contains(words), "no {words:?} in\n{text}"));
}

#[test]
fn a_charts_settings_and_secrets_are_carried_over() {
    let source = charted(&[("ETCD_AUTO_COMPACTION_MODE", "revision"), ("ETCD_AUTO_COMPACTION_RETENTION", "1000")]);
    let endpoints: Vec<_> = (0..3).map(|n| format!("http://old-{n}.old-headless.ns.svc.corp.test:2379")).collect();
    let claim = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "fast", "resources": {"requests": {"storage": "8Gi"}}});
    let expected = json!({
        "size": 3, "version": "3.5.21",
        "bootstrap": {"join": {"endpoints": endpoints, "authSecret": "new-root"}},
        "auth": {"rootSecret": "new-root", "tokens": "JWT", "tokenKeySecret": "new-token-key", "tokenLifetime": "10m"},
        "etcd": {"quota": "2Gi", "extraArgs": ["--auto-compaction-mode=revision", "--auto-compaction-retention=1000"]},
        "pod": {"persistentVolumeClaimSpec": claim, "resources": {"limits": {"memory": "384Mi"}}},
    });
    assert_eq!(plan(&source).cluster["spec"], expected);
    assert_eq!(plan(&source).hazards.len(), 1);
    says(
        &source,
        &[
            "secret old -o",
            "etcd-root-password",
            "secret old-jwt-token",
            "/spec/ports/1/targetPort",
            "hostname: old-$n",
        ],
    );
}

#[test]
fn a_scripts_flags_are_read_and_its_password_is_not_printed() {
    let plan = plan(&scripted("--quota-backend-bytes=${QUOTA} --auto-compaction-retention 2 --max-txn-ops '1024'"));
    let spec = &plan.cluster["spec"];
    assert_eq!(spec["etcd"], json!({"quota": "8Gi", "autoCompaction": "2h", "extraArgs": ["--max-txn-ops=1024"]}));
    assert_eq!(spec["pod"]["persistentVolumeClaimSpec"]["resources"]["requests"]["storage"], "17Gi");
    assert_eq!(
        [&spec["repository"], &spec["version"], &spec["auth"]["tokens"]],
        ["mirror:5000/coreos/etcd", "3.6.4", "Simple"]
    );
    assert!(!json!(plan).to_string().contains("planted"));
}

#[test]
fn a_configuration_file_is_read() {
    let file = "listen-client-urls: https://0.0.0.0:2379\nlisten-peer-urls: http://0.0.0.0:2380\nquota-backend-bytes: 104857600\n\
                initial-advertise-peer-urls: http://old:2380\nclient-transport-security: {cert-file: /a, trusted-ca-file: /b, key-file: }";
    let mount = json!({"name": "config", "mountPath": "/etc/etcd.yaml", "subPath": "file"});
    let container =
        json!({"name": "etcd", "image": "etcd", "args": ["--config-file", "/etc/etcd.yaml"], "volumeMounts": [mount]});
    let mut source =
        observed(json!({"name": "old"}), container, json!([{"name": "config", "configMap": {"name": "settings"}}]));
    says(&source, &["does not show etcd's settings", "version of etcd could not", "with --auth"]);
    source.config_maps.push(object(json!({"metadata": {"name": "settings"}, "data": {"file": file}})));
    let spec = &plan(&source).cluster["spec"];
    assert_eq!(spec["etcd"]["quota"], "100Mi");
    assert_eq!(
        spec["TLS"],
        json!({"static": {"member": {"serverSecret": "new-server-tls"}, "operatorSecret": "new-operator-tls"}})
    );
    says(&source, &["DNS:*.new.ns.svc,", "DNS:old.ns.svc,", "DNS:*.old-headless.ns.svc.cluster.local"]);
}

#[test]
fn what_etcd_answers_beats_the_template() {
    let observed = charted(&[]);
    let mut source = Source::of(&observed).unwrap();
    source.take_answers(Answers { version: Some("3.6.1".into()), has_auth: Some(false) });
    let cluster = steps::plan(&source, None, &[]).unwrap().cluster;
    assert_eq!([&cluster["metadata"]["name"], &cluster["spec"]["version"]], ["old-quorate", "3.6.1"]);
    assert!(!cluster.to_string().contains("auth"), "{cluster}");
}

#[test]
fn each_setting_that_fights_the_move_is_named_with_its_remedy() {
    let mut source = charted(&[
        ("ETCD_DISASTER_RECOVERY", "yes"),
        ("ETCD_START_FROM_SNAPSHOT", "yes"),
        ("ETCD_AUTH_TOKEN", "jwt,sign-method=ES256"),
    ]);
    source.set.metadata.annotations = object(json!({
        "argocd.argoproj.io/tracking-id": "shop\nreboot:apps/StatefulSet:ns/old",
        "helm.toolkit.fluxcd.io/name": "shop", "helm.toolkit.fluxcd.io/namespace": "flux", "meta.helm.sh/release-name": "shop",
    }));
    let spec = source.set.spec.as_mut().unwrap();
    spec.persistent_volume_claim_retention_policy = object(json!({"whenScaled": "Delete"}));
    spec.template.spec.as_mut().unwrap().containers[0].lifecycle = object(json!({"preStop": {}}));
    source
        .policies
        .push(object(json!({"metadata": {"name": "closed"}, "spec": {"podSelector": {}, "policyTypes": ["Ingress"]}})));
    says(
        &source,
        &[
            "disasterRecovery.enabled=false",
            "startFromSnapshot.enabled=false",
            "preUpgradeJob.enabled=false",
            "removeMemberOnContainerTermination=false",
            "argocd app set 'shop reboot' --sync",
            "flux suspend helmrelease shop",
            "Helm release shop",
            r#""whenScaled":"Retain""#,
            "NetworkPolicy closed",
            "RS256",
        ],
    );
    says(&scripted("--force-new-cluster"), &["remove that flag"]);
    says(&scripted("--initial-advertise-peer-urls=http://${POD_IP}:2380"), &["its pods' names"]);

    let flags = ["--context".to_owned(), "prod".to_owned()];
    let text = steps::plan(&Source::of(&source).unwrap(), None, &flags).unwrap().render();
    assert!(
        text.split_once("resource-policy=keep").unwrap().1.contains("helm --kube-context prod upgrade shop"),
        "{text}"
    );
}

#[test]
fn a_plain_port_on_loopback_does_not_hide_the_one_with_tls() {
    let urls = ("ETCD_LISTEN_CLIENT_URLS", "http://127.0.0.1:2381,https://0.0.0.0:2379");
    let source = charted(&[urls, ("ETCD_CERT_FILE", "/token/a")]);
    says(&source, &["https://old-0.old-headless.ns.svc.corp.test:2379", "allowFrom first"]);
}

#[test]
fn selectors_that_would_match_our_pods_are_narrowed() {
    let mut source = scripted("");
    let selector = json!({"matchLabels": {"app": "etcd"}});
    source.budgets.push(object(json!({"metadata": {"name": "old"}, "spec": {"selector": selector}})));
    let apart =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"labelSelector": selector, "topologyKey": "zone"}]});
    source.set.spec.as_mut().unwrap().template.spec.as_mut().unwrap().affinity =
        object(json!({"podAntiAffinity": apart}));
    says(
        &source,
        &["Service old would", "Service old-headless would", r#"hash":"old-abc""#, "Budget old would", "anti-affinity"],
    );
}

#[test]
fn a_name_that_is_taken_or_invalid_is_refused() {
    let mut source = charted(&[]);
    source.services.push(object(json!({"metadata": {"name": "other-client"}})));
    source.clusters.push(crate::testing::cluster(json!({})));
    for (name, cause) in [
        ("old", "with Service old:"),
        ("other", "Service other-client"),
        ("db", "with EtcdCluster db"),
        ("A b", "--name"),
    ] {
        let refusal = named(&source, name).err().unwrap().message;
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn where_a_join_cannot_work_the_other_way_is_printed() {
    let https = ("ETCD_LISTEN_CLIENT_URLS", "https://0.0.0.0:2379");
    let mut ancient = charted(&[]);
    ancient.set.spec.as_mut().unwrap().template.spec.as_mut().unwrap().containers[0].image =
        Some("etcd:v3.3.27".into());
    for (source, words) in [
        (charted(&[("ETCD_LISTEN_PEER_URLS", "")]), ["only on loopback", "continuous: true"]),
        (
            charted(&[("ETCD_INITIAL_ADVERTISE_PEER_URLS", "http://localhost:2380")]),
            ["no peer address", "restore new --from new-source"],
        ),
        (
            charted(&[("ETCD_LISTEN_PEER_URLS", "https://0.0.0.0:2380"), ("ETCD_PEER_AUTO_TLS", "true")]),
            ["no CA", "authSecret: new-root"],
        ),
        (
            charted(&[https, ("ETCD_CERT_FILE", "/token/a")]),
            ["clientCertificates: Optional", "clientTLSSecret: new-source-tls"],
        ),
        (charted(&[https, ("ETCD_AUTO_TLS", "true")]), ["self-signed", "snapshot save"]),
        (ancient, ["runs etcd 3.3.27", "3.4.45"]),
    ] {
        let plan = plan(&source);
        assert_eq!((plan.way, &plan.cluster["spec"]["bootstrap"]), (Way::Restore, &json!({"restore": true})));
        says(&source, &words);
    }
}
