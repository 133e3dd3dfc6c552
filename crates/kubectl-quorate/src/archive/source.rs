//! Where backups are: a store's URL, a path on disk, or the store of an EtcdBackup.

use std::path::{Path, PathBuf};

use clap::ValueHint;
use jiff::Timestamp;
use kube::ResourceExt;
use quorate_archive::{Access, Archive, Listing, Prefix, Provider, SecretData, spec};
use quorate_core::api::{EtcdBackup, Store};

use super::credentials::{self, Environment, read};
use crate::{
    connection::Connection,
    exit::{Failure, Outcome},
    output::{self, Progress},
    session::Session,
    sources, time,
};

#[derive(clap::Args)]
pub struct Source {
    /// s3://BUCKET/KEY, gs://BUCKET/KEY, az://CONTAINER/BLOB, oss://BUCKET/KEY, etcdbackup/NAME, or a path on disk
    #[arg(value_hint = ValueHint::AnyPath)]
    source: String,
    /// The store's address, if it is not the cloud's own [default for S3: $AWS_ENDPOINT_URL]
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// Put the bucket in the host name of an S3 endpoint, not in its path
    #[arg(long)]
    virtual_hosted: bool,
    /// The endpoint of an oss:// store is a domain that is bound to the bucket
    #[arg(long, requires = "endpoint")]
    custom_domain: bool,
    /// The only CAs to trust for the store
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Only this one of the histories under the path, by the ID that `archive list` shows
    #[arg(long, value_name = "ID")]
    history: Option<String>,
    /// In a versioned S3 bucket, also read the objects that have been deleted [default: if all have been]
    #[arg(long)]
    include_deleted: bool,
    /// The same, and ignore what was written from this time on, such as an intruder's versions
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    written_before: Option<Timestamp>,
}

pub struct Place {
    /// `<bucket>/<key>`, or the path on disk.
    pub path: String,
    /// What makes a path a URL again.
    scheme: String,
    store: Option<(Provider, Access)>,
    pub backup: Option<Backup>,
    pub history: Option<String>,
    pub deleted: Option<Deleted>,
    /// SOURCE, and the flags that another command needs to reach it.
    pub typed: String,
    pub flags: Vec<String>,
}

/// Reads behind the delete markers of a versioned bucket.
#[derive(Clone, Copy)]
pub struct Deleted {
    pub before: Option<Timestamp>,
}

/// The EtcdBackup that SOURCE names.
pub struct Backup {
    pub session: Session,
    pub object: EtcdBackup,
    /// Those of kubectl.
    pub flags: Vec<String>,
}

impl Source {
    pub fn backup_name(&self) -> Option<&str> {
        ["etcdbackup/", "etcdbackups/"].iter().find_map(|kind| self.source.strip_prefix(kind))
    }

    pub async fn place(&self, connection: &Connection) -> Outcome<Place> {
        let mut place = match self.backup_name() {
            Some(name) => self.of_backup(connection, name).await?,
            None if *connection != Connection::default() => {
                return Err(Failure::usage("this SOURCE needs no Kubernetes: kubectl's flags are for etcdbackup/NAME"));
            }
            None => self.of_url()?,
        };
        if self.virtual_hosted && place.scheme != "s3://" {
            return Err(Failure::usage("--virtual-hosted is for s3:// only"));
        }
        if self.custom_domain && place.scheme != "oss://" {
            return Err(Failure::usage("--custom-domain is for oss:// only"));
        }
        if let Some(((_, access), path)) = place.store.as_mut().zip(self.ca_file.as_ref()) {
            access.ca = Some(SecretData::from([("ca.crt".into(), read(path)?)]));
            place.flags.extend(["--ca-file".to_owned(), path.display().to_string()]);
        }
        place.flags.extend(self.endpoint.iter().flat_map(|endpoint| ["--endpoint".to_owned(), endpoint.clone()]));
        place.flags.extend(self.virtual_hosted.then(|| "--virtual-hosted".to_owned()));
        place.flags.extend(self.custom_domain.then(|| "--custom-domain".to_owned()));
        place.history.clone_from(&self.history);
        place.flags.extend(self.history.iter().flat_map(|id| ["--history".to_owned(), id.clone()]));
        if self.include_deleted || self.written_before.is_some() {
            if place.scheme != "s3://" {
                return Err(Failure::usage("--include-deleted and --written-before are for s3:// only"));
            }
            place.deleted = Some(Deleted { before: self.written_before });
            place.flags.push(
                self.written_before.map_or("--include-deleted".to_owned(), |time| format!("--written-before={time}")),
            );
        } else if place.scheme == "s3://" && place.is_all_deleted().await.unwrap_or(false) {
            output::warn(
                "every object at this path has been deleted, so they are read from behind their delete markers",
            );
            place.deleted = Some(Deleted { before: None });
        }
        Ok(place)
    }

