//! Keeps a snapshot's failure in `status.refusal`, so that it is not downloaded again only to fail in the same way.

use quorate_core::{
    api::CachedFailure,
    reason::{Finding, Reason},
};
use serde_json::json;

use crate::{identity, view::RestoreView};

/// The failures that repeat for as long as the inputs are the same.
const REPEATABLE: [Reason; 8] = [
    Reason::ObjectDamaged,
    Reason::CorruptAlarm,
    Reason::AuthEnabled,
    Reason::QuotaTooSmall,
    Reason::VolumeTooSmall,
    Reason::TooLarge,
    Reason::VersionTooNew,
    Reason::PointUnreachable,
];

/// A hash of what a failure depends on. `None` without an ETag, since nothing then shows that the object is the same.
fn inputs(view: &RestoreView, etag: Option<&str>) -> Option<String> {
    let password = view.cluster_status().map(|status| &status.auth_secret);
    let settings = json!([view.restore.metadata.generation, password, view.fingerprint()]);
    Some(identity::hash(&[etag?, &settings.to_string()]))
}

/// What to store for the current pod's failure. `None` if another try may end differently.
pub fn record(view: &RestoreView, failure: &Finding) -> Option<CachedFailure> {
    // The room in a running cluster changes by itself.
    let may_pass = view.status.keys.is_some() && failure.reason == Reason::QuotaTooSmall;
    let inputs =
        inputs(view, view.status.etag.as_deref()).filter(|_| REPEATABLE.contains(&failure.reason) && !may_pass)?;
    Some(CachedFailure { reason: failure.reason.to_string(), message: failure.message.clone(), inputs })
}

/// The stored failure, if it still holds for the object with this ETag.
pub fn find(view: &RestoreView, etag: Option<&str>) -> Option<Finding> {
    let (cached, inputs) = (view.status.refusal.as_ref()?, inputs(view, etag)?);
    let reason: Reason = cached.reason.parse().ok()?;
    (cached.inputs == inputs).then(|| reason.because(&cached.message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        observe::{Observed, Target},
        testing::{at, cluster, restore},
    };

    #[test]
    fn a_failure_is_cached_until_the_object_the_quota_or_the_spec_changes() {
        let target =
            |flags: &[&str]| Target::Present(Box::new(cluster(json!({"size": 1, "etcd": {"extraArgs": flags}}))));
        let observed = Observed { target: target(&[]), ..Observed::default() };
        let mut view = RestoreView::new(restore("r"), String::new(), observed, at(0));
        let failure = Reason::QuotaTooSmall.because("too big");
        view.status.etag = Some("a".into());
        view.status.refusal = record(&view, &failure);
        assert_eq!(find(&view, Some("a")), Some(failure));

        let raised = RestoreView { target: target(&["--quota-backend-bytes=9000000000"]), ..view.clone() };
        let mut edited = view.clone();
        edited.restore.metadata.generation = Some(2);
        for (view, etag) in [(&view, Some("b")), (&view, None), (&edited, Some("a")), (&raised, Some("a"))] {
            assert_eq!(find(view, etag), None);
        }
        assert_eq!(record(&view, &Reason::DonorFailed.because("")), None);
    }
}
