//! etcd's supported paths between versions.

use quorate_core::{
    api::{MemberState, MemberStatus},
    reason::{Finding, Reason},
};
use semver::Version;

use super::{Check, Planner, goal::Goal};
use crate::{
    objects::EtcdCall,
    observe::{Crash, PodState, PodView},
};

/// Learners came with 3.4. Only an adopted cluster can be older.
const OLDEST_MINOR: u64 = 4;
const NEWEST_KNOWN_MINOR: u64 = 7;
/// The Downgrade call works from 3.6.
const OLDEST_DOWNGRADE_TARGET: u64 = 5;
/// The patch that every member must have before the next minor version.
const UPGRADE_FLOORS: [Version; 2] = [Version::new(3, 5, 32), Version::new(3, 6, 11)];

pub(super) const MEANWHILE: &str = "Other edits to the pods wait too, unless spec.version is set back.";

#[derive(Debug, Default, PartialEq)]
pub(super) struct Path {
    pub hold: Option<Finding>,
    pub call: Option<EtcdCall>,
}

/// Where the members stand.
struct Standing {
    lowest: Version,
    highest: Version,
    /// Some member has been told to run the target's minor version, or may have.
    under_way: bool,
    all_healthy: bool,
    has_learner: bool,
    cluster_minor: Option<u64>,
    highest_storage_minor: Option<u64>,
    downgrading: bool,
}

/// Reads a version without its suffix, which images use for their own builds, as in `3.5.21-0`.
fn parse(text: &super::EtcdVersion) -> Option<Version> {
    text.release()
}

pub(super) fn minor(text: &super::EtcdVersion) -> Option<u64> {
    parse(text).map(|version| version.minor)
}

impl Planner<'_> {
    pub(super) fn prepare_version(&mut self, goal: &Goal) -> Option<Finding> {
        self.call(goal.version_call.clone().filter(|call| !matches!(call, EtcdCall::PadLog(_)))?, None);
        Some(goal.hold.clone().unwrap_or(Reason::PreparingVersionChange.because("Cancelling the downgrade.")))
    }

    pub(super) fn version_path(&self, target: &super::EtcdVersion) -> Path {
        let oldest = self.members().iter().filter_map(|member| minor(&member.version)).fold(OLDEST_MINOR, u64::min);
        let Some(target) = parse(target).filter(|it| it.major == 3 && it.minor >= oldest) else {
            return held(format!("\"{target}\" is not an etcd version from 3.{oldest}.0 on"));
        };
        if let Some(founder) = self.founder_of_another_minor(target.minor) {
            let version = &founder.version;
            return held(format!("the first members have begun with {version}, and must reach quorum first"));
        }
        let versions = self.members().iter().filter_map(|member| parse(&member.version));
        let (Some(lowest), Some(highest)) = (versions.clone().min(), versions.max()) else { return Path::default() };
        if !Check::VersionPath.is_on() {
            return Path::default();
        }
        let answers: Vec<_> = self.members().iter().filter_map(|member| self.answer(member)).collect();
        let mut assigned = self.members().iter().filter_map(|member| self.settings(&member.settings));
        let standing = Standing {
            under_way: assigned.any(|settings| minor(&settings.value.version) == Some(target.minor))
                || (target.minor > lowest.minor && self.sole_voter_crashes()),
            lowest,
            highest,
            all_healthy: self.quorum.is_some() && self.voters().all(|voter| voter.healthy),
            has_learner: self.members().iter().any(|member| member.state == MemberState::Joining),
            cluster_minor: answers.iter().filter_map(|answer| answer.cluster_minor).max(),
            highest_storage_minor: answers.iter().filter_map(|answer| answer.storage_minor).max(),
            downgrading: answers.iter().any(|answer| answer.downgrading),
        };
        if standing.lowest.minor == 4
            && target.minor > 4
            && !standing.under_way
            && answers.iter().any(|it| it.login.is_some())
        {
            return held("etcd cannot roll from 3.4 to 3.5 with authentication on. Turn that off first".to_owned());
        }
        path(&standing, &target)
    }

    /// etcd lets no version join while a downgrade is enabled. Cancelling it leaves the cluster's version where it is,
    /// for as long as some member, such as this learner, is silent or runs the older one.
    pub(super) fn is_kept_out_by_downgrade(&self, learner: &MemberStatus) -> bool {
        let is_turned_away = |pod: &PodView| matches!(pod.state, PodState::Crashing { cause: Crash::TurnedAway, .. });
        // 3.5 does not report a downgrade.
        let is_reported = self.voters().filter_map(|voter| self.answer(voter)).any(|answer| answer.downgrading);
        !learner.started && (is_reported || self.pod(learner).is_some_and(is_turned_away))
    }

    /// A pod that may be writing the cluster's first data, whether or not it has answered yet.
    fn founder_of_another_minor(&self, target: u64) -> Option<&PodView> {
        let mut pods =
            self.members().iter().filter(|_| self.status.bootstrap_token.is_some()).filter_map(|it| self.pod(it));
        pods.find(|pod| {
            matches!(pod.state, PodState::Starting | PodState::Running) && minor(&pod.version) != Some(target)
        })
    }

    /// An upgrade that was called off may have gone through unseen, and then only the newer version can start.
    fn sole_voter_crashes(&self) -> bool {
        let crashes = |pod: &PodView| matches!(pod.state, PodState::Crashing { .. });
        self.voters().count() == 1 && self.voters().all(|voter| self.pod(voter).is_some_and(crashes))
    }
}

