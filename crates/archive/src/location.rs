//! The `<bucket>/<key>` path of a spec.

use object_store::path::Path;

use crate::Error;

/// Leaves room for a schedule's suffixes below the 1,024 bytes that S3 and Azure allow a key.
const MAX_KEY_BYTES: usize = 640;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    pub bucket: String,
    /// Exactly as typed: nothing is decoded or normalised. May end in `/`, which only a schedule can use.
    pub key: String,
}

impl Location {
    pub fn parse(path: &str) -> Result<Self, Error> {
        let refuse = |problem| Err(Error::Path { path: path.to_owned(), problem });
        let bare = ["s3://", "gs://", "oss://"].iter().find_map(|scheme| path.strip_prefix(scheme)).unwrap_or(path);
        let Some((bucket, key)) = bare.split_once('/').filter(|(bucket, key)| !bucket.is_empty() && !key.is_empty())
        else {
            return refuse("must have the form <bucket>/<key>");
        };
        if bucket.ends_with(':') {
            return refuse("must have the form <bucket>/<key>; the store's address belongs in endpoint");
        }
        // The bucket goes into a URL unescaped, and in some into the host name.
        let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_');
        if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric()) || !bucket.chars().all(plain) || bucket.len() > 255
        {
            return refuse("must start with a bucket name made of letters, digits, '-', '.' and '_'");
        }
        if key.len() > MAX_KEY_BYTES {
            return refuse("has a key longer than 640 bytes");
        }
        if key.starts_with('/') || Path::parse(key).is_err() {
            return refuse("has an empty, '.' or '..' segment, or a control character");
        }
        Ok(Self { bucket: bucket.to_owned(), key: key.to_owned() })
    }

    /// The key of the one object that the path names.
    pub fn object(&self) -> Result<&str, Error> {
        if self.key.ends_with('/') {
            let path = format!("{}/{}", self.bucket, self.key);
            return Err(Error::Path { path, problem: "ends in '/', but must name one object" });
        }
        Ok(&self.key)
    }
}

/// The last segment of a key.
pub(crate) fn file_name(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_kept_as_typed() {
        for key in ["etcd.backup", "a/b/c", "50%25 full?#.db", "sauvegardes/été", "folder/"] {
            let expected = Location { bucket: "my-bucket".into(), key: key.into() };
            for scheme in ["", "s3://", "gs://", "oss://"] {
                assert_eq!(Location::parse(&format!("{scheme}my-bucket/{key}")).unwrap(), expected);
            }
        }
    }

    #[test]
    fn paths_that_would_address_something_else_are_refused_with_the_cause() {
        let long = format!("b/{}", "k".repeat(641));
        for (path, cause) in [
            ("bucket", "<bucket>/<key>"),
            ("bucket/", "<bucket>/<key>"),
            ("/key", "<bucket>/<key>"),
            ("https://host/bucket/key", "endpoint"),
            ("a@host/key", "bucket name"),
            ("../key", "bucket name"),
            ("bucket/../other", "'..'"),
            ("bucket//key", "empty"),
            ("bucket/a//b", "empty"),
            ("bucket/key\n", "control"),
            (&long, "640"),
        ] {
            let message = Location::parse(path).unwrap_err().to_string();
            assert!(message.contains(cause), "{path}: {message}");
        }
    }

    #[test]
    fn a_folder_is_not_an_object() {
        assert!(Location::parse("b/folder/").unwrap().object().is_err());
    }
}
