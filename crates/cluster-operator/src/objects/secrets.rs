//! The token key, each user's Secret, and the encrypted Secrets for the recovery kit.

use quorate_core::reason::{Finding, Reason};

use super::{
    child,
    write::{ChildContent, Write},
};
use crate::{observe::Child, tls::recipients, view::Cluster};

/// Says which Secret cannot be kept.
pub(super) fn keep(cluster: &Cluster, is_frozen: bool, writes: &mut Vec<Write>) -> Option<Finding> {
    // A member reads the key whenever it starts, so another must not come before the rollout can.
    let holds_key = is_frozen && cluster.token_key().is_some();
    [if holds_key { None } else { keep_token_key(cluster, writes) }, keep_user_secrets(cluster, writes)]
        .into_iter()
        .flatten()
        .next()
}

fn keep_token_key(cluster: &Cluster, writes: &mut Vec<Write>) -> Option<Finding> {
    let (observed, secret) = (cluster.observed, &cluster.observed.credentials.token_key);
    let is_mounted = cluster.status.settings.iter().any(|settings| settings.value.tokens.is_some());
    let is_given = cluster.spec().auth.as_ref().is_some_and(|auth| auth.token_key_secret.is_some());
    let awaits_given = is_given && observed.secret_problem.is_some() && cluster.members().next().is_none();
    if awaits_given || !(is_mounted || cluster.wants_jwt() || secret.value().is_some()) {
        return None;
    }
    let id = secret.value().cloned().unwrap_or_default();
    Some(child::keep(secret, id, |_| ChildContent::TokenKey, writes)?.of("Secret", &cluster.names.token_secret()))
}

fn keep_user_secrets(cluster: &Cluster, writes: &mut Vec<Write>) -> Option<Finding> {
    let has_certificates = !cluster.spec().secures_clients() || cluster.keyring().is_some();
    let mut finding = None;
    for (user, view) in &cluster.observed.credentials.user_secrets {
        if !view.is_wanted {
            writes.extend(deletion(&view.secret));
            continue;
        }
        let problem =
            view.problem.as_ref().map(|problem| Reason::SecretProblem.because(format!("User {user}: {problem}.")));
        let can_write = has_certificates && (view.has_password || problem.is_none());
        let taken =
            can_write.then(|| child::keep(&view.secret, (), |()| ChildContent::UserSecret(user.clone()), writes));
        finding =
            finding.or(problem).or(taken.flatten().map(|taken| taken.of("Secret", &cluster.names.user_secret(user))));
    }
    finding
}

pub(super) fn keep_kit(cluster: &Cluster, writes: &mut Vec<Write>) -> Option<Finding> {
    let credentials = &cluster.observed.credentials;
    let Some(recovery) = &cluster.spec().recovery else {
        writes.extend(deletion(&credentials.kit));
        return None;
    };
    recipients::encryptor(&recovery.recipients).ok().filter(|_| credentials.kit_can_be_made)?;
    let id = credentials.kit.value().cloned().unwrap_or_default();
    Some(child::keep(&credentials.kit, id, |_| ChildContent::Kit, writes)?.of("Secret", &cluster.names.kit_secret()))
}

fn deletion<T>(secret: &Child<T>) -> Option<Write> {
    if let Child::Present { object, terminating: false, .. } = secret {
        Some(Write::DeleteSecret(object.clone()))
    } else {
        None
    }
}