fn path(from: &Standing, target: &Version) -> Path {
    if target.minor > from.lowest.minor {
        upgrade(from, target)
    } else if target.minor < from.lowest.minor.max(from.cluster_minor.unwrap_or_default()) {
        downgrade(from, target)
    } else {
        // A patch change, the way back from a half-done upgrade, or the rest of a downgrade.
        let is_called_off =
            from.downgrading && from.highest.minor == target.minor && target.minor > OLDEST_DOWNGRADE_TARGET;
        Path { hold: None, call: is_called_off.then_some(EtcdCall::CancelDowngrade) }
    }
}

fn upgrade(from: &Standing, target: &Version) -> Path {
    let lowest = &from.lowest;
    if target.minor > NEWEST_KNOWN_MINOR {
        return held(format!("this operator knows no upgrade path beyond 3.{NEWEST_KNOWN_MINOR}"));
    }
    if let Some(floor) = UPGRADE_FLOORS.iter().find(|floor| floor.minor == lowest.minor && lowest < floor) {
        let next = lowest.minor + 1;
        return held(format!("a member runs {lowest}, and 3.{next} needs {floor} or later first. Set that version"));
    }
    if target.minor > lowest.minor + 1 {
        return held(format!(
            "a member runs {lowest}, and etcd moves one minor version at a time. Go to 3.{} first",
            lowest.minor + 1
        ));
    }
    let call = from.downgrading.then_some(EtcdCall::CancelDowngrade);
    // etcd has no precondition for the Downgrade call, so a deposed operator's can land in the middle of an upgrade.
    if let Some(cluster) = from.cluster_minor.filter(|cluster| from.under_way && cluster + 1 < target.minor) {
        let cause =
            format!("the cluster has gone back to 3.{cluster}, where {target} cannot start. Set {lowest} first");
        return Path { call, ..held(cause) };
    }
    let may_begin = from.all_healthy && from.cluster_minor == Some(lowest.minor) && !from.downgrading;
    let hold = (!from.under_way && !may_begin).then(|| {
        Reason::PreparingVersionChange.because(format!(
            "The upgrade to {target} begins once every member is healthy and reports, on its metrics port, that the \
             cluster is at 3.{}. {MEANWHILE}",
            lowest.minor
        ))
    });
    Path { hold, call }
}

fn downgrade(from: &Standing, target: &Version) -> Path {
    let (highest, minor) = (&from.highest, target.minor);
    if minor < OLDEST_DOWNGRADE_TARGET {
        return held(format!("a member runs {highest}, and etcd has no Downgrade call that leads to 3.{minor}"));
    }
    if minor + 1 < highest.minor {
        return held(format!(
            "a member runs {highest}, and etcd moves one minor version at a time. Go to 3.{} first",
            highest.minor - 1
        ));
    }
    let is_converted = from.cluster_minor == Some(minor) && from.highest_storage_minor == Some(minor);
    // A cluster of one or two cannot be asked while its first member restarts.
    let has_begun = from.under_way && from.cluster_minor.max(from.highest_storage_minor).is_none_or(|it| it <= minor);
    // Cancelled for a learner, and now all answer with the newer version: the cluster is about to return to it.
    let is_returning = !from.downgrading && from.all_healthy && !from.has_learner;
    if (has_begun && !is_returning) || (from.downgrading && from.all_healthy && is_converted) {
        return Path::default();
    }
    let hold = Reason::PreparingVersionChange.because(format!(
        "The downgrade to {target} begins once every member is healthy and has converted its data to 3.{minor}. \
         {MEANWHILE}"
    ));
    let may_enable = !from.downgrading && !from.has_learner && from.cluster_minor == Some(minor + 1);
    Path { hold: Some(hold), call: may_enable.then_some(EtcdCall::EnableDowngrade { minor }) }
}

pub(super) fn held(cause: String) -> Path {
    Path { hold: Some(Reason::VersionHeld.because(format!("spec.version: {cause}. {MEANWHILE}"))), call: None }
}
