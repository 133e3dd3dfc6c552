//! Decides which install manages an object when the scopes of several overlap.

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};

/// Returns the other install that manages an object, or `None` if `me` may manage it.
///
/// `claims` are in order of precedence. The claim of an install whose Lease is gone has lapsed.
pub(crate) async fn other_manager<'a>(
    client: &Client,
    me: &str,
    claims: [Option<&'a str>; 2],
) -> Result<Option<&'a str>, kube::Error> {
    for claim in claims {
        let Some(claim) = claim else { continue };
        if claim == me {
            return Ok(None);
        }
        let Some((namespace, lease)) = parse(claim) else { continue };
        match Api::<Lease>::namespaced(client.clone(), namespace).get_opt(lease).await {
            Ok(None) => {}
            Ok(Some(_)) => return Ok(Some(claim)),
            // A Lease that we may not read could well exist.
            Err(kube::Error::Api(status)) if status.is_forbidden() => return Ok(Some(claim)),
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

/// Validates a claim, because it comes from an annotation and its parts end up in a URL.
fn parse(claim: &str) -> Option<(&str, &str)> {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.')
    };
    claim.split_once('/').filter(|(namespace, lease)| is_name(namespace) && is_name(lease))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_claim_is_a_namespace_and_a_lease_name_and_nothing_else() {
        assert_eq!(super::parse("ops/quorate-backup-operator"), Some(("ops", "quorate-backup-operator")));
        for claim in ["", "ops", "ops/", "/lease", "../lease", "ops/a/b", "ops/a?watch=1"] {
            assert_eq!(super::parse(claim), None, "{claim}");
        }
    }
}
