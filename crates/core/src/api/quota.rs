//! The size at which etcd raises NOSPACE.

use super::{EtcdClusterSpec, EtcdSettings, MemberSettings, PodPolicy, parse_bytes};

/// etcd's own, which it also takes for a quota of 0.
const DEFAULT: i64 = 2 << 30;

impl EtcdClusterSpec {
    /// The quota that it asks for, in bytes. `None` if there is no limit, or it cannot be read.
    pub fn quota(&self) -> Option<i64> {
        quota(self.etcd.as_ref(), self.pod.as_ref())
    }
}

impl MemberSettings {
    /// As [`EtcdClusterSpec::quota`], for a member that runs these settings.
    pub fn quota(&self) -> Option<i64> {
        quota(Some(&self.etcd), Some(&self.pod))
    }
}

/// A flag beats the field, which beats the variable.
fn quota(etcd: Option<&EtcdSettings>, pod: Option<&PodPolicy>) -> Option<i64> {
    let flag = etcd.and_then(|it| it.extra_args.iter().rev().find_map(|it| it.strip_prefix("--quota-backend-bytes=")));
    let variable = pod.and_then(|it| it.etcd_env.iter().rfind(|it| it.name == "ETCD_QUOTA_BACKEND_BYTES"));
    let bytes = match (flag, etcd.and_then(|it| it.quota.as_ref()), variable) {
        (Some(text), ..) => text.parse().ok()?,
        (_, Some(field), _) => parse_bytes(field)?.try_into().ok()?,
        (.., Some(variable)) if variable.value_from.is_some() => return None,
        // etcd passes over an empty variable.
        (.., Some(variable)) => variable.value.as_deref().filter(|it| !it.is_empty()).unwrap_or("0").parse().ok()?,
        (.., None) => 0,
    };
    if bytes == 0 { Some(DEFAULT) } else { (bytes > 0).then_some(bytes) }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_quota_is_the_one_that_etcd_ends_up_with() {
        let name = "ETCD_QUOTA_BACKEND_BYTES";
        let five = json!([{"name": name, "value": "5"}]);
        for (etcd, variables, expected) in [
            (json!({}), json!([]), Some(DEFAULT)),
            (json!({}), five.clone(), Some(5)),
            (json!({"quota": "64Mi"}), five.clone(), Some(64 << 20)),
            (json!({"quota": "64Mi", "extraArgs": ["--quota-backend-bytes=7"]}), five.clone(), Some(7)),
            (json!({"extraArgs": ["--quota-backend-bytes=0"]}), five, Some(DEFAULT)),
            (json!({"extraArgs": ["--quota-backend-bytes=-1"]}), json!([]), None),
            (json!({}), json!([{"name": name}]), Some(DEFAULT)),
            (json!({}), json!([{"name": name, "valueFrom": {}}]), None),
        ] {
            let spec = json!({"size": 1, "etcd": etcd, "pod": {"etcdEnv": variables}});
            assert_eq!(from_value::<EtcdClusterSpec>(spec.clone()).unwrap().quota(), expected, "{spec}");
        }
    }
}
