//! The disruption budget, which lets one voter be down at a time.

use quorate_core::api::MemberState;

use super::{cluster::Member, cluster_view::ClusterView};
use crate::observe::Child;

impl ClusterView<'_> {
    /// Counts from the larger of the spec's size and the voters, so that it does not refill during a replacement.
    pub fn min_available(&self) -> i32 {
        let counted = self.members().filter(|member| member.state == MemberState::Promoting || member.is_budgeted());
        // A cluster that cannot grow yet must still be able to restart for its upgrade.
        let size = if self.has_learners() { self.wanted.size } else { 0 };
        let base = size.max(counted.count());
        let eviction_is_fatal = base <= 2 && self.members().any(|member| !member.is_durable());
        let source_cannot_spare_one = self.is_joined() && (!self.source_is_healthy() || self.has_few_joint_voters());
        i32::try_from(if eviction_is_fatal || source_cannot_spare_one { base } else { base.saturating_sub(1) })
            .unwrap_or(i32::MAX)
    }

    /// A drain may take a member of a joined source and one of ours at once, since no budget counts both.
    pub fn has_few_joint_voters(&self) -> bool {
        self.is_joined() && self.voters().count() + self.source_voters().count() <= 4
    }

    pub fn budget_is_current(&self) -> bool {
        matches!(self.observed.budget, Child::Present { value, intact: true, .. } if value == self.min_available())
    }
}

impl Member<'_> {
    /// Whether its pod is to have the label that the budget selects. A leaving member keeps it until its record goes.
    pub fn is_budgeted(self) -> bool {
        self.is_active() || (self.state == MemberState::Leaving && self.pod().is_some_and(|pod| pod.labelled_voter))
    }
}
