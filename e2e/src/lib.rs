//! The harness for tests on the testbed. Start at [`Journey`]; `docs/testing.md` says how to run them.

mod audit;
mod ballast;
mod cluster;
mod command;
mod etcd;
mod filter;
mod journey;
mod link;
mod local;
mod mishap;
mod namespace;
mod operator;
mod store;
mod testbed;
mod tls;
mod turn;
mod version;
mod wait;
mod writer;

pub use audit::{Write, check_only_holders_wrote};
pub use cluster::{Membership, durable, member_status, merged};
pub use command::{helm, kubectl, repository};
pub use etcd::{Etcd, Member};
pub use filter::Filter;
pub use journey::Journey;
pub use link::Link;
pub use local::{AgeKey, LocalEtcd, stock};
pub use mishap::Hold;
pub use namespace::{Namespace, condition};
pub use operator::{Install, Operator, Replica};
pub use store::{Bucket, Store};
pub use testbed::{Testbed, connect};
pub use tls::{Authority, Identity};
pub use version::{ETCD, ETCD_3_4, ETCD_OLDER_PATCH, chosen_etcd, chosen_minor};
pub use wait::{PATIENCE, eventually, throughout, within};
pub use writer::{Writer, Written};
