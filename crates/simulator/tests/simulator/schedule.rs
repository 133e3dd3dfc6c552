//! The model of a backup schedule, and the two things that wait for one: a hibernation, and a new minor version.

use cluster_operator::observe::BackupView;
use quorate_core::api::{ClusterId, EtcdClusterStatus, HibernationPhase};

use super::model::{Model, minor};

#[derive(Default)]
pub struct Schedule {
    pub view: BackupView,
    /// Whether its store takes nothing.
    pub is_stuck: bool,
    cluster: Option<ClusterId>,
    has_backed_up: bool,
    /// What had been acknowledged when `size` was set to 0.
    asked_to_stop_at: Option<i64>,
}

impl Model {
    pub fn add_schedule(&mut self) {
        let view =
            BackupView { name: "hourly".into(), is_schedule: true, is_continuous: true, ..BackupView::default() };
        self.schedule = Some(Schedule { view, ..Schedule::default() });
    }

    pub fn set_size(&mut self, size: i32) {
        let acknowledged = self.acknowledged;
        if let Some(schedule) = self.schedule.as_mut().filter(|_| size == 0) {
            schedule.asked_to_stop_at.get_or_insert(acknowledged);
        }
        self.edit(format_args!("size {size}"), |spec| spec.size = size);
    }

    pub fn run_schedule(&mut self) {
        let works =
            self.schedule.as_ref().is_some_and(|schedule| !schedule.is_stuck) && self.has_quorum() && self.chance(0.2);
        let asked = self.status().upgrade.as_ref().and_then(|upgrade| upgrade.backup_after);
        let (now, state) = (self.now(), self.raft().map(|raft| raft.revision));
        let Some((schedule, revision)) = self.schedule.as_mut().zip(state) else { return };
        if schedule.cluster != self.current {
            (schedule.cluster, schedule.view.logged_revision, schedule.view.last_success) = (self.current, None, None);
        }
        if works {
            schedule.view.logged_revision = schedule.view.logged_revision.max(Some(revision));
        }
        if works && asked > schedule.view.last_success {
            (schedule.view.last_success, schedule.has_backed_up) = (Some(now), true);
        }
    }

    pub fn judge_waits_for_schedule(&mut self, new: &EtcdClusterStatus) {
        let Some(schedule) = self.schedule.as_ref().filter(|_| new.healthy > 0 && !new.revision_dropped) else {
            return;
        };
        let is_stopped = |status: &EtcdClusterStatus| status.hibernation_phase() == Some(HibernationPhase::Stopped);
        let stops = is_stopped(new) && !is_stopped(self.status());
        // Volumes that were rolled back have lost writes that no log can get any more.
        let due = schedule.asked_to_stop_at.min(self.raft().map(|raft| raft.revision));
        let is_logged = schedule.view.logged_revision >= due;

        let newest = |status: &EtcdClusterStatus| {
            let members = &status.members.details;
            let assigned =
                status.settings.iter().filter(|settings| members.iter().any(|member| member.settings == settings.hash));
            assigned.map(|settings| minor(&settings.value.version)).max()
        };
        let running =
            self.pods.values().map(|pod| minor(&pod.view.version)).chain(self.raft().map(|raft| raft.minor)).max();
        let is_same_cluster = new.cluster_id.is_some() && new.cluster_id == self.status().cluster_id;
        let upgrades = is_same_cluster && newest(new) > newest(self.status()).max(running);
        let is_backed_up = schedule.has_backed_up;

        self.require(!stops || is_logged, || "the members were stopped before the log had caught up".into());
        self.require(!upgrades || is_backed_up, || "a new minor version began without a backup".into());
    }
}
