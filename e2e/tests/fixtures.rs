//! What release 19acc0c stored must open whole. `e2e/run from-release` recorded it, with throwaway keys.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::{CustomResourceExt, ResourceExt};
use object_store::{ObjectStoreExt, memory::InMemory};
use quorate_archive::{Archive, Keys, Manifest, Point};
use quorate_core::api::{EtcdBackup, EtcdCluster, EtcdRestore};
use quorate_e2e::repository;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

fn fixture(path: &str) -> PathBuf {
    repository().join("e2e/fixtures/19acc0c").join(path)
}

fn objects<T: DeserializeOwned>(kind: &str) -> Result<Vec<T>> {
    Ok(serde_json::from_slice(&fs::read(fixture(&format!("objects/{kind}.json")))?)?)
}

/// Each file below a folder, by its key in the bucket.
fn files(folder: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path)?);
        } else {
            let key = path.strip_prefix(fixture("bucket"))?.to_string_lossy().replace("%3A", ":");
            found.push((key, fs::read(path)?));
        }
    }
    Ok(found)
}

async fn archive(key: &str) -> Result<Archive> {
    let store = InMemory::new();
    for (key, content) in files(&fixture("bucket"))? {
        store.put(&object_store::path::Path::parse(key)?, content.into()).await?;
    }
    Ok(Archive::over(Arc::new(store), &format!("bucket/{key}"))?)
}

fn private_key() -> Result<Keys> {
    let secret = objects::<Secret>("secrets")?.into_iter().find(|secret| secret.name_any() == "key");
    let data = secret.and_then(|secret| secret.data).context("no key")?;
    Ok(Keys::read(&data.into_iter().map(|(name, value)| (name, value.0)).collect())?)
}

/// The paths of the values in `stored` that `read` lacks, or has otherwise.
fn lost(path: &str, stored: &Value, read: &Value) -> Vec<String> {
    match stored {
        Value::Object(fields) => {
            fields.iter().flat_map(|(name, value)| lost(&format!("{path}.{name}"), value, &read[name])).collect()
        }
        Value::Array(items) => {
            let items = items.iter().enumerate();
            items.flat_map(|(index, item)| lost(&format!("{path}[{index}]"), item, &read[index])).collect()
        }
        _ if stored == read => Vec::new(),
        _ => vec![format!("{path}: {stored} became {read}")],
    }
}

/// What the API server keeps of a value under this schema.
fn pruned(value: &Value, schema: &Value) -> Value {
    match value {
        _ if schema["x-kubernetes-preserve-unknown-fields"] == true => value.clone(),
        Value::Object(fields) => (fields.iter())
            .filter_map(|(name, value)| {
                let schema = schema["properties"].get(name).or(schema.get("additionalProperties"))?;
                Some((name.clone(), pruned(value, schema)))
            })
            .collect(),
        Value::Array(items) => items.iter().map(|item| pruned(item, &schema["items"])).collect(),
        _ => value.clone(),
    }
}

fn check_objects<K: CustomResourceExt + DeserializeOwned + Serialize>(kind: &str, count: usize) -> Result<()> {
    let schema = json!(K::crd())["spec"]["versions"][0]["schema"]["openAPIV3Schema"].take();
    let objects = objects::<Value>(kind)?;
    assert_eq!(objects.len(), count);
    for stored in objects {
        let mut served = pruned(&stored, &schema);
        served["metadata"] = stored["metadata"].clone();
        let read = json!(serde_json::from_value::<K>(served)?);
        for part in ["spec", "status"] {
            assert!(stored[part].is_object());
            let mut lost = lost(part, &stored[part], &read[part]);
            // It says how to reach a pod that was deleted when its restore ended.
            lost.retain(|field| !field.starts_with("status.restore.donor."));
            assert!(lost.is_empty(), "{kind} {}: {lost:#?}", stored["metadata"]["name"]);
        }
    }
    Ok(())
}

#[test]
fn every_field_of_each_object_passes_the_crd_and_is_read() -> Result<()> {
    check_objects::<EtcdCluster>("etcdclusters", 4)?;
    check_objects::<EtcdBackup>("etcdbackups", 3)?;
    check_objects::<EtcdRestore>("etcdrestores", 2)
}

#[tokio::test]
async fn every_manifest_is_read_whole_and_its_snapshot_verifies() -> Result<()> {
    let mut kinds = Vec::new();
    for (key, content) in files(&fixture("bucket"))?.into_iter().filter(|(key, _)| key.ends_with(".json")) {
        let (stored, manifest): (Value, Manifest) =
            (serde_json::from_slice(&content)?, serde_json::from_slice(&content)?);
        assert_eq!(lost(&key, &stored, &json!(manifest)), [""; 0]);

        let mut snapshot = Vec::new();
        archive(&manifest.object).await?.download(&mut snapshot, &private_key()?).await?;
        assert_eq!(Some(snapshot.len() as u64), manifest.snapshot_size(), "{key}");
        kinds.push((manifest.slot.is_some(), stored["encrypted"] == true));
    }
    // A one-shot, a plain schedule and an encrypted one.
    assert!([(false, false), (true, false), (true, true)].iter().all(|kind| kinds.contains(kind)), "{kinds:?}");
    Ok(())
}

#[tokio::test]
async fn both_change_logs_give_back_every_change() -> Result<()> {
    // Revision, key, value and lease, as `write_samples` of the journey made them.
    let expected: [(i64, &str, Option<&[u8]>, i64); 6] = [
        (2, "/a", Some(b"1"), 0),
        (3, "/dir/empty", Some(b""), 0),
        (3, "/dir/bytes", Some(&[0, 0xff]), 0),
        (4, "/leased", Some(b"2"), 7),
        (5, "/dir/bytes", None, 0),
        (5, "/dir/empty", None, 0),
    ];
    for (name, keys) in [("plain", Keys::default()), ("secure", private_key()?)] {
        let archive = archive(name).await?;
        let replay = archive.resolve(None, Point::Latest).await?.replay.context("the log was not found")?;
        let segments: Vec<_> = archive.changes(&replay, 1, &keys).try_collect().await?;
        assert!(segments.len() > 1);
        let mut changes = Vec::new();
        for revision in segments.iter().flat_map(|segment| &segment.revisions) {
            for change in &revision.changes {
                changes.push((revision.number, str::from_utf8(&change.key)?, change.value.as_deref(), change.lease));
            }
        }
        assert_eq!(changes, expected, "{name}");
        assert_eq!(segments.iter().find_map(|segment| segment.leases.get(&7)), Some(&3600), "{name}");
    }
    Ok(())
}
