//! The CAs that a `caSecret` holds.

use reqwest::Certificate;

use crate::{Error, SecretData, secret};

pub(crate) const KEY: &str = "ca.crt";

pub(super) fn read(secret: &SecretData) -> Result<Vec<Certificate>, Error> {
    let refuse = |problem: String| Error::BadKey { key: KEY, problem };
    let text = secret::text(secret, KEY)?.ok_or(Error::MissingKey { key: KEY })?;
    // Files that were joined with `cat` keep their byte-order marks, and YAML may leave an indent.
    let text = text
        .replace('\u{feff}', "")
        .split(['\r', '\n'])
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .collect::<Vec<_>>()
        .join("\n");
    let blocks = pem::parse_many(&text).map_err(|_| refuse("is not valid PEM".to_owned()))?;
    let blocks: Vec<_> = blocks.iter().filter(|block| block.tag() == "CERTIFICATE").collect();
    if blocks.len() != text.matches("BEGIN CERTIFICATE-").count() {
        return Err(refuse("holds a certificate that is cut short".to_owned()));
    }
    if blocks.is_empty() {
        return Err(refuse("holds no PEM block that starts with BEGIN CERTIFICATE".to_owned()));
    }
    let parse = |(index, block): (usize, &&pem::Pem)| {
        // The client would only fail later, and name nothing.
        let usable = rustls::RootCertStore::empty().add(block.contents().into()).is_ok();
        let certificate = Certificate::from_der(block.contents()).ok().filter(|_| usable);
        certificate.ok_or_else(|| refuse(format!("holds a damaged certificate, number {}", index + 1)))
    };
    blocks.iter().enumerate().map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(text: &str) -> Result<usize, String> {
        read(&SecretData::from([(KEY.into(), text.into())])).map(|roots| roots.len()).map_err(|error| error.to_string())
    }

    #[test]
    fn bundles_as_people_save_them_are_read_whole_or_refused() {
        let made = rcgen::generate_simple_self_signed(["ca".to_owned()]).unwrap();
        let (one, key) = (made.cert.pem(), made.signing_key.serialize_pem());
        for bundle in [
            format!("{one}{one}"),
            format!("{one}{one}").replace('\n', "\r\n"),
            format!("{one}{one}").replace('\n', "\n    "),
            format!("\u{feff}{one}\u{feff}{one}"),
            format!("{}{one}", one.trim_end()),
            format!("# Ours\nsubject=CN = ca\n{one}\n{key}# Theirs\n{one}"),
        ] {
            assert_eq!(count(&bundle), Ok(2), "{bundle}");
        }
        let damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
        for (bundle, cause) in [
            ("\n".to_owned(), "is missing"),
            (key, "no PEM block"),
            (format!("{one}{}", &one[..100]), "cut short"),
            (format!("{one}{damaged}"), "number 2"),
        ] {
            assert!(count(&bundle).unwrap_err().contains(cause), "{cause}");
        }
    }
}
