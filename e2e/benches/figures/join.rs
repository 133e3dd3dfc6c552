//! How long a move from a StatefulSet takes, and what its clients notice.

use std::time::Duration;

use quorate_e2e::{ETCD_OLDER_PATCH, Holder, Journey, Source, Writer};
use serde_json::json;
use tokio::time::Instant;

use crate::{
    cluster::{clear, stateful_sets},
    report::{Report, Samples, Target},
};

/// etcd's default.
const ELECTION_TIMEOUT: f64 = 1.0;
const ATTEMPT: Duration = Duration::from_millis(250);
const SELECTOR: &str = r#"[{"op":"replace","path":"/spec/selector","value":{"app":"etcd","etcd_cluster":"NAME"}}]"#;

pub fn move_in(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let baseline = stateful_sets(ns, report.repeats).await?;
        let mut time = Samples::new("Three members with 100 MB, from apply until the source is out", "s");
        let mut pause = Samples::new("Longest pause of a writer during the move", "s");
        for round in 0..report.repeats {
            let source = Source::start(ns, 3, ETCD_OLDER_PATCH, "", None).await?;
            let (mut client, value) = (source.etcd.client().await?, "x".repeat(500_000));
            for number in 0..200 {
                client.put(format!("/data/{number}"), value.as_str(), None).await?;
            }
            let holder = Holder::start(source.etcd.clone()).await?;
            let writer = Writer::through_service(source.etcd.clone(), ATTEMPT).await?;

            let (new, start) = (ns.etcd(&format!("db-{round}")), Instant::now());
            new.apply(json!({}), json!({"size": 3, "bootstrap": {"join": {"endpoints": ["old-client"]}}})).await?;
            new.says("Ready", "Joined", "").await?;
            ns.kubectl(&[
                "patch",
                "service/old-client",
                "--type=json",
                "--patch",
                &SELECTOR.replace("NAME", &new.name),
            ])
            .await?;
            source.hand_over_to(&new).await?;
            time.add(start.elapsed().as_secs_f64());

            // These fail on any write, lease or watch event that is lost.
            let written = writer.stop().await?;
            new.check(&written).await?;
            holder.check(&written).await?;
            pause.add(written.longest_pause.as_secs_f64());
            clear(ns).await?;
        }
        report.add(&time, &baseline, Target::Ratio(8.0));
        report.add(&pause, &Samples::fixed("Election timeout", "s", ELECTION_TIMEOUT), Target::Ratio(1.0));
        Ok(())
    });
}
