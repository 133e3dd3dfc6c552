//! Refuses `users: Drop` where the original's credentials would work on the copy all the same.

use kube::ResourceExt;
use quorate_core::{api::EtcdCluster, reason::Reason};

use super::step::Step;
use crate::view::RestoreView;

pub(super) fn refuse_drop(view: &RestoreView, cluster: &EtcdCluster) -> Option<Step> {
    if !view.restore.spec.drops_users() {
        return None;
    }
    if view.writes_in_place() {
        let message = "spec.keys changes no user of a running cluster: remove spec.users";
        return Some(Step::Postpone(Reason::InvalidSpec.because(message)));
    }
    let original = view.original.as_ref()?;
    let theirs = credentials(original);
    let (field, _) = credentials(cluster).into_iter().find(|(_, own)| theirs.iter().any(|(_, other)| other == own))?;
    Some(Step::Postpone(Reason::SharedCredentials.because(format!(
        "spec.users is Drop, but EtcdCluster {:?} shares {field} with {:?}, so the credentials of one would work on \
         the other. Give it its own",
        cluster.name_any(),
        original.name_any()
    ))))
}

/// What lets a client in as some user, and where that is set. A token and a certificate name one without a password.
fn credentials(cluster: &EtcdCluster) -> Vec<(&'static str, &String)> {
    let (auth, tls) = (cluster.spec.auth.as_ref(), cluster.spec.tls.as_ref());
    let passwords = auth.into_iter().flat_map(|auth| &auth.users);
    let passwords = passwords.map(|user| ("a passwordSecret of spec.auth.users", user.password_secret.as_ref()));
    let status = cluster.status.as_ref().and_then(|status| status.tls.as_ref());
    let others = [
        ("spec.auth.rootSecret", auth.and_then(|auth| auth.root_secret.as_ref())),
        ("spec.auth.tokenKeySecret", auth.and_then(|auth| auth.token_key_secret.as_ref())),
        ("spec.TLS.auto.clientCASecret", tls.and_then(|tls| tls.auto.as_ref()?.client_ca_secret.as_ref())),
        ("its CAs", status.map(|tls| &tls.authority).filter(|id| !id.is_empty())),
    ];
    others.into_iter().chain(passwords).filter_map(|(field, value)| Some((field, value?))).collect()
}
