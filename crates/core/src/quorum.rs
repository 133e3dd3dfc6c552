//! Finds, among some endpoints, the members that have quorum and are current.
//!
//! etcd serves Status and Snapshot from a member's own disk, so a member that is cut off answers both with stale data.
//! Only a linearizable read tells it from a good one.

use std::{cmp::Reverse, sync::Mutex, sync::PoisonError, time::Duration};

use etcd_client::Client;
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    api::{ClusterId, MemberId, SkippedEndpoint},
    etcd::{self, ClientTls},
};

const DEADLINE: Duration = Duration::from_secs(10);
const CALL_DEADLINE: Duration = Duration::from_secs(3);
const NAME_DEADLINE: Duration = Duration::from_secs(2);
/// How long the others are waited for once one member has qualified.
const GRACE: Duration = Duration::from_secs(1);
/// How often an endpoint is dialled. It may be a Service, where each connection can reach another member.
const CONNECTIONS: usize = 6;
const PAUSE: Duration = Duration::from_millis(100);

const NO_QUORUM: &str = "it answers, but cannot confirm a read with a quorum";

/// An etcd user. It has no `Debug`, so it cannot reach a log.
pub struct Login {
    pub user: String,
    pub password: String,
}

/// Whether an etcd error means that credentials are missing, wrong or insufficient.
pub fn is_refusal(error: &str) -> bool {
    ["user name is empty", "user name not found", "etcdserver: permission denied", "authentication failed"]
        .iter()
        .any(|words| error.contains(words))
}

/// Logs in, and returns whether authentication is on. If it is off, the client stays anonymous.
pub async fn log_in(client: &mut Client, login: &Login) -> Result<bool, etcd::Error> {
    match etcd::within(CALL_DEADLINE, client.update_user(Some((login.user.clone(), login.password.clone())))).await {
        Ok(()) => Ok(true),
        Err(etcd::Error::Failed(cause)) if cause.contains("authentication is not enabled") => Ok(false),
        Err(error) => Err(error),
    }
}

/// A member that answered.
#[derive(Clone)]
pub struct Member<C = Client> {
    pub endpoint: String,
    /// The connection that was probed. Another to the same endpoint might reach a different member.
    pub client: C,
    /// What another connection to it needs.
    pub tls: Option<ClientTls>,
    pub id: MemberId,
    /// Empty if the member did not tell.
    pub name: String,
    pub cluster_id: ClusterId,
    pub version: String,
    pub revision: i64,
    pub is_leader: bool,
}

pub struct Selection<C = Client> {
    /// At least one. Followers come first, then the order is that of the endpoints.
    pub members: Vec<Member<C>>,
    pub skipped: Vec<SkippedEndpoint>,
    /// No member has quorum, so these are the ones that still answer, the most advanced first.
    pub is_stale: bool,
}

/// What to do if members answer, but none with a quorum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WithoutQuorum {
    Refuse,
    Allow,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("no member that answers has quorum: {}", list(.0))]
    NoQuorum(Vec<SkippedEndpoint>),
    #[error("etcd wants the credentials of an administrator: {}", list(.0))]
    Refused(Vec<SkippedEndpoint>),
    #[error("no endpoint is usable: {}", list(.0))]
    Unavailable(Vec<SkippedEndpoint>),
    #[error("the endpoints belong to different clusters: {} is in {}, and {} is in {}", .0.0, .0.1, .1.0, .1.1)]
    MixedClusters((String, ClusterId), (String, ClusterId)),
}

fn list(skipped: &[SkippedEndpoint]) -> String {
    skipped.iter().map(|skip| format!("{} ({})", skip.endpoint, skip.reason)).collect::<Vec<_>>().join("; ")
}

/// Why one connection did not qualify.
#[derive(Clone)]
struct Fault {
    reason: String,
    /// Known if the member answered at all.
    cluster_id: Option<ClusterId>,
    lacks_quorum: bool,
    /// The member, if nothing but quorum is lacking.
    stale: Option<Box<Member>>,
}

