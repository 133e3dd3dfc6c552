//! Tells a dead node from a slow etcd, sooner than a call's deadline would.

use std::{net::SocketAddr, time::Duration};

use futures::future::select_all;
use tokio::{net::TcpStream, time::timeout};

/// A node's kernel takes or refuses a connection at once, however slow its etcd is.
const CONNECT_DEADLINE: Duration = Duration::from_millis(700);
pub(super) const UNREACHABLE: &str = "its address takes no connection";

/// One port is not enough: an etcd that starts without quorum never accepts on its client port, so that queue fills.
pub(super) async fn is_unreachable(ports: [SocketAddr; 2]) -> bool {
    timeout(CONNECT_DEADLINE, select_all(ports.map(|port| Box::pin(TcpStream::connect(port))))).await.is_err()
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    #[tokio::test]
    async fn a_member_with_a_full_queue_on_one_port_is_not_taken_for_a_dead_node() {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let (listener, other) = (socket.listen(1).unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (full, mut queued) = (listener.local_addr().unwrap(), Vec::new());
        while let Ok(connection) = timeout(CONNECT_DEADLINE, TcpStream::connect(full)).await {
            queued.push(connection.unwrap());
        }
        assert!(is_unreachable([full, full]).await);
        assert!(!is_unreachable([full, other.local_addr().unwrap()]).await);
    }
}
