//! `restore`: writes an EtcdRestore, shows what it would do, asks, creates it and follows it.

mod args;
pub mod follow;
mod keys;
mod plan;
mod preview;
mod reach;

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use quorate_core::{
    api::{EtcdBackup, EtcdCluster, EtcdRestore, REQUESTED_BY_ANNOTATION, ReplacedCluster},
    reason::condition::AVAILABLE,
};

pub use self::args::Args;
use self::{
    plan::Plan,
    preview::{Answer, Question},
};
use crate::{
    conditions,
    connection::Connection,
    exit::{Code, Failure, Outcome},
    output::{self, Format, count},
    session::Session,
    sources,
};

pub async fn run(connection: &Connection, args: Args, format: Format) -> Outcome {
    let session = &connection.open().await?;
    let cluster: EtcdCluster = session.get(&args.name).await?;
    let backup = match &args.from {
        _ if args.from_member.is_some() => None,
        Some(name) => Some(session.get(name).await?),
        None => Some(sources::only_backup(session.readable().await?, &cluster, "name one with --from")?),
    };
    // Other restores only supply the default decryption Secret, so permission to list them is optional.
    let others = session.readable().await.unwrap_or_default();
    let mut plan = plan::plan(&args, &cluster, backup.as_ref(), &others, Timestamp::now())?;
    if let Some(name) = &plan.restore.spec.decryption_secret
        && let Ok(None) = session.call("read the Secret", session.api::<Secret>().get_metadata(name)).await
    {
        return Err(session.missing("Secret", name));
    }
    let mut undo_source = None;
    if !cluster.status.as_ref().is_some_and(|status| status.awaiting_restore) {
        undo_source = plan.undo_source(&cluster, backup.as_ref(), &session.readable().await.unwrap_or_default());
        undo_source.iter_mut().for_each(|flags| flags.extend(connection.flags(&session.namespace)));
    }
    output::say_plan([("Kubernetes", session.server.clone())].into_iter().chain(plan.rows.clone()));
    plan.warnings.iter().for_each(|warning| output::warn(warning));

    if !args.dry_run {
        preview::validate(session, &plan.restore).await?;
    }
    if let Some(backup) = &backup
        && let Some(dry_run) = look_ahead(session, &args, &plan, (&cluster, backup)).await?
        && let Some((asked, result)) = dry_run.spec.keys.as_ref().zip(keys::result(&dry_run))
    {
        if !plan.is_in_place {
            output::say(keys::losses(result));
        } else if keys::changes_any(result) {
            output::say(keys::report(asked, result));
            plan.pin(backup, &dry_run)?;
        } else {
            return format.print(&dry_run, |_| keys::report(asked, result)).map(|()| Code::DONE);
        }
    }
    if args.dry_run {
        let format = if format == Format::Text { Format::Yaml } else { format };
        return format.print(&plan.restore, |_| String::new()).map(|()| Code::DONE);
    }
    if args.asks() {
        output::confirm_cluster(
            &args.name,
            if args.keys.is_empty() { "replace its data" } else { "restore these keys" },
        )
        .await?;
    }
    if let Some(user) = session.user().await {
        plan.restore.annotations_mut().insert(REQUESTED_BY_ANNOTATION.to_owned(), user);
    }
    let created = start(session, &plan).await?;
    let name = created.name_any();
    if args.waiting.no_wait {
        return format.print(&created, |_| format!("etcdrestore/{name}")).map(|()| Code::DONE);
    }
    let work = follow::to_the_end(session, &created, &cluster);
    let done = args.waiting.limit(&format!("EtcdRestore {name} goes on."), work).await?;
    format.print(&done, |done| summary(&args.name, done))?;
    if let Some(ReplacedCluster { cluster_id, revision }) = done.status.as_ref().and_then(|status| status.replaced) {
        output::say(format!("It replaced cluster {cluster_id}, at revision {revision} or later."));
        if let Some(source) = &undo_source {
            let words =
                ["kubectl", "quorate", "restore", &args.name, "--history", &cluster_id.to_string()].map(String::from);
            output::say(format!("To undo it, and any later write:\n  {}", output::command(words.iter().chain(source))));
        }
    }
    if let Some((asked, status)) = done.spec.keys.as_ref().zip(done.status.as_ref().and_then(|all| all.keys.as_ref()))
        && let Some(source) = undo_source.filter(|_| status.result.as_ref().is_some_and(keys::changes_any))
    {
        let undo = keys::undo(&args.name, asked, status.since, &source);
        output::say(format!("To undo it, and any later write to these keys:\n  {undo}"));
    }
    Ok(Code::DONE)
}

