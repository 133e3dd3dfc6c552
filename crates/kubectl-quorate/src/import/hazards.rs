//! What would fight the move, and how to turn each off.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use serde_json::json;

use super::{
    script::{Kubectl, Step},
    source::{Labels, Source, selects},
};
use crate::output::command;

/// The first version of Bitnami's chart that has the pre-upgrade job.
const CHART_WITH_JOB: u32 = 11;

/// What Services and budgets that were made for the source may find on our pods.
pub fn our_labels(name: &str) -> Labels {
    [("app", "etcd"), ("etcd_cluster", name)].map(|(key, value)| (key.to_owned(), value.to_owned())).into()
}

pub fn find(source: &Source, name: &str, kubectl: &Kubectl) -> Vec<Step> {
    let mut found: Vec<_> = unknowns(source).into_iter().chain(managers(source)).collect();
    found.extend(selectors(source, name, kubectl));
    let retention = source.spec.persistent_volume_claim_retention_policy.as_ref();
    if retention.is_some_and(|policy| policy.when_scaled.as_deref() == Some("Delete")) {
        let patch = json!({"spec": {"persistentVolumeClaimRetentionPolicy": {"whenScaled": "Retain"}}});
        let step = Step::new(["Scaling the StatefulSet down would delete its volumes. Keep them:"]);
        found.push(step.running([kubectl.patch("statefulset", &source.name, &patch)]));
    }
    if source.obstacle().is_none() {
        found.extend(start_up(source).into_iter().chain(policies(source, name)));
    }
    found
}

fn unknowns(source: &Source) -> Vec<Step> {
    let has_other_key = source.has_auth == Some(true) && source.jwt().is_some() && source.token_key().is_none();
    steps([
        (
            !source.shows_its_settings(),
            [
                "Its pod template does not show etcd's settings, so this plan assumes the defaults and no TLS.",
                "Compare the manifest below with the first lines of a member's log.",
            ],
        ),
        (
            source.version.is_none(),
            [
                "Its version of etcd could not be found out.",
                "Put what `etcd --version` prints in its pod into spec.version below.",
            ],
        ),
        (
            source.has_auth.is_none(),
            [
                "etcd could not be asked whether authentication is on, and this plan assumes that it is off.",
                "If it is on, run this command again with --auth.",
            ],
        ),
        (
            has_other_key,
            [
                "Its tokens are not signed with an RS256 key from a Secret, so our members would refuse them, and it theirs.",
                "Change its --auth-token to such a key first, or clients must log in again whenever they change member.",
            ],
        ),
    ])
}

fn managers(source: &Source) -> Vec<Step> {
    let set = &source.observed.set;
    let mark = |key: &str| set.labels().get(key).or(set.annotations().get(key));
    let mut found = Vec::new();
    let until_the_end = |words: &[&str]| format!("Until the end: {}", command(words));
    let mut add = |who: String, remedy: String| {
        found.push(Step::new([
            format!("{who} would scale the StatefulSet back up, and undo changes to its Services."),
            remedy,
        ]));
    };
    if let Some(application) = mark("argocd.argoproj.io/tracking-id").or(mark("argocd.argoproj.io/instance")) {
        let application = application.split(':').next().unwrap_or_default();
        add("Argo CD".into(), until_the_end(&["argocd", "app", "set", application, "--sync-policy", "none"]));
    }
    for (group, kind) in [("helm", "helmrelease"), ("kustomize", "kustomization")] {
        let [name, namespace] = ["name", "namespace"].map(|field| mark(&format!("{group}.toolkit.fluxcd.io/{field}")));
        if let Some((name, namespace)) = name.zip(namespace) {
            add("Flux".into(), until_the_end(&["flux", "suspend", kind, name, "--namespace", namespace]));
        }
    }
    if let Some(owner) = set.owner_references().first() {
        add(format!("The operator of {} {}", owner.kind, owner.name), "Pause or stop that operator.".into());
    }
    if let Some(release) = mark("meta.helm.sh/release-name") {
        add(format!("An upgrade or rollback of the Helm release {release}"), "Run neither until the last step.".into());
    }
    found
}

fn start_up(source: &Source) -> Vec<Step> {
    let chart = source.observed.set.labels().get("helm.sh/chart");
    let major = chart.and_then(|chart| chart.strip_prefix("etcd-")?.split('.').next()?.parse::<u32>().ok());
    let is_bitnami = source.settings.get("on-k8s").is_some();
    let has_hook = source.container.lifecycle.as_ref().is_some_and(|hooks| hooks.pre_stop.is_some());
    let service = format!(".{}", source.spec.service_name.as_deref().unwrap_or_default());
    let peer_urls = source.settings.get("initial-advertise-peer-urls");
    steps([
        (
            peer_urls.is_some_and(|urls| !urls.contains(&service)),
            [
                "Its peer URLs do not seem to be its pods' names, so the operator may not see the StatefulSet behind them.",
                "If step 3 then names no command, stop its loop, and scale down by one each time that status asks.",
            ],
        ),
        (
            source.settings.is_on("disaster-recovery"),
            [
                "A member that finds too few of its StatefulSet's others restores a snapshot, which would fork the cluster.",
                "Before you start, upgrade its chart with disasterRecovery.enabled=false.",
            ],
        ),
        (
            source.settings.is_on("start-from-snapshot"),
            [
                "A member with an empty volume restores a snapshot, which would fork the cluster.",
                "Before you start, upgrade its chart with startFromSnapshot.enabled=false.",
            ],
        ),
        (
            source.settings.is_on("force-new-cluster"),
            [
                "With --force-new-cluster, a member that restarts drops all others and forks the cluster.",
                "Before you start, remove that flag.",
            ],
        ),
        (
            is_bitnami && major.is_some_and(|major| major >= CHART_WITH_JOB),
            [
                "The chart's pre-upgrade job removes every member that it does not know, which means ours, even after the move.",
                "Put preUpgradeJob.enabled=false in its values for any upgrade from now on, or pass --no-hooks.",
            ],
        ),
        (
            has_hook,
            [
                "Its preStop hook may remove the member, which then comes back as a voter with no data.",
                if is_bitnami {
                    "Before you start, upgrade its chart with removeMemberOnContainerTermination=false."
                } else {
                    "If it does, remove the hook before you start."
                },
            ],
        ),
    ])
}

