//! Go's rules for a chain of certificates, and the words for one that breaks them.

use std::{fmt, net::IpAddr};

use openssl::{
    error::ErrorStack,
    stack::Stack,
    x509::{
        X509, X509Ref, X509StoreContext, X509StoreContextRef, X509VerifyResult,
        store::X509StoreBuilder,
        verify::{X509CheckFlags, X509VerifyFlags, X509VerifyParam, X509VerifyParamRef},
    },
};
use x509_parser::{certificate::X509Certificate, parse_x509_certificate};

use crate::certificate::{Certificate, KEY_TYPES, is_known_to_go, show};

/// OpenSSL's level that takes RSA from 1024 bits, and no signature with SHA-1 or MD5.
pub(crate) const SECURITY_LEVEL: u8 = 1;
/// As in Go.
const MOST_ROOTS_TRIED: usize = 100;

/// What a certificate is shown as.
#[derive(Clone, Copy)]
pub enum Role<'a> {
    /// With the name or the address that it must hold.
    Server(&'a str),
    Client,
}

/// What is wrong with a certificate, in words that follow its name. They never hold the present time.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("has expired")]
    Expired,
    #[error("is not valid yet")]
    Early,
    #[error("lacks {0} among its subject alternative names")]
    Name(String),
    #[error("is not signed by a trusted CA; its issuer is {0:?}")]
    Issuer(String),
    #[error("lacks the usage \"{0} auth\"")]
    Usage(&'static str),
    #[error("has a key that is not {KEY_TYPES}")]
    Key,
    #[error("is signed with SHA-1 or MD5, which are not safe")]
    Digest,
    #[error("cannot be used: {0}")]
    Other(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub fault: Fault,
    pub subject: String,
    /// Whether the certificate at fault is one of the CAs above the leaf.
    pub is_above: bool,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {}certificate {:?} {}", if self.is_above { "CA " } else { "" }, self.subject, self.fault)
    }
}

/// Checks `chain`, which starts with the leaf, as a Go program would at `time`, in seconds since 1970.
pub fn verify(chain: &[Certificate], roots: &[Certificate], role: Role, time: i64) -> Result<(), Refusal> {
    let chain: Vec<_> = chain.iter().map(|certificate| &*certificate.x509).collect();
    verify_with(&chain, roots.iter().map(|root| root.der.as_slice()), role, time)
}

/// Of several roots with one name, as when a CA is replaced, OpenSSL tries only one. So it is given each in turn.
pub(crate) fn verify_with<'a>(
    chain: &[&X509Ref],
    roots: impl Iterator<Item = &'a [u8]>,
    role: Role,
    time: i64,
) -> Result<(), Refusal> {
    let leaf = chain.first().and_then(|leaf| leaf.to_der().ok());
    let issuers: Vec<_> = chain.iter().filter_map(|certificate| certificate.issuer_name().to_der().ok()).collect();
    let may_vouch = |root: &&[u8]| {
        let is_named = |root: X509Certificate| issuers.iter().any(|issuer| issuer == root.subject().as_raw());
        leaf.as_deref() == Some(root) || parse_x509_certificate(root).is_ok_and(|(_, root)| is_named(root))
    };
    let mut refusals = Vec::new();
    for root in roots.filter(may_vouch).filter_map(|root| X509::from_der(root).ok()).take(MOST_ROOTS_TRIED) {
        let Err(refusal) = attempt(chain, Some(root), role, time) else { return Ok(()) };
        refusals.push(refusal);
    }
    // A root that did sign gives the more useful reason.
    let best = refusals.into_iter().min_by_key(|refusal| matches!(refusal.fault, Fault::Issuer(_)));
    best.map_or_else(|| attempt(chain, None, role, time), Err)
}

