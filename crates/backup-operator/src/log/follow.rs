//! Follows one member, and appends what it commits to a chain.

use std::convert::Infallible;

use quorate_archive as archive;
use tokio::sync::watch;

use super::{
    backlog::Backlog,
    budget::Share,
    collect::Collector,
    connection::Connection,
    end::End,
    progress::Progress,
    store::{Target, end_after, store},
};

/// Goes on from wherever the chain ends in the store. `client` is of the chain's own cluster, and so are `others`,
/// which are asked for the TTLs of leases if it fails. `failing` is told of a store that keeps failing meanwhile.
pub async fn follow<C: Connection>(
    client: &C,
    others: &[C],
    target: &Target,
    progress: &watch::Sender<Progress>,
    failing: impl Fn(&archive::Error),
) -> End {
    let Progress { stored, has_followed, .. } = *progress.borrow();
    // The mark tells how long the last holder of the lease followed.
    let quiet = async { if has_followed { None } else { target.chain.quiet().await.ok().flatten() } };
    let (stored, quiet) = match tokio::join!(end_after(&target.chain, stored.revision), quiet) {
        (Ok(end), quiet) => (end.unwrap_or(stored), quiet),
        (Err(error), _) => return End::Store(error),
    };
    progress.send_modify(|progress| (progress.stored, progress.quiet) = (stored, progress.quiet.or(quiet)));

    let backlog = match target.chain.fingerprint(stored.revision).await {
        Ok(fingerprint) => Backlog::after(stored.revision, fingerprint),
        Err(error) => return End::Store(error),
    };
    let collect = async {
        let Err(end) = Collector::new(client, &backlog, Share::of(&target.budget), progress).collect().await;
        backlog.close();
        Ok(end)
    };
    let members: Vec<_> = [client].into_iter().chain(others).cloned().collect();
    let work = async { tokio::try_join!(collect, store(&members, target, &backlog, progress, failing)) };
    tokio::select! {
        biased;
        outcome = work => outcome.map_or_else(|end| end, |(end, ())| end),
        never = relay_waiting(progress, &backlog) => match never {},
    }
}

async fn relay_waiting(progress: &watch::Sender<Progress>, backlog: &Backlog) -> Infallible {
    let mut changes = progress.subscribe();
    loop {
        backlog.set_awaited(changes.borrow_and_update().is_awaited);
        // It cannot fail while the sender is borrowed.
        let _ = changes.changed().await;
    }
}