    fn of_url(&self) -> Outcome<Place> {
        let (scheme, path) = self.source.split_once("://").unwrap_or(("file", &self.source));
        let (path, typed) = (path.to_owned(), self.source.clone());
        let local = Place {
            path,
            scheme: String::new(),
            store: None,
            backup: None,
            history: None,
            deleted: None,
            typed,
            flags: Vec::new(),
        };
        match scheme {
            "file" if self.endpoint.is_some() || self.ca_file.is_some() => {
                Err(Failure::usage("--endpoint and --ca-file need a store's URL, such as s3://BUCKET/KEY"))
            }
            "file" => Ok(local),
            _ => {
                let store = (self.provider(scheme)?, own_access(scheme)?);
                Ok(Place { scheme: format!("{scheme}://"), store: Some(store), ..local })
            }
        }
    }

    fn provider(&self, scheme: &str) -> Outcome<Provider> {
        let endpoint = self.endpoint.clone();
        Ok(match scheme {
            "s3" => {
                let endpoint =
                    endpoint.or(Environment::of_process().first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]));
                Provider::S3 {
                    force_path_style: endpoint.is_some() && !self.virtual_hosted,
                    endpoint,
                    encryption: None,
                }
            }
            "az" => Provider::Azure { endpoint },
            "gs" => Provider::Gcs { endpoint },
            "oss" => Provider::Oss { endpoint, custom_domain: self.custom_domain },
            _ => {
                let advice = "use s3://, gs://, az:// or oss:// with the bucket, and give the address as --endpoint";
                return Err(Failure::usage(format!("{scheme}:// is not a kind of store: {advice}")));
            }
        })
    }

    async fn of_backup(&self, connection: &Connection, name: &str) -> Outcome<Place> {
        if self.virtual_hosted && self.endpoint.is_none() {
            return Err(Failure::usage("with an EtcdBackup, --virtual-hosted needs --endpoint"));
        }
        let session = connection.open().await?;
        let object: EtcdBackup = session.get(name).await?;
        let store = sources::store_of(&object)?;
        let scheme = match store {
            Store::S3(_) => "s3",
            Store::Abs(_) => "az",
            Store::Gcs(_) => "gs",
            Store::Oss(_) => "oss",
        };
        let mut provider = if self.endpoint.is_some() { self.provider(scheme)? } else { spec::provider(&store) };
        if let (Provider::S3 { encryption, .. }, Provider::S3 { encryption: of_spec, .. }) =
            (&mut provider, spec::provider(&store))
        {
            *encryption = of_spec;
        }
        let mut access = match store.secret() {
            Some((secret, _)) => Access { secret: Some(session.secret(secret).await?), ..Access::default() },
            // Whoever writes a spec must not be able to collect the user's own credentials.
            None if store.endpoint().is_some() && self.endpoint.is_none() => {
                return Err(Failure::usage(format!(
                    "EtcdBackup {name:?} names no Secret, so your own credentials would go to its endpoint. \
                     If you trust that address, give it as --endpoint"
                )));
            }
            None => own_access(scheme)?,
        };
        if let Some((secret, _)) = store.ca_secret().filter(|_| self.ca_file.is_none() && store.secret().is_some()) {
            access.ca = Some(session.secret(secret).await?);
        }
        let flags = connection.flags(&session.namespace);
        Ok(Place {
            path: store.bare_path().to_owned(),
            scheme: format!("{scheme}://"),
            store: Some((provider, access)),
            typed: self.source.clone(),
            flags: flags.clone(),
            backup: Some(Backup { session, object, flags }),
            history: None,
            deleted: None,
        })
    }
}

