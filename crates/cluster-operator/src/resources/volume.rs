//! A member's volume claim, and the marks that say whose data it holds.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::PersistentVolumeClaim, apimachinery::pkg::api::resource::Quantity};
use kube::ResourceExt;

use super::Parent;
use crate::{
    names::{annotation, label},
    observed::{RanAs, VolumeMarks, VolumeState},
    settings::{self, Claim},
};

const IMAGE_USER: &str = "image";

impl Parent {
    pub fn new_volume(&self, name: &str, claim: &Claim, is_seed: bool) -> PersistentVolumeClaim {
        let mut volume =
            PersistentVolumeClaim { metadata: self.metadata(name), spec: Some(claim.spec.clone()), status: None };
        if settings::requested_bytes(&claim.spec) != Some(claim.bytes) {
            set_size(&mut volume, claim.bytes);
        }
        volume.annotations_mut().insert(annotation::CLAIM_SHAPE.to_owned(), claim.shape.clone());
        set(volume.annotations_mut(), annotation::CLAIM_CLASS, claim.spec.storage_class_name.clone());
        set(volume.annotations_mut(), annotation::SEED, is_seed.then(|| "true".to_owned()));
        volume
    }

    pub fn mark_volume(
        &self,
        mut volume: PersistentVolumeClaim,
        marks: &VolumeMarks,
        owned: bool,
    ) -> PersistentVolumeClaim {
        volume.metadata.owner_references = Some(self.owners(volume.owner_references(), owned));
        let name = volume.name_any();
        let labels = volume.labels_mut();
        labels.extend(self.labels());
        labels.insert(label::MEMBER.to_owned(), name);
        set(labels, label::STATE, marks.state.map(|state| state.label().to_owned()));
        set(labels, label::CLUSTER_ID, marks.cluster_id.map(String::from));
        set(labels, label::MEMBER_ID, marks.member_id.map(String::from));
        let applied = Some(&marks.applied_restores).filter(|applied| !applied.is_empty());
        let annotations = volume.annotations_mut();
        set(annotations, annotation::PEER_URL, Some(marks.peer_url.clone()));
        set(
            annotations,
            annotation::REVISION_FLOOR,
            (marks.revision_floor > 0).then(|| marks.revision_floor.to_string()),
        );
        set(annotations, annotation::VERSION, Some(marks.version.clone()));
        set(annotations, annotation::APPLIED_RESTORES, applied.and_then(|applied| serde_json::to_string(applied).ok()));
        set(annotations, annotation::ADOPTED, marks.adopted.then(|| "true".to_owned()));
        set(
            annotations,
            annotation::DEFAULTS,
            marks.defaults.and_then(|defaults| serde_json::to_string(&defaults).ok()),
        );
        let user = marks.ran_as.map(|user| match user {
            RanAs::Image => IMAGE_USER.to_owned(),
            RanAs::User(id) => id.to_string(),
        });
        set(annotations, annotation::RAN_AS, user);
        volume
    }
}

pub fn read_marks(volume: &PersistentVolumeClaim) -> VolumeMarks {
    let label = |key: &str| volume.labels().get(key).map(String::as_str).unwrap_or_default();
    let annotation = |key: &str| volume.annotations().get(key).cloned().unwrap_or_default();
    VolumeMarks {
        state: VolumeState::ALL.into_iter().find(|state| state.label() == label(label::STATE)),
        cluster_id: label(label::CLUSTER_ID).parse().ok(),
        member_id: label(label::MEMBER_ID).parse().ok(),
        peer_url: annotation(annotation::PEER_URL),
        version: annotation(annotation::VERSION),
        revision_floor: annotation(annotation::REVISION_FLOOR).parse().unwrap_or_default(),
        applied_restores: serde_json::from_str(&annotation(annotation::APPLIED_RESTORES)).unwrap_or_default(),
        adopted: annotation(annotation::ADOPTED) == "true",
        defaults: serde_json::from_str(&annotation(annotation::DEFAULTS)).ok(),
        ran_as: match annotation(annotation::RAN_AS).as_str() {
            IMAGE_USER => Some(RanAs::Image),
            id => id.parse().ok().map(RanAs::User),
        },
    }
}

pub fn set_size(volume: &mut PersistentVolumeClaim, bytes: u64) {
    let unit = [(30, "Gi"), (20, "Mi"), (10, "Ki")].into_iter().find(|(shift, _)| bytes.trailing_zeros() >= *shift);
    let size = unit.map_or(bytes.to_string(), |(shift, suffix)| format!("{}{suffix}", bytes >> shift));
    let resources = volume.spec.get_or_insert_default().resources.get_or_insert_default();
    resources.requests.get_or_insert_default().insert("storage".to_owned(), Quantity(size));
}

fn set(map: &mut BTreeMap<String, String>, key: &str, value: Option<String>) {
    match value.filter(|value| !value.is_empty()) {
        Some(value) => map.insert(key.to_owned(), value),
        None => map.remove(key),
    };
}
