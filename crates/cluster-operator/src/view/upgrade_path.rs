//! etcd's supported paths between versions.

use quorate_core::{
    api::{EtcdClusterSpec, EtcdVersion, MemberState},
    reason::{Finding, Reason},
};
use semver::Version;

use super::{
    checks::Check,
    cluster::{Cluster, Member},
};
use crate::observe::{PodState, PodView};

/// Learners came with 3.4. Only an adopted cluster can be older.
pub(super) const OLDEST_MINOR: u64 = 4;
/// The first 3.4 whose `/health` can leave out NOSPACE.
const OLDEST_PATCH: u64 = 16;
/// From these on, Kubernetes' registry is known to have etcd's own tags beside its numbered builds.
const FIRST_OWN_TAGS: [(u64, u64); 3] = [(4, 38), (5, 24), (6, 7)];
pub(super) const NEWEST_KNOWN_MINOR: u64 = 7;
/// The Downgrade call works from 3.6.
const OLDEST_DOWNGRADE_TARGET: u64 = 5;
/// The patch that every member must have before the next minor version.
pub(super) const UPGRADE_FLOORS: [Version; 2] = [Version::new(3, 5, 32), Version::new(3, 6, 11)];

pub(super) const MEANWHILE: &str = "Other edits to the pods wait too, unless spec.version is set back.";

/// The default is a path that is clear.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Path {
    pub hold: Option<Finding>,
    pub call: Option<VersionCall>,
}

/// What etcd must be told before members change version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VersionCall {
    EnableDowngrade {
        minor: u64,
    },
    CancelDowngrade,
    /// Adds raft entries that change nothing. It holds the number that is still needed.
    PadLog(u64),
}

/// The versions that the members run, and whether they are fit for a change.
struct Versions {
    lowest: Version,
    highest: Version,
    /// Some member has been told to run the target's minor version, or may have.
    under_way: bool,
    /// The same of a voter. A learner may never have started.
    has_reached_voter: bool,
    all_healthy: bool,
    has_learner: bool,
    cluster_minor: Option<u64>,
    highest_storage_minor: Option<u64>,
    downgrading: bool,
}

pub(super) fn towards(cluster: &Cluster, target: &EtcdVersion) -> Path {
    let oldest = cluster.members().filter_map(|member| member.version.minor()).fold(OLDEST_MINOR, u64::min);
    if let Some(cause) = unfit(cluster.spec(), target).filter(|_| !is_in_use(cluster, target)) {
        return held(cause);
    }
    let Some(target) = target.release().filter(|release| release.major == 3 && release.minor >= oldest) else {
        let patch = if oldest == OLDEST_MINOR { OLDEST_PATCH } else { 0 };
        return held(format!("\"{target}\" is not an etcd version from 3.{oldest}.{patch} on"));
    };
    if let Some(pod) = first_pod_of_another_minor(cluster, target.minor) {
        return held(format!("the first members have begun with {}, and must reach quorum first", pod.version));
    }
    let running = cluster.members().filter_map(|member| member.version.release());
    let (Some(lowest), Some(highest)) = (running.clone().min(), running.max()) else { return Path::default() };
    if !cluster.checks.has(Check::VersionPath) {
        return Path::default();
    }
    let is_target = |version: &EtcdVersion| version.minor() == Some(target.minor);
    // etcd undoes a cancelled downgrade by itself, and in an outage only such an exit tells of that.
    let is_undone = (cluster.members().filter_map(Member::live_pod))
        .any(|pod| is_target(&pod.version) && pod.is_older_than_its_data());
    let from = Versions {
        under_way: (cluster.begun_settings().any(|settings| is_target(&settings.value.version)) && !is_undone)
            || (target.minor > lowest.minor && sole_voter_crashes(cluster, target.minor))
            || (target.minor > lowest.minor && minor_left_behind(cluster) == Some(lowest.minor)),
        has_reached_voter: (cluster.voters().filter_map(Member::assigned_settings))
            .any(|settings| is_target(&settings.value.version)),
        lowest,
        highest,
        all_healthy: cluster.quorum.is_some() && cluster.voters().all(|voter| voter.healthy),
        has_learner: cluster.members().any(|member| member.state == MemberState::Joining),
        cluster_minor: cluster.answers().filter_map(|answer| answer.cluster_minor).max(),
        highest_storage_minor: cluster.answers().filter_map(|answer| answer.storage_minor).max(),
        downgrading: cluster.answers().any(|answer| answer.downgrading),
    };
    let leaves_3_4 = from.lowest.minor == 4 && target.minor > 4 && !from.under_way;
    if leaves_3_4 && cluster.answers().any(|answer| answer.login.is_some()) {
        return held("etcd cannot roll from 3.4 to 3.5 with authentication on. Turn that off first".to_owned());
    }
    path(&from, &target)
}

