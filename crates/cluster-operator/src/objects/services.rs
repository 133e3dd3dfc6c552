//! The two Services, the join list and the disruption budget.

use quorate_core::reason::Finding;

use super::{
    child,
    write::{ChildContent, Write},
};
use crate::view::ClusterView;

pub(super) fn keep(view: &ClusterView, writes: &mut Vec<Write>) -> Option<Finding> {
    let (observed, names) = (view.observed, &view.names);
    let taken = [
        child::keep(&observed.peer_service, (), |()| ChildContent::PeerService, writes)
            .map(|taken| taken.of("Service", &names.cluster)),
        child::keep(&observed.client_service, (), |()| ChildContent::ClientService, writes)
            .map(|taken| taken.of("Service", &names.client_service())),
        child::keep(&observed.join_list, view.join_list(), ChildContent::JoinList, writes)
            .map(|taken| taken.of("ConfigMap", &names.join_list())),
        child::keep(&observed.budget, view.min_available(), ChildContent::Budget, writes)
            .map(|taken| taken.of("PodDisruptionBudget", &names.cluster)),
    ];
    taken.into_iter().flatten().next()
}
