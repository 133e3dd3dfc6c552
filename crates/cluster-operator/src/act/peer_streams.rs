//! Makes members give up the connections on which they write to, or as, a member that has no leader.
//!
//! From 3.5 on, etcd does not time these streams out. After a partition they stay silent until TCP retransmits, which
//! takes up to as long again as the partition did. A member keeps only the newest stream that was asked for in a peer's
//! name. So one that is opened and closed makes it dial that peer for each message, until the peer comes back.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use futures::future::{join_all, try_join_all};
use http_body_util::{BodyExt, Limited};
use hyper::Request;
use quorate_core::{
    api::{ClusterId, MemberId},
    etcd::{ClientTls, tls_of},
};
use quorate_net::{BoxError, Client, Connector, Tls};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep_until, timeout},
};

use crate::names::{METRICS_PORT, PEER_PORT};

const PERIOD: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(2);
/// A reset loses a few messages, so elections get this long between two.
const SPACING: Duration = Duration::from_secs(10);
const LONGEST_ANSWER: usize = 1024;
/// One for log entries, and one for all other messages.
const STREAMS: [&str; 2] = ["msgapp", "message"];

#[derive(Clone, PartialEq, Eq)]
pub(super) struct PeerStreams {
    pub cluster: ClusterId,
    pub members: Vec<Peer>,
    pub tls: Option<ClientTls>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Peer {
    pub id: MemberId,
    pub url: String,
    pub address: IpAddr,
}

impl PeerStreams {
    pub async fn keep_resetting(self) {
        let mut schedule = Schedule::default();
        loop {
            let now = Instant::now();
            let answers = self.members.iter().map(|member| timeout(PERIOD, member.is_leaderless()));
            let answers: Vec<_> = join_all(answers).await.into_iter().map(|answer| answer.ok()?.ok()).collect();
            let resets = schedule.due(answers, now).into_iter().map(async |(from, to)| {
                let (writer, reader) = (&self.members[from], self.members[to].id);
                // Messages to a reader that is still cut off would hang on the writer's idle connections, and with
                // those all later ones, since etcd sends four at a time and gives them no timeout either.
                timeout(PERIOD, TcpStream::connect((self.members[to].address, PEER_PORT))).await.ok()?.ok()?;
                let resets = try_join_all(STREAMS.map(|stream| self.reset(writer, reader, stream)));
                // While a peer port is cut off it stays due, so that the reset comes as soon as it can help.
                let failure = timeout(DEADLINE, resets).await.ok()?.err();
                tracing::debug!(from = %writer.id, to = %reader, ?failure, "reset a member's streams");
                Some(((from, to), now))
            });
            schedule.last_resets.extend(join_all(resets).await.into_iter().flatten());
            sleep_until(now + PERIOD).await;
        }
    }

    async fn reset(&self, writer: &Peer, reader: MemberId, stream: &str) -> Result<(), BoxError> {
        let address = SocketAddr::new(writer.address, PEER_PORT);
        // etcd learns of the close only from a write that fails, and loses the messages up to that one.
        let connector = Connector::new(tls_of(self.tls.as_ref())?, SPACING).resetting_on_close();
        let connector = connector.with_route(move |_, _| Some(address));
        let request = Request::get(format!("{}/raft/stream/{stream}/{reader}", writer.url))
            // etcd only checks that it is 3 or later.
            .header("X-Server-Version", "3.5.0")
            .header("X-Etcd-Cluster-ID", self.cluster.to_string())
            .header("X-Raft-To", writer.id.to_string());
        let status = Client::new(connector).send(request.body(String::new())?).await?.status();
        if status.is_success() { Ok(()) } else { Err(format!("etcd answers {status}").into()) }
    }
}

impl Peer {
    async fn is_leaderless(&self) -> Result<bool, BoxError> {
        let url = format!("http://{}/health?exclude=NOSPACE", SocketAddr::new(self.address, METRICS_PORT));
        let client = Client::new(Connector::new(Tls::default(), PERIOD));
        let answer = client.send(Request::get(url).body(String::new())?).await?;
        let page = Limited::new(answer.into_body(), LONGEST_ANSWER).collect().await?.to_bytes();
        Ok(str::from_utf8(&page)?.contains("RAFT NO LEADER"))
    }
}

/// Members are known by their places in the list.
#[derive(Default)]
struct Schedule {
    last_answers: Vec<Option<bool>>,
    last_resets: BTreeMap<(usize, usize), Instant>,
}

impl Schedule {
    /// Takes whether each member is leaderless, or `None` for one that is silent. Returns writers with their readers.
    fn due(&mut self, answers: Vec<Option<bool>>, now: Instant) -> Vec<(usize, usize)> {
        // One answer may only have met an election, or a start.
        let is_lost = |member| [&answers, &self.last_answers].iter().all(|all| all.get(member) == Some(&Some(true)));
        let pairs = (0..answers.len()).flat_map(|from| (0..answers.len()).map(move |to| (from, to)));
        let due = pairs.filter(|&(from, to)| {
            let is_recent = self.last_resets.get(&(from, to)).is_some_and(|last| now < *last + SPACING);
            from != to && answers[from].is_some() && (is_lost(from) || is_lost(to)) && !is_recent
        });
        let due = due.collect();
        self.last_answers = answers;
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_streams_of_a_member_that_stays_leaderless_are_reset_and_not_often() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        let answers = || vec![Some(false), Some(false), Some(true), None];
        assert_eq!(schedule.due(answers(), now), []);
        let all = [(0, 2), (1, 2), (2, 0), (2, 1), (2, 3)];
        assert_eq!(schedule.due(answers(), now), all);
        schedule.last_resets.insert((0, 2), now);
        assert_eq!(schedule.due(answers(), now + SPACING / 2), all[1..]);
        assert_eq!(schedule.due(answers(), now + SPACING), all);
        assert_eq!(schedule.due(vec![Some(false); 4], now + SPACING), []);
    }
}
