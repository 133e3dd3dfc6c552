//! The steps of a move: by joining the source or, where that cannot work, by a backup and a restore.

use kube::ResourceExt;
use quorate_core::api::CLIENT_PORT;
use serde_json::{Value, json};

use super::{
    cluster, hazards,
    script::{Kubectl, Plan, Step, Way},
    source::{Password, Source, Tls},
};
use crate::{
    exit::Outcome,
    output::{command, count, or_dash},
};

const WAIT: &str = "20m";

struct Move<'a> {
    source: &'a Source<'a>,
    name: String,
    kubectl: Kubectl<'a>,
}

pub fn plan(source: &Source, name: Option<String>, flags: &[String]) -> Outcome<Plan> {
    let this = Move { source, name: cluster::name(source, name)?, kubectl: Kubectl(flags) };
    let cluster = cluster::manifest(source, &this.name);
    let (members, version) = (count(source.replicas, "member"), or_dash(source.version.as_ref()));
    let mut summary =
        vec![format!("StatefulSet {} has {members} of etcd {version}. Nothing has been changed.", source.name)];
    let (way, steps) = match source.obstacle() {
        None => {
            summary.push("Our members can join it while its clients go on.".to_owned());
            (Way::Join, this.by_joining(&cluster)?)
        }
        Some(why) => {
            summary.push(format!("Our members cannot join it: {why}."));
            summary.push("So this way takes a backup and a restore, during which its writers must stop.".to_owned());
            (Way::Restore, this.by_restoring(&cluster)?)
        }
    };
    summary.push("See to each ! first. Then run the steps in bash, one at a time.".to_owned());
    Ok(Plan { summary, way, hazards: hazards::find(source, &this.name, &this.kubectl), cluster, steps })
}

