//! The versions on the way to the spec's, and the backup that each minor one waits for.

use std::time::Duration;

use quorate_core::{
    api::{EtcdVersion, UpgradeStatus},
    reason::Reason,
};

use super::{
    checks::Check,
    cluster::Cluster,
    upgrade_path::{MEANWHILE, NEWEST_KNOWN_MINOR, OLDEST_MINOR, Path, UPGRADE_FLOORS},
};

/// The release that is taken for each of the floors.
const STOPS: [&str; 2] = ["3.5.33", "3.6.14"];
/// A backup that is older than this when the upgrade can go on is taken again.
const FRESH: Duration = Duration::from_hours(24);

/// Records the plan, and returns its first version. A stop stays in it until every member has been healthy there.
pub(super) fn next_version(cluster: &mut Cluster, target: EtcdVersion) -> EtcdVersion {
    let plan = plan(cluster, &target);
    let next = plan.first().cloned().unwrap_or(target);
    let earlier = cluster.status.upgrade.take().filter(|earlier| earlier.plan.first() == Some(&next));
    let backup_after = earlier.and_then(|earlier| earlier.backup_after);
    cluster.status.upgrade = (!plan.is_empty()).then_some(UpgradeStatus { plan, backup_after });
    next
}

/// Empty unless the target is a later minor version.
fn plan(cluster: &Cluster, target: &EtcdVersion) -> Vec<EtcdVersion> {
    let proven = cluster.members().filter_map(|member| cluster.settings(member.record.healthy_on.as_ref()?));
    let running =
        cluster.members().map(|member| &member.record.version).chain(proven.map(|settings| &settings.value.version));
    let running: Vec<_> = running.filter(|version| version.release().is_some()).collect();
    let lowest = running.iter().min().and_then(|lowest| lowest.release());
    let Some((lowest, goal)) = lowest.zip(target.release()).filter(|(lowest, goal)| goal.minor > lowest.minor) else {
        return Vec::new();
    };
    // Only the user knows which image of theirs holds which version.
    let can_walk = !cluster.spec().has_own_image()
        && lowest.minor >= OLDEST_MINOR
        && goal.minor <= NEWEST_KNOWN_MINOR
        && cluster.checks.has(Check::VersionPath);
    let floors = UPGRADE_FLOORS
        .into_iter()
        .zip(STOPS)
        .filter(|(floor, _)| can_walk && lowest < *floor && floor.minor < goal.minor);
    let stops = floors.map(|(floor, stop)| {
        let reached = running.iter().filter(|version| version.minor() == Some(floor.minor));
        reached.map(|version| (*version).clone()).fold(stop.into(), EtcdVersion::max)
    });
    stops.chain([target.clone()]).collect()
}

/// Holds a path that is otherwise clear, and leads to a new minor version, until a schedule has taken a backup.
pub(super) fn wait_for_backup(cluster: &mut Cluster, path: Path, next: &EtcdVersion) -> Path {
    let Some(asked) = cluster.status.upgrade.as_mut().map(|upgrade| upgrade.backup_after.take()) else { return path };
    let is_earlier = |version: &EtcdVersion| version.minor() < next.minor();
    let is_new_minor = cluster.begun_settings().all(|settings| is_earlier(&settings.value.version))
        && cluster.members().all(|member| is_earlier(&member.version));
    // Without quorum no backup can be taken, and the version may be what brings it back. A wait that has begun goes on.
    let is_due = if cluster.quorum.is_some() { path == Path::default() } else { asked.is_some() };
    let schedules: Option<Vec<_>> =
        cluster.observed.backups.as_ref().map(|all| all.iter().filter(|backup| backup.is_schedule).collect());
    let has_schedule = schedules.as_ref().is_none_or(|schedules| !schedules.is_empty());
    if !(is_new_minor && is_due && has_schedule && cluster.checks.has(Check::BackupBeforeMinor))
        || cluster.spec().paused
    {
        return path;
    }

    let latest = schedules.iter().flatten().filter_map(|schedule| schedule.last_success).max();
    let is_stale = |asked| latest.is_some_and(|latest| latest >= asked && cluster.since(latest) > FRESH);
    let after = asked.filter(|asked| !is_stale(*asked)).unwrap_or(cluster.observed.now);
    cluster.status.upgrade.iter_mut().for_each(|upgrade| upgrade.backup_after = Some(after));
    if latest >= Some(after) || path != Path::default() {
        return path;
    }
    let cause = match schedules.as_ref().and_then(|schedules| schedules.first()) {
        Some(schedule) => format!(
            "waits since {after:.0} for a backup by the EtcdBackup {0}. If none comes, run `kubectl quorate backup \
             {0}`, or suspend it to go on without",
            schedule.name
        ),
        None => "waits until the EtcdBackups can be listed".to_owned(),
    };
    let hold = Reason::PreparingVersionChange.because(format!("The upgrade to {next} {cause}. {MEANWHILE}"));
    Path { hold: Some(hold), call: None }
}