/// Why no cluster should move to this version, or start on it.
pub(super) fn unfit(spec: &EtcdClusterSpec, target: &EtcdVersion) -> Option<String> {
    let is_early = |(minor, patch)| target.minor() == Some(minor) && target.is_before(minor, patch);
    if is_early((OLDEST_MINOR, OLDEST_PATCH)) {
        return Some(format!(
            "etcd {target} fails its readiness probe when its database is full, which would keep clients from \
             reading. Set 3.{OLDEST_MINOR}.{OLDEST_PATCH} or later"
        ));
    }
    let lacks_tag =
        spec.uses_kubernetes_registry() && !target.has_build_number() && FIRST_OWN_TAGS.into_iter().any(is_early);
    lacks_tag.then(|| {
        format!(
            "spec.repository tags this release with a build number. Set that tag as the version, such as {target}-0"
        )
    })
}

/// What a cluster already runs is never refused, since that would stop its other edits and its adoption.
fn is_in_use(cluster: &Cluster, target: &EtcdVersion) -> bool {
    let on_volumes = cluster.observed.volumes.values().map(|volume| &volume.record.version);
    let in_pods = cluster.observed.pods.values().map(|pod| &pod.version);
    let recorded = cluster.members().map(|member| &member.record.version);
    on_volumes.chain(in_pods).chain(recorded).any(|version| version.release() == target.release())
}

/// Such a pod may be writing the cluster's first data, whether or not it has answered yet.
fn first_pod_of_another_minor<'a>(cluster: &'a Cluster, target: u64) -> Option<&'a PodView> {
    cluster.status.bootstrap_token.as_ref()?;
    let mut pods = cluster.members().filter_map(Member::pod);
    pods.find(|pod| matches!(pod.state, PodState::Starting | PodState::Running) && pod.version.minor() != Some(target))
}

/// The minor version on which a voter exits in an outage, because etcd has moved the cluster on from it unseen.
pub(super) fn minor_left_behind(cluster: &Cluster) -> Option<u64> {
    let pods = cluster.voters().filter_map(Member::live_pod).filter(|pod| pod.is_older_than_its_data());
    pods.filter_map(|pod| pod.version.minor()).max().filter(|_| cluster.quorum.is_none())
}

/// An upgrade that was called off may have gone through unseen, and then only the newer version can start.
fn sole_voter_crashes(cluster: &Cluster, target: u64) -> bool {
    let was_begun = cluster.status.settings.iter().any(|settings| settings.value.version.minor() == Some(target));
    // A status that was lost cannot say.
    let may_have_run = was_begun || cluster.voters().all(|voter| voter.healthy_on.is_none());
    let crashes = |pod: &PodView| matches!(pod.state, PodState::Crashing { .. });
    may_have_run && cluster.voters().count() == 1 && cluster.voters().all(|voter| voter.pod().is_some_and(crashes))
}

fn path(from: &Versions, target: &Version) -> Path {
    if target.minor > from.lowest.minor {
        upgrade(from, target)
    } else if target.minor < from.lowest.minor.max(from.cluster_minor.unwrap_or_default()) {
        downgrade(from, target)
    } else {
        // A patch change, the way back from a half-done upgrade, or the rest of a downgrade.
        let is_called_off =
            from.downgrading && from.highest.minor == target.minor && target.minor > OLDEST_DOWNGRADE_TARGET;
        Path { hold: None, call: is_called_off.then_some(VersionCall::CancelDowngrade) }
    }
}

fn missed_floor(version: &Version) -> Option<Version> {
    UPGRADE_FLOORS.into_iter().find(|floor| floor.minor == version.minor && version < floor)
}

/// Whether a member has a pod with, or was last seen on, a patch that is too old to be followed by this version.
pub fn is_below_floor_of(cluster: &Cluster, target: &EtcdVersion) -> bool {
    let in_pods = cluster.members().filter_map(Member::pod).map(|pod| &pod.version);
    let recorded = cluster.members().map(|member| &member.record.version);
    let mut releases = in_pods.chain(recorded).filter_map(EtcdVersion::release);
    releases.any(|release| Some(release.minor) < target.minor() && missed_floor(&release).is_some())
}

