//! The API server's record of who wrote what.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::Value;

use crate::{Install, Namespace, Testbed};

/// A write request by a service account, whether it succeeded or not.
#[derive(Clone, Debug)]
pub struct Write {
    /// When the API server received it.
    pub at: Timestamp,
    /// `<namespace>:<service account>`
    pub account: String,
    /// The pod that sent it.
    pub pod: String,
    pub verb: String,
    /// With its subresource, as in `etcdclusters/status`.
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub code: u64,
}

impl Write {
    fn parse(line: &str) -> Result<Self> {
        let event: Value = serde_json::from_str(line)?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (user, object) = (&event["user"], &event["objectRef"]);
        let resource = format!("{}/{}", text(&object["resource"]), text(&object["subresource"]));
        Ok(Self {
            at: text(&event["requestReceivedTimestamp"]).parse()?,
            account: text(&user["username"]).trim_start_matches("system:serviceaccount:").into(),
            pod: text(&user["extra"]["authentication.kubernetes.io/pod-name"][0]),
            verb: text(&event["verb"]),
            resource: resource.trim_end_matches('/').into(),
            namespace: text(&object["namespace"]),
            name: text(&object["name"]),
            code: event["responseStatus"]["code"].as_u64().unwrap_or_default(),
        })
    }

    pub fn succeeded(&self) -> bool {
        (200..300).contains(&self.code)
    }
}

impl Testbed {
    /// Oldest first. A request is logged once it has been answered.
    pub async fn writes_since(&self, since: Timestamp) -> Result<Vec<Write>> {
        let log = tokio::fs::read_to_string(self.state.join("log/audit.jsonl")).await?;
        // The last line may be half written.
        let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let mut writes = lines.map(Write::parse).collect::<Result<Vec<_>>>()?;
        writes.retain(|write| write.at >= since);
        writes.sort_by_key(|write| write.at);
        Ok(writes)
    }
}

impl Namespace {
    /// The operators' writes to this namespace.
    pub async fn writes_since(&self, since: Timestamp) -> Result<Vec<Write>> {
        let mut writes = self.testbed.writes_since(since).await?;
        writes.retain(|write| write.namespace == self.name);
        Ok(writes)
    }
}

impl Install {
    /// Its writes to any namespace, those to its Lease included.
    pub async fn writes_since(&self, since: Timestamp) -> Result<Vec<Write>> {
        let account = format!("{}:{}", self.namespace, self.name());
        let mut writes = self.testbed.writes_since(since).await?;
        writes.retain(|write| write.account == account);
        Ok(writes)
    }
}

/// Checks that each of one install's writes that took effect came from the pod that last wrote the Lease, and less
/// than `lease` after that. Starts at the first write to the Lease.
pub fn check_only_holders_wrote(writes: &[Write], lease: Duration) -> Result<()> {
    let mut writes = writes.iter().filter(|write| write.succeeded()).skip_while(|write| write.resource != "leases");
    let mut renewal = writes.next().context("nobody wrote the Lease")?;
    for write in writes {
        if write.resource == "leases" {
            renewal = write;
            continue;
        }
        let held = write.pod == renewal.pod && write.at.duration_since(renewal.at).unsigned_abs() < lease;
        ensure!(held, "a write without the lease: {write:#?}\nThe last write to the Lease: {renewal:#?}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(writes: &[(i64, &str, &str, u64)]) -> Result<()> {
        let writes = writes.iter().map(|&(second, pod, resource, code)| {
            let event = serde_json::json!({
                "requestReceivedTimestamp": Timestamp::from_second(second).unwrap(),
                "user": {"extra": {"authentication.kubernetes.io/pod-name": [pod]}},
                "objectRef": {"resource": resource},
                "responseStatus": {"code": code},
            });
            Write::parse(&event.to_string()).unwrap()
        });
        check_only_holders_wrote(&writes.collect::<Vec<_>>(), Duration::from_secs(10))
    }

    #[test]
    fn holders_may_write_in_turn() {
        check(&[(0, "a", "leases", 200), (1, "a", "pods", 201), (2, "b", "leases", 200), (3, "b", "pods", 201)])
            .unwrap();
    }

    #[test]
    fn a_write_after_a_takeover_is_caught_unless_it_was_refused() {
        check(&[(0, "a", "leases", 200), (2, "b", "leases", 200), (3, "a", "pods", 201)]).unwrap_err();
        check(&[(0, "a", "leases", 200), (2, "b", "leases", 200), (3, "a", "pods", 409)]).unwrap();
    }

    #[test]
    fn a_write_after_expiry_is_caught() {
        check(&[(0, "a", "leases", 200), (9, "a", "leases", 504), (11, "a", "pods", 201)]).unwrap_err();
    }
}
