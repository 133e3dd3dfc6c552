//! What the runtime must know of each operator.

use std::{env, ffi::OsStr, path::Path};

use super::crd::Crd;

pub struct Program {
    pub name: &'static str,
    /// The program of coreos/etcd-operator that it replaces. That is also the name of that program's lock.
    pub old_name: &'static str,
    /// Where that program listened. The three may share a pod, so under their old names they cannot all take 8080.
    pub old_port: Option<u16>,
    /// The chart's `rules.yaml`.
    pub rules: &'static str,
    pub crd: Crd,
}

impl Program {
    /// Whether it was started under the old program's name, in which case it uses that program's defaults.
    pub(super) fn has_old_name(&self) -> bool {
        env::args_os().next().is_some_and(|path| Path::new(&path).file_name() == Some(OsStr::new(self.old_name)))
    }
}
