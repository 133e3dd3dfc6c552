//! Checks a settled cluster's health between two reconciles. It decides nothing: a failure only triggers a reconcile.
//!
//! etcd's `/health` succeeds only without an alarm, and after a read that a quorum has confirmed. It needs neither a
//! certificate nor a login. The connection is kept, so the answers come from one process for as long as it lasts.

use std::{net::SocketAddr, time::Duration};

use futures::future::try_join_all;
use http_body_util::{BodyExt, Limited};
use hyper::{Request, StatusCode, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep_until, timeout},
};

/// Short, because the reconcile that follows waits for the same member again.
const DEADLINE: Duration = Duration::from_secs(1);
const LONGEST_ANSWER: usize = 1024;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Asks the members' metrics listeners in every period, and returns at the first failure.
///
/// That is never before one period has passed, so members that cannot be asked this way get a reconcile in each.
pub(super) async fn until_failure(members: Vec<SocketAddr>, period: Duration) -> Failure {
    let mut due = Instant::now() + period;
    let connections = all(members.iter().map(TcpStream::connect)).await;
    sleep_until(due).await;
    let mut connections = match connections {
        Ok(connections) => connections,
        Err(failure) => return failure,
    };
    loop {
        due = Instant::now() + period;
        if let Err(failure) = all(connections.iter_mut().map(ask).collect::<Vec<_>>()).await {
            return failure;
        }
        sleep_until(due).await;
    }
}

async fn all<T, E: Into<Failure>>(
    calls: impl IntoIterator<Item = impl Future<Output = Result<T, E>>>,
) -> Result<Vec<T>, Failure> {
    timeout(DEADLINE, try_join_all(calls)).await?.map_err(Into::into)
}

/// hyper only borrows the socket. A pooled connection would hold its buffers while idle, for thousands of members.
async fn ask(connection: &mut TcpStream) -> Result<(), Failure> {
    let request = Request::get("/health").header(HOST, connection.peer_addr()?.to_string()).body(String::new())?;
    let (mut sender, driver) = http1::handshake(TokioIo::new(connection)).await?;
    let exchange = async {
        let (head, body) = sender.send_request(request).await?.into_parts();
        Limited::new(body, LONGEST_ANSWER).collect().await?;
        if head.status == StatusCode::OK { Ok(()) } else { Err(format!("/health answers {}", head.status).into()) }
    };
    tokio::select! {
        outcome = exchange => outcome,
        _ = driver => Err("the connection was closed".into()),
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
    };

    use super::*;

    const PERIOD: Duration = Duration::from_millis(10);
    const HEALTHY: &str = "HTTP/1.1 200 OK\r\ncontent-length: 17\r\n\r\n{\"health\":\"true\"}";
    const ALARMED: &str = "HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\n\r\n";

    /// Gives these answers on one connection, where an empty one is silence, and then closes it.
    async fn member(answers: Vec<&'static str>) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
            for answer in answers {
                while lines.next_line().await.ok().flatten().is_some_and(|line| !line.is_empty()) {}
                let _hung_up = lines.get_mut().write_all(answer.as_bytes()).await;
            }
        });
        address
    }

    #[tokio::test]
    async fn one_member_that_fails_falls_silent_or_goes_ends_it() {
        // Each stays until it is asked again. Hanging up sooner would race with its last answer.
        for (ending, failure) in [(vec![ALARMED, ""], "503"), (vec!["", ""], "deadline"), (vec![""], "connection")] {
            let failing = member([vec![HEALTHY; 3], ending].concat()).await;
            let said = until_failure(vec![member(vec![HEALTHY; 9]).await, failing], PERIOD).await.to_string();
            assert!(said.contains(failure), "{said}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_closed_port_costs_no_more_than_a_reconcile_in_each_period() {
        let closed = tokio::net::TcpSocket::new_v4().unwrap();
        closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let (start, period) = (Instant::now(), Duration::from_secs(5));
        until_failure(vec![closed.local_addr().unwrap()], period).await;
        assert_eq!(start.elapsed().as_secs(), period.as_secs());
    }
}