fn own_access(scheme: &str) -> Outcome<Access> {
    let find = match scheme {
        "s3" => credentials::aws,
        "az" => credentials::azure,
        "gs" => credentials::google,
        _ => credentials::alibaba,
    };
    Ok(Access { secret: Some(find(&Environment::of_process())?), ..Access::default() })
}

impl Place {
    pub fn store(&self) -> Option<&(Provider, Access)> {
        self.store.as_ref()
    }

    /// It fails for keys that may not list versions. The command itself reports any other trouble.
    async fn is_all_deleted(&self) -> Outcome<bool> {
        let Some((provider, access)) = &self.store else { return Ok(false) };
        let prefix = Prefix::open(provider, &self.path, access)?;
        Ok(prefix.is_empty().await? && !prefix.including_deleted(None)?.is_empty().await?)
    }

    pub fn is_local(&self) -> bool {
        self.store.is_none()
    }

    /// Whether it is a whole bucket, or a folder.
    pub fn is_folder(&self) -> bool {
        match self.is_local() {
            true => Path::new(&self.path).is_dir(),
            false => self.backup.is_none() && (self.path.ends_with('/') || !self.path.contains('/')),
        }
    }

    /// A path of this store, as it would be typed.
    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.scheme)
    }

    /// Tells a path of this store from the same path of any other.
    pub fn address(&self, path: &str) -> String {
        format!("{:?} {path}", self.store.as_ref().map(|(provider, _)| provider))
    }

    /// The namespace and name of the schedule, if SOURCE names it.
    pub fn owner(&self) -> Option<(String, String)> {
        self.backup.as_ref().map(|backup| (backup.session.namespace.clone(), backup.object.name_any()))
    }

    pub fn archive(&self, path: &str) -> Outcome<Archive> {
        let archive = match &self.store {
            Some((provider, access)) => Archive::open(provider, path, access)?,
            None => Archive::local(path)?,
        };
        Ok(match self.deleted {
            Some(Deleted { before }) => archive.including_deleted(before)?,
            None => archive,
        })
    }

    /// For a folder: the paths of the schedules in it, at any depth.
    pub async fn schedules(&self) -> Outcome<Vec<String>> {
        let _spinner = Progress::new();
        Ok(self.archive(&format!("{}/*", self.path.trim_end_matches('/')))?.schedules_in_folder().await?)
    }

    pub fn prefix(&self) -> Outcome<Prefix> {
        let prefix = match &self.store {
            Some((provider, access)) => Prefix::open(provider, &self.path, access)?,
            None if self.is_folder() => Prefix::local(&format!("{}/", self.path.trim_end_matches('/')))?,
            None => Prefix::local(&self.path)?,
        };
        Ok(match self.deleted {
            Some(Deleted { before }) => prefix.including_deleted(before)?,
            None => prefix,
        })
    }

    /// What starts with its path. Other schedules are left out if SOURCE names one.
    pub async fn listing(&self) -> Outcome<Listing> {
        let _spinner = Progress::new();
        let mut listing = self.prefix()?.list().await?;
        if let Some(id) = &self.history {
            if listing.histories.iter().all(|history| history.id != *id) {
                let problem = format!("{} has no history {id:?}", self.url(&self.path));
                return Err(Failure::new(format!(
                    "{problem}. `archive list` without --history shows those that it has"
                )));
            }
            listing.snapshots.retain(|listed| listed.history.as_ref() == Some(id));
            listing.windows.retain(|window| window.history == *id);
            listing.histories.retain(|history| history.id == *id);
        } else if let Some(owner) = self.owner().map(|(namespace, name)| format!("{namespace}/{name}")) {
            listing.snapshots.retain(|listed| listed.schedule.as_ref().is_none_or(|schedule| *schedule == owner));
            listing.windows.retain(|window| window.schedule == owner);
            listing.histories.retain(|history| history.schedule == owner);
        }
        Ok(listing)
    }
}
