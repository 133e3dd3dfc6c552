//! Stage 1: what is read.
//!
//! Most reconciles need only [`Observed`]. etcd, the store and other objects are read once a step needs them.

pub mod audit;
pub mod demands;
pub mod kit;
pub mod objects;
mod password;
pub mod source;

use jiff::Timestamp;
use quorate_core::api::EtcdBackup;

use self::demands::Demands;
use crate::log::Report;

pub struct Observed {
    pub backup: EtcdBackup,
    /// From the task that writes the change log, if one runs.
    pub follower: Option<Report>,
    pub demands: Demands,
    pub now: Timestamp,
}
