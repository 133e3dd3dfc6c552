//! Stage 2: what the observation means. It does no I/O, and the later stages cannot change its result.

use crate::observe::Observed;

mod adoption;
mod assignment;
mod auth;
mod availability;
mod budget;
mod calls;
mod checks;
mod cluster;
mod cluster_view;
mod defaults;
mod defragmentation;
mod diagnosis;
mod hibernation;
mod join_checks;
mod join_list;
mod membership;
mod offer;
mod origin;
mod outdated;
mod placement;
mod raft_log;
mod restore;
mod source;
mod survivor;
mod tokens;
mod upgrade_path;
mod upgrade_plan;
mod wanted;

pub use adoption::Adoption;
pub use auth::Login;
pub use availability::paused;
pub use checks::{Check, Checks};
pub use cluster::{Cluster, Member, elapsed, majority};
pub use cluster_view::{ClusterView, Intent};
pub use diagnosis::{RESTART_TIME, START_TIME};
pub use offer::restored_member;
pub use origin::Obstacle;
pub use restore::{SeedAction, retired_claims};
pub use upgrade_path::{VersionCall, is_below_floor_of};
pub use wanted::{Wanted, certificate_lifetime};

/// A cluster that has no members yet, and may not have any until the obstacle is gone.
pub struct Unstarted<'a> {
    pub cluster: Cluster<'a>,
    pub obstacle: Obstacle,
}

/// Brings the stored status in line with what was observed. Each line may use what those above it have found.
pub fn build(observed: &Observed, checks: Checks) -> Result<ClusterView<'_>, Box<Unstarted<'_>>> {
    let mut cluster = Cluster::as_stored(observed, checks);
    origin::forget_source_once_left(&mut cluster);
    if cluster.members().next().is_none()
        && cluster.status.join.is_none()
        && let Err(obstacle) = origin::find_members(&mut cluster)
    {
        return Err(Box::new(Unstarted { cluster, obstacle }));
    }
    cluster.status.awaiting_admission |= cluster.status.bootstrap_token.is_some() || cluster.is_switching();
    membership::follow_etcd(&mut cluster);
    adoption::record_finished_restores(&mut cluster);
    defaults::update(&mut cluster);
    hibernation::follow(&mut cluster);
    let wanted = Wanted::resolve(&mut cluster);
    let survivor = survivor::answer(&mut cluster);
    let restore = restore::follow(&mut cluster, &wanted);
    assignment::correct(&mut cluster, &wanted);
    defragmentation::expire(&mut cluster);
    Ok(ClusterView { cluster, wanted, survivor, restore })
}
