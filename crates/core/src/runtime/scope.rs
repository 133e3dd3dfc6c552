//! Which objects an install serves.

/// Divides EtcdClusters between the installs for one namespace and one that runs with `--cluster-wide`.
pub(crate) const SCOPE_ANNOTATION: &str = "etcd.database.coreos.com/scope";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    All,
    Namespace(String),
    /// The objects of one namespace that lack the annotation.
    Unannotated(String),
    /// The objects of any namespace whose annotation is `clusterwide`.
    ClusterWide,
}

impl Scope {
    /// The one namespace served, or `None` for all.
    pub fn namespace(&self) -> Option<&str> {
        match self {
            Self::Namespace(name) | Self::Unannotated(name) => Some(name),
            Self::All | Self::ClusterWide => None,
        }
    }

    pub fn admits(&self, annotation: Option<&str>) -> bool {
        match self {
            Self::All | Self::Namespace(_) => true,
            Self::Unannotated(_) => annotation.is_none(),
            Self::ClusterWide => annotation == Some("clusterwide"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_annotation_gives_a_cluster_to_at_most_one_of_the_old_scopes() {
        let admitted = |scope: Scope| {
            [None, Some("clusterwide"), Some("other"), Some("")].map(|annotation| scope.admits(annotation))
        };
        assert_eq!(admitted(Scope::Unannotated("db".into())), [true, false, false, false]);
        assert_eq!(admitted(Scope::ClusterWide), [false, true, false, false]);
        assert_eq!(admitted(Scope::All), [true; 4]);
    }
}
