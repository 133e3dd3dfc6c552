//! What makes two restores the same one.

use kube::ResourceExt;
use quorate_core::api::{EtcdRestore, Store};
use ring::digest::{Context, SHA256};

/// Clusters store these for ever, so a change to the recipe would run old restores again.
///
/// The Secret and the endpoint are left out: moving a store or rotating its keys must not replace anyone's data.
pub fn of(restore: &EtcdRestore, store: &Store) -> String {
    let path = store.path().strip_prefix("s3://").unwrap_or(store.path());
    hash(&[&restore.name_any(), &restore.spec.etcd_cluster.name, store.kind(), path, &restore.spec.run_id])
}

/// 20 hex digits. Each part is preceded by its length, so that no two lists give the same input.
pub fn hash(parts: &[&str]) -> String {
    let mut digest = Context::new(&SHA256);
    for part in parts {
        digest.update(format!("{}:{part}", part.len()).as_bytes());
    }
    hex::encode(&digest.finish().as_ref()[..10])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::restore;

    fn id_after(edit: fn(&mut EtcdRestore)) -> String {
        let mut restore = restore("r");
        edit(&mut restore);
        of(&restore, &restore.spec.store().unwrap())
    }

    #[test]
    fn the_recipe_is_fixed() {
        // printf '1:r2:db2:S39:bucket/db0:' | sha256sum
        assert_eq!(id_after(|_| {}), "fcc9d7c79f8ea5718a93");
    }

    #[test]
    fn only_a_different_request_is_a_different_restore() {
        let same = id_after(|_| {});
        assert_eq!(same, id_after(|it| it.metadata.uid = Some("recreated".into())));
        assert_eq!(same, id_after(|it| it.spec.stores.s3.as_mut().unwrap().aws_secret = Some("rotated".into())));
        assert_eq!(same, id_after(|it| it.spec.stores.s3.as_mut().unwrap().endpoint = Some("moved".into())));
        assert_eq!(same, id_after(|it| it.spec.stores.s3.as_mut().unwrap().path.insert_str(0, "s3://")));
        assert_ne!(same, id_after(|it| it.spec.stores.s3.as_mut().unwrap().path.push('2')));
        assert_ne!(same, id_after(|it| it.spec.run_id.push('2')));
        assert_ne!(same, id_after(|it| it.spec.etcd_cluster.name.push('2')));
    }
}
