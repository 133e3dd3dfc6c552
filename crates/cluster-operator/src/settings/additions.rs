//! Refuses the sidecars, volumes and mounts that would clash with a member's own.

use std::{collections::BTreeSet, path::Path};

use quorate_core::{api::PodPolicy, seed};

use super::{
    flags::{DATA_MOUNT, SECRETS_MOUNT},
    metadata::is_dns_name,
};
use crate::names::{DATA_VOLUME, DNS_CHECK_CONTAINER, ETCD_CONTAINER};

pub(super) fn validate(pod: &PodPolicy) -> Result<(), String> {
    use seed::container::{COPY, FETCH, PROOF, PROVE, REPLAY, RESTORE};
    let containers = [ETCD_CONTAINER, DNS_CHECK_CONTAINER, COPY, FETCH, PROOF, PROVE, REPLAY, RESTORE];
    check_names("sidecars", pod.sidecars.iter().map(|sidecar| &sidecar.name), |name| containers.contains(&name))?;
    let is_ours = |name: &str| name == DATA_VOLUME || name.starts_with("member-");
    check_names("volumes", pod.volumes.iter().map(|volume| &volume.name), is_ours)?;

    let is_declared = |name: &str| pod.volumes.iter().any(|volume| volume.name == name);
    for sidecar in &pod.sidecars {
        if sidecar.image.as_ref().is_none_or(String::is_empty) {
            return Err(format!("spec.pod.sidecars: {:?} has no image", sidecar.name));
        }
        let mut mounts = sidecar.volume_mounts.iter().flatten();
        if let Some(mount) = mounts.find(|mount| !is_declared(&mount.name) && mount.name != DATA_VOLUME) {
            return Err(format!("spec.pod.sidecars: the volume {:?} is not in spec.pod.volumes", mount.name));
        }
    }
    for mount in &pod.volume_mounts {
        if !is_declared(&mount.name) {
            return Err(format!("spec.pod.volumeMounts: the volume {:?} is not in spec.pod.volumes", mount.name));
        }
        // A mount inside the data directory would hide part of the data, and the member would seem to have lost it.
        let path = Path::new("/").join(&mount.mount_path);
        let overlaps = |ours: &&str| path.starts_with(ours) || Path::new(ours).starts_with(&path);
        if let Some(ours) = [DATA_MOUNT, SECRETS_MOUNT].into_iter().find(overlaps) {
            return Err(format!("spec.pod.volumeMounts: {:?} overlaps the operator's {ours}", mount.mount_path));
        }
    }
    Ok(())
}

fn check_names<'a>(
    field: &str,
    names: impl Iterator<Item = &'a String>,
    is_ours: impl Fn(&str) -> bool,
) -> Result<(), String> {
    let mut seen = BTreeSet::new();
    for name in names {
        let problem = match name {
            _ if !is_dns_name(name) || name.contains('.') => "may hold only lower-case letters, digits and '-'",
            _ if is_ours(name) => "is reserved for the operator",
            _ if !seen.insert(name) => "is there twice",
            _ => continue,
        };
        return Err(format!("spec.pod.{field}: the name {name:?} {problem}"));
    }
    Ok(())
}