/// Refuses a point that the store lacks. Returns a finished dry run, if there is somebody to show it to.
async fn look_ahead(
    session: &Session,
    args: &Args,
    plan: &Plan,
    (cluster, backup): (&EtcdCluster, &EtcdBackup),
) -> Outcome<Option<EtcdRestore>> {
    let (status, point) = (cluster.status.clone().unwrap_or_default(), plan.restore.spec.to);
    let wants_losses = args.asks() && args.keys.is_empty() && !status.awaiting_restore && io::stdin().is_terminal();
    let serves = conditions::holding(&status.conditions, AVAILABLE).is_some();
    if wants_losses && !serves {
        output::warn("the cluster does not serve, so the keys that it would lose cannot be counted");
    }
    let question = match point {
        _ if args.asks() && plan.is_in_place => Question::Keys,
        _ if wants_losses && serves => Question::Everything,
        Some(point) if !reach::is_in_window(point, backup) => Question::Point,
        _ => return Ok(None),
    };
    let patience = point.map_or(Duration::ZERO, |point| reach::patience(point, cluster, backup, Timestamp::now()));
    let answer = preview::ask(session, &plan.restore, question, patience);
    match (args.waiting.limit("The dry run was deleted.", answer).await, question) {
        (Ok(Answer::Unreachable(why)), _) => return Err(Failure::bad_news(format!("nothing was changed: {why}"))),
        (Ok(Answer::Found(_)), Question::Point) => {}
        (Ok(Answer::Found(dry_run)), _) => return Ok(Some(*dry_run)),
        (Err(Failure { code, message }), Question::Keys) => {
            return Err(Failure { code, message: format!("nothing was changed: {message}") });
        }
        (Err(failure), Question::Everything) => {
            output::warn(&format!("the keys that the cluster would lose cannot be counted: {failure}"));
        }
        (Err(failure), Question::Point) => output::warn(&format!(
            "the point is outside the window in the status of {}, and the store was not checked: {failure}",
            backup.name_any()
        )),
    }
    Ok(None)
}

async fn start(session: &Session, plan: &Plan) -> Outcome<EtcdRestore> {
    let name = plan.restore.name_any();
    let delete = format!("kubectl delete etcdrestore {name} --namespace {}", session.namespace);
    let created = session.create(&plan.restore, false).await.inspect_err(|_| {
        output::warn(&format!("if only the reply was lost, the restore runs all the same. To be sure: {delete}"));
    })?;
    let effect = if plan.is_in_place { "This stops it where it is" } else { "Until the switch, this withdraws it" };
    output::say(format!("Created EtcdRestore {name}. It goes on if you stop waiting. {effect}:\n  {delete}"));
    Ok(created)
}

fn summary(cluster: &str, done: &EtcdRestore) -> String {
    if let Some((asked, result)) = done.spec.keys.as_ref().zip(keys::result(done)) {
        return keys::report(asked, result);
    }
    let staged = done.status.as_ref().and_then(|status| status.snapshot.as_ref());
    let some_keys = staged.and_then(|staged| staged.keys).filter(|_| done.spec.keys.is_some());
    let data = some_keys.map_or("the data".to_owned(), |keys| count(keys, "key"));
    let revision = output::or_dash(staged.map(|staged| staged.revision));
    format!("{cluster} serves {data} of revision {revision}, on all its members.")
}
