//! Renews certificates, and moves a cluster from one authority to the next in three steps: trust both, switch the
//! certificates, trust only the new. Members learn of a change of trust through an ordinary rollout.
//!
//! Nothing here needs an answer from etcd, so it also works once every certificate has expired.

use std::{collections::BTreeSet, time::Duration};

use quorate_core::{
    api::{MemberStatus, ROTATE_CA_ANNOTATION, TlsStatus, parse_duration},
    reason::{Finding, Reason},
};

use super::{Check, Planner, elapsed};
use crate::{
    names::{host_of, is_own_authority},
    objects::{ChildContent, Write},
    observe::Child,
    settings,
    tls::{CertificateSpec, KeyringStep, KeyringView, Stage},
};

const DEFAULT_LIFETIME: Duration = Duration::from_hours(365 * 24);
const LIFETIMES: std::ops::RangeInclusive<Duration> = Duration::from_mins(1)..=Duration::from_hours(10 * 365 * 24);
/// Our own CA is replaced when it has fewer than this many certificate lifetimes left.
const LIFETIMES_IN_RESERVE: u32 = 3;
/// The time between two steps, in which kubelets bring the changed Secrets to members and to clients.
const GRACE: Duration = Duration::from_mins(2);

/// Where the spec says that certificates come from.
enum Wanted<'a> {
    Own(CertificateSpec),
    Given { authority: &'a str, recipe: &'a str },
}

