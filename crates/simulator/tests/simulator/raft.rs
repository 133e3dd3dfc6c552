//! etcd's rules of membership. `conformance` holds them against the real thing.

use std::collections::BTreeSet;

use cluster_operator::{
    act::WriteError,
    objects::EtcdCall,
    observe::{Alarm, Crash, EtcdMember, Password},
    settings::flags::DEFAULT_SNAPSHOT_COUNT,
};
use quorate_core::api::MemberId;

#[derive(Clone, Debug, Default)]
pub struct Raft {
    pub members: Vec<EtcdMember>,
    /// The members whose process runs, can be reached, and has caught up.
    pub up: BTreeSet<MemberId>,
    pub leader: Option<MemberId>,
    /// Whether an add needs only a quorum of the larger cluster, as from 3.5.30, and not every voter.
    pub lenient: bool,
    pub revision: i64,
    pub minor: u64,
    pub downgrading: bool,
    /// The entries that moved no revision.
    pub padding: u64,
    /// The index of the last entry that 3.5 or older may have written.
    pub old_log_until: Option<u64>,
    pub password: Option<Password>,
    pub alarms: Vec<Alarm>,
    pub has_history: bool,
    ids: u64,
}

impl Raft {
    pub fn found(peer_urls: impl IntoIterator<Item = String>, minor: u64, lenient: bool) -> Self {
        let mut raft = Self { revision: 1, minor, lenient, ..Self::default() };
        peer_urls.into_iter().for_each(|peer_url| raft.enlist(peer_url, false));
        raft
    }

    pub fn enlist(&mut self, peer_url: String, is_learner: bool) {
        self.ids += 1;
        self.members.push(EtcdMember {
            id: MemberId(self.ids),
            name: String::new(),
            peer_url,
            more_peer_urls: Vec::new(),
            client_urls: Vec::new(),
            is_learner,
            started: false,
        });
    }

    pub fn member(&self, id: MemberId) -> Option<&EtcdMember> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn is_voter(&self, id: MemberId) -> bool {
        self.member(id).is_some_and(|member| !member.is_learner)
    }

    pub fn voters(&self) -> impl Iterator<Item = MemberId> {
        self.members.iter().filter(|member| !member.is_learner).map(|member| member.id)
    }

    pub fn voters_up(&self) -> usize {
        self.voters().filter(|id| self.up.contains(id)).count()
    }

    pub fn index(&self) -> u64 {
        self.revision.unsigned_abs() + self.padding
    }

    /// Whether a member that starts may replay entries that 3.7 cannot read.
    pub fn has_old_log(&self) -> bool {
        self.old_log_until.is_some_and(|last| self.index() <= last + DEFAULT_SNAPSHOT_COUNT)
    }

    pub fn has_quorum(&self) -> bool {
        2 * self.voters_up() > self.voters().count()
    }

    pub fn call(&mut self, via: MemberId, call: &EtcdCall) -> Result<(), WriteError> {
        let unhealthy = || Err(WriteError::NotYet("unhealthy cluster".into()));
        if !self.has_quorum() {
            return unhealthy();
        }
        let (voters, up) = (self.voters().count(), self.voters_up());
        match call {
            EtcdCall::AddLearner { peer_url } => {
                if up < voters && !(self.lenient && 2 * up > voters + 1) {
                    return unhealthy();
                } else if self.members.iter().any(|member| member.peer_url == *peer_url) {
                    return Err(WriteError::Stale);
                } else if self.members.iter().any(|member| member.is_learner) {
                    return Err(WriteError::Failed("too many learner members".into()));
                }
                self.enlist(peer_url.clone(), true);
            }
            EtcdCall::Promote(id) => match self.members.iter_mut().find(|member| member.id == *id && member.is_learner)
            {
                None => return Err(WriteError::Stale),
                // It need only have received the log once. It may be down, or still applying it.
                Some(learner) if learner.started => learner.is_learner = false,
                Some(_) => return Err(WriteError::NotYet("in sync with leader".into())),
            },
            EtcdCall::Remove(id) => {
                self.member(*id).ok_or(WriteError::Stale)?;
                if self.is_voter(*id) && self.up.contains(id) && 2 * (up - 1) < voters {
                    return unhealthy();
                }
                self.members.retain(|member| member.id != *id);
            }
            EtcdCall::MoveLeader(_) if self.leader != Some(via) => return Err(WriteError::Stale),
            EtcdCall::MoveLeader(id) if self.is_voter(*id) && self.up.contains(id) => self.leader = Some(*id),
            EtcdCall::MoveLeader(_) => return Err(WriteError::Failed("bad leader transferee".into())),
            EtcdCall::EnableAuth(password) | EtcdCall::SetPassword(password) => self.password = Some(*password),
            EtcdCall::Compact(_) => self.has_history = false,
            EtcdCall::Defragment => {}
            EtcdCall::Disarm(alarm) => self.alarms.retain(|raised| raised != alarm),
            EtcdCall::EnableDowngrade { .. } if self.downgrading => return Err(WriteError::Stale),
            EtcdCall::EnableDowngrade { minor } if minor + 1 == self.minor => {
                (self.minor, self.downgrading) = (*minor, true)
            }
            EtcdCall::EnableDowngrade { .. } => return Err(WriteError::Failed("invalid".into())),
            EtcdCall::PadLog(left) => self.padding += left.min(&4000),
            EtcdCall::CancelDowngrade => self.downgrading = false,
        }
        Ok(())
    }

    /// What happens when a process starts without data.
    pub fn start_blank(&self, name: &str, join_list: &str, is_new: bool) -> Result<MemberId, Crash> {
        let listed: Vec<_> = join_list.split(',').filter_map(|entry| entry.split_once('=')).collect();
        let (_, peer_url) = listed.iter().find(|(listed, _)| *listed == name).ok_or(Crash::DataGone)?;
        let me = self.members.iter().find(|member| member.peer_url == *peer_url).ok_or(Crash::Other)?;
        let reaches_a_peer = self.up.iter().any(|id| *id != me.id);
        let matches = listed.len() == self.members.len()
            && self.members.iter().all(|member| listed.iter().any(|(_, url)| *url == member.peer_url));
        match is_new {
            true if me.started && reaches_a_peer => Err(Crash::DataGone),
            false if !reaches_a_peer || !matches => Err(Crash::Other),
            false if self.downgrading && self.has_quorum() => Err(Crash::TurnedAway),
            // The leader remembers how far its log went.
            false if me.started && self.has_quorum() => Err(Crash::DataGone),
            _ => Ok(me.id),
        }
    }
}
