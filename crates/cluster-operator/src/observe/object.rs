//! What is noted of any object: which one it is, and whose.

use kube::{Resource, ResourceExt};

use crate::{names::label, resources::Parent};

/// A write that carries this fails if the object has changed, or another has taken its name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ObjectId {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
}

/// An object of which each cluster has exactly one.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Child<T> {
    #[default]
    Missing,
    /// Its name is taken by something that is not ours to change.
    Foreign,
    Present {
        object: ObjectId,
        value: T,
        /// Whether the owner and all that we set, other than `value`, are as they should be.
        intact: bool,
        terminating: bool,
    },
}

impl<T> Child<T> {
    pub fn value(&self) -> Option<&T> {
        match self {
            Self::Present { value, .. } => Some(value),
            Self::Missing | Self::Foreign => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Owner {
    #[default]
    ThisCluster,
    Nobody,
    /// An earlier EtcdCluster of this name. The garbage collector is about to take the object.
    Predecessor,
}

impl ObjectId {
    pub(super) fn of(object: &impl Resource) -> Self {
        let (uid, resource_version) = (object.uid().unwrap_or_default(), object.resource_version().unwrap_or_default());
        Self { name: object.name_any(), uid, resource_version }
    }
}

impl Owner {
    pub(super) fn of(object: &impl Resource, parent: &Parent) -> Self {
        match object.owner_references().iter().find(|owner| owner.kind == parent.owner.kind) {
            Some(owner) if owner.uid == parent.owner.uid => Self::ThisCluster,
            Some(_) => Self::Predecessor,
            None => Self::Nobody,
        }
    }
}

/// `value` reads the part that a plan decides, and `build` lays the object out again with that part unchanged.
pub(super) fn child<K: Resource + Clone + PartialEq, T>(
    parent: &Parent,
    object: &Option<K>,
    value: impl Fn(&K) -> T,
    build: impl Fn(K) -> K,
) -> Child<T> {
    let Some(object) = object else { return Child::Missing };
    let is_labelled = object.labels().get(label::CLUSTER) == Some(&parent.names.cluster);
    let is_controlled = object.owner_references().iter().any(|owner| owner.controller == Some(true));
    match Owner::of(object, parent) {
        Owner::Nobody if !is_labelled || is_controlled => Child::Foreign,
        Owner::Predecessor if !is_labelled => Child::Foreign,
        _ => Child::Present {
            object: ObjectId::of(object),
            value: value(object),
            intact: build(object.clone()) == *object,
            terminating: object.meta().deletion_timestamp.is_some(),
        },
    }
}
