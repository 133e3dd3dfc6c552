//! The RSA key with which members sign JWT tokens.

use openssl::{
    error::ErrorStack,
    pkey::{PKey, Private},
    rsa::Rsa,
};
use quorate_net::clean_pem;

use crate::names::hash;

const BITS: u32 = 2048;

/// It has no `Debug`, so it cannot reach a log.
#[derive(Clone, PartialEq)]
pub struct TokenKey {
    pub pem: Vec<u8>,
    /// A hash of the public key.
    pub id: String,
}

impl TokenKey {
    pub fn generate() -> Result<Self, ErrorStack> {
        Self::of(&Rsa::generate(BITS)?)
    }

    /// The error follows the name of the file.
    pub fn parse(file: &[u8]) -> Result<Self, &'static str> {
        // Without a callback, OpenSSL would ask the terminal for a passphrase.
        let key = PKey::private_key_from_pem_callback(clean_pem(file).as_bytes(), |_| Ok(0));
        let key = key.map_err(|_| "holds no private key in PEM, or one with a passphrase")?;
        let key = key.rsa().ok().filter(|key| key.size() * 8 >= BITS);
        key.and_then(|key| Self::of(&key).ok()).ok_or("is not an RSA key of 2048 bits or more")
    }

    fn of(key: &Rsa<Private>) -> Result<Self, ErrorStack> {
        Ok(Self { pem: key.private_key_to_pem()?, id: hash(&key.public_key_to_der()?) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_the_same_however_it_was_saved_and_other_kinds_are_named() {
        let key = TokenKey::generate().unwrap();
        let pkcs8 = PKey::private_key_from_pem(&key.pem).unwrap().private_key_to_pem_pkcs8().unwrap();
        let saved = format!("\u{feff}# tokens\r\n{}", String::from_utf8(pkcs8).unwrap().replace('\n', "\r\n"));
        assert!(TokenKey::parse(saved.as_bytes()).unwrap() == key);
        let curve = rcgen::KeyPair::generate().unwrap().serialize_pem();
        assert!(TokenKey::parse(curve.as_bytes()).err().unwrap().contains("not an RSA key"));
        assert!(TokenKey::parse(b"secret").err().unwrap().contains("no private key"));
    }
}
