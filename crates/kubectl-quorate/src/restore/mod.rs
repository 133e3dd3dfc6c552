//! `restore`: writes an EtcdRestore, asks, creates it and follows it.

mod args;
mod follow;
mod plan;

use std::io::{self, IsTerminal};

use console::style;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{ResourceExt, api::PostParams};
use quorate_core::api::{EtcdCluster, EtcdRestore, RestorePoint};

pub use self::args::Args;
use self::plan::Plan;
use crate::{
    exit::{Code, Failure, Outcome},
    output::{self, Format, plain, table},
    session::Session,
    sources, window,
};

pub async fn run(session: &Session, args: Args, format: Format) -> Outcome {
    let cluster: EtcdCluster = session.get(&args.name).await?;
    let backup = match &args.from {
        _ if args.from_member.is_some() => None,
        Some(name) => Some(session.get(name).await?),
        None => Some(sources::only_backup(session.readable().await?, &cluster, "name one with --from")?),
    };
    // Other restores only supply the default decryption Secret, so permission to list them is optional.
    let others = session.readable().await.unwrap_or_default();
    let Plan { mut restore, rows, warnings } = plan::plan(&args, &cluster, backup.as_ref(), &others, Timestamp::now())?;
    if let Some((backup, time)) = backup.as_ref().zip(args.to_time)
        && let Some(revision) = window::idle_revision(session, backup, time).await
    {
        restore.spec.to = Some(RestorePoint { revision: Some(revision), time: None });
    }
    if let Some(name) = &restore.spec.decryption_secret
        && let Ok(None) = session.call("read the Secret", session.api::<Secret>().get_metadata(name)).await
    {
        return Err(session.missing("Secret", name));
    }
    let rows = [("Kubernetes", session.server.clone())].into_iter().chain(rows);
    output::say(table(rows.map(|(label, text)| format!("{}\t{}", style(label).for_stderr().bold(), plain(&text)))));
    warnings.iter().for_each(|warning| output::warn(warning));
    if args.dry_run {
        let format = if format == Format::Text { Format::Yaml } else { format };
        return format.print(&restore, |_| String::new()).map(|()| Code::DONE);
    }
    if !args.yes {
        // Nobody should be asked about a restore that the API would refuse.
        create(session, &restore, true).await?;
        confirm(&args.name).await?;
    }
    let name = restore.name_any();
    let undo = format!("kubectl delete etcdrestore {name} --namespace {}", session.namespace);
    let created = create(session, &restore, false).await.inspect_err(|_| {
        output::warn(&format!("if only the reply was lost, the restore runs all the same. To be sure: {undo}"));
    })?;
    output::say(format!(
        "Created EtcdRestore {name}. It goes on if you stop waiting. Until the switch, this withdraws it:\n  {undo}"
    ));
    if args.waiting.no_wait {
        return format.print(&created, |_| format!("etcdrestore/{name}")).map(|()| Code::DONE);
    }
    let work = follow::to_the_end(session, &created, &cluster);
    let done = args.waiting.limit(&format!("EtcdRestore {name} goes on."), work).await?;
    format.print(&done, |done| {
        let revision = done.status.as_ref().and_then(|status| Some(status.snapshot.as_ref()?.revision));
        format!("{} serves the data of revision {}, on all its members.", args.name, output::or_dash(revision))
    })?;
    Ok(Code::DONE)
}

async fn create(session: &Session, restore: &EtcdRestore, dry_run: bool) -> Outcome<EtcdRestore> {
    let (api, params) = (session.api::<EtcdRestore>(), PostParams { dry_run, ..PostParams::default() });
    let created = session.call("create the EtcdRestore", api.create(&params, restore)).await?;
    created
        .ok_or_else(|| Failure::new(format!("{} knows no EtcdRestores: install the restore operator", session.server)))
}

async fn confirm(cluster: &str) -> Outcome<()> {
    if !io::stdin().is_terminal() {
        return Err(Failure::usage("nothing was changed: there is no terminal to ask on, so pass --yes"));
    }
    eprint!("Type the cluster's name to replace its data: ");
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok()).await.ok().flatten();
    match answer {
        Some(answer) if answer.trim() == cluster => Ok(()),
        _ => Err(Failure::new(format!("nothing was changed: the answer was not {cluster:?}"))),
    }
}
