//! The CAs that a `caSecret` holds.

use quorate_net::Certificate;

use crate::{Error, SecretData, secret};

pub(crate) const KEY: &str = "ca.crt";

pub(super) fn read(secret: &SecretData) -> Result<Vec<Certificate>, Error> {
    let text = secret::text(secret, KEY)?.ok_or(Error::MissingKey { key: KEY })?;
    Certificate::read_all(text.as_bytes()).map_err(|problem| Error::BadKey { key: KEY, problem: problem.to_string() })
}

#[cfg(test)]
mod tests {
    use quorate_net::testing::{Made, P256};

    use super::*;
    use crate::store::{Access, Provider, Store};

    fn count(text: &str) -> Result<usize, String> {
        read(&SecretData::from([(KEY.into(), text.into())])).map(|roots| roots.len()).map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn a_store_may_be_its_own_ca_and_one_that_is_not_trusted_or_has_no_tls_is_named() {
        let (own, other) = (Made::self_signed("store", "rsa:2048"), Made::self_signed("other", P256));
        let secure = format!("127.0.0.1:{}", own.serve(None).await);
        let plain = crate::testing::serve(axum::Router::new()).await.replace("http://", "");
        let delete = async |endpoint: &str, ca: &Made| {
            let keys = "[default]\naws_access_key_id = a\naws_secret_access_key = secret-key\n";
            let [secret, ca] = [("credentials", keys), (KEY, &ca.certificate)]
                .map(|(key, value)| Some(SecretData::from([(key.into(), value.into())])));
            let provider =
                Provider::S3 { endpoint: Some(endpoint.to_owned()), force_path_style: true, encryption: None };
            let store = Store::open(&provider, "bucket", &Access { secret, ca, ambient: false }).unwrap();
            store.delete("k").await.map_err(|error| error.to_string())
        };
        let (trusted, unknown, no_tls) =
            tokio::join!(delete(&secure, &own), delete(&secure, &other), delete(&plain, &own));
        assert_eq!(trusted, Ok(()));
        assert!(unknown.unwrap_err().contains(r#"the certificate "CN=store" is not signed by a trusted CA"#));
        assert!(no_tls.unwrap_err().ends_with("write http:// in the endpoint"));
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
