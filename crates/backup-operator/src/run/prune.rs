//! Applies retention after a scheduled backup, and says what it deleted.

use kube::ResourceExt;
use quorate_archive::{Manifest, Retention};
use quorate_core::api::{EtcdBackup, EtcdBackupSpec};

use super::Run;
use crate::{failure::Failure, report, restores, settings, status::StatusWriter};

impl Run<'_> {
    /// Returns what needs a look.
    pub(super) async fn prune(&self, current: &Manifest, status: &StatusWriter) -> Option<Failure> {
        let (retention, failure) = match self.retention(current, status).await {
            Ok(retention) => (retention, None),
            Err(failure) => (Retention::keep_all(), Some(failure)),
        };
        let pruned = self.series.prune(current, &retention).await;
        let notes = report::pruned_notes(&pruned);
        // The event may be cut short, and the log line is not.
        if !notes.is_empty() {
            self.note("Pruned", &format!("retention deleted {}", notes.join("; "))).await;
        }
        report::retention_warning(&pruned, current).or(failure)
    }

    async fn retention(&self, current: &Manifest, status: &StatusWriter) -> Result<Retention, Failure> {
        // The upload may have outlasted the policy. After any other edit, the next backup prunes.
        let rest = |backup: &EtcdBackup| EtcdBackupSpec { backup_policy: None, ..backup.spec.clone() };
        let fresh = status.fresh().await.filter(|fresh| rest(fresh) == rest(self.backup));
        let Some((fresh, slot)) = fresh.zip(current.slot) else { return Ok(Retention::keep_all()) };
        let mut retention = settings::retention(&settings::policy(&fresh.spec), slot);
        if !retention.keeps_all() {
            let namespace = self.backup.namespace().unwrap_or_default();
            retention.in_use = restores::snapshots_in_use(&self.shared.operator.client(), &namespace).await?;
        }
        Ok(retention)
    }
}
