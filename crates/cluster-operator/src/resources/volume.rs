//! A member's volume claim, and the record that says whose data it holds.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::PersistentVolumeClaim, apimachinery::pkg::api::resource::Quantity};
use kube::ResourceExt;
use quorate_core::api::{AppliedRestore, ClusterDefaults, ClusterId, EtcdVersion, MemberId};

use super::{from_spec, parent::Parent};
use crate::{
    names::{annotation, label},
    settings::{self, ClaimTemplate},
};

const IMAGE_USER: &str = "image";

/// What a claim's labels and annotations say of its data. It is enough to rebuild a lost status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClaimRecord {
    /// `None` on a volume that we did not make.
    pub state: Option<VolumeState>,
    pub cluster_id: Option<ClusterId>,
    pub member_id: Option<MemberId>,
    pub peer_url: String,
    pub version: EtcdVersion,
    pub applied_restores: Vec<AppliedRestore>,
    /// A revision that the cluster has reached, coarse enough to change rarely. A later restore must start above it.
    pub revision_floor: i64,
    pub adopted: bool,
    /// Absent if the cluster has only what it ran with.
    pub defaults: Option<ClusterDefaults>,
    /// Set if coreos/etcd-operator made it.
    pub ran_as: Option<RanAs>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VolumeState {
    Joining,
    Active,
    Retired,
}

impl VolumeState {
    pub const ALL: [Self; 3] = [Self::Joining, Self::Active, Self::Retired];

    pub fn label(self) -> &'static str {
        match self {
            Self::Joining => "joining",
            Self::Active => "active",
            Self::Retired => "retired",
        }
    }
}

/// The user that a member of coreos/etcd-operator ran as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RanAs {
    /// Whichever its image names: root, in etcd's own.
    Image,
    User(i64),
}

impl From<Option<i64>> for RanAs {
    fn from(user: Option<i64>) -> Self {
        user.map_or(Self::Image, Self::User)
    }
}

impl Parent {
    pub fn new_volume(&self, name: &str, claim: &ClaimTemplate, is_seed: bool) -> PersistentVolumeClaim {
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

    pub fn label_volume(
        &self,
        mut volume: PersistentVolumeClaim,
        record: &ClaimRecord,
        owned: bool,
    ) -> PersistentVolumeClaim {
        volume.metadata.owner_references = Some(self.owners(volume.owner_references(), owned));
        let name = volume.name_any();
        let labels = volume.labels_mut();
        labels.extend(self.labels());
        labels.insert(label::MEMBER.to_owned(), name);
        set(labels, label::STATE, record.state.map(|state| state.label().to_owned()));
        set(labels, label::CLUSTER_ID, record.cluster_id.map(String::from));
        set(labels, label::MEMBER_ID, record.member_id.map(String::from));
        let applied = Some(&record.applied_restores).filter(|applied| !applied.is_empty());
        let annotations = volume.annotations_mut();
        set(annotations, annotation::PEER_URL, Some(record.peer_url.clone()));
        set(
            annotations,
            annotation::REVISION_FLOOR,
            (record.revision_floor > 0).then(|| record.revision_floor.to_string()),
        );
        set(annotations, annotation::VERSION, Some(record.version.to_string()));
        set(annotations, annotation::APPLIED_RESTORES, applied.and_then(|applied| serde_json::to_string(applied).ok()));
        set(annotations, annotation::ADOPTED, record.adopted.then(|| "true".to_owned()));
        set(
            annotations,
            annotation::DEFAULTS,
            record.defaults.and_then(|defaults| serde_json::to_string(&defaults).ok()),
        );
        let user = record.ran_as.map(|user| match user {
            RanAs::Image => IMAGE_USER.to_owned(),
            RanAs::User(id) => id.to_string(),
        });
        set(annotations, annotation::RAN_AS, user);
        self.with_claim_metadata(volume)
    }

    pub fn with_claim_metadata(&self, mut volume: PersistentVolumeClaim) -> PersistentVolumeClaim {
        if let Some(wanted) = &self.claims {
            from_spec::apply(&mut volume.metadata, wanted, Vec::new());
        }
        volume
    }
}

pub fn read_record(volume: &PersistentVolumeClaim) -> ClaimRecord {
    let label = |key: &str| volume.labels().get(key).map(String::as_str).unwrap_or_default();
    let annotation = |key: &str| volume.annotations().get(key).cloned().unwrap_or_default();
    ClaimRecord {
        state: VolumeState::ALL.into_iter().find(|state| state.label() == label(label::STATE)),
        cluster_id: label(label::CLUSTER_ID).parse().ok(),
        member_id: label(label::MEMBER_ID).parse().ok(),
        peer_url: annotation(annotation::PEER_URL),
        version: annotation(annotation::VERSION).as_str().into(),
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
