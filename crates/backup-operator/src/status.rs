//! Writes an EtcdBackup's status, and only on top of the status that this pass has seen.

use std::time::Duration;

use kube::{Api, ResourceExt, api::PostParams};
use quorate_core::api::{EtcdBackup, EtcdBackupStatus};

const READ_DEADLINE: Duration = Duration::from_secs(10);

pub struct StatusWriter {
    api: Api<EtcdBackup>,
    stored: EtcdBackup,
    /// What the next [`save`](Self::save) writes.
    pub draft: EtcdBackupStatus,
}

impl StatusWriter {
    pub fn new(api: Api<EtcdBackup>, stored: EtcdBackup) -> Self {
        Self { api, draft: stored.status.clone().unwrap_or_default(), stored }
    }

    /// Fails if anyone else has written the status meanwhile, as a later holder of the lease would have.
    pub async fn save(&mut self) -> Result<(), kube::Error> {
        if self.stored.status.as_ref() == Some(&self.draft) {
            return Ok(());
        }
        match self.replace().await {
            // An edit of the spec or the labels during a long upload must not throw the upload away.
            Err(kube::Error::Api(conflict)) if conflict.is_conflict() => {
                let fresh = self.api.get(&self.stored.name_any()).await?;
                if fresh.uid() != self.stored.uid() || fresh.status != self.stored.status {
                    return Err(kube::Error::Api(conflict));
                }
                self.stored = fresh;
                self.replace().await
            }
            other => other,
        }
    }

    /// The object as it is now, if that can be found out.
    pub async fn fresh(&self) -> Option<EtcdBackup> {
        let fresh = tokio::time::timeout(READ_DEADLINE, self.api.get(&self.stored.name_any())).await;
        fresh.ok()?.ok().filter(|fresh| fresh.uid() == self.stored.uid())
    }

    async fn replace(&mut self) -> Result<(), kube::Error> {
        let object = EtcdBackup { status: Some(self.draft.clone()), ..self.stored.clone() };
        self.stored = self.api.replace_status(&object.name_any(), &PostParams::default(), &object).await?;
        Ok(())
    }
}
