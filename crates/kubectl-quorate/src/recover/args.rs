//! The command line of `recover`.

use crate::{
    archive::{point::To, reader::Reading},
    wait::WaitOptions,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub reading: Reading,
    #[command(flatten)]
    pub to: To,
    /// The store's address as pods reach it, if that is not --endpoint
    #[arg(long, value_name = "URL")]
    pub cluster_endpoint: Option<String>,
    /// The number of members [default: the kit's, or 3]
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..=9))]
    pub size: Option<i32>,
    /// The version of etcd [default: the one that the cluster ran]
    #[arg(long, value_name = "VERSION")]
    pub etcd_version: Option<String>,
    /// The storage class of the members' volumes [default: the kit's]
    #[arg(long, value_name = "NAME")]
    pub storage_class: Option<String>,
    /// For a backup with no kit: the EtcdCluster's name [default: the end of the path]
    #[arg(long)]
    pub name: Option<String>,
    /// For a backup with no kit: give the cluster TLS.auto
    #[arg(long)]
    pub tls: bool,
    /// Leave the kit unread, as when it is damaged, and go by the snapshot alone
    #[arg(long)]
    pub no_kit: bool,
    /// Leave out the kit's Secrets, as when their key is lost. The cluster gets a new CA and new passwords
    #[arg(long, conflicts_with = "no_kit")]
    pub no_secrets: bool,
    /// Create no EtcdBackup, as in a rehearsal beside a cluster that still writes to the path
    #[arg(long)]
    pub no_schedule: bool,
    /// Go on although users, roles or passwords changed after the point's snapshot. They are then the snapshot's
    #[arg(long)]
    pub accept_older_users: bool,
    /// Print the manifests, without Secrets' values, and change nothing
    #[arg(long, conflicts_with_all = ["yes", "timeout"])]
    pub dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub waiting: WaitOptions,
}
