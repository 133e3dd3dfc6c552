//! What decisions may know of a volume claim.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use quorate_core::api::parse_bytes;

use super::object::{ObjectId, Owner};
use crate::{
    names::annotation,
    resources::{ClaimRecord, volume::read_record},
    settings,
};

#[derive(Clone, Debug, Default)]
pub struct VolumeView {
    pub object: ObjectId,
    pub owner: Owner,
    pub terminating: bool,
    pub binding: Binding,
    pub record: ClaimRecord,
    pub is_seed: bool,
    pub class: Option<String>,
    /// A hash of the claim spec that it was made from, without size and class.
    pub shape: String,
    pub requested_bytes: u64,
    pub capacity_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Binding {
    #[default]
    Pending,
    Bound,
    Lost,
}

pub(super) fn view(volume: &PersistentVolumeClaim, owner: Owner) -> VolumeView {
    let (spec, status, annotations) = (volume.spec.as_ref(), volume.status.as_ref(), volume.annotations());
    let capacity = status.and_then(|status| status.capacity.as_ref()?.get("storage"));
    VolumeView {
        object: ObjectId::of(volume),
        owner,
        terminating: volume.metadata.deletion_timestamp.is_some(),
        binding: match status.and_then(|status| status.phase.as_deref()) {
            Some("Bound") => Binding::Bound,
            Some("Lost") => Binding::Lost,
            _ => Binding::Pending,
        },
        record: read_record(volume),
        is_seed: annotations.contains_key(annotation::SEED),
        class: annotations
            .get(annotation::CLAIM_CLASS)
            .or(spec.and_then(|spec| spec.storage_class_name.as_ref()))
            .cloned(),
        shape: annotations
            .get(annotation::CLAIM_SHAPE)
            .cloned()
            .or_else(|| spec.map(settings::shape))
            .unwrap_or_default(),
        requested_bytes: spec.and_then(settings::requested_bytes).unwrap_or_default(),
        capacity_bytes: capacity.and_then(parse_bytes).unwrap_or_default(),
    }
}
