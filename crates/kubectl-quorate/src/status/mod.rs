//! `status`: what the operators last reported, joined into one answer for each cluster.

mod attention;
mod render;
mod report;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use clap_complete::ArgValueCandidates;
use jiff::Timestamp;
use kube::{ResourceExt, core::DeserializeGuard};
use quorate_core::api::{EtcdBackup, EtcdCluster, EtcdRestore};

use self::{
    attention::{Concern, Severity},
    report::Report,
};
use crate::{
    complete,
    exit::{Code, Failure, Outcome},
    lease::{self, Pulse},
    output::{self, Format},
    session::{Kind, Session},
};

#[derive(clap::Args)]
pub struct Args {
    /// An EtcdCluster. Without it, each gets one line
    #[arg(add = ArgValueCandidates::new(complete::names::<EtcdCluster>))]
    name: Option<String>,
    /// List the clusters of every namespace
    #[arg(short = 'A', long, conflicts_with = "name")]
    all_namespaces: bool,
}

/// The backups, restores and operator Leases that were read.
#[derive(Default)]
struct Survey {
    backups: Vec<EtcdBackup>,
    restores: Vec<EtcdRestore>,
    /// By `status.managedBy`.
    pulses: BTreeMap<String, Pulse>,
    /// What could not be read, with the namespace if it is about one.
    read_errors: Vec<(Option<String>, Concern)>,
}

pub async fn run(session: &Session, args: Args, format: Format) -> Outcome {
    let everywhere = args.all_namespaces;
    let clusters = match &args.name {
        Some(name) => vec![DeserializeGuard(Ok(session.get::<EtcdCluster>(name).await?))],
        None => session.list(everywhere).await?.ok_or_else(|| {
            Failure::new(format!("{} knows no EtcdClusters: install the cluster operator", session.server))
        })?,
    };
    let (survey, now) = (Survey::take(session, everywhere, &clusters).await, Timestamp::now());
    let report = |guard: &DeserializeGuard<EtcdCluster>| match &guard.0 {
        Ok(cluster) => Report::of(cluster, &survey, now),
        Err(invalid) => Report::unreadable(&invalid.metadata, &invalid.error),
    };
    let reports: Vec<_> = clusters.iter().map(report).collect();
    match (&args.name, &reports[..]) {
        (Some(_), [only]) => format.print(only, |report| render::one(report, now))?,
        (_, []) if format == Format::Text && everywhere => output::say("There is no EtcdCluster."),
        (_, []) if format == Format::Text => {
            output::say(format!("There is no EtcdCluster in the namespace {:?}. Try -A.", session.namespace));
        }
        _ => format.print(&reports, |reports| render::many(reports, everywhere, now))?,
    }
    Ok(if reports.iter().any(|report| report.worst() > Some(Severity::Note)) { Code::BAD_NEWS } else { Code::DONE })
}

impl Survey {
    async fn take(session: &Session, everywhere: bool, clusters: &[DeserializeGuard<EtcdCluster>]) -> Self {
        let mut survey = Self::default();
        let (backups, restores) = tokio::join!(session.list(everywhere), session.list(everywhere));
        (survey.backups, survey.restores) = (survey.keep_parsed(backups), survey.keep_parsed(restores));
        let clusters =
            clusters.iter().filter_map(|cluster| cluster.0.as_ref().ok()?.status.as_ref()?.managed_by.clone());
        let backups = survey.backups.iter().filter_map(|backup| backup.status.as_ref()?.managed_by.clone());
        let restores = survey.restores.iter().filter_map(|restore| restore.status.as_ref()?.managed_by.clone());
        for install in clusters.chain(backups).chain(restores).collect::<BTreeSet<_>>() {
            let pulse = lease::pulse(session, &install).await;
            survey.pulses.insert(install, pulse);
        }
        survey
    }

    fn keep_parsed<K: Kind>(&mut self, list: Outcome<Option<Vec<DeserializeGuard<K>>>>) -> Vec<K> {
        let kind = K::kind(&());
        let list = list.unwrap_or_else(|failure| {
            self.read_errors.push((None, Concern::new(Severity::Warning, &kind, "Unreadable", failure.message)));
            None
        });
        let mut sound = Vec::new();
        for guard in list.into_iter().flatten() {
            let (object, namespace) = (format!("{kind}/{}", guard.name_any()), guard.namespace());
            match guard.0 {
                Ok(object) => sound.push(object),
                Err(invalid) => {
                    let concern = Concern::new(Severity::Warning, &object, "InvalidObject", invalid.error);
                    self.read_errors.push((namespace, concern));
                }
            }
        }
        sound
    }
}
