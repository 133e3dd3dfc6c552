//! The address of a store, as people type it.

use url::Url;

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
    fn a_bad_endpoint_is_refused_without_being_quoted() {
        for typed in ["ftp://hunter2", "https://u:hunter2@host", "host/?sig=hunter2", "http://hunter2:x", "hunter2{}"] {
            let message = parse(Some(typed)).unwrap_err().to_string();
            assert!(!message.contains("hunter2"), "{message}");
        }
    }
}
