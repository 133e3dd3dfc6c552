//! The charts' alerts and dashboard, on a real Prometheus.

mod prometheus;
mod slow;
