//! Certificates and keys, from files as people save them.

use openssl::{
    ec::Asn1Flag,
    nid::Nid,
    pkey::{HasPublic, Id, PKey, PKeyRef, Private},
    ssl::SslConnectorBuilder,
    x509::{X509, X509NameRef},
};
use pem::{EncodeConfig, LineEnding, Pem};
use x509_parser::parse_x509_certificate;

pub(crate) const KEY_TYPES: &str = "RSA of 1024 bits or more, ECDSA on P-256, P-384 or P-521, or Ed25519";

/// What is wrong with a file, in words that follow its name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    #[error("is not valid PEM")]
    NotPem,
    #[error("holds no certificate: no PEM block starts with BEGIN CERTIFICATE")]
    NoCertificate,
    #[error("holds a certificate that is cut short")]
    CutShort,
    #[error("holds a damaged certificate, number {0}")]
    Damaged(usize),
    #[error("holds no unencrypted private key in PEM")]
    NoKey,
    #[error("holds a key that is not {KEY_TYPES}")]
    KeyType,
    #[error("is not the key of its certificate")]
    OtherKey,
}

#[derive(Clone)]
pub struct Certificate {
    pub(crate) x509: X509,
    pub(crate) der: Vec<u8>,
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Option<Self> {
        // OpenSSL reads the key only when asked.
        let x509 = X509::from_der(der).ok().filter(|x509| x509.public_key().is_ok())?;
        Some(Self { x509, der: der.to_vec() })
    }

    /// All the certificates of a PEM file. There is at least one.
    pub fn read_all(file: &[u8]) -> Result<Vec<Self>, Unusable> {
        let text = clean_pem(file);
        let mut blocks = pem::parse_many(&text).map_err(|_| Unusable::NotPem)?;
        blocks.retain(|block| block.tag() == "CERTIFICATE");
        if blocks.len() != text.matches("BEGIN CERTIFICATE-").count() {
            return Err(Unusable::CutShort);
        }
        if blocks.is_empty() {
            return Err(Unusable::NoCertificate);
        }
        let read = |(block, number): (&Pem, _)| Self::from_der(block.contents()).ok_or(Unusable::Damaged(number));
        blocks.iter().zip(1..).map(read).collect()
    }

    pub fn pem(&self) -> String {
        encode(&Pem::new("CERTIFICATE", self.der.as_slice()))
    }

    /// In seconds since 1970.
    pub fn expires(&self) -> Option<i64> {
        Some(parse_x509_certificate(&self.der).ok()?.1.validity().not_after.timestamp())
    }

    pub fn dns_names(&self) -> Vec<String> {
        self.x509.subject_alt_names().iter().flatten().filter_map(|name| name.dnsname().map(str::to_owned)).collect()
    }
}

/// A certificate, the CAs that go with it, and its key. It has no `Debug`, so it cannot reach a log.
#[derive(Clone)]
pub struct Identity {
    pub(crate) chain: Vec<Certificate>,
    pub(crate) key: PKey<Private>,
    key_block: Pem,
}

impl Identity {
    /// `chain` starts with the key's own certificate. The error is about the key's file.
    pub fn new(chain: Vec<Certificate>, key_file: &[u8]) -> Result<Self, Unusable> {
        let blocks = pem::parse_many(clean_pem(key_file)).map_err(|_| Unusable::NoKey)?;
        let key_block = blocks.into_iter().find(|block| block.tag().ends_with("PRIVATE KEY")).ok_or(Unusable::NoKey)?;
        let key = PKey::private_key_from_der(key_block.contents()).map_err(|_| Unusable::NoKey)?;
        if !is_known_to_go(&key) {
            return Err(Unusable::KeyType);
        }
        let public = chain.first().and_then(|leaf| leaf.x509.public_key().ok());
        if !public.is_some_and(|public| public.id() == key.id() && public.public_eq(&key)) {
            return Err(Unusable::OtherKey);
        }
        Ok(Self { chain, key, key_block })
    }

    /// The identity that another library has loaded, if any.
    pub fn of_connector(mut connector: SslConnectorBuilder) -> Option<Result<Self, Unusable>> {
        // `extra_chain_certs` panics if there are none, so a blank one is added and then left out.
        connector.add_extra_chain_cert(X509::builder().ok()?.build()).ok()?;
        let context = connector.build().into_context();
        let above = context.extra_chain_certs();
        let chain = std::iter::once(context.certificate()?).chain(above.iter().take(above.len() - 1));
        let chain = chain.map(|x509| Certificate::from_der(&x509.to_der().ok()?)).collect::<Option<_>>()?;
        Some(Self::new(chain, &context.private_key()?.private_key_to_pem_pkcs8().ok()?))
    }

    pub fn key_pem(&self) -> String {
        encode(&self.key_block)
    }
}

/// Drops comments and indents, and the byte order marks that files keep when they are joined with `cat`.
pub fn clean_pem(file: &[u8]) -> String {
    let text = encoding_rs::UTF_8.decode(file).0.replace('\u{feff}', "");
    let lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.flat_map(|line| [line, "\n"]).collect()
}

fn encode(block: &Pem) -> String {
    pem::encode_config(block, EncodeConfig::new().set_line_ending(LineEnding::LF))
}

/// OpenSSL knows more kinds of key, with which etcd would not start.
pub(crate) fn is_known_to_go(key: &PKeyRef<impl HasPublic>) -> bool {
    match key.id() {
        Id::RSA => key.bits() >= 1024,
        Id::EC => key.ec_key().is_ok_and(|key| {
            key.group().asn1_flag() == Asn1Flag::NAMED_CURVE
                && matches!(key.group().curve_name(), Some(Nid::X9_62_PRIME256V1 | Nid::SECP384R1 | Nid::SECP521R1))
        }),
        id => id == Id::ED25519,
    }
}

/// Such as `O=etcd, CN=peer`. The other side chooses it, so it is kept short.
pub(crate) fn show(name: &X509NameRef) -> String {
    let parts = name.entries().map(|entry| {
        let kind = entry.object().nid().short_name().unwrap_or("?");
        format!("{kind}={}", String::from_utf8_lossy(entry.data().as_slice()))
    });
    parts.collect::<Vec<_>>().join(", ").chars().take(80).collect()
}