fn attempt(chain: &[&X509Ref], root: Option<X509>, role: Role, time: i64) -> Result<(), Refusal> {
    let failed = |cause: String| Refusal { fault: Fault::Other(cause), subject: String::new(), is_above: false };
    let (leaf, rest) = chain.split_first().ok_or_else(|| failed("there is no certificate".to_owned()))?;
    let check = || {
        let mut rules = X509VerifyParam::new()?;
        set_rules(&mut rules, role)?;
        rules.set_time(time as _);
        let (mut store, mut others) = (X509StoreBuilder::new()?, Stack::new()?);
        store.set_param(&rules)?;
        root.map_or(Ok(()), |root| store.add_cert(root))?;
        rest.iter().try_for_each(|other| others.push((*other).to_owned()))?;
        X509StoreContext::new()?.init(&store.build(), leaf, &others, |context| {
            let is_sound = context.verify_cert()?;
            Ok(judge(is_sound, context, role))
        })
    };
    let verdict = check().unwrap_or_else(|error| Err(failed(reason(&error))));
    // A bad signature leaves errors in the thread's queue, which the handshake would take for its own.
    drop(ErrorStack::get());
    verdict
}

fn set_rules(rules: &mut X509VerifyParamRef, role: Role) -> Result<(), ErrorStack> {
    // Any certificate among the roots ends a chain, whether or not it signed itself.
    rules.set_flags(X509VerifyFlags::PARTIAL_CHAIN | X509VerifyFlags::TRUSTED_FIRST)?;
    rules.set_auth_level(SECURITY_LEVEL.into());
    rules.set_hostflags(X509CheckFlags::NEVER_CHECK_SUBJECT | X509CheckFlags::NO_PARTIAL_WILDCARDS);
    let Role::Server(name) = role else { return Ok(()) };
    match name.parse::<IpAddr>() {
        Ok(address) => rules.set_ip(address),
        // OpenSSL would check nothing for an empty name, and take any subdomain for one that starts with a dot.
        Err(_) if name.is_empty() || name.starts_with('.') => rules.set_host("invalid."),
        Err(_) => rules.set_host(name.trim_end_matches('.')),
    }
}

/// Adds the checks that are ours to OpenSSL's verdict. It never takes what OpenSSL refused.
fn judge(is_sound: bool, context: &X509StoreContextRef, role: Role) -> Result<(), Refusal> {
    let refusal = |fault, certificate: Option<&X509Ref>, is_above| {
        let subject = certificate.map(|certificate| show(certificate.subject_name())).unwrap_or_default();
        Err(Refusal { fault, subject, is_above })
    };
    if !is_sound {
        let certificate = context.current_cert();
        return refusal(fault(context.error(), certificate, role), certificate, context.error_depth() > 0);
    }
    for (depth, certificate) in context.chain().into_iter().flatten().enumerate() {
        if !certificate.public_key().is_ok_and(|key| is_known_to_go(&key)) {
            return refusal(Fault::Key, Some(certificate), depth > 0);
        }
        if let Err(fault) = check_usage(certificate, role) {
            return refusal(fault, Some(certificate), depth > 0);
        }
    }
    Ok(())
}

/// OpenSSL's own check also demands bits of the key usage, which Go ignores.
fn check_usage(certificate: &X509Ref, role: Role) -> Result<(), Fault> {
    let damaged = || Fault::Other("it is damaged".to_owned());
    let der = certificate.to_der().map_err(|_| damaged())?;
    let (_, parsed) = parse_x509_certificate(&der).map_err(|_| damaged())?;
    let Some(usage) = parsed.extended_key_usage().map_err(|_| damaged())? else { return Ok(()) };
    let (is_listed, side) = match role {
        Role::Server(_) => (usage.value.server_auth, "server"),
        Role::Client => (usage.value.client_auth, "client"),
    };
    if is_listed || usage.value.any { Ok(()) } else { Err(Fault::Usage(side)) }
}

/// The numbers are the `X509_V_ERR_` constants of OpenSSL's x509_vfy.h.
fn fault(error: X509VerifyResult, certificate: Option<&X509Ref>, role: Role) -> Fault {
    match (error.as_raw(), role) {
        (9, _) => Fault::Early,
        (10, _) => Fault::Expired,
        (2 | 7 | 18..=21, _) => Fault::Issuer(certificate.map(|signed| show(signed.issuer_name())).unwrap_or_default()),
        (62 | 64, Role::Server(name)) => Fault::Name(name.to_owned()),
        (66 | 67, _) => Fault::Key,
        (68, _) => Fault::Digest,
        _ => Fault::Other(error.error_string().to_owned()),
    }
}

/// OpenSSL's words, without its codes and source lines.
pub(crate) fn reason(error: &ErrorStack) -> String {
    error.errors().iter().find_map(|error| error.reason()).unwrap_or("OpenSSL gave no reason").to_owned()
}
