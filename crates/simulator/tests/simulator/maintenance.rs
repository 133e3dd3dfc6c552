//! The model of certificates, passwords, disk space and diverging data.

use std::collections::BTreeSet;

use cluster_operator::{
    act::WriteError,
    objects::EtcdCall,
    observe::{Alarm, AlarmKind, Child, GivenCertificates, Password, RootPasswords},
    tls::{CertificateSpec, KeyringStep, KeyringView, Stage},
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use quorate_core::api::{AuthPolicy, DefragmentPolicy, MemberId, ROTATE_CA_ANNOTATION};
use rand::RngExt;
use serde_json::json;

use super::{model::Model, source::SOURCE_PASSWORD};

pub const LIFETIME: i64 = 600;
pub const LIVE_DATA: i64 = 20 << 20;
const QUOTA: i64 = 128 << 20;

#[derive(Default)]
pub struct Maintenance {
    pub given: Option<GivenCertificates>,
    pub keyring: Child<KeyringView>,
    /// The certificates and trust that were last published.
    pub client_secret: Child<String>,
    pub wanted_password: Option<Password>,
    pub auth_secret: Child<RootPasswords>,
    /// Whether the data that is offered has authentication on.
    pub backup_has_auth: bool,
    /// Counts changes of password, each of which ends all logins.
    pub logins_ended: u64,
    pub running_backups: BTreeSet<MemberId>,
    /// Whether the client's writes leave history behind.
    pub overwrites: bool,
}

impl Model {
    pub fn first_policies(&mut self) {
        match self.random.random_range(0..4) {
            0 => self.use_own_certificates(),
            1 => self.give_certificates(true),
            _ => {}
        }
        if self.chance(0.3) {
            self.change_password();
        }
        if self.chance(0.4) {
            self.add_schedule();
        }
        self.maintenance.overwrites = self.chance(0.3);
        if self.maintenance.overwrites {
            let schedule =
                self.chance(0.5).then(|| DefragmentPolicy { schedule: "*/2 * * * *".into(), time_zone: None });
            self.edit(format_args!("a small quota"), |spec| {
                spec.etcd.get_or_insert_default().quota = Some(Quantity(QUOTA.to_string()));
                spec.defragment = schedule;
            });
        }
    }

    pub fn use_own_certificates(&mut self) {
        self.maintenance.given = None;
        let tls = serde_json::from_value(json!({"auto": {"lifetime": format!("{LIFETIME}s")}})).unwrap();
        self.edit(format_args!("TLS.auto"), |spec| spec.tls = tls);
    }

    pub fn give_certificates(&mut self, new_authority: bool) {
        let (old, made_from) = (self.maintenance.given.take().filter(|_| !new_authority), self.next_version());
        let authority = old.map_or(format!("s{made_from:0>6}"), |given| given.authority);
        let secrets = json!({"member": {"peerSecret": "p", "serverSecret": "s"}, "operatorSecret": "o"});
        let tls = serde_json::from_value(json!({"static": secrets})).unwrap();
        self.edit(format_args!("certificates of {authority}"), |spec| spec.tls = tls);
        self.maintenance.given = Some(GivenCertificates { peer_authority: authority.clone(), authority, made_from });
    }

    fn change_password(&mut self) {
        let password = Password(self.random.random_range(0..100));
        self.ask_for_password(password);
    }

    pub fn ask_for_password(&mut self, password: Password) {
        self.edit(format_args!("{password:?}"), |spec| {
            spec.auth = Some(AuthPolicy { root_secret: Some("root".into()), ..AuthPolicy::default() })
        });
        self.maintenance.wanted_password = Some(password);
    }

    pub fn maintenance_fault(&mut self, disaster: bool) {
        let has_tls = self.cluster.spec.tls.is_some();
        let name = self.pick(self.voters()).filter(|name| self.is_up(name) && self.admitted.contains(name));
        // Nobody but the user could know a password that is changed before the operator has ever seen it work.
        let is_recorded =
            self.maintenance.auth_secret.value().is_some() || self.raft().is_none_or(|raft| raft.password.is_none());
        let fault = match (self.random.random_range(0..12), name) {
            (0, _) if has_tls => return self.use_own_certificates(),
            (1 | 2, _) if has_tls => {
                let new_authority = self.chance(0.6);
                return self.give_certificates(new_authority);
            }
            (3, _) if has_tls => {
                let request = (ROTATE_CA_ANNOTATION.to_owned(), self.next_version());
                self.update_cluster(|cluster| cluster.metadata.annotations = Some([request].into()));
                "a rotation is asked for".to_owned()
            }
            (4, _) if has_tls => {
                let away = self.pick([LIFETIME, LIFETIME, 10 * LIFETIME]).unwrap();
                self.clock += away;
                // Kubelets and etcd have gone on meanwhile.
                self.refresh();
                (0..30).for_each(|_| self.tick());
                format!("no operator runs for {away} s")
            }
            (5..8, _) if self.cluster.spec.auth.is_some() && is_recorded => return self.change_password(),
            (8 | 9, Some(name)) => self.toggle_backup(&name),
            (10, Some(name)) if disaster || self.voters().iter().all(|voter| self.is_up(voter)) => self.diverge(&name),
            _ => return,
        };
        self.log(|| format!("FAULT {fault}"));
        self.surprises += 1;
        self.refresh();
    }

    /// A backup announces its member and then looks for a defragmentation, as the operator does the other way round.
    pub fn toggle_backup(&mut self, name: &str) -> String {
        let is_announced = self.status().defragmentation.as_ref().is_some_and(|record| record.member == name);
        if self.maintenance.running_backups.pop_first().is_some() || is_announced {
            return "no backup runs".into();
        }
        self.maintenance.running_backups.insert(self.data(name).unwrap().member);
        format!("a backup reads {name}")
    }

    pub fn diverge(&mut self, name: &str) -> String {
        self.data_slot(name).unwrap().as_mut().unwrap().diverged = true;
        let blamed = self.pick(self.raft().unwrap().voters().chain([MemberId(0)]).collect::<Vec<_>>()).unwrap();
        let raft = self.rafts.get_mut(&self.current.unwrap()).unwrap();
        raft.alarms.push(Alarm { kind: AlarmKind::Corrupt, member: blamed });
        format!("the data of {name} diverges, and etcd blames member {blamed}")
    }

    /// A member that does not trust the certificates in use is cut off. So are all, once their CA has expired.
    pub fn is_trusted(&self, trust: &str) -> bool {
        self.maintenance.keyring.value().is_none_or(|ring| {
            trust.contains(&ring.installed) && ring.authority_expires.is_none_or(|expires| expires > self.now())
        })
    }

    pub fn keyring_after(
        &mut self,
        step: KeyringStep,
        spec: Option<&CertificateSpec>,
        trusts: &BTreeSet<String>,
    ) -> Result<KeyringView, WriteError> {
        let (now, fresh) = (self.now(), self.next_version());
        let after = |lifetimes: i64| now + jiff::SignedDuration::from_secs(lifetimes * LIFETIME);
        let (authority, made_from, expires) = match (spec, &self.maintenance.given) {
            (Some(spec), _) => (format!("a{fresh:0>6}"), spec.id(), after(1)),
            (None, Some(given)) => (given.authority.clone(), given.made_from.clone(), after(1000)),
            (None, None) => return Err(WriteError::Stale),
        };
        let old = self.maintenance.keyring.value().cloned();
        let anew = |installed: String, stage| KeyringView {
            client_authority: None,
            peer_authority: installed.clone(),
            authority_expires: spec.map(|_| after(10)),
            request: spec.and_then(|spec| spec.request.clone()),
            since: now,
            leaves: fresh.clone(),
            made_from: made_from.clone(),
            trusts: BTreeSet::new(),
            installed,
            stage,
            expires,
            fails: expires,
        };
        let mut ring = match (step, old) {
            (KeyringStep::Start, _) => anew(authority, Stage::Steady),
            (KeyringStep::Install, Some(KeyringView { stage: Stage::Introducing(next), installed, .. })) => {
                anew(next, Stage::Retiring(installed))
            }
            (KeyringStep::Renew, Some(old)) => {
                KeyringView { leaves: fresh.clone(), made_from: made_from.clone(), expires, fails: expires, ..old }
            }
            (KeyringStep::Introduce, Some(old)) => {
                KeyringView { stage: Stage::Introducing(authority), since: now, ..old }
            }
            (KeyringStep::Settle, Some(old)) => KeyringView { stage: Stage::Steady, since: now, ..old },
            (KeyringStep::Tidy, Some(old)) => old,
            _ => return Err(WriteError::Stale),
        };
        ring.trusts = trusts.iter().cloned().chain([ring.trust()]).collect();
        Ok(ring)
    }

    pub fn to_publish(&self) -> String {
        self.maintenance.keyring.value().map(|ring| format!("{} {}", ring.leaves, ring.trust())).unwrap_or_default()
    }

    /// Whether the operator has a password that etcd accepts.
    pub fn can_log_in(&self, password: Option<Password>) -> bool {
        let Maintenance { wanted_password, auth_secret, .. } = &self.maintenance;
        let auth_secret = auth_secret.value().cloned().unwrap_or_default();
        let restored = auth_secret.restored.map(|restored| restored.password);
        let of_source = self.cluster.is_joined().then_some(SOURCE_PASSWORD);
        password.is_none()
            || [of_source, *wanted_password, auth_secret.password, auth_secret.next, restored].contains(&password)
    }

    /// What a client's write does to the members that take it.
    pub fn use_space(&mut self, members: &[&String]) {
        let compacts = self.chance(0.02);
        for name in members.iter().filter(|_| self.maintenance.overwrites).collect::<Vec<_>>() {
            let data = self.data_slot(name).unwrap().as_mut().unwrap();
            data.in_use = if compacts { LIVE_DATA } else { data.in_use + (4 << 20) };
            data.size = data.size.max(data.in_use);
            let (is_full, cluster, member) = (data.size > QUOTA, data.cluster, data.member);
            let raft = self.rafts.get_mut(&cluster).unwrap();
            raft.has_history = true;
            raft.alarms.extend(is_full.then_some(Alarm { kind: AlarmKind::NoSpace, member }));
        }
    }

    /// What a call that etcd accepted does beyond raft.
    pub fn after_call(&mut self, via: &str, call: &EtcdCall) {
        match call {
            EtcdCall::EnableAuth(_) | EtcdCall::SetPassword(_) => self.maintenance.logins_ended += 1,
            EtcdCall::Compact(_) => {
                for name in self.pods.keys().chain(self.volumes.keys()).cloned().collect::<Vec<_>>() {
                    self.data_slot(&name).unwrap().iter_mut().for_each(|data| data.in_use = LIVE_DATA);
                }
            }
            EtcdCall::Defragment => {
                self.data_slot(via).unwrap().iter_mut().for_each(|data| data.size = data.in_use);
                self.pods.get_mut(via).unwrap().serving = false;
            }
            _ => {}
        }
    }
}
