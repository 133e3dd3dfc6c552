//! Turns a step into writes.

use super::write::{EtcdCall, Write};
use crate::{
    steps::{Action, Call, Disruption, Step},
    view::{ClusterView, VersionCall},
};

pub(super) fn carry_out(view: &ClusterView, step: &Step, writes: &mut Vec<Write>) {
    let settings = &view.wanted.settings;
    writes.extend(step.actions.iter().map(|action| match action {
        Action::Call { via, call } => Write::Etcd { via: via.clone(), call: etcd_call(call) },
        Action::DeleteUnboundClaim(volume) => Write::DeleteVolume(volume.clone()),
        Action::CheckImage { member, node } => Write::CreateImageCheck {
            member: member.clone(),
            node: node.clone(),
            settings: Box::new(settings.value.clone()),
        },
    }));
    let Some(disruption) = &step.disruption else { return };
    writes.push(match disruption {
        Disruption::EvictPod(pod) => Write::EvictPod(pod.clone()),
        Disruption::DeletePod(pod) => Write::DeletePod(pod.clone()),
        Disruption::ChangeImage(pod) => {
            Write::SetPodSettings { pod: pod.clone(), settings: Box::new(settings.clone()), changes_image: true }
        }
        Disruption::RemoveMember { via, id } => Write::Etcd { via: via.clone(), call: EtcdCall::Remove(*id) },
        Disruption::Defragment { member } => Write::Etcd { via: member.clone(), call: EtcdCall::Defragment },
        Disruption::Hibernate(pods) => return writes.extend(pods.iter().cloned().map(Write::DeletePod)),
        // The old members have no records any more, so `cleanup` stops their pods.
        Disruption::SwitchToRestoredData => return,
    });
}

fn etcd_call(call: &Call) -> EtcdCall {
    match *call {
        Call::AddLearner { ref peer_url } => EtcdCall::AddLearner { peer_url: peer_url.clone() },
        Call::Promote(id) => EtcdCall::Promote(id),
        Call::MoveLeader(id) => EtcdCall::MoveLeader(id),
        Call::Disarm(alarm) => EtcdCall::Disarm(alarm),
        Call::Version(VersionCall::EnableDowngrade { minor }) => EtcdCall::EnableDowngrade { minor },
        Call::Version(VersionCall::CancelDowngrade) => EtcdCall::CancelDowngrade,
        Call::Version(VersionCall::PadLog(left)) => EtcdCall::PadLog(left),
    }
}
