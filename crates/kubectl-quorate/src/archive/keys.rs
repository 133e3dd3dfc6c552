//! `archive keys` and `archive get`.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
};

use quorate_history::{Glob, Key, parse_key, show_key, show_value};
use serde::Serialize;

use super::{
    binary::Field,
    point::To,
    reader::{Reading, blocking_without_spinner, snapshot_error},
};
use crate::{
    connection::Connection,
    exit::{Code, Failure, Outcome},
    output::{self, Format, Rows, bytes, count, or_dash},
};

#[derive(clap::Args)]
pub struct Keys {
    #[command(flatten)]
    reading: Reading,
    /// Only these keys. `*` stands for anything, `/` too
    #[arg(default_value = "*", value_parser = Glob::parse)]
    glob: Glob,
    #[command(flatten)]
    to: To,
}

#[derive(clap::Args)]
pub struct Get {
    #[command(flatten)]
    reading: Reading,
    /// The key, in which \xNN stands for a byte
    key: OsString,
    #[command(flatten)]
    to: To,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    #[serde(flatten)]
    key: Field,
    #[serde(flatten)]
    value: Option<Field>,
    size: usize,
    create_revision: i64,
    mod_revision: i64,
    version: i64,
    /// In hex, as etcdctl takes it.
    lease: Option<String>,
}

impl Row {
    fn of(name: &[u8], &Key { size, create_revision, mod_revision, version, lease, .. }: &Key) -> Self {
        let lease = (lease != 0).then(|| format!("{lease:016x}"));
        Self { key: Field::key(name), value: None, size, create_revision, mod_revision, version, lease }
    }
}

pub async fn keys(connection: &Connection, Keys { reading, glob, to }: Keys, format: Format) -> Outcome {
    let advice = output::prefix_advice(glob.as_str());
    let (state, _) = reading.open(connection).await?.load(to.point(), move |key| glob.matches(key)).await?;
    blocking_without_spinner(move || {
        let line = |[revision, version, size, lease, key]: [&str; 5]| {
            format!("{revision:>10}  {version:>7}  {size:>11}  {lease:<16}  {key}")
        };
        let mut rows = Rows::new(format, line(["REVISION", "VERSION", "SIZE", "LEASE", "KEY"]));
        for (name, key) in state.keys() {
            let row = Row::of(name, key);
            rows.push(&row, || {
                let (revision, version) = (key.mod_revision.to_string(), key.version.to_string());
                line([&revision, &version, &bytes(key.size), &or_dash(row.lease.as_ref()), &show_key(name)])
            })?;
        }
        let found = rows.count;
        rows.finish()?;
        output::say(format!("{}.{}", count(found, "key"), if found == 0 { &advice } else { "" }));
        Ok(Code::DONE)
    })
    .await
}

pub async fn get(connection: &Connection, Get { reading, key, to }: Get, format: Format) -> Outcome {
    let name = parse_key(key.as_encoded_bytes());
    let wanted = name.clone();
    let (mut state, path) = reading.open(connection).await?.load(to.point(), move |key| key == wanted).await?;
    let Some((key, value)) = state.key(&name).zip(state.value(&name).map_err(snapshot_error(&path))?) else {
        return Err(Failure::new(format!("there is no key {} at revision {}", show_key(&name), state.revision())));
    };
    match format {
        Format::Text if io::stdout().is_terminal() => format.print(&(), |()| show_value(&value))?,
        Format::Text => blocking_without_spinner(move || output::write(&value)).await?,
        _ => format.print(&Row { value: Some(Field::value(&value)), ..Row::of(&name, &key) }, |_| String::new())?,
    }
    Ok(Code::DONE)
}