fn selectors(source: &Source, name: &str, kubectl: &Kubectl) -> Vec<Step> {
    let (ours, observed) = (our_labels(name), source.observed);
    let is_foreign = |labels: &Labels| labels.get("etcd_cluster").is_none_or(|cluster| cluster != name);
    // A Service cannot select by a label's absence. Each pod of a StatefulSet has the label of its revision.
    let revision = observed.set.status.as_ref().and_then(|status| status.current_revision.clone());
    let own_label =
        source.labels.iter().find(|(key, _)| !ours.contains_key(*key)).map(|(key, value)| json!({key: value}));
    let narrower = own_label.unwrap_or_else(|| json!({"controller-revision-hash": revision}));

    let services =
        observed.services.iter().filter(|service| selects(service, &ours) && selects(service, &source.labels));
    let mut found: Vec<_> = services
        .map(|service| {
            let name = service.name_any();
            Step::new([
                format!(
                    "Service {name} would also select our pods, and send clients to members that do not serve yet."
                ),
                "Narrow it, and then leave the pod template as it is:".to_owned(),
            ])
            .running([kubectl.patch("service", &name, &json!({"spec": {"selector": narrower}}))])
        })
        .collect();
    for budget in observed.budgets.iter().filter(|budget| is_foreign(budget.labels())) {
        let Some(selector) = budget.spec.as_ref().and_then(|spec| spec.selector.as_ref()) else { continue };
        if matches(selector, &ours) {
            let (name, mut terms) = (budget.name_any(), json!(selector.match_expressions.clone().unwrap_or_default()));
            terms
                .as_array_mut()
                .into_iter()
                .for_each(|terms| terms.push(json!({"key": "etcd_cluster", "operator": "DoesNotExist"})));
            let patch = json!({"spec": {"selector": {"matchExpressions": terms}}});
            let text = format!(
                "PodDisruptionBudget {name} would also select our pods, and a pod with two can never be evicted:"
            );
            found.push(Step::new([text]).running([kubectl.patch("poddisruptionbudget", &name, &patch)]));
        }
    }
    let apart = source.template.affinity.as_ref().and_then(|affinity| affinity.pod_anti_affinity.as_ref());
    let terms = apart.and_then(|apart| apart.required_during_scheduling_ignored_during_execution.as_ref());
    if terms
        .into_iter()
        .flatten()
        .filter_map(|term| term.label_selector.as_ref())
        .any(|selector| matches(selector, &ours))
    {
        found.push(Step::new([
            "Its required anti-affinity also keeps our pods, which have the label app=etcd, away from its own.",
            "Have room for ours elsewhere, or add the expression {key: etcd_cluster, operator: DoesNotExist} to it.",
        ]));
    }
    found
}

fn policies(source: &Source, name: &str) -> Option<Step> {
    let limits = |policy: &&k8s_openapi::api::networking::v1::NetworkPolicy| {
        let Some(spec) = &policy.spec else { return false };
        let selector = spec.pod_selector.clone().unwrap_or_default();
        let covers = |type_: &str| spec.policy_types.iter().flatten().any(|each| each == type_);
        let admits_all = spec.ingress.iter().flatten().any(|rule| rule.from.iter().flatten().next().is_none());
        let reaches_all = spec.egress.iter().flatten().any(|rule| rule.to.is_none() && rule.ports.is_none());
        (matches(&selector, &source.labels) || matches(&selector, &our_labels(name)))
            && policy.name_any() != name
            && ((covers("Ingress") && !admits_all) || (covers("Egress") && !reaches_all))
    };
    let names: Vec<_> = source.observed.policies.iter().filter(limits).map(ResourceExt::name_any).collect();
    (!names.is_empty()).then(|| {
        Step::new([
            format!("NetworkPolicy {} may keep the members apart.", names.join(", ")),
            format!(
                "Let its pods and those labelled etcd_cluster={name} reach each other, and the cluster operator both."
            ),
        ])
    })
}

fn matches(selector: &LabelSelector, labels: &Labels) -> bool {
    Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(labels))
}

fn steps<const N: usize>(candidates: [(bool, [&str; 2]); N]) -> Vec<Step> {
    candidates.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| Step::new(text)).collect()
}
