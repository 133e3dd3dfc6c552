//! Remembers a verdict on an object, so that it is not downloaded again only to get the same one.

use quorate_core::api::Refusal;
use serde_json::json;

use crate::{identity, inspect::password_secret, note::Note, observe::World, source::OUTSIDE_WINDOW};

const LASTING: [&str; 8] = [
    "ObjectDamaged",
    "CorruptAlarm",
    "AuthEnabled",
    "QuotaTooSmall",
    "VolumeTooSmall",
    "TooLarge",
    "VersionTooNew",
    OUTSIDE_WINDOW,
];

/// What a verdict depends on. Without an ETag nothing shows that the object is the same.
pub fn inputs(etag: Option<&str>, world: &World) -> Option<String> {
    let (cluster, blueprint) = (world.cluster(), world.blueprint());
    let settings = json!([
        world.restore.metadata.generation,
        cluster.map(|it| &it.metadata.uid),
        cluster.and_then(password_secret).map(|(name, _)| name),
        blueprint.source.map(|it| &it.path),
        blueprint.capacity().bytes,
        blueprint.version(),
    ]);
    Some(identity::hash(&[etag?, &settings.to_string()]))
}

/// `None` if another try may end differently.
pub fn of(note: &Note, inputs: Option<String>) -> Option<Refusal> {
    let inputs = inputs.filter(|_| LASTING.contains(&note.reason.as_str()))?;
    Some(Refusal { reason: note.reason.clone(), message: note.message.clone(), inputs })
}

pub fn standing(refusal: Option<&Refusal>, inputs: Option<String>) -> Option<Note> {
    refusal.filter(|it| Some(&it.inputs) == inputs.as_ref()).map(|it| Note::new(&it.reason, &it.message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        observe::Target,
        testing::{cluster, restore},
    };

    #[test]
    fn a_refusal_stands_until_the_object_the_quota_or_the_spec_changes() {
        let seen = |etag, generation, flags: &[&str]| {
            let mut restore = restore("r");
            restore.metadata.generation = Some(generation);
            let target = Target::Present(Box::new(cluster(json!({"size": 1, "etcd": {"extraArgs": flags}}))));
            let (status, id, rivals, donor) = Default::default();
            inputs(etag, &World { restore, status, id, target, rivals, donor })
        };
        let (note, same) = (Note::new("QuotaTooSmall", "too big"), seen(Some("a"), 1, &[]));
        let refusal = of(&note, same.clone());
        assert_eq!(standing(refusal.as_ref(), same.clone()), Some(note));
        let raised = seen(Some("a"), 1, &["--quota-backend-bytes=9000000000"]);
        for changed in [seen(Some("b"), 1, &[]), seen(None, 1, &[]), seen(Some("a"), 2, &[]), raised] {
            assert_eq!(standing(refusal.as_ref(), changed), None);
        }
        assert_eq!(of(&Note::new("DonorFailed", ""), same), None);
    }
}
