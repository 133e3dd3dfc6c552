//! What decisions may know of a volume claim.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use quorate_core::api::parse_bytes;

use super::{
    object::{ObjectId, Owner},
    pod::shorten,
};
use crate::{
    names::annotation,
    resources::{ClaimRecord, Parent, volume::read_record},
    settings,
};

const RESIZE_ERRORS: [&str; 2] = ["ControllerResizeError", "NodeResizeError"];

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
    /// Why the storage driver cannot grow it.
    pub growth_error: Option<String>,
    /// Whether its labels or annotations are not those that the spec asks for.
    pub has_other_metadata: bool,
}

impl VolumeView {
    /// A claim that is growing counts with its old size, and one that the provisioner rounded up with its request.
    pub fn usable_bytes(&self) -> Option<u64> {
        Some(self.capacity_bytes.min(self.requested_bytes)).filter(|bytes| *bytes > 0 && self.binding == Binding::Bound)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Binding {
    #[default]
    Pending,
    Bound,
    Lost,
}

pub(super) fn view(volume: &PersistentVolumeClaim, parent: &Parent) -> VolumeView {
    let (spec, status, annotations) = (volume.spec.as_ref(), volume.status.as_ref(), volume.annotations());
    let capacity = status.and_then(|status| status.capacity.as_ref()?.get("storage"));
    let mut conditions = status.iter().flat_map(|status| status.conditions.iter().flatten());
    VolumeView {
        object: ObjectId::of(volume),
        owner: Owner::of(volume, parent),
        has_other_metadata: parent.with_claim_metadata(volume.clone()).metadata != volume.metadata,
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
        growth_error: conditions
            .find(|condition| RESIZE_ERRORS.contains(&condition.type_.as_str()) && condition.status == "True")
            .map(|condition| shorten(condition.message.as_deref().unwrap_or(&condition.type_))),
    }
}
