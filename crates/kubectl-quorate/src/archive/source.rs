//! Where backups are: a store's URL, a path on disk, or the store of an EtcdBackup.

use std::path::{Path, PathBuf};

use clap::ValueHint;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use quorate_archive::{Access, Archive, Listing, Prefix, Provider, SecretData, spec};
use quorate_core::api::{EtcdBackup, Store};

use super::credentials::{self, Environment, read};
use crate::{
    connection::Connection,
    exit::{Failure, Outcome},
    output::Progress,
    session::Session,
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
}

pub struct Place {
    /// `<bucket>/<key>`, or the path on disk.
    pub path: String,
    /// What makes a path a URL again.
    scheme: String,
    store: Option<(Provider, Access)>,
    pub backup: Option<Backup>,
    /// SOURCE, and the flags that another command needs to reach it.
    pub typed: String,
    pub flags: Vec<String>,
}

/// The EtcdBackup that SOURCE names.
pub struct Backup {
    pub session: Session,
    pub object: EtcdBackup,
    /// Those of kubectl.
    pub flags: Vec<String>,
}

impl Source {
    pub async fn place(&self, connection: &Connection) -> Outcome<Place> {
        let name = ["etcdbackup/", "etcdbackups/"].iter().find_map(|kind| self.source.strip_prefix(kind));
        let mut place = match name {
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
        Ok(place)
    }

    fn of_url(&self) -> Outcome<Place> {
        let (scheme, path) = self.source.split_once("://").unwrap_or(("file", &self.source));
        let (path, typed) = (path.to_owned(), self.source.clone());
        let local = Place { path, scheme: String::new(), store: None, backup: None, typed, flags: Vec::new() };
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
        let store = object.spec.store().map_err(|error| Failure::new(format!("EtcdBackup {name:?}: {error}")))?;
        let scheme = match store {
            Store::S3(_) => "s3",
            Store::Abs(_) => "az",
            Store::Gcs(_) => "gs",
            Store::Oss(_) => "oss",
        };
        let provider = if self.endpoint.is_some() { self.provider(scheme)? } else { spec::provider(&store) };
        let mut access = match store.secret() {
            Some((secret, _)) => Access { secret: Some(read_secret(&session, secret).await?), ..Access::default() },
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
            access.ca = Some(read_secret(&session, secret).await?);
        }
        let flags = connection.flags(&session.namespace);
        Ok(Place {
            path: store.bare_path().to_owned(),
            scheme: format!("{scheme}://"),
            store: Some((provider, access)),
            typed: self.source.clone(),
            flags: flags.clone(),
            backup: Some(Backup { session, object, flags }),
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

pub async fn read_secret(session: &Session, name: &str) -> Outcome<SecretData> {
    let secret: Secret = session.get(name).await?;
    Ok(secret.data.into_iter().flatten().map(|(key, value)| (key, value.0)).collect())
}

impl Place {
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
        Ok(match &self.store {
            Some((provider, access)) => Archive::open(provider, path, access)?,
            None => Archive::local(path)?,
        })
    }

    /// For a folder: the paths of the schedules in it, at any depth.
    pub async fn schedules(&self) -> Outcome<Vec<String>> {
        let _spinner = Progress::new();
        Ok(self.archive(&format!("{}/*", self.path.trim_end_matches('/')))?.schedules_in_folder().await?)
    }

    pub fn prefix(&self) -> Outcome<Prefix> {
        Ok(match &self.store {
            Some((provider, access)) => Prefix::open(provider, &self.path, access)?,
            None if self.is_folder() => Prefix::local(&format!("{}/", self.path.trim_end_matches('/')))?,
            None => Prefix::local(&self.path)?,
        })
    }

    /// What starts with its path. Other schedules are left out if SOURCE names one.
    pub async fn listing(&self) -> Outcome<Listing> {
        let _spinner = Progress::new();
        let mut listing = self.prefix()?.list().await?;
        if let Some(owner) = self.owner().map(|(namespace, name)| format!("{namespace}/{name}")) {
            listing.snapshots.retain(|listed| listed.schedule.as_ref().is_none_or(|schedule| *schedule == owner));
            listing.windows.retain(|window| window.schedule == owner);
        }
        Ok(listing)
    }
}
