//! Renews certificates, and moves a cluster from one CA to the next in three steps: trust both, switch the
//! certificates, trust only the new. Members learn of a change of trust through an ordinary rollout.
//!
//! Nothing here needs an answer from etcd, so it also works once every certificate has expired.

use std::{collections::BTreeSet, time::Duration};

use kube::ResourceExt;
use quorate_core::{
    api::ROTATE_CA_ANNOTATION,
    reason::{Finding, Reason},
};

use super::{
    child::{self, NameTaken},
    write::{ChildContent, Write},
};
use crate::{
    names::{host_of, is_own_authority},
    observe::{Child, GivenCertificates},
    settings::{self, access},
    tls::{CertificateSpec, DEFAULT_LIFETIME, KeyringStep, KeyringView, Stage},
    view::{Check, Cluster, Member, certificate_lifetime, elapsed},
};

/// Our own CA is replaced when it has fewer than this many certificate lifetimes left.
const LIFETIMES_IN_RESERVE: u32 = 3;
/// The time between two steps, in which kubelets bring the changed Secrets to members and to clients.
const GRACE: Duration = Duration::from_mins(2);

/// Where the spec says that certificates come from.
enum Source<'a> {
    Own(CertificateSpec),
    Given(&'a GivenCertificates),
}

pub(super) fn preparing() -> Finding {
    Reason::Bootstrapping.because("Preparing the certificates and keys.")
}

/// Says why there is no keyring, or which step of a rotation is under way.
pub(super) fn keep(cluster: &Cluster, writes: &mut Vec<Write>) -> Option<Finding> {
    let (observed, spec) = (cluster.observed, cluster.spec());
    if !spec.uses_tls() {
        return None;
    }
    let source = certificate_lifetime(spec).ok().and_then(|lifetime| match lifetime {
        Some(lifetime) => Some(Source::Own(certificate_spec(cluster, lifetime))),
        None => observed.given_certificates.as_ref().map(Source::Given),
    });
    let is_own = matches!(source, Some(Source::Own(_)));
    // On the way from our own CA to the user's, the old certificates must not run out.
    let renews_old = !is_own
        && cluster.keyring().is_some_and(|ring| {
            ring.authority_expires.is_some_and(|expires| expires > observed.now)
                && elapsed(observed.now, ring.expires) <= GRACE
        });
    let trusts: BTreeSet<_> = cluster.status.settings.iter().map(|settings| settings.value.tls.trust.clone()).collect();
    let (step, over) = match &observed.keyring {
        Child::Foreign => return Some(NameTaken.of("Secret", &cluster.names.keyring())),
        // New CAs would cut off members and clients that still work.
        Child::Missing if is_own && observed.pods.values().any(|pod| pod.ready) => {
            return Some(Reason::SecretProblem.because(format!(
                "The Secret {} with this cluster's CAs is gone. Put it back, or, if the members have volumes, \
                 delete all their pods to start them with new CAs.",
                cluster.names.keyring()
            )));
        }
        Child::Missing => (source.as_ref().map(|_| KeyringStep::Start), None),
        Child::Present { object, .. } if renews_old => (Some(KeyringStep::Renew), Some(object.clone())),
        Child::Present { object, value: ring, intact, .. } => {
            let is_tidy = *intact && ring.trusts.iter().all(|trust| trusts.contains(trust) || *trust == ring.trust());
            let step = source.as_ref().and_then(|source| next_step(cluster, ring, source));
            let clients = &observed.credentials.client_authority;
            let is_known = clients.is_some() || spec.auto_tls().is_none_or(|auto| auto.client_ca_secret.is_none());
            let step = step.or((is_known && ring.client_authority != *clients).then_some(KeyringStep::TrustClients));
            (step.or((!is_tidy).then_some(KeyringStep::Tidy)), Some(object.clone()))
        }
    };
    let hold = source.as_ref().zip(cluster.keyring()).and_then(|(source, ring)| held_by_join(cluster, ring, source));
    if let Some(step) = step {
        let spec = match source {
            Some(Source::Own(spec)) => Some(spec),
            _ => renews_old.then(|| certificate_spec(cluster, DEFAULT_LIFETIME)),
        };
        writes.push(Write::Child { content: ChildContent::Keyring { step, spec, trusts }, over });
    }
    let Some(ring) = cluster.keyring() else { return step.map(|_| preparing()) };
    if is_own && let Some(taken) = child::keep(&observed.client_secret, (), |()| ChildContent::ClientSecret, writes) {
        return Some(taken.of("Secret", &cluster.names.client_secret()));
    }
    if let Some(why) = hold {
        return Some(Reason::RotatingCA.because(format!(
            "The change of CA waits, which may hold up renewals. {why} To move in, point clients at our \
             members and set spec.bootstrap.join.takeOver. To leave the source, set spec.size to 0."
        )));
    }
    match ring.stage {
        Stage::Steady => None,
        Stage::Introducing(_) => Some(Reason::RotatingCA.because("Step 1 of 3: everyone learns to trust the new CA.")),
        Stage::Retiring(_) => Some(Reason::RotatingCA.because("Step 2 of 3: the new certificates reach everyone.")),
    }
}

