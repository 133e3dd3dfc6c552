//! `archive pin`.

use jiff::Timestamp;
use serde_json::json;

use super::{list, source::Source};
use crate::{
    connection::Connection,
    exit::{Code, Failure, Outcome},
    output::{Format, plain},
    time,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Until when: a date such as 2027-03-01, or how long from now, such as 90d
    #[arg(long, value_name = "TIME", value_parser = time::parse_future, required_unless_present = "remove")]
    until: Option<Timestamp>,
    /// Leave the snapshot to retention again
    #[arg(long, conflicts_with = "until")]
    remove: bool,
    /// One of SOURCE's snapshots, by the path that `list` shows [default: the newest]
    #[arg(long, value_name = "PATH")]
    snapshot: Option<String>,
}

pub async fn run(connection: &Connection, Args { source, until, snapshot, remove }: Args, format: Format) -> Outcome {
    let place = source.place(connection).await?;
    let mut all = list::read(&place).await?.snapshots;
    all.retain(|listed| snapshot.as_ref().is_none_or(|path| [&listed.path, &place.url(&listed.path)].contains(&path)));
    all.retain(|listed| listed.schedule.is_some() && !listed.missing);
    let Some(newest) = all.last() else {
        return Err(Failure::new("there is no such snapshot of a schedule. Retention deletes no other object"));
    };
    if all.iter().any(|listed| listed.schedule != newest.schedule) || (remove && all.len() > 1) {
        return Err(Failure::usage("several snapshots could be meant: name one with --snapshot"));
    }
    place.prefix()?.pin(newest, until).await?;
    let path = place.url(&newest.path);
    format.print(&json!({"path": path, "until": until}), |_| match until {
        Some(until) => format!("Retention keeps {} until {}.", plain(&path), time::show(until)),
        None => format!("{} is not pinned.", plain(&path)),
    })?;
    Ok(Code::DONE)
}
