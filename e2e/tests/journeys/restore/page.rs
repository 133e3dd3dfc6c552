//! The YAML of `docs/disaster-recovery.md` and `docs/restore.md`, changed only in what a reader would have to fill in.

use anyhow::{Context, Result};
use quorate_core::api::DEFAULT_VERSION;
use quorate_e2e::{AgeKey, Bucket, Etcd, Namespace, Store, chosen_etcd, durable, merged, repository};
use serde_json::{Value, json};

use crate::{backup::BACKUP, manual::Manual};

pub struct Page {
    ns: Namespace,
    pub bucket: Bucket,
    pub recipient: String,
}

impl Page {
    /// Creates the bucket, and the Secrets that the page takes for granted.
    pub async fn open(ns: &Namespace) -> Result<Self> {
        Bucket::named(ns, Store::S3, &ns.name)?.create().await?;
        Self::in_existing_bucket(ns).await
    }

    /// The bucket is named after the namespace.
    pub async fn in_existing_bucket(ns: &Namespace) -> Result<Self> {
        let mut bucket = Bucket::named(ns, Store::S3, &ns.name)?;
        bucket.secret = "aws".into();
        bucket.create_secret().await?;
        ns.secure_etcd("example").await?;
        Ok(Self { ns: ns.clone(), bucket, recipient: new_key(ns, "backup-key").await? })
    }

    /// The cluster that the page assumes, once it has settled.
    pub async fn example(&self, size: usize) -> Result<Etcd> {
        let etcd = self.ns.secure_etcd("example").await?;
        let secure = json!({"TLS": {"auto": {}}, "auth": {"rootSecret": "example-root"}});
        etcd.apply(json!({}), merged(durable(size), secure)).await?;
        etcd.settled().await?;
        Ok(etcd)
    }

    /// The page's object of this name.
    pub fn object(&self, name: &str) -> Result<Value> {
        let mut blocks = Manual::page("disaster-recovery.md")?.blocks("yaml");
        blocks.extend(Manual::page("restore.md")?.blocks("yaml"));
        blocks.push(std::fs::read_to_string(repository().join("examples/retired.yaml"))?);
        let yaml = blocks.join("---\n").replace(DEFAULT_VERSION, chosen_etcd());
        let yaml = yaml.replace("my-bucket", &self.bucket.name).replace("age1yourpublickey", &self.recipient);
        let objects = yaml.split("---\n").map(serde_saphyr::from_str::<Value>);
        let mut objects = objects.collect::<Result<Vec<_>, _>>()?.into_iter();
        let mut object = objects
            .find(|object| object["metadata"]["name"] == name)
            .with_context(|| format!("no {name} on the page"))?;
        if let Some(s3) = object["spec"].get_mut("s3") {
            *s3 = merged(s3.take(), json!({"endpoint": self.bucket.endpoint, "forcePathStyle": true}));
        }
        if object["kind"] == "EtcdCluster" {
            object["spec"]["version"] = chosen_etcd().into();
        }
        Ok(object)
    }

    pub async fn apply(&self, name: &str) -> Result<()> {
        self.apply_with(name, json!({})).await
    }

    pub async fn apply_with(&self, name: &str, spec: Value) -> Result<()> {
        self.ns.apply(&merged(self.object(name)?, json!({"spec": spec})).to_string()).await
    }

    /// Returns once there is a snapshot. What is written from then on is only in the change log.
    pub async fn back_up(&self) -> Result<()> {
        // The page's own schedule would take another at the full hour.
        self.apply_with("hourly", json!({"backupPolicy": {"schedule": "0 0 29 2 *"}})).await?;
        self.ns.status(BACKUP, "hourly", "a window", |status| status["continuous"]["from"].is_object()).await.map(drop)
    }
}

/// Puts a new age identity in this Secret, and returns its recipient.
pub async fn new_key(ns: &Namespace, secret: &str) -> Result<String> {
    let key = AgeKey::new().await?;
    ns.secret(secret, &[("key.txt", &key.private)]).await?;
    Ok(key.public)
}
