//! The calls that change etcd.

use std::time::Duration;

use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Client, CompactionOptions, DowngradeOptions, Error, MemberAddOptions,
};
use futures::{StreamExt, TryStreamExt, stream};
use quorate_core::etcd::{self, within};

use super::error::WriteError;
use crate::{
    names::ROOT,
    objects::EtcdCall,
    observe::{AlarmKind, Password},
};

pub(super) const DEADLINE: Duration = Duration::from_secs(5);
/// Few enough to fit the deadline on a slow disk, and to leave room for clients.
const PADDING_IN_A_CALL: u64 = 1000;
const PADDING_AT_ONCE: usize = 32;

pub async fn make(client: Client, call: &EtcdCall, passwords: &[String]) -> Result<(), WriteError> {
    match within(DEADLINE, send(client, call, passwords)).await {
        // etcd carries on with these after we hang up, and the next probes show the result.
        Err(etcd::Error::Timeout(_)) if matches!(call, EtcdCall::Defragment | EtcdCall::Compact(_)) => Ok(()),
        outcome => Ok(outcome?),
    }
}

async fn send(mut client: Client, call: &EtcdCall, passwords: &[String]) -> Result<(), Error> {
    let password =
        |password: &Password| passwords.get(password.0).ok_or(Error::InvalidArgs("no such password".to_owned()));
    match call {
        EtcdCall::AddLearner { peer_url } => {
            client.member_add([peer_url], Some(MemberAddOptions::new().with_is_learner())).await.map(drop)
        }
        EtcdCall::Promote(id) => client.member_promote(id.0).await.map(drop),
        EtcdCall::Remove(id) => client.member_remove(id.0).await.map(drop),
        EtcdCall::MoveLeader(id) => client.move_leader(id.0).await.map(drop),
        EtcdCall::EnableDowngrade { minor } => {
            client.maintenance_client().downgrade(DowngradeOptions::Enable(format!("3.{minor}"))).await.map(drop)
        }
        EtcdCall::CancelDowngrade => client.maintenance_client().downgrade(DowngradeOptions::Cancel).await.map(drop),
        EtcdCall::PadLog(left) => pad_log(&client, PADDING_IN_A_CALL.min(*left)).await,
        EtcdCall::EnableAuth(next) => enable_auth(client, password(next)?).await,
        EtcdCall::SetPassword(next) => client.user_change_password(ROOT, password(next)?).await.map(drop),
        EtcdCall::Compact(revision) => {
            client.compact(*revision, Some(CompactionOptions::new().with_physical())).await.map(drop)
        }
        EtcdCall::Defragment => client.defragment().await.map(drop),
        EtcdCall::Disarm(alarm) => {
            let mut options = AlarmOptions::new();
            options.with_member(alarm.member.0);
            let kind = if alarm.kind == AlarmKind::NoSpace { AlarmType::Nospace } else { AlarmType::Corrupt };
            client.alarm(AlarmAction::Deactivate, kind, Some(options)).await.map(drop)
        }
    }
}

/// Listing the alarms goes through raft, and touches no key.
async fn pad_log(client: &Client, entries: u64) -> Result<(), Error> {
    let lists = (0..entries).map(|_| {
        let mut client = client.maintenance_client();
        async move { client.alarm(AlarmAction::Get, AlarmType::None, None).await.map(drop) }
    });
    stream::iter(lists).buffer_unordered(PADDING_AT_ONCE).try_collect().await
}

/// Each step can be repeated, and the last is the only one that anybody notices.
async fn enable_auth(mut client: Client, password: &str) -> Result<(), Error> {
    let exists = |error: &Error| error.to_string().contains("already exists");
    match client.user_add(ROOT, password, None).await {
        Err(error) if exists(&error) => client.user_change_password(ROOT, password).await.map(drop)?,
        outcome => outcome.map(drop)?,
    }
    client.role_add(ROOT).await.map(drop).or_else(|error| if exists(&error) { Ok(()) } else { Err(error) })?;
    client.user_grant_role(ROOT, ROOT).await?;
    client.auth_enable().await.map(drop)
}

impl From<etcd::Error> for WriteError {
    fn from(error: etcd::Error) -> Self {
        // etcd's codes for these differ between versions. Its messages do not.
        let text = error.to_string();
        let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
        if says(&["unhealthy cluster", "in sync with leader", "not enough started members"]) {
            Self::NotYet(text)
        } else if says(&[
            "already exist",
            "member not found",
            "only promote a learner",
            "not leader",
            "job in progress",
            "no inflight downgrade",
            "has been compacted",
        ]) {
            Self::Stale
        } else {
            Self::Failed(text)
        }
    }
}