impl Move<'_> {
    fn by_joining(&self, cluster: &Value) -> Outcome<Vec<Step>> {
        let Self { source, name, kubectl } = self;
        let mut secrets = self.secrets();
        self.issue_certificates(&mut secrets);
        let join = Step::new([
            "Join. Our members enter as learners, and the source's are not touched.".to_owned(),
            format!(
                "If it waits, `kubectl get etcdcluster {name} -o wide` says why. To go back, delete the EtcdCluster."
            ),
        ])
        .running([kubectl.apply(cluster)?, self.wait(r#"{.status.conditions[?(@.type=="Ready")].reason}=Joined"#)]);

        let message = kubectl.run(&[
            "get",
            "etcdcluster",
            name,
            "-o",
            r#"jsonpath={.status.conditions[?(@.type=="Ready")].message}"#,
        ]);
        let replicas = kubectl.run(&["get", "statefulset", &source.name, "-o", "jsonpath={.spec.replicas}"]);
        let mut each = vec![
            format!(r#"[ "$({replicas})" -gt $n ] || continue"#),
            "said= limit=$((SECONDS + 600))".to_owned(),
            "until [[ $said = *--replicas=$n* ]]; do".to_owned(),
            r#"  ((SECONDS < limit)) || { echo "Gave up. See to that, and run this step again." >&2; break 2; }"#
                .to_owned(),
            format!("  sleep 2; now=$({message})"),
            r#"  [ "$now" = "$said" ] || echo "$now"; said=$now"#.to_owned(),
            "done".to_owned(),
        ];
        each.extend(self.keep_pod_name());
        each.push(format!("{} $n", kubectl.run(&["scale", "statefulset", &source.name, "--replicas"])));
        let take_over = Step::new([
            "Take over, which cannot be undone. The Services lead to our members, and the source's stop one at a time.",
        ])
        .running(self.point_services())
        .running([
            kubectl.patch("etcdcluster", name, &json!({"spec": {"bootstrap": {"join": {"takeOver": true}}}})),
            self.for_each_pod(&each),
            self.wait("{.status.join.phase}=Done"),
        ]);
        Ok([secrets, join, self.explain_pod_names(take_over)].into_iter().chain(self.tidy()).collect())
    }

    fn by_restoring(&self, cluster: &Value) -> Outcome<Vec<Step>> {
        let Self { source, name, kubectl } = self;
        let (mut secrets, backup) = (self.secrets(), format!("{name}-source"));
        let mut prepare =
            Step::new(["Create the cluster, which waits for its data."]).running([kubectl.apply(cluster)?]);
        let mut cut_over =
            Step::new(["Stop all that writes to the source. Then move the data. Leases end, as in any restore."]);
        if source.clients == Tls::SelfSigned {
            cut_over.text.extend([
                format!("No backup can check its certificate, so forward port {} of {} to your machine,", source.client_port, source.pod(0)),
                "take `etcdctl --insecure-skip-tls-verify snapshot save`, and restore that: see docs/disaster-recovery.md.".to_owned(),
            ]);
        } else {
            self.copy_certificate(&mut secrets);
            let spec = json!({
                "etcdEndpoints": source.endpoints(),
                "authSecret": cluster["spec"]["auth"]["rootSecret"],
                "clientTLSSecret": source.secures_clients().then(|| format!("{name}-source-tls")),
                "storageType": "S3",
                "s3": {"path": format!("BUCKET/{}/{backup}", source.namespace), "awsSecret": "STORE_SECRET"},
                "backupPolicy": {"schedule": "@hourly", "maxBackups": 24, "continuous": true},
            });
            prepare.text.push(
                "Back up the source continuously. Put in your BUCKET and STORE_SECRET: see docs/stores.md.".to_owned(),
            );
            prepare.commands.push(kubectl.apply(&cluster::object("EtcdBackup", &backup, source, spec))?);
            cut_over.commands.extend([
                kubectl.plugin(&["backup", &backup]),
                kubectl.plugin(&["restore", name, "--from", &backup, "--yes"]),
                kubectl.run(&["delete", "etcdbackup", &backup]),
            ]);
        }
        let mut switch = Step::new(["Stop the source, lead its Services to our members, and start the writers again."])
            .running([kubectl.run(&["scale", "statefulset", &source.name, "--replicas", "0"])])
            .running(self.point_services())
            .running(self.keep_pod_name().map(|slice| self.for_each_pod(&[slice])));
        if source.secures_clients() {
            switch
                .text
                .push(format!("Our members have another CA. Give clients the files of the Secret {name}-client-tls."));
        }
        if source.clients != Tls::Mutual {
            switch.text.push("List any clients of other namespaces in the EtcdCluster's allowFrom first.".to_owned());
        }
        Ok([secrets, prepare, cut_over, self.explain_pod_names(switch)].into_iter().chain(self.tidy()).collect())
    }

    /// They are copied, since the source's own go when it is uninstalled.
    fn secrets(&self) -> Step {
        let Self { source, name, kubectl } = self;
        let mut step = Step::new(["Make the Secrets that the cluster needs, if any."]);
        if source.has_auth != Some(true) {
            return step;
        }
        let file = match source.password() {
            Password::InSecret(key) => kubectl.value_of(&key),
            Password::InTemplate(variable) => {
                let container = format!(".spec.template.spec.containers[?(@.name==\"{}\")]", source.container.name);
                let path = format!("jsonpath={{{container}.env[?(@.name==\"{variable}\")].value}}");
                format!("<({})", kubectl.run(&["get", "statefulset", &source.name, "-o", &path]))
            }
            Password::Unknown => {
                step.text.push("First put the password of etcd's user root in the file root-password.".to_owned());
                "root-password".to_owned()
            }
        };
        step.commands.push(kubectl.create_secret(&format!("{name}-root"), &[("password", file)]));
        let key = source.token_key().map(|key| [("jwt-token.pem", kubectl.value_of(&key))]);
        step.running(key.map(|files| kubectl.create_secret(&format!("{name}-token-key"), &files)))
    }

    /// The source's certificates do not hold our members' names.
    fn issue_certificates(&self, step: &mut Step) {
        let Self { source, name, kubectl } = self;
        let members = &cluster::names_of(source, &format!("*.{name}"))[2..];
        let servers =
            [members, &cluster::names_of(source, &format!("{name}-client")), &cluster::old_names(source)].concat();
        let peer_name = source.settings.get("peer-cert-allowed-cn").unwrap_or(name);
        let wanted = [
            ("peer", "peer-ca", source.peers, peer_name, members),
            ("server", "ca", source.clients, name, &servers),
            ("operator", "ca", source.clients, "quorate", &[]),
        ];
        for (role, ca, _, common_name, hosts) in wanted.into_iter().filter(|(_, _, tls, ..)| *tls == Tls::Mutual) {
            let hosts: Vec<_> = hosts.iter().map(|host| format!("DNS:{host}")).collect();
            let mut lines = vec![
                format!(
                    "openssl req -x509 -newkey rsa:2048 -noenc -days 365 -CA {ca}.crt -CAkey {ca}.key -keyout {role}.key -out {role}.crt"
                ),
                command(["-subj", &format!("/CN={common_name}")])
                    + " -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth",
            ];
            lines.extend(
                (!hosts.is_empty()).then(|| command(["-addext", &format!("subjectAltName={}", hosts.join(","))])),
            );
            let files = [
                ("tls.crt", format!("{role}.crt")),
                ("tls.key", format!("{role}.key")),
                ("ca.crt", format!("{ca}.crt")),
            ];
            step.commands.extend([lines.join(" \\\n  "), kubectl.create_secret(&format!("{name}-{role}-tls"), &files)]);
            if role != "operator" {
                let whose = if role == "peer" { "peers" } else { "clients" };
                step.text
                    .push(format!("Have the CA that the source's {whose} trust in {ca}.crt, and its key in {ca}.key."));
            }
        }
    }

    fn copy_certificate(&self, step: &mut Step) {
        let Self { source, name, kubectl } = self;
        if !source.secures_clients() {
            return;
        }
        let files =
            [("tls.crt", "cert-file"), ("tls.key", "key-file"), ("ca.crt", "trusted-ca-file")].map(|(key, flag)| {
                let mounted = source.settings.get(flag).and_then(|path| source.settings.secret_at(path));
                step.text.extend(
                    mounted
                        .is_none()
                        .then(|| format!("First put the {key} of a client of the source in a file of that name.")),
                );
                (key, mounted.map_or_else(|| key.to_owned(), |mounted| kubectl.value_of(&mounted)))
            });
        step.commands.push(kubectl.create_secret(&format!("{name}-source-tls"), &files));
    }

    fn wait(&self, path_and_value: &str) -> String {
        let condition = format!("jsonpath={path_and_value}");
        self.kubectl.run(&["wait", "etcdcluster", &self.name, "--for", &condition, "--timeout", WAIT])
    }

    /// From the last pod to the first, with its index in `$n`.
    fn for_each_pod(&self, commands: &[String]) -> String {
        let indexes: Vec<_> = (0..self.source.replicas).rev().map(|index| index.to_string()).collect();
        let body: String = commands.iter().map(|command| format!("  {command}\n")).collect();
        format!("for n in {}; do\n{body}done", indexes.join(" "))
    }

    fn point_services(&self) -> Vec<String> {
        let set = |path: &str, value: Value| json!({"op": "add", "path": format!("/spec/{path}"), "value": value});
        let point = |(service, index, _): (&k8s_openapi::api::core::v1::Service, usize, _)| {
            let mut patch = vec![
                set("selector", json!(hazards::our_labels(&self.name))),
                set(&format!("ports/{index}/targetPort"), CLIENT_PORT.into()),
            ];
            let takes_unready =
                service.spec.as_ref().is_some_and(|spec| spec.publish_not_ready_addresses == Some(true));
            patch.extend(takes_unready.then(|| set("publishNotReadyAddresses", false.into())));
            self.kubectl.patch("service", &service.name_any(), &patch.into())
        };
        self.source.client_services().into_iter().map(point).collect()
    }

    /// Makes the DNS name of pod `$n` lead to our client Service, whose address outlives every member.
    fn keep_pod_name(&self) -> Option<String> {
        let Self { source, name, kubectl } = self;
        let service = source.governing_service().filter(|_| source.client_port == CLIENT_PORT)?.name_any();
        let pod = match source.first_ordinal() {
            0 => format!("{}-$n", source.name),
            first => format!("{}-$((n + {first}))", source.name),
        };
        let ours = |field: &str| {
            kubectl.run(&["get", "service", &format!("{name}-client"), "-o", &format!("jsonpath={{.spec.{field}}}")])
        };
        Some(format!(
            "{} <<EOF
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {{name: {pod}, labels: {{kubernetes.io/service-name: {service}}}}}
addressType: $({})
endpoints: [{{hostname: {pod}, addresses: [\"$({})\"]}}]
ports: [{{name: client, port: {CLIENT_PORT}}}]
EOF",
            kubectl.run(&["apply", "-f", "-"]),
            ours("ipFamilies[0]"),
            ours("clusterIP"),
        ))
    }

    fn explain_pod_names(&self, mut step: Step) -> Step {
        let Self { source, name, .. } = self;
        step.text.extend(source.governing_service().map(|service| {
            let pod = format!("{}.{}", source.pod(0), service.name_any());
            if source.client_port == CLIENT_PORT {
                format!("The EndpointSlices keep names such as {pod} working, for clients that dial pods.")
            } else {
                format!("First move any client that dials {pod} to {name}-client:{CLIENT_PORT}: a DNS name cannot change the port.")
            }
        }));
        step
    }

    fn tidy(&self) -> Vec<Step> {
        let Self { source, name, kubectl } = self;
        let services =
            source.client_services().into_iter().map(|(service, ..)| service).chain(source.governing_service());
        let services: Vec<_> = services.map(|service| format!("service/{}", service.name_any())).collect();
        let step = Step::new([
            format!("Give {name} a continuous EtcdBackup: see docs/backup.md."),
            "Look over its allowFrom, which limits who may connect, and etcd.autoCompaction, where 0s keeps all history."
                .to_owned(),
            format!(
                "Delete the StatefulSet and, once you trust the move, its claims. Keep {}.",
                services.join(" and ")
            ),
        ]);
        let Some(release) = source.observed.set.annotations().get("meta.helm.sh/release-name") else {
            return vec![step];
        };
        let words = ["annotate"].into_iter().chain(services.iter().map(String::as_str));
        let keep = kubectl.run(&words.chain(["helm.sh/resource-policy=keep"]).collect::<Vec<_>>());
        let leave_helm = Step::new([
            "Now `helm upgrade` keeps those Services, so you can turn etcd off in a parent chart.".to_owned(),
            "`helm uninstall` would still delete them. Only if the release holds nothing but etcd, empty it first:"
                .to_owned(),
            "  mkdir empty && echo '{apiVersion: v2, name: empty, version: 1.0.0}' >empty/Chart.yaml".to_owned(),
            format!("  {}", kubectl.helm(&["upgrade", release, "./empty"])),
        ]);
        vec![step.running([keep]), leave_helm]
    }
}
