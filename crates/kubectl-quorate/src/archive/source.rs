//! Where backups are: a store's URL, or a path on disk.

use std::path::{Path, PathBuf};

use clap::ValueHint;
use quorate_archive::{Access, Archive, Prefix, Provider, SecretData};

use super::credentials::{self, Environment, read};
use crate::exit::{Failure, Outcome};

#[derive(clap::Args)]
pub struct Source {
    /// s3://BUCKET/KEY, gs://BUCKET/KEY, az://CONTAINER/BLOB, oss://BUCKET/KEY, or a path on disk
    #[arg(value_hint = ValueHint::AnyPath)]
    source: String,
    /// The store's address, if it is not the cloud's own [default for S3: $AWS_ENDPOINT_URL]
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// Put the bucket in the host name of an S3 endpoint, not in its path
    #[arg(long)]
    virtual_hosted: bool,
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
}

impl Source {
    pub fn place(&self) -> Outcome<Place> {
        let (scheme, path) = self.source.split_once("://").unwrap_or(("file", &self.source));
        let (path, endpoint, environment) = (path.to_owned(), self.endpoint.clone(), Environment::of_process());
        if self.virtual_hosted && scheme != "s3" {
            return Err(Failure::usage("--virtual-hosted is for s3:// only"));
        }
        let (provider, secret) = match scheme {
            "file" if endpoint.is_some() || self.ca_file.is_some() => {
                return Err(Failure::usage("--endpoint and --ca-file need a store's URL, such as s3://BUCKET/KEY"));
            }
            "file" => return Ok(Place { path, scheme: String::new(), store: None }),
            "s3" => {
                let endpoint = endpoint.or(environment.first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]));
                let force_path_style = endpoint.is_some() && !self.virtual_hosted;
                (Provider::S3 { endpoint, force_path_style }, credentials::aws(&environment)?)
            }
            "az" => (Provider::Azure { endpoint }, credentials::azure(&environment)?),
            "gs" => (Provider::Gcs { endpoint }, credentials::google(&environment)?),
            "oss" => (Provider::Oss { endpoint }, credentials::alibaba(&environment)?),
            _ => {
                let advice = "use s3://, gs://, az:// or oss:// with the bucket, and give the address as --endpoint";
                return Err(Failure::usage(format!("{scheme}:// is not a kind of store: {advice}")));
            }
        };
        let ca = self.ca_file.as_deref().map(read).transpose()?.map(|pem| SecretData::from([("ca.crt".into(), pem)]));
        let access = Access { secret: Some(secret), ca, ambient: false };
        Ok(Place { path, scheme: format!("{scheme}://"), store: Some((provider, access)) })
    }
}

impl Place {
    pub fn is_local(&self) -> bool {
        self.store.is_none()
    }

    /// A path of this store, as it would be typed.
    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.scheme)
    }

    pub fn archive(&self, path: &str) -> Outcome<Archive> {
        Ok(match &self.store {
            Some((provider, access)) => Archive::open(provider, path, access)?,
            None => Archive::local(path)?,
        })
    }

    pub fn prefix(&self) -> Outcome<Prefix> {
        Ok(match &self.store {
            Some((provider, access)) => Prefix::open(provider, &self.path, access)?,
            None if Path::new(&self.path).is_dir() => Prefix::local(&format!("{}/", self.path.trim_end_matches('/')))?,
            None => Prefix::local(&self.path)?,
        })
    }
}
