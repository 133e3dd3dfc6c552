//! `import`: reads a StatefulSet that runs etcd, and prints how to move it to an EtcdCluster. It changes nothing.

mod cluster;
mod hazards;
mod observe;
mod script;
mod settings;
mod source;
mod steps;
#[cfg(test)]
mod tests;

use clap_complete::ArgValueCandidates;
use k8s_openapi::api::apps::v1::StatefulSet;

use crate::{
    complete,
    connection::Connection,
    exit::{Code, Outcome},
    output::Format,
};

#[derive(clap::Args)]
pub struct Args {
    /// A StatefulSet that runs etcd
    #[arg(add = ArgValueCandidates::new(complete::names::<StatefulSet>))]
    statefulset: String,
    /// The EtcdCluster's name [default: <statefulset>-quorate]
    #[arg(long)]
    name: Option<String>,
    /// Says that etcd's authentication is on, where etcd cannot be asked, as with TLS
    #[arg(long)]
    auth: bool,
}

pub async fn run(connection: &Connection, args: Args, format: Format) -> Outcome {
    let session = connection.open().await?;
    let observed = observe::read(&session, &args.statefulset).await?;
    let mut source = source::Source::of(&observed)?;
    if !source.secures_clients() {
        source.take_answers(observe::ask(&session, &source.pod(0), source.client_port).await);
    }
    source.has_auth = source.has_auth.or(args.auth.then_some(true));
    let plan = steps::plan(&source, args.name, &connection.flags(&session.namespace))?;
    format.print(&plan, script::Plan::render)?;
    Ok(Code::DONE)
}
