//! Faults and edits of one cluster.

use std::{os::unix::fs::MetadataExt, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use quorate_e2e::{Etcd, Namespace, eventually, holds, within};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{Draw, Outcome, damage, lasting};
use crate::{
    ledger::Effect,
    subject::{Kind, Subject, users},
};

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
    DamageDatabase,
    DamageWal,
    FillVolume,
    DeleteServices,
    /// The seed of a whole restore, or the pod of a drill or of a restore of keys.
    DeleteRestorePod,
    Scale,
    Hibernate,
    ChangeVersion,
    Roll,
    RotateCa,
    RotateTokenKey,
    ChangeUsers,
}

/// Those that any etcd on volumes must outlast.
pub const OF_ANY_POD: [Fault; 3] = [Fault::KillMember, Fault::FreezeMember, Fault::DeletePod];

impl Fault {
    pub fn of(kind: Kind) -> Vec<Self> {
        use Fault::*;
        let all = [
            KillMember,
            KillMember,
            KillAllMembers,
            FreezeMember,
            CutFromPeers,
            DeletePod,
            EvictPod,
            DeleteServices,
            Scale,
        ];
        let own: &[Self] = match kind {
            Kind::Durable => &[
                WipeVolume,
                DamageWal,
                FillVolume,
                DeleteRestorePod,
                Hibernate,
                ChangeVersion,
                RotateTokenKey,
                ChangeUsers,
            ],
            Kind::Rotating => {
                &[WipeVolume, DeleteClaim, DamageDatabase, DamageWal, FillVolume, ChangeVersion, RotateCa]
            }
            Kind::Fleeting => &[ChangeVersion, Roll],
            // A restore leaves the data on one member for a while, so nothing here destroys any.
            Kind::Restored => &[DeleteRestorePod, Roll],
        };
        [&all, own].concat()
    }

    pub fn effect(self) -> Effect {
        if self == Self::CutFromPeers { Effect::CutsOff } else { Effect::MayPause }
    }

    fn destroys_data(self, kind: Kind) -> bool {
        matches!(self, Self::WipeVolume | Self::DeleteClaim | Self::DamageDatabase | Self::DamageWal)
            || (kind == Kind::Fleeting && matches!(self, Self::DeletePod | Self::EvictPod))
    }
}

pub async fn inject(draw: &Draw<Fault>, subject: &Subject, versions: &[String]) -> Outcome {
    let etcd = &subject.etcd;
    // Otherwise the next fault would hide most recoveries.
    if draw.pick >> 8 & 1 == 0 {
        let _ = timeout(WAIT * 3, subject.writer.progress()).await;
    }
    let chosen = async {
        if draw.fault.destroys_data(subject.kind) {
            within(WAIT, "a copy to spare", async || holds!(subject.is_whole().await?, "some member is down")).await?;
        }
        timeout(WAIT, etcd.pods()).await.context("the API hangs")?
    };
    let pods = match chosen.await.with_context(|| etcd.name.clone()) {
        Ok(pods) => pods,
        Err(error) => return Ok(Err(error)),
    };
    draw.began.set(Timestamp::now());
    match (draw.fault, draw.among(&pods)) {
        (Fault::Hibernate, _) => hibernate(draw, etcd).await,
        (Fault::FillVolume, Ok(pod)) => fill_volume(draw, &etcd.namespace, pod.name_any()).await,
        _ => Ok(attempt(draw, subject, &pods, versions).await.with_context(|| etcd.name.clone())),
    }
}

/// One of [`OF_ANY_POD`], for any pod of the namespace.
pub async fn inject_in(draw: &Draw<Fault>, ns: &Namespace) -> Result<String> {
    disturb(draw, ns, draw.among(&ns.pods("").await?)?).await
}

async fn disturb(draw: &Draw<Fault>, ns: &Namespace, pod: &Pod) -> Result<String> {
    match draw.fault {
        Fault::KillMember => ns.testbed.signal(pod, "SIGKILL").await?,
        Fault::FreezeMember => {
            ns.testbed.signal(pod, "SIGSTOP").await?;
            sleep(draw.length).await;
            // It may have been stopped for good meanwhile.
            let _ = ns.testbed.signal(pod, "SIGCONT").await;
        }
        Fault::DeletePod | Fault::DeleteRestorePod => {
            drop(ns.api::<Pod>().delete(&pod.name_any(), &Default::default()).await?)
        }
        other => bail!("{other:?} needs a cluster"),
    }
    Ok(pod.name_any())
}

