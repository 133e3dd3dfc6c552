//! The address of a store, as people type it.

use url::{Host, Url};

use crate::Error;

/// Reads an endpoint. Blank means none, as in objects stored by coreos/etcd-operator; no scheme means HTTPS.
pub(crate) fn parse(text: Option<&str>) -> Result<Option<Url>, Error> {
    let Some(text) = text.map(str::trim).filter(|text| !text.is_empty()) else { return Ok(None) };
    let refuse = |problem: &str| Error::Endpoint { problem: problem.to_owned() };
    let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("https://{text}")) };
    let mut url = url.map_err(|error| refuse(&format!("is not a URL: {error}")))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(refuse("must start with http:// or https://"));
    }
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
        return Err(refuse("must not hold a user, a query or a fragment; credentials belong in the Secret"));
    }
    // object_store panics on an address that `url` accepts and `http` does not.
    if url.as_str().parse::<http::Uri>().is_err() {
        return Err(refuse("holds a character that is not allowed in a URL"));
    }
    let path = url.path().trim_end_matches('/').to_owned();
    url.set_path(&path);
    Ok(Some(url))
}

/// Whoever writes a spec must not be able to send the operator's requests to its node's metadata service.
pub(super) fn refuse_link_local(url: &Url) -> Result<(), Error> {
    let address = match url.host() {
        Some(Host::Ipv4(address)) => address.into(),
        Some(Host::Ipv6(address)) => address.into(),
        _ => return Ok(()),
    };
    let problem = "is a link-local or metadata address, which no store may have".to_owned();
    if quorate_net::is_link_local(address) { Err(Error::Endpoint { problem }) } else { Ok(()) }
}

/// A store takes what follows the bucket's first mention as the key, so writes would succeed and listings fail.
pub(super) fn refuse_bucket(url: &Url, bucket: &str, is_azure: bool) -> Result<(), Error> {
    let Some(before) = url.path().strip_suffix(&format!("/{bucket}")) else { return Ok(()) };
    // An emulator of Azure has the account in the path, and a container may have the same name.
    if is_azure && before.is_empty() && !url.host_str().is_some_and(|host| host.contains(".blob.")) {
        return Ok(());
    }
    let problem = format!(
        "ends in the bucket's name: remove \"/{bucket}\" from it. Backups that were taken with it are under \
         \"{bucket}/{bucket}/\", so put one more \"{bucket}/\" before path to restore them or to carry on with them"
    );
    Err(Error::Endpoint { problem })
}

/// The form that object_store appends to.
pub(crate) fn base(url: &Url) -> String {
    url.as_str().trim_end_matches('/').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scheme_slash_and_newline_are_optional() {
        for (typed, meant) in [
            ("minio.example:9000", "https://minio.example:9000"),
            ("https://minio.example:9000/", "https://minio.example:9000"),
            (" HTTP://minio.example\n", "http://minio.example"),
            ("http://[::1]:10000/account/", "http://[::1]:10000/account"),
        ] {
            assert_eq!(base(&parse(Some(typed)).unwrap().unwrap()), meant);
        }
        assert_eq!(parse(Some("")).unwrap(), None);
    }

    #[test]
    fn only_a_path_that_ends_in_the_bucket_is_taken_for_it() {
        for (typed, is_azure, is_refused) in [
            ("minio:9000/etcd/", false, true),
            ("gateway/s3/etcd", false, true),
            ("acct.blob.core.windows.net/etcd", true, true),
            ("azurite:10000/acct/etcd", true, true),
            ("azurite:10000/etcd", true, false),
            ("gateway/my-etcd", false, false),
            ("etcd", false, false),
        ] {
            let url = parse(Some(typed)).unwrap().unwrap();
            assert_eq!(refuse_bucket(&url, "etcd", is_azure).is_err(), is_refused, "{typed}");
        }
    }

    #[test]
    fn a_bad_endpoint_is_refused_without_being_quoted() {
        for typed in ["ftp://hunter2", "https://u:hunter2@host", "host/?sig=hunter2", "http://hunter2:x", "hunter2{}"] {
            let message = parse(Some(typed)).unwrap_err().to_string();
            assert!(!message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn a_link_local_address_is_refused_however_it_is_spelt() {
        let check = |typed| refuse_link_local(&parse(Some(typed)).unwrap().unwrap());
        for typed in ["169.254.7.7", "http://0xa9fe0707:9000", "[fe80::7]", "http://[::ffff:169.254.7.7]/s3"] {
            assert!(check(typed).unwrap_err().to_string().contains("link-local"), "{typed}");
        }
        assert!(check("127.0.0.1:9000").is_ok() && check("store.example").is_ok());
    }
}