fn upgrade(from: &Versions, target: &Version) -> Path {
    let lowest = &from.lowest;
    if target.minor > NEWEST_KNOWN_MINOR {
        return held(format!("this operator knows no upgrade path beyond 3.{NEWEST_KNOWN_MINOR}"));
    }
    if let Some(floor) = missed_floor(lowest) {
        let next = lowest.minor + 1;
        return held(format!("a member runs {lowest}, and 3.{next} needs {floor} or later first. Set that version"));
    }
    if target.minor > lowest.minor + 1 {
        return held(format!(
            "a member runs {lowest}, and etcd moves one minor version at a time. Go to 3.{} first",
            lowest.minor + 1
        ));
    }
    let call = from.downgrading.then_some(VersionCall::CancelDowngrade);
    // etcd has no precondition for the Downgrade call, so an earlier lease holder's can land in the middle of an upgrade.
    if let Some(cluster) = from.cluster_minor.filter(|cluster| from.under_way && cluster + 1 < target.minor) {
        let cause =
            format!("the cluster has gone back to 3.{cluster}, where {target} cannot start. Set {lowest} first");
        return Path { call, ..held(cause) };
    }
    let may_begin = from.all_healthy && from.cluster_minor == Some(lowest.minor) && !from.downgrading;
    let hold = (!from.under_way && !may_begin).then(|| {
        Reason::PreparingVersionChange.because(format!(
            "The upgrade to {target} begins once every member is healthy and reports, at /version on its client port, \
             that the cluster is at 3.{}. {MEANWHILE}",
            lowest.minor
        ))
    });
    Path { hold, call }
}

fn downgrade(from: &Versions, target: &Version) -> Path {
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
    let reported = from.cluster_minor.max(from.highest_storage_minor);
    let has_begun = from.under_way && reported.map_or(from.has_reached_voter, |highest| highest <= minor);
    // After a cancellation for a learner, a cluster whose members all answer is about to return to the newer version.
    let is_returning = !from.downgrading && from.all_healthy && !from.has_learner;
    if (has_begun && !is_returning) || (from.downgrading && from.all_healthy && is_converted) {
        return Path::default();
    }
    let hold = Reason::PreparingVersionChange.because(format!(
        "The downgrade to {target} begins once every member is healthy and has converted its data to 3.{minor}. \
         {MEANWHILE}"
    ));
    let may_enable = !from.downgrading && !from.has_learner && from.cluster_minor == Some(minor + 1);
    Path { hold: Some(hold), call: may_enable.then_some(VersionCall::EnableDowngrade { minor }) }
}

