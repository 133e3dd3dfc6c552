//! How soon a standby holds the lease.

use anyhow::Context;
use quorate_e2e::{Journey, Operator};
use tokio::time::Instant;

use crate::{
    cluster::seconds,
    process::Process,
    report::{Report, Samples, Target},
};

pub fn handover(report: &mut Report) {
    Journey::alone().run(async |ns| {
        let install = ns.operator(Operator::Cluster);
        let lease = f64::from(install.lease().await?.lease_duration_seconds.context("the Lease has no duration")?);
        // A killed process would be restarted and resume its own lease. A stopped one is as silent as a dead node.
        for (what, signal, most) in
            [("Handover after SIGTERM", "TERM", lease / 15.0), ("Handover after a crash", "STOP", lease + 1.0)]
        {
            let mut samples = Samples::new(what, "s");
            for _ in 0..report.repeats {
                let (replicas, holder) = (install.scale(2).await?, install.holder().await?);
                let standby = replicas.iter().find(|replica| replica.name != holder.name).context("no standby")?;
                let (process, renewed) = (Process::of(&holder.pod)?, install.lease().await?.renew_time);
                // Right after a renewal, which is the worst moment.
                seconds(Instant::now(), async || Ok(install.lease().await?.renew_time != renewed)).await?;
                let start = Instant::now();
                process.signal(signal)?;
                let is_taken = async || Ok(install.lease().await?.holder_identity == Some(standby.identity()));
                samples.add(seconds(start, is_taken).await?);
                if signal == "STOP" {
                    process.signal("CONT")?;
                }
                install.delete(&holder).await?;
            }
            report.add(&samples, &Samples::fixed("The lease", "s", lease), Target::AtMost(most));
        }
        Ok(())
    });
}