async fn attempt(draw: &Draw<Fault>, subject: &Subject, pods: &[Pod], versions: &[String]) -> Result<String> {
    let (etcd, ns, testbed) = (&subject.etcd, &subject.etcd.namespace, &subject.etcd.namespace.testbed);
    let pod = draw.among(pods)?;
    let name = pod.name_any();
    let edit = async |spec: serde_json::Value| etcd.edit(spec.clone()).await.map(|()| format!("{} {spec}", etcd.name));
    let annotate = async |key: &str| {
        let request =
            json!({"metadata": {"annotations": {format!("etcd.database.coreos.com/{key}"): draw.pick.to_string()}}});
        ns.objects("EtcdCluster").patch(&etcd.name, &Default::default(), &kube::api::Patch::Merge(request)).await?;
        Ok(etcd.name.clone())
    };
    // `pick` has chosen the pod, and its higher bits choose the damage.
    let damage = async |all: &[damage::Damage]| {
        let number = (draw.pick >> 9) % all.len();
        etcd.damage(&name, all[number]).await.map(|()| format!("{name}, in way {number}"))
    };
    match draw.fault {
        Fault::KillAllMembers => {
            let kills = join_all(pods.iter().map(|pod| testbed.signal(pod, "SIGKILL"))).await;
            ensure!(kills.iter().any(Result::is_ok), "none is running");
            Ok(etcd.name.clone())
        }
        Fault::CutFromPeers => {
            let members = etcd.members().await?;
            let _cut = testbed.cut_from_peers(draw.among(&members)?).await?;
            sleep(draw.length).await;
            Ok(draw.among(&members)?.name.clone())
        }
        Fault::EvictPod => etcd.evict(&name).await?.then_some(name).context("the budget allows no eviction"),
        Fault::WipeVolume => etcd.damage(&name, |data| std::fs::remove_dir_all(data)).await.map(|()| name),
        Fault::DamageDatabase => damage(&damage::OF_DATABASE).await,
        Fault::DamageWal => damage(&damage::OF_WAL).await,
        Fault::DeleteClaim => ns.kubectl(&["delete", "--wait=false", "pvc,pod", &name]).await.map(|_| name),
        Fault::DeleteServices => {
            ns.kubectl(&["delete", "--wait=false", "service", &etcd.name, &format!("{}-client", etcd.name)]).await?;
            Ok(etcd.name.clone())
        }
        Fault::DeleteRestorePod => {
            let mut pods = ns.pods("").await?;
            pods.retain(|pod| pod.name_any().contains(&etcd.name) && !pod.labels().contains_key("etcd_node"));
            disturb(draw, ns, draw.among(&pods)?).await
        }
        Fault::Scale => {
            let size = ns.get("EtcdCluster", &etcd.name).await?["spec"]["size"].take();
            edit(json!({"size": if size == 3 { *draw.among(&[4, 5])? } else { 3 }})).await
        }
        Fault::ChangeVersion => edit(json!({"version": next_version(draw, subject, versions).await?})).await,
        Fault::Roll => edit(json!({"pod": {"annotations": {"roll": draw.pick.to_string()}}})).await,
        Fault::RotateCa => annotate("rotate-ca").await,
        Fault::RotateTokenKey => annotate("rotate-token-key").await,
        Fault::ChangeUsers => edit(json!({"auth": {"users": users(draw.pick)}})).await.map(|_| etcd.name.clone()),
        _ => disturb(draw, ns, pod).await,
    }
}

/// The wake may come at any point of the way down.
async fn hibernate(draw: &Draw<Fault>, etcd: &Etcd) -> Outcome {
    let stopped = etcd.edit(json!({"size": 0})).await;
    sleep(draw.length).await;
    let phase = eventually("the wake", async || {
        let phase = etcd.status().await?["hibernation"]["phase"].take();
        etcd.edit(json!({"size": 3})).await.map(|()| phase)
    });
    let phase = phase.await?;
    Ok(stopped.map(|()| format!("{}, woken when {phase}", etcd.name)))
}

async fn fill_volume(draw: &Draw<Fault>, ns: &Namespace, claim: String) -> Outcome {
    let directory = match ns.claim_directory(&claim).await {
        Ok(directory) => directory,
        Err(error) => return Ok(Err(error)),
    };
    let filled = ns.fill_volume(&claim).await;
    // Its claim may be deleted meanwhile, and a power cut unmounts it for a moment.
    let image = directory.with_extension("img");
    let free = eventually("the volume to be freed", async || {
        let Ok(image) = image.metadata() else { return Ok(()) };
        ensure!(directory.metadata()?.dev() != image.dev(), "it is not mounted");
        for file in std::fs::read_dir(&directory)? {
            let file = file?;
            if file.file_name().to_string_lossy().starts_with("ballast") {
                std::fs::remove_file(file.path())?;
            }
        }
        // Or a later power cut would fill it again, for good.
        Ok(std::fs::File::open(&directory)?.sync_all()?)
    });
    lasting(draw.length, Ok(claim), free).await.map(|claim| filled.and(claim))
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