pub(super) fn held(cause: String) -> Path {
    Path { hold: Some(Reason::VersionHeld.because(format!("spec.version: {cause}. {MEANWHILE}"))), call: None }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled(lowest: &str, highest: &str) -> Versions {
        let (lowest, highest) = (Version::parse(lowest).unwrap(), Version::parse(highest).unwrap());
        Versions {
            cluster_minor: Some(lowest.minor),
            highest_storage_minor: Some(lowest.minor),
            under_way: false,
            has_reached_voter: false,
            all_healthy: true,
            has_learner: false,
            downgrading: false,
            lowest,
            highest,
        }
    }

    fn towards(from: &Versions, target: &str) -> Path {
        path(from, &Version::parse(target).unwrap())
    }

    #[test]
    fn kubernetes_registry_is_asked_only_for_tags_that_it_has() {
        for (repository, version, expected) in [
            ("registry.k8s.io/etcd", "3.5.21-0", Some("registry.k8s.io/etcd:3.5.21-0")),
            ("mirror.test/registry.k8s.io/etcd", "3.5.21-0", Some("mirror.test/registry.k8s.io/etcd:3.5.21-0")),
            ("registry.k8s.io/etcd", "3.6.14", Some("registry.k8s.io/etcd:v3.6.14")),
            ("registry.k8s.io/etcd", "3.5.21", None),
            ("own.test/etcd", "3.5.21-0", Some("own.test/etcd:v3.5.21-0")),
        ] {
            let spec = EtcdClusterSpec { repository: Some(repository.into()), ..EtcdClusterSpec::default() };
            let image = unfit(&spec, &version.into()).is_none().then(|| spec.image_for(&version.into()));
            assert_eq!(image.as_deref(), expected);
        }
    }

    #[test]
    fn supported_steps_go_ahead() {
        for (lowest, highest, target) in [
            ("3.4.23", "3.4.23", "3.5.30"),
            ("3.5.30", "3.5.30", "3.5.16"),
            ("3.5.32", "3.5.33", "3.6.14"),
            ("3.6.11", "3.6.11", "3.7.1"),
            ("3.4.23", "3.5.30", "3.4.23"),
        ] {
            assert_eq!(towards(&settled(lowest, highest), target), Path::default(), "{lowest} to {target}");
        }
    }

    #[test]
    fn any_other_step_is_held_with_the_one_needed() {
        for (lowest, highest, target, advice) in [
            ("3.5.19", "3.5.19", "3.6.14", "3.5.32 or later"),
            ("3.5.30", "3.5.33", "3.6.14", "3.5.32 or later"),
            ("3.6.10", "3.6.10", "3.7.1", "3.6.11 or later"),
            ("3.5.33", "3.5.33", "3.7.1", "Go to 3.6 first"),
            ("3.5.33", "3.6.14", "3.7.1", "Go to 3.6 first"),
            ("3.7.1", "3.7.1", "3.5.33", "Go to 3.6 first"),
            ("3.5.30", "3.5.30", "3.4.45", "no Downgrade call"),
            ("3.7.1", "3.7.1", "3.8.0", "no upgrade path"),
        ] {
            let hold = towards(&settled(lowest, highest), target).hold.unwrap();
            assert_eq!(hold.reason, Reason::VersionHeld);
            assert!(hold.message.contains(advice), "{lowest} to {target}: {}", hold.message);
        }
    }

    #[test]
    fn the_next_upgrade_waits_for_the_cluster_version() {
        let just_upgraded = Versions { cluster_minor: Some(5), ..settled("3.6.14", "3.6.14") };
        assert_eq!(towards(&just_upgraded, "3.7.1").hold.unwrap().reason, Reason::PreparingVersionChange);
    }

    #[test]
    fn an_upgrade_stops_if_a_late_downgrade_call_has_overtaken_it() {
        let from = Versions { under_way: true, cluster_minor: Some(5), ..settled("3.6.14", "3.7.1") };
        assert!(towards(&from, "3.7.1").hold.unwrap().message.contains("Set 3.6.14 first"));
        assert_eq!(towards(&from, "3.6.14"), Path::default());
        assert_eq!(towards(&Versions { downgrading: true, ..from }, "3.7.1").call, Some(VersionCall::CancelDowngrade));
    }

    #[test]
    fn a_downgrade_is_enabled_then_awaited_and_cancelled_if_called_off() {
        let mut from = settled("3.6.14", "3.6.14");
        assert_eq!(towards(&from, "3.5.33").call, Some(VersionCall::EnableDowngrade { minor: 5 }));
        (from.downgrading, from.cluster_minor) = (true, Some(5));
        assert!(towards(&from, "3.5.33").hold.is_some());
        from.highest_storage_minor = Some(5);
        assert_eq!(towards(&from, "3.5.33"), Path::default());
        assert_eq!(towards(&from, "3.6.14").call, Some(VersionCall::CancelDowngrade));
        let finished = Versions { downgrading: true, ..settled("3.5.33", "3.5.33") };
        assert_eq!(towards(&finished, "3.5.33"), Path::default());
    }

    #[test]
    fn a_downgrade_goes_on_in_an_outage_only_once_it_has_reached_a_voter() {
        let silent = Versions { cluster_minor: None, highest_storage_minor: None, ..settled("3.6.14", "3.6.14") };
        let from = Versions { under_way: true, all_healthy: false, ..silent };
        assert!(towards(&from, "3.5.33").hold.is_some(), "the cluster may have returned to 3.6");
        assert_eq!(towards(&Versions { has_reached_voter: true, ..from }, "3.5.33"), Path::default());
    }

    #[test]
    fn a_downgrade_that_was_cancelled_for_a_learner_waits_for_it_and_begins_again() {
        let mut from = Versions { under_way: true, has_learner: true, ..settled("3.6.14", "3.6.14") };
        assert_eq!(towards(&from, "3.5.33").call, None);
        from.cluster_minor = Some(5);
        assert!(towards(&from, "3.5.33").hold.is_some(), "the data is converted after the cluster's version falls");
        from.highest_storage_minor = Some(5);
        assert_eq!(towards(&from, "3.5.33"), Path::default());
        from.has_learner = false;
        assert!(towards(&from, "3.5.33").hold.is_some(), "no member may restart on data that is about to change");
    }
}
