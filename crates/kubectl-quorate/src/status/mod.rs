//! `status`: what the operators last reported, joined into one answer for each cluster.

mod attention;
mod render;
mod report;
mod retired;
mod survey;
#[cfg(test)]
mod tests;

use clap_complete::ArgValueCandidates;
use jiff::Timestamp;
use quorate_core::{Guarded, api::EtcdCluster};

use self::{
    report::Report,
    survey::{Severity, Survey},
};
use crate::{
    complete,
    exit::{Code, Failure, Outcome},
    output::{self, Format},
    session::Session,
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

pub async fn run(session: &Session, args: Args, format: Format) -> Outcome {
    let everywhere = args.all_namespaces;
    let clusters = match &args.name {
        Some(name) => vec![Guarded(Ok(session.get::<EtcdCluster>(name).await?))],
        None => session.list(everywhere).await?.ok_or_else(|| {
            Failure::new(format!("{} knows no EtcdClusters: install the cluster operator", session.server))
        })?,
    };
    let (survey, now) = (Survey::take(session, everywhere, &clusters).await, Timestamp::now());
    let report = |guard: &Guarded<EtcdCluster>| match &guard.0 {
        Ok(cluster) => Report::of(cluster, &survey, now),
        Err(invalid) => Report::unreadable(&invalid.metadata, &invalid.error),
    };
    let mut reports: Vec<_> = clusters.iter().map(report).collect();
    if let (Some(_), [only]) = (&args.name, &mut reports[..]) {
        retired::measure(session, &mut only.retired_claims).await;
    }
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
