//! The command line of `restore`.

use clap_complete::ArgValueCandidates;
use jiff::Timestamp;
use quorate_core::api::{EtcdBackup, EtcdCluster, KeysMode, Leases, RestoredUsers};
use quorate_history::Glob;

use crate::{complete, time, wait::WaitOptions};

#[derive(clap::Args)]
pub struct Args {
    /// The EtcdCluster to restore into
    #[arg(add = ArgValueCandidates::new(complete::names::<EtcdCluster>))]
    pub name: String,
    /// The EtcdBackup to restore from, which may be another cluster's [default: this cluster's one schedule]
    #[arg(long, value_name = "BACKUP", add = ArgValueCandidates::new(complete::names::<EtcdBackup>))]
    pub from: Option<String>,
    /// Keep what had been written by a time, such as "2026-03-01 14:05" or "10m ago"
    #[arg(long, value_name = "TIME", value_parser = time::parse, group = "point")]
    pub to_time: Option<Timestamp>,
    /// Keep what had been written up to this revision
    #[arg(long, value_name = "REVISION", value_parser = clap::value_parser!(i64).range(1..), group = "point")]
    pub to_revision: Option<i64>,
    /// One of the histories under that EtcdBackup's path, by the ID that `archive list` shows. The default point is its end
    #[arg(long, value_name = "ID", conflicts_with_all = ["snapshot", "from_member"])]
    pub history: Option<String>,
    /// Restore one snapshot in that EtcdBackup's store, and no change log
    #[arg(long, value_name = "BUCKET/KEY", group = "point")]
    pub snapshot: Option<String>,
    /// Rebuild a cluster that has lost quorum for good from this surviving member
    #[arg(long, value_name = "MEMBER", group = "point", conflicts_with_all = ["from", "decryption_secret"])]
    pub from_member: Option<String>,
    /// Restore only these keys, while the cluster serves. `*` stands for anything, `/` too. May be repeated
    #[arg(long, value_name = "GLOB", value_parser = Glob::parse, conflicts_with_all = ["from_member", "discard_v2_keys"])]
    pub keys: Vec<Glob>,
    /// What to do with those keys [default: Missing]
    #[arg(long, requires = "keys", ignore_case = true)]
    pub mode: Option<Mode>,
    /// What becomes of the restored leases [default: End]
    #[arg(long, ignore_case = true)]
    pub leases: Option<LeaseFate>,
    /// A Secret with the private key of an encrypted backup [default: the one that its drill uses]
    #[arg(long, value_name = "SECRET")]
    pub decryption_secret: Option<String>,
    /// A Secret with the store's keys, in place of the EtcdBackup's [default: the one that its drill uses]
    #[arg(long, value_name = "SECRET", conflicts_with = "from_member")]
    pub store_secret: Option<String>,
    /// What becomes of the backup's users and roles [default: Keep]
    #[arg(long, ignore_case = true)]
    pub users: Option<UserFate>,
    /// Restore although users, roles or passwords changed after the point's snapshot. They are then the snapshot's
    #[arg(long, conflicts_with = "from_member")]
    pub accept_older_users: bool,
    /// Restore from the member although a backup holds later writes, which are lost
    #[arg(long, requires = "from_member")]
    pub accept_older_member: bool,
    /// Restore although the cluster serves the v2 API, whose keys are in no backup and are lost
    #[arg(long)]
    pub discard_v2_keys: bool,
    /// Print the EtcdRestore, and change nothing
    #[arg(long, conflicts_with_all = ["yes", "no_wait", "timeout"])]
    pub dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub waiting: WaitOptions,
}

impl Args {
    pub fn asks(&self) -> bool {
        !self.yes && !self.dry_run
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum Mode {
    /// Put back the keys that are gone
    Missing,
    /// Also restore those that differ
    Overwrite,
    /// Also delete those that are new
    Exact,
}

impl From<Mode> for KeysMode {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Missing => Self::Missing,
            Mode::Overwrite => Self::Overwrite,
            Mode::Exact => Self::Exact,
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum LeaseFate {
    /// Their keys last one more TTL, and no client can renew them
    End,
    /// Clients can renew them, and may believe in a lock that the restore took away
    Keep,
}

impl From<LeaseFate> for Leases {
    fn from(fate: LeaseFate) -> Self {
        match fate {
            LeaseFate::End => Self::End,
            LeaseFate::Keep => Self::Keep,
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum UserFate {
    /// They come back with their passwords
    Keep,
    /// Only root is left, with this cluster's password
    Drop,
}

impl From<UserFate> for RestoredUsers {
    fn from(fate: UserFate) -> Self {
        match fate {
            UserFate::Keep => Self::Keep,
            UserFate::Drop => Self::Drop,
        }
    }
}
