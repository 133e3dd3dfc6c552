//! The objects that release 19acc0c stored are to be left as they are.

use cluster_operator::{
    names::annotation,
    resources::{Parent, volume::read_record},
    settings::{self, ClaimTemplate},
};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use quorate_core::api::EtcdCluster;

fn stored<K: serde::de::DeserializeOwned>(plural: &str) -> Vec<K> {
    let path = format!("{}/../../e2e/fixtures/19acc0c/objects/{plural}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn released_clusters_keep_their_pods_storage_and_reach() {
    let (pods, claims) = (stored::<Pod>("pods"), stored::<PersistentVolumeClaim>("persistentvolumeclaims"));
    let clusters = stored::<EtcdCluster>("etcdclusters");
    assert_eq!(clusters.len(), 4);
    for cluster in clusters {
        let (status, defaults) = (cluster.status.as_ref().unwrap(), cluster.defaults());
        let running = &status.settings.last().unwrap().value;
        let wanted = settings::from_spec(&cluster.spec, &defaults, &running.version, &running.tls.trust);
        let claim = ClaimTemplate::from_spec(&cluster.spec, &defaults).unwrap();
        let parent = Parent::of(&cluster).unwrap();
        assert!(!defaults.network_policy && !defaults.jwt);
        for member in &status.members.details {
            let pod = pods.iter().find(|pod| pod.name_any() == member.name).unwrap();
            assert_eq!(pod.annotations()[annotation::SETTINGS], wanted.hash);
            let volume = claims.iter().find(|claim| claim.name_any() == member.name);
            assert_eq!(claim.as_ref().map(|claim| claim.bytes), volume.map(|_| 1 << 30));
            if let Some(volume) = volume {
                let marked = parent.label_volume(volume.clone(), &read_record(volume), false);
                assert_eq!((marked.labels(), marked.annotations()), (volume.labels(), volume.annotations()));
            }
        }
    }
}
