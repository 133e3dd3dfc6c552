//! Judges what was found in the bucket for the point that a restore asks for.

use jiff::{SignedDuration, Timestamp};
use quorate_core::api::ResolvedSource;

use crate::{note::Note, observe::World, source::OUTSIDE_WINDOW};

/// How long after the request the change log may take to reach the point that is asked for.
const LOG_LAG: SignedDuration = SignedDuration::from_mins(1);
const USUAL_LAG: SignedDuration = SignedDuration::from_secs(5);
const USERS_CHANGED: &str = "UsersChanged";

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Use(ResolvedSource),
    LookSoon(Note),
    /// Each look reads every manifest.
    LookSeldom(Note),
    /// Final, or a mistyped point would replace the cluster's data on the day that the log reaches it.
    Never(Note),
}

pub fn judge(world: &World, found: Result<ResolvedSource, Note>, now: Timestamp) -> Verdict {
    let asked = world.status.requested_at.unwrap_or(now);
    let age = now.duration_since(asked);
    let is_future = world.restore.spec.to.and_then(|to| to.time).is_some_and(|it| it.duration_since(asked) > LOG_LAG);
    let is_costly =
        |note: &Note| [OUTSIDE_WINDOW, USERS_CHANGED, "RevisionWentBack", "SharedPath"].contains(&note.reason.as_str());
    match found.and_then(|source| check_users(world, source)) {
        Ok(_) if is_future => {
            let message = format!("spec.to.time is later than this request, which was made at {asked}");
            Verdict::Never(Note::new(OUTSIDE_WINDOW, message))
        }
        Ok(source) => Verdict::Use(source),
        Err(note) if note.reason == OUTSIDE_WINDOW && (age > LOG_LAG || is_future) => Verdict::Never(note),
        // A young request may be just ahead of the log.
        Err(note) if is_costly(&note) && age > USUAL_LAG => Verdict::LookSeldom(note),
        Err(note) => Verdict::LookSoon(note),
    }
}

/// Older users would let in whoever has been locked out since. Nobody logs in to a drill.
fn check_users(world: &World, source: ResolvedSource) -> Result<ResolvedSource, Note> {
    let spec = &world.restore.spec;
    let Some(last) = source.users_changed_after.filter(|_| !spec.accept_older_users && spec.drill.is_none()) else {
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
    Err(Note::new(USERS_CHANGED, message))
}
