//! Decides whether to use what was found in the bucket for the requested point, to retry, or to fail.

use jiff::SignedDuration;
use quorate_core::{
    api::ResolvedSource,
    reason::{Finding, Reason},
};

use crate::view::RestoreView;

/// How long after the request the change log may take to reach the point that is asked for.
const LOG_LAG: SignedDuration = SignedDuration::from_mins(1);
const USUAL_LAG: SignedDuration = SignedDuration::from_secs(5);
/// The failures that are found only by reading many manifests.
const COSTLY: [Reason; 4] =
    [Reason::PointUnreachable, Reason::UsersChanged, Reason::RevisionWentBack, Reason::SharedPath];

/// Why the spec's source was not found.
#[derive(Debug)]
pub struct Unresolved {
    pub finding: Finding,
    /// The point is after the end of a change log, which may yet get there.
    pub is_after_end: bool,
}

impl From<Finding> for Unresolved {
    fn from(finding: Finding) -> Self {
        Self { finding, is_after_end: false }
    }
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Use(Box<ResolvedSource>),
    RetrySoon(Finding),
    RetryLater(Finding),
    /// The restore fails. Otherwise a mistyped point would replace the cluster's data once the log reached it.
    Fail(Finding),
}

pub fn judge(view: &RestoreView, found: Result<ResolvedSource, Unresolved>) -> Verdict {
    let asked = view.status.requested_at.unwrap_or(view.now);
    let age = view.now.duration_since(asked);
    let is_future =
        view.restore.spec.to.and_then(|to| to.time).is_some_and(|time| time.duration_since(asked) > LOG_LAG);
    let is_unreachable = |finding: &Finding| finding.reason == Reason::PointUnreachable;
    let may_come = found.as_ref().is_err_and(|error| error.is_after_end) && age <= LOG_LAG && !is_future;
    match found.map_err(|error| error.finding).and_then(|source| check_users(view, source)) {
        Ok(_) if is_future => {
            let message = format!("spec.to.time is later than this request, which was made at {asked}");
            Verdict::Fail(Reason::PointUnreachable.because(message))
        }
        Ok(source) => Verdict::Use(Box::new(source)),
        Err(finding) if is_unreachable(&finding) && !may_come => Verdict::Fail(finding),
        // A new request may be just ahead of the log, so it is retried soon.
        Err(finding) if COSTLY.contains(&finding.reason) && age > USUAL_LAG => Verdict::RetryLater(finding),
        Err(finding) => Verdict::RetrySoon(finding),
    }
}

/// Restoring older users would let in anyone who has been locked out since. A drill has no clients, and a
/// restore into a running cluster changes no user.
fn check_users(view: &RestoreView, source: ResolvedSource) -> Result<ResolvedSource, Finding> {
    let spec = &view.restore.spec;
    let is_exempt = spec.drill.is_some() || view.writes_in_place() || spec.drops_users();
    let Some(last) = source.users_changed_after.filter(|_| !spec.accept_older_users && !is_exempt) else {
        return Ok(source);
    };
    let other_way = match spec.to {
        Some(_) => "Or set spec.to to that point, without the writes after it",
        None => "If the cluster still runs, this ends by itself with its next snapshot",
    };
    let message = format!(
        "users, roles or passwords may have changed after revision {} at {}, and no snapshot up to the point has the \
         change. Set spec.acceptOlderUsers to restore every key with the earlier users, then repeat the change. \
         {other_way}",
        last.revision, last.time
    );
    Err(Reason::UsersChanged.because(message))
}