impl Fault {
    fn unanswered(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), cluster_id: None, lacks_quorum: false, stale: None }
    }
}

/// Probes all endpoints at once. Returns within 10 s, and within 1 s of the first member that qualifies.
pub async fn select(
    endpoints: &[String],
    tls: Option<&ClientTls>,
    login: Option<&Login>,
    without_quorum: WithoutQuorum,
) -> Result<Selection, Error> {
    decide(endpoints, gather(endpoints, |endpoint| probe(endpoint, tls, login)).await, without_quorum)
}

/// Whether this is how a call fails on a member without quorum.
fn suggests_no_quorum(error: &etcd::Error) -> bool {
    match error {
        etcd::Error::Timeout(_) => true,
        etcd::Error::Failed(cause) => cause.contains("leader") || cause.contains("timed out"),
    }
}

async fn probe(endpoint: &str, tls: Option<&ClientTls>, login: Option<&Login>) -> Result<Member, Fault> {
    let mut client = etcd::connect(endpoint, tls).await.map_err(Fault::unanswered)?;
    let login_stalled = match login {
        Some(login) => match log_in(&mut client, login).await {
            Ok(_) => false,
            Err(error) if suggests_no_quorum(&error) => true,
            Err(error) => return Err(Fault::unanswered(error)),
        },
        None => false,
    };
    let status = match etcd::within(CALL_DEADLINE, client.status()).await {
        Ok(status) => status,
        // A login needs quorum and Status does not. So an auth error from Status shows that the member is alive.
        Err(error) if login_stalled && is_refusal(&error.to_string()) => {
            return Err(Fault { lacks_quorum: true, ..Fault::unanswered(NO_QUORUM) });
        }
        Err(error) => return Err(Fault::unanswered(error)),
    };
    let header = status.header().ok_or_else(|| Fault::unanswered("the answer had no header"))?;
    let (id, cluster_id) = (MemberId(header.member_id()), ClusterId(header.cluster_id()));
    let fault = |reason: &str| Fault { cluster_id: Some(cluster_id), ..Fault::unanswered(reason) };
    if status.errors().iter().any(|error| is_corruption_of(error, id)) {
        return Err(fault("it has a CORRUPT alarm"));
    }
    let read = if login_stalled { None } else { Some(etcd::linearizable_read(&mut client, CALL_DEADLINE).await) };
    let confirmed = match read {
        Some(Ok(header)) => Some(header.revision()),
        Some(Err(error)) if !suggests_no_quorum(&error) => return Err(fault(&error.to_string())),
        _ => None,
    };
    let member = Member {
        endpoint: endpoint.to_owned(),
        name: name_of(&mut client, id).await.unwrap_or_default(),
        client,
        tls: tls.cloned(),
        id,
        cluster_id,
        version: status.version().to_owned(),
        revision: confirmed.unwrap_or(header.revision()),
        is_leader: status.leader() == id.0,
    };
    match confirmed {
        Some(_) => Ok(member),
        // One wording for every symptom, so that status does not change from one attempt to the next.
        None => Err(Fault { lacks_quorum: true, stale: Some(Box::new(member)), ..fault(NO_QUORUM) }),
    }
}

async fn name_of(client: &mut Client, id: MemberId) -> Option<String> {
    let list = etcd::within(NAME_DEADLINE, client.member_list()).await.ok()?;
    Some(list.members().iter().find(|member| member.id() == id.0)?.name().to_owned())
}

/// Status lists every member's alarms, as `memberID:123 alarm:CORRUPT`. One without an ID is about all members.
fn is_corruption_of(error: &str, member: MemberId) -> bool {
    let about = error.split_whitespace().find_map(|word| word.strip_prefix("memberID:"));
    error.contains("alarm:CORRUPT") && about.is_none_or(|id| id == member.0.to_string())
}

