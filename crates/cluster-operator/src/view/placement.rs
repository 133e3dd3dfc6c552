//! The nodes and zones that members run in.

use super::cluster::Member;

impl<'a> Member<'a> {
    pub fn zone(self) -> Option<&'a String> {
        self.cluster.observed.zones.by_node.get(self.record.node.as_ref()?)
    }

    /// How many active members are on its node, and how many in its zone.
    pub fn crowding(self) -> (usize, usize) {
        let on_node = self.cluster.active().filter(|other| other.node == self.node).count();
        (on_node, self.cluster.active().filter(|other| other.zone() == self.zone()).count())
    }
}