/// Covers the names of the members that there are, and of those that there will be.
fn certificate_spec(cluster: &Cluster, lifetime: Duration) -> CertificateSpec {
    let names = &cluster.names;
    let (future, suffix) = (settings::peer_host(names, "member", cluster.spec().pod.as_ref()), names.short_host(""));
    let hosts = cluster.members().map(|member| host_of(&member.record.peer_url)).chain([future.as_str()]);
    let domains = hosts.filter_map(|host| Some(host.split_once(&suffix)?.1));
    let domains: BTreeSet<_> = domains.chain(["", ".cluster.local"]).collect();
    let service = format!("{}.{}", names.client_service(), names.namespace);
    let nearby = [names.client_service(), service.clone(), "localhost".into(), "127.0.0.1".into(), "::1".into()];
    let extra = cluster.spec().auto_tls().into_iter().flat_map(|auto| &auto.extra_names);
    let extra: BTreeSet<_> =
        extra.chain(&cluster.observed.load_balancer).filter(|host| access::is_host(host)).cloned().collect();
    CertificateSpec {
        lifetime,
        member_hosts: domains.iter().map(|domain| format!("*{suffix}{domain}")).collect(),
        service_hosts: domains
            .iter()
            .map(|domain| format!("{service}.svc{domain}"))
            .chain(nearby)
            .chain(extra)
            .collect(),
        request: cluster.observed.cluster.annotations().get(ROTATE_CA_ANNOTATION).cloned(),
    }
}

fn next_step(cluster: &Cluster, ring: &KeyringView, source: &Source) -> Option<KeyringStep> {
    let (now, has_own_ca) = (cluster.observed.now, is_own_authority(&ring.installed));
    let (needs_new_ca, needs_renewal, grace) = match source {
        Source::Given(given) => {
            let has_same_ca = given.authority == ring.installed;
            (!has_same_ca, has_same_ca && given.made_from != ring.made_from, GRACE)
        }
        Source::Own(spec) => {
            let reserve = spec.lifetime * LIFETIMES_IN_RESERVE;
            let runs_out = ring.authority_expires.is_none_or(|expires| elapsed(now, expires) < reserve);
            let is_asked = spec.request.is_some() && spec.request != ring.request;
            let is_due = elapsed(now, ring.expires) <= spec.lifetime / 3 || spec.id() != ring.made_from;
            (runs_out || is_asked, has_own_ca && is_due, GRACE.min(spec.lifetime / 6))
        }
    };
    let is_wanted = |next: &str| match source {
        Source::Given(given) => given.authority == next,
        Source::Own(_) => is_own_authority(next),
    };
    let has_expired =
        ring.authority_expires.is_some_and(|expires| expires <= now) || (ring.fails <= now && !has_own_ca);
    let has_waited = cluster.checks.passes(Check::TrustFirst, cluster.since(ring.since) >= grace);
    match &ring.stage {
        // Nobody can connect any more, so there is nothing to keep working.
        _ if needs_new_ca && (has_expired || is_shut_out_of_source(cluster, ring)) => Some(KeyringStep::Start),
        _ if needs_renewal => Some(KeyringStep::Renew),
        _ if held_by_join(cluster, ring, source).is_some() => None,
        Stage::Steady => needs_new_ca.then_some(KeyringStep::Introduce),
        Stage::Introducing(_) if !needs_new_ca => Some(KeyringStep::Settle),
        Stage::Introducing(next) if !is_wanted(next) => Some(KeyringStep::Introduce),
        Stage::Introducing(next) => {
            (has_waited && everyone_trusts(cluster, next, source)).then_some(KeyringStep::Install)
        }
        Stage::Retiring(_) => has_waited.then_some(KeyringStep::Settle),
    }
}

