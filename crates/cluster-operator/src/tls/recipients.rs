//! Encrypts to the keys in `spec.recovery.recipients`.

use std::io::{self, Write};

use age::{Encryptor, Recipient};

const FIELD: &str = "spec.recovery.recipients";

/// The error never quotes a key, which may be a private one.
pub fn encryptor(recipients: &[String]) -> Result<Encryptor, String> {
    let parse = |(index, text): (usize, &String)| {
        recipient(text.trim())
            .ok_or_else(|| format!("{FIELD}[{index}] is not an age public key, as `age-keygen -y` prints it"))
    };
    let keys: Vec<_> = recipients.iter().enumerate().map(parse).collect::<Result<_, _>>()?;
    Encryptor::with_recipients(keys.iter().map(Box::as_ref))
        .map_err(|_| format!("{FIELD} mixes classic and post-quantum keys"))
}

pub fn encrypt(recipients: &[String], plaintext: &[u8]) -> io::Result<Vec<u8>> {
    let mut writer = encryptor(recipients).map_err(io::Error::other)?.wrap_output(Vec::new())?;
    writer.write_all(plaintext)?;
    writer.finish()
}

#[allow(deprecated, reason = "classic keys are what age-keygen makes unless it is told otherwise")]
fn recipient(text: &str) -> Option<Box<dyn Recipient>> {
    match text.parse::<age::x25519::Recipient>() {
        Ok(classic) => Some(Box::new(classic)),
        Err(_) => Some(Box::new(text.parse::<age::pq::Recipient>().ok()?)),
    }
}