impl<'a> Planner<'a> {
    fn keyring(&self) -> Option<&'a KeyringView> {
        self.seen.keyring.value()
    }

    /// The authorities that a pod made now must trust.
    pub(super) fn trust(&self) -> String {
        let recorded = || self.last_good_settings().map(|settings| settings.value.tls.trust.clone());
        self.keyring().map(KeyringView::trust).or_else(recorded).unwrap_or_default()
    }

    pub(super) fn lifetime(&self) -> Result<Option<Duration>, String> {
        let Some(auto) = self.seen.cluster.spec.tls.as_ref().and_then(|tls| tls.auto.as_ref()) else { return Ok(None) };
        let lifetime = auto.lifetime.as_deref().map_or(Ok(DEFAULT_LIFETIME), parse_duration).ok();
        let lifetime = lifetime.filter(|lifetime| LIFETIMES.contains(lifetime));
        lifetime.map(Some).ok_or_else(|| "spec.TLS.auto.lifetime must be from 1m to 87600h".to_owned())
    }

    fn wanted_certificates(&self) -> Option<Wanted<'a>> {
        match (self.lifetime().ok()?, &self.seen.given_certificates) {
            (Some(lifetime), _) => Some(Wanted::Own(self.recipe(lifetime))),
            (None, given) => given.as_ref().map(|it| Wanted::Given { authority: &it.authority, recipe: &it.made_from }),
        }
    }

    /// Covers the names of the members that there are, and of those that there will be.
    fn recipe(&self, lifetime: Duration) -> CertificateSpec {
        let (spec, names) = (&self.seen.cluster.spec, &self.names);
        let future = settings::peer_host(names, "member", spec.pod.as_ref());
        let hosts = self.members().iter().map(|member| host_of(&member.peer_url)).chain([future.as_str()]);
        let domains = hosts.filter_map(|host| Some(host.split_once(&names.short_host(""))?.1));
        let domains: BTreeSet<_> = domains.chain(["", ".cluster.local"]).collect();
        let service = format!("{}.{}", names.client_service(), names.namespace);
        let nearby = [names.client_service(), service.clone(), "localhost".into(), "127.0.0.1".into(), "::1".into()];
        CertificateSpec {
            lifetime,
            member_hosts: domains.iter().map(|domain| format!("{}{domain}", names.short_host("*"))).collect(),
            service_hosts: domains.iter().map(|domain| format!("{service}.svc{domain}")).chain(nearby).collect(),
            request: self
                .seen
                .cluster
                .metadata
                .annotations
                .as_ref()
                .and_then(|it| it.get(ROTATE_CA_ANNOTATION))
                .cloned(),
        }
    }

    /// Says why there is no keyring, or which step of a rotation is under way.
    pub(super) fn keep_certificates(&mut self) -> Option<Finding> {
        self.seen.cluster.spec.tls.as_ref().filter(|tls| tls.secures_peers() || tls.secures_clients())?;
        // On the way from our own CA to the user's, the old certificates must not run out.
        let is_renewable = |ring: &&KeyringView| ring.authority_expires.is_some_and(|expires| expires > self.seen.now);
        let is_running_out =
            self.keyring().filter(is_renewable).is_some_and(|ring| elapsed(self.seen.now, ring.expires) <= GRACE);
        let wanted = self.wanted_certificates();
        let bridges = is_running_out && !matches!(wanted, Some(Wanted::Own(_)));
        let (seen, name) = (self.seen, self.names.keyring());
        let trusts: BTreeSet<_> = self.status.settings.iter().map(|it| it.value.tls.trust.clone()).collect();
        let (step, over) = match &seen.keyring {
            Child::Foreign => return Some(super::children::name_taken("Secret", &name)),
            // New CAs would cut off members and clients that still work.
            Child::Missing if matches!(wanted, Some(Wanted::Own(_))) && seen.pods.values().any(|pod| pod.ready) => {
                return Some(Reason::SecretProblem.because(format!(
                    "The Secret {name} with this cluster's CAs is gone. Put it back, or, if the members have volumes, \
                     delete all their pods to start them with new CAs."
                )));
            }
            Child::Missing => (wanted.as_ref().map(|_| KeyringStep::Start), None),
            Child::Present { object: seen, .. } if bridges => (Some(KeyringStep::Renew), Some(seen.clone())),
            Child::Present { object: seen, value, intact, .. } => {
                let needed = |trust: &&String| trusts.contains(*trust) || **trust == value.trust();
                let is_tidy = *intact && value.trusts.iter().all(|trust| needed(&trust));
                (
                    self.keyring_step(value, wanted.as_ref()).or((!is_tidy).then_some(KeyringStep::Tidy)),
                    Some(seen.clone()),
                )
            }
        };
        let recipe = wanted.and_then(|wanted| if let Wanted::Own(recipe) = wanted { Some(recipe) } else { None });
        let publishes = recipe.is_some() && self.keyring().is_some();
        let recipe = recipe.or_else(|| bridges.then(|| self.recipe(DEFAULT_LIFETIME)));
        if let Some(step) = step {
            self.writes.push(Write::Child { content: ChildContent::Keyring { step, spec: recipe, trusts }, over });
        }
        if publishes && self.keep(&seen.client_secret, (), |()| ChildContent::ClientSecret) {
            return Some(super::children::name_taken("Secret", &self.names.client_secret()));
        }
        match self.keyring().map(|keyring| &keyring.stage) {
            None => step.map(|_| Reason::Bootstrapping.because("Preparing the certificates.")),
            Some(Stage::Steady) => None,
            Some(Stage::Introducing(_)) => {
                Some(Reason::RotatingCA.because("Step 1 of 3: everyone learns to trust the new CA."))
            }
            Some(Stage::Retiring(_)) => {
                Some(Reason::RotatingCA.because("Step 2 of 3: the new certificates reach everyone."))
            }
        }
    }

    fn keyring_step(&self, ring: &KeyringView, wanted: Option<&Wanted>) -> Option<KeyringStep> {
        let (wanted, now) = (wanted?, self.seen.now);
        let is_own = is_own_authority(&ring.installed);
        let (needs_new, needs_renewal, grace) = match wanted {
            Wanted::Given { authority, recipe } => {
                (*authority != ring.installed, *authority == ring.installed && *recipe != ring.made_from, GRACE)
            }
            Wanted::Own(recipe) => {
                let runs_out =
                    ring.authority_expires.is_none_or(|it| elapsed(now, it) < recipe.lifetime * LIFETIMES_IN_RESERVE);
                let is_asked = recipe.request.is_some() && recipe.request != ring.request;
                let is_due = elapsed(now, ring.expires) <= recipe.lifetime / 3 || recipe.id() != ring.made_from;
                (runs_out || is_asked, is_own && is_due, GRACE.min(recipe.lifetime / 6))
            }
        };
        let is_wanted = |next: &str| match wanted {
            Wanted::Given { authority, .. } => *authority == next,
            Wanted::Own(_) => is_own_authority(next),
        };

        let is_dead = ring.authority_expires.is_some_and(|it| it <= now) || (ring.fails <= now && !is_own);
        let has_waited = Check::TrustFirst.passes(self.since(ring.since) >= grace);
        match &ring.stage {
            // Nobody can connect any more, so there is nothing to keep working.
            _ if needs_new && is_dead => Some(KeyringStep::Start),
            _ if needs_renewal => Some(KeyringStep::Renew),
            Stage::Steady => needs_new.then_some(KeyringStep::Introduce),
            Stage::Introducing(_) if !needs_new => Some(KeyringStep::Settle),
            Stage::Introducing(next) if !is_wanted(next) => Some(KeyringStep::Introduce),
            Stage::Introducing(next) => {
                (has_waited && self.everyone_trusts(next, wanted)).then_some(KeyringStep::Install)
            }
            Stage::Retiring(_) => has_waited.then_some(KeyringStep::Settle),
        }
    }

    /// Also in the settings that a member could fall back to.
    fn everyone_trusts(&self, authority: &str, wanted: &Wanted) -> bool {
        let trusts = |hash: &str| self.settings(hash).is_some_and(|it| it.value.tls.trust.contains(authority));
        let is_ready = |member: &MemberStatus| {
            self.live_pod(member).is_none_or(|pod| pod.trust.contains(authority))
                && trusts(&member.settings)
                && member.healthy_on.as_deref().is_none_or(trusts)
        };
        let clients_were_told = matches!(wanted, Wanted::Given { .. })
            || matches!(self.seen.client_secret, Child::Present { intact: true, .. });
        Check::TrustFirst.passes(self.members().iter().all(is_ready) && clients_were_told && !self.is_restoring())
    }

    /// Its pod does not trust the certificates that everyone now has, so it is of no use until it restarts.
    pub(super) fn is_locked_out(&self, member: &MemberStatus) -> bool {
        self.keyring().zip(self.live_pod(member)).is_some_and(|(ring, pod)| !pod.trust.contains(&ring.installed))
    }

    pub(super) fn can_mount(&self, trust: &str) -> bool {
        trust.is_empty() || self.keyring().is_some_and(|ring| ring.trusts.contains(trust))
    }

    pub(super) fn current_leaves(&self) -> &'a str {
        self.keyring().map_or("", |ring| &ring.leaves)
    }

    pub(super) fn report_certificates(&mut self) {
        let secures_clients = self.seen.cluster.spec.tls.as_ref().is_some_and(|tls| tls.secures_clients());
        self.status.tls = self.keyring().map(|ring| TlsStatus {
            operator_secret: secures_clients.then(|| self.names.keyring()),
            certificates_expire: ring.expires,
            ca_expires: ring.authority_expires,
        });
    }
}