/// No member of ours has worked with the installed CA, so holding on to it would only keep them from the source.
fn is_shut_out_of_source(cluster: &Cluster, ring: &KeyringView) -> bool {
    // After a lost status, nobody knows which CAs the settings of a running pod trusted.
    let may_trust = |hash: &str| cluster.settings(hash).is_none() || is_trusted(cluster, hash, &ring.installed);
    let has_worked =
        |voter: Member| (voter.healthy && !voter.is_locked_out()) || voter.healthy_on.as_deref().is_some_and(may_trust);
    // A first learner may be about to get its vote. If it cannot catch up, it is taken out again.
    let is_trying = cluster.voters().next().is_none() && cluster.members().any(Member::is_listed);
    cluster.is_joined() && !is_trying && !cluster.voters().any(has_worked)
}

/// A joined source's members meet ours only as peers, so the other CAs may change whenever ours can restart.
fn held_by_join(cluster: &Cluster, ring: &KeyringView, source: &Source) -> Option<&'static str> {
    match source {
        _ if !cluster.is_joined() => None,
        Source::Given(given) if given.authority == ring.installed && ring.stage == Stage::Steady => None,
        Source::Given(given) if given.peer_authority == ring.peer_authority => {
            if cluster.takes_over() {
                Some("None of our members restarts for it while the source's are being stopped.")
            } else {
                (cluster.voters().count() <= 1 && cluster.source_voters().count() == 1)
                    .then_some("Neither of two voters can restart without a loss of quorum, so raise spec.size.")
            }
        }
        _ => Some("The source may not trust another CA for peers, so give spec.TLS the earlier one, or move in first."),
    }
}

fn is_trusted(cluster: &Cluster, settings: &str, authority: &str) -> bool {
    cluster.settings(settings).is_some_and(|settings| settings.value.tls.trust.contains(authority))
}

/// That includes the settings that a member could fall back to.
fn everyone_trusts(cluster: &Cluster, authority: &str, source: &Source) -> bool {
    let trusts = |hash: &str| is_trusted(cluster, hash, authority);
    let is_ready = |member: Member| {
        member.live_pod().is_none_or(|pod| pod.trust.contains(authority))
            && trusts(&member.settings)
            && member.healthy_on.as_deref().is_none_or(trusts)
    };
    let mut users = cluster.observed.credentials.user_secrets.values();
    let clients_were_told = (matches!(source, Source::Given(_))
        || matches!(cluster.observed.client_secret, Child::Present { intact: true, .. }))
        && !users.any(|user| {
            user.is_wanted && user.has_password && matches!(user.secret, Child::Present { intact: false, .. })
        });
    cluster
        .checks
        .passes(Check::TrustFirst, cluster.members().all(is_ready) && clients_were_told && !cluster.is_restoring())
}
