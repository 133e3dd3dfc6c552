//! Faults and edits of one cluster.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use kube::ResourceExt;
use quorate_e2e::{holds, within};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{Draw, Outcome};
use crate::subject::{Kind, Subject};

const WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    KillMember,
    KillAllMembers,
    FreezeMember,
    CutFromPeers,
    DeletePod,
    EvictPod,
    WipeVolume,
    DeleteClaim,
    DeleteServices,
    Scale,
    ChangeVersion,
    Roll,
    RotateCa,
}

impl Fault {
    pub fn of(kind: Kind) -> Vec<Self> {
        use Fault::*;
        let all = [KillMember, KillAllMembers, FreezeMember, CutFromPeers, DeletePod, EvictPod, DeleteServices, Scale];
        let own: &[Self] = match kind {
            Kind::Durable => &[WipeVolume, DeleteClaim, ChangeVersion, ChangeVersion, Roll],
            Kind::Rotating => &[WipeVolume, DeleteClaim, ChangeVersion, RotateCa],
            Kind::Fleeting => &[ChangeVersion, Roll],
        };
        [&all, own].concat()
    }

    fn destroys_data(self, kind: Kind) -> bool {
        matches!(self, Self::WipeVolume | Self::DeleteClaim)
            || (kind == Kind::Fleeting && matches!(self, Self::DeletePod | Self::EvictPod))
    }
}

pub async fn inject(draw: &Draw<Fault>, subject: &Subject, versions: &[String]) -> Outcome {
    Ok(attempt(draw, subject, versions).await.with_context(|| subject.etcd.name.clone()))
}

async fn attempt(draw: &Draw<Fault>, subject: &Subject, versions: &[String]) -> Result<String> {
    let (etcd, ns, testbed) = (&subject.etcd, &subject.etcd.namespace, &subject.etcd.namespace.testbed);
    if draw.fault.destroys_data(subject.kind) {
        let is_whole = async || holds!(subject.is_whole().await?, "some member is down");
        within(WAIT * 2, "a copy to spare", is_whole).await?;
    }
    let pods = timeout(WAIT, etcd.pods()).await.context("the API hangs")??;
    let pod = draw.among(&pods)?;
    let name = pod.name_any();
    let edit = async |spec: serde_json::Value| etcd.edit(spec.clone()).await.map(|()| format!("{} {spec}", etcd.name));
    match draw.fault {
        Fault::KillMember => testbed.signal(pod, "SIGKILL").await?,
        Fault::KillAllMembers => {
            let kills = join_all(pods.iter().map(|pod| testbed.signal(pod, "SIGKILL"))).await;
            ensure!(kills.iter().any(Result::is_ok), "none is running");
            return Ok(etcd.name.clone());
        }
        Fault::FreezeMember => {
            testbed.signal(pod, "SIGSTOP").await?;
            sleep(draw.length).await;
            // It may have been stopped for good meanwhile.
            let _ = testbed.signal(pod, "SIGCONT").await;
        }
        Fault::CutFromPeers => {
            let members = etcd.members().await?;
            let _cut = testbed.cut_from_peers(draw.among(&members)?).await?;
            sleep(draw.length).await;
            return Ok(draw.among(&members)?.name.clone());
        }
        Fault::DeletePod => drop(ns.kubectl(&["delete", "--wait=false", "pod", &name]).await?),
        Fault::EvictPod => ensure!(etcd.evict(&name).await?, "the budget allows no eviction"),
        Fault::WipeVolume => etcd.damage(&name, |data| std::fs::remove_dir_all(data)).await?,
        Fault::DeleteClaim => drop(ns.kubectl(&["delete", "--wait=false", "pvc,pod", &name]).await?),
        Fault::DeleteServices => {
            ns.kubectl(&["delete", "--wait=false", "service", &etcd.name, &format!("{}-client", etcd.name)]).await?;
            return Ok(etcd.name.clone());
        }
        Fault::Scale => {
            let size = ns.get("EtcdCluster", &etcd.name).await?["spec"]["size"].take();
            let others: Vec<_> = [3, 3, 4, 5].into_iter().filter(|other| size != *other).collect();
            return edit(json!({"size": draw.among(&others)?})).await;
        }
        Fault::ChangeVersion => return edit(json!({"version": next_version(draw, subject, versions).await?})).await,
        Fault::Roll => return edit(json!({"pod": {"annotations": {"roll": draw.pick.to_string()}}})).await,
        Fault::RotateCa => {
            let request = format!("etcd.database.coreos.com/rotate-ca={}", draw.pick);
            ns.kubectl(&["annotate", "--overwrite", "etcdcluster", &etcd.name, &request]).await?;
            return Ok(etcd.name.clone());
        }
    }
    Ok(name)
}

/// Picks a version next to the running one. An upgrade in progress is sometimes reverted, but never extended.
async fn next_version(draw: &Draw<Fault>, subject: &Subject, versions: &[String]) -> Result<String> {
    let object = subject.etcd.namespace.get("EtcdCluster", &subject.etcd.name).await?;
    let running = &object["status"]["currentVersion"];
    let place = versions.iter().position(|version| running == version).context("it runs no known version")?;
    if running != &object["spec"]["version"] {
        ensure!(draw.pick.is_multiple_of(3), "a change is under way");
        return Ok(versions[place].clone());
    }
    ensure!(object["status"]["observedGeneration"] == object["metadata"]["generation"], "its status is out of date");
    let neighbours: Vec<_> = (0..versions.len()).filter(|other| other.abs_diff(place) == 1).collect();
    Ok(versions[*draw.among(&neighbours)?].clone())
}