/// One outcome for each endpoint, in their order.
async fn gather<'a, F>(endpoints: &'a [String], probe: impl Fn(&'a str) -> F) -> Vec<Result<Member, Fault>>
where
    F: Future<Output = Result<Member, Fault>>,
{
    // Shared, so that an endpoint that is still being retried at the deadline is reported with its last fault.
    let faults = Mutex::new(vec![Fault::unanswered("no answer in time"); endpoints.len()]);
    let (probe, shared) = (&probe, &faults);
    let mut probes = FuturesUnordered::new();
    for (index, endpoint) in endpoints.iter().enumerate() {
        probes.push(async move {
            for _ in 0..CONNECTIONS {
                match probe(endpoint).await {
                    Ok(member) => return Some((index, member)),
                    Err(fault) => {
                        let known = &mut shared.lock().unwrap_or_else(PoisonError::into_inner)[index];
                        // Do not retry: every member would refuse too, and each login costs etcd a password hash.
                        if is_refusal(&fault.reason) {
                            *known = fault;
                            return None;
                        }
                        if fault.cluster_id.is_some() || (known.cluster_id.is_none() && !known.lacks_quorum) {
                            *known = fault;
                        }
                    }
                }
                sleep(PAUSE).await;
            }
            None
        });
    }
    let mut members = Vec::new();
    let mut deadline = Instant::now() + DEADLINE;
    while let Ok(Some(outcome)) = timeout_at(deadline, probes.next()).await {
        if let Some(member) = outcome {
            members.push(member);
            deadline = deadline.min(Instant::now() + GRACE);
        }
    }
    drop(probes);
    let mut outcomes: Vec<_> =
        faults.into_inner().unwrap_or_else(PoisonError::into_inner).into_iter().map(Err).collect();
    for (index, member) in members {
        outcomes[index] = Ok(member);
    }
    outcomes
}

fn decide(
    endpoints: &[String],
    outcomes: Vec<Result<Member, Fault>>,
    without_quorum: WithoutQuorum,
) -> Result<Selection, Error> {
    let mut stale = Vec::new();
    let (mut members, mut skipped, mut clusters, mut lacks_quorum) = (Vec::new(), Vec::new(), Vec::new(), false);
    for (endpoint, outcome) in endpoints.iter().zip(outcomes) {
        let cluster_id = outcome.as_ref().map_or_else(|fault| fault.cluster_id, |member| Some(member.cluster_id));
        clusters.extend(cluster_id.map(|id| (endpoint.clone(), id)));
        match outcome {
            Ok(member) => members.push(member),
            Err(fault) => {
                lacks_quorum |= fault.lacks_quorum;
                stale.extend(fault.stale.map(|member| *member));
                skipped.push(SkippedEndpoint { endpoint: endpoint.clone(), reason: fault.reason });
            }
        }
    }
    if let Some([one, other]) = clusters.windows(2).find(|pair| pair[0].1 != pair[1].1) {
        return Err(Error::MixedClusters(one.clone(), other.clone()));
    }
    members.sort_by_key(|member| member.is_leader);
    match (members.is_empty(), lacks_quorum) {
        (false, _) => Ok(Selection { members, skipped, is_stale: false }),
        _ if without_quorum == WithoutQuorum::Allow && !stale.is_empty() => {
            stale.sort_by_key(|member| Reverse(member.revision));
            skipped.retain(|skip| stale.iter().all(|member| member.endpoint != skip.endpoint));
            Ok(Selection { members: stale, skipped, is_stale: true })
        }
        _ if skipped.iter().any(|skip| is_refusal(&skip.reason)) => Err(Error::Refused(skipped)),
        (true, true) => Err(Error::NoQuorum(skipped)),
        (true, false) => Err(Error::Unavailable(skipped)),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Selects among endpoints that behave as they are named, and returns the virtual time that it took.
    async fn select_among(names: &[&str]) -> (Result<Selection, Error>, Duration) {
        select_or(names, WithoutQuorum::Refuse).await
    }

    async fn select_or(names: &[&str], without_quorum: WithoutQuorum) -> (Result<Selection, Error>, Duration) {
        let endpoints: Vec<String> = names.iter().map(|&name| name.to_owned()).collect();
        // Clients are lazy, and this one is never called.
        let client = &etcd::connect("http://127.0.0.1:1", None).await.unwrap();
        let service_calls = &Cell::new(0);
        let probe = async |endpoint: &str| {
            let cluster_id = ClusterId(if endpoint.ends_with("stranger") { 2 } else { 1 });
            match endpoint {
                "refuses" => return Err(Fault::unanswered("refused")),
                "service" if service_calls.replace(service_calls.get() + 1) < 3 => {
                    return Err(Fault::unanswered("sick"));
                }
                "locked" => return Err(Fault::unanswered("authentication failed")),
                "hangs" => std::future::pending().await,
                "slow" => sleep(GRACE / 2).await,
                _ => {}
            }
            let (name, version, is_leader) = (String::new(), String::new(), endpoint == "leader");
            let (revision, is_isolated) =
                (if endpoint.ends_with("ahead") { 2 } else { 1 }, endpoint.starts_with("isolated"));
            let (endpoint, client) = (endpoint.to_owned(), client.clone());
            let member =
                Member { endpoint, client, tls: None, id: MemberId(1), name, cluster_id, version, revision, is_leader };
            if is_isolated {
                let stale = Some(Box::new(member));
                return Err(Fault {
                    reason: "no read".into(),
                    cluster_id: Some(cluster_id),
                    lacks_quorum: true,
                    stale,
                });
            }
            Ok(member)
        };
        let start = Instant::now();
        (decide(&endpoints, gather(&endpoints, probe).await, without_quorum), start.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_bad_endpoint_in_any_position_costs_at_most_the_grace() {
        for bad in ["refuses", "hangs", "isolated"] {
            for position in 0..3 {
                let mut names = vec!["leader", "slow"];
                names.insert(position, bad);
                let (selection, took) = select_among(&names).await;
                let Selection { members, skipped, .. } = selection.unwrap();
                assert_eq!(members.iter().map(|member| &member.endpoint).collect::<Vec<_>>(), ["slow", "leader"]);
                assert_eq!(skipped.iter().map(|skip| &skip.endpoint).collect::<Vec<_>>(), [bad]);
                assert!(took <= GRACE, "{names:?}: {took:?}");
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_service_in_front_of_sick_members_is_tried_on_new_connections() {
        assert_eq!(select_among(&["service"]).await.0.unwrap().members.len(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn the_most_advanced_stale_member_is_used_only_if_none_has_quorum() {
        for (names, first, is_stale) in [
            (["isolated", "refuses", "isolated ahead"], "isolated ahead", true),
            (["isolated ahead", "refuses", "slow"], "slow", false),
        ] {
            let selection = select_or(&names, WithoutQuorum::Allow).await.0.unwrap();
            assert_eq!((selection.members[0].endpoint.as_str(), selection.is_stale), (first, is_stale));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn failures_say_what_each_endpoint_did() {
        for (names, expected) in [
            (&["isolated", "refuses"], "no member that answers has quorum: isolated (no read); refuses (refused)"),
            (&["hangs", "refuses"], "no endpoint is usable: hangs (no answer in time); refuses (refused)"),
            (&["isolated", "locked"], "an administrator: isolated (no read); locked (authentication failed)"),
            (&["leader", "stranger"], "different clusters: leader is in 1, and stranger is in 2"),
            (&["isolated stranger", "leader"], "different clusters: isolated stranger is in 2, and leader is in 1"),
        ] {
            let message = select_among(names).await.0.err().unwrap().to_string();
            assert!(message.ends_with(expected), "{message}");
        }
    }

    #[test]
    fn only_a_members_own_corruption_or_everyones_disqualifies_it() {
        assert!(is_corruption_of("memberID:12 alarm:CORRUPT ", MemberId(12)));
        assert!(is_corruption_of("alarm:CORRUPT ", MemberId(12)));
        assert!(!is_corruption_of("memberID:123 alarm:CORRUPT ", MemberId(12)));
        assert!(!is_corruption_of("memberID:12 alarm:NOSPACE ", MemberId(12)));
    }
}
