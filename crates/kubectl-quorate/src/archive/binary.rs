//! Keys and values are any bytes. On a command line, on a terminal and in JSON they stay data.

use base64::{Engine, prelude::BASE64_STANDARD};
use quorate_history::show_key;
use serde::Serialize;

use crate::output::glob_argument;

pub fn key_argument(key: &[u8]) -> String {
    glob_argument(&show_key(key))
}

/// The glob of all keys with this prefix.
pub fn prefix_argument(prefix: &[u8]) -> String {
    key_argument(prefix).replace('*', "\\*") + "*"
}

/// For `#[serde(flatten)]`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Field {
    Key(String),
    KeyBase64(String),
    Value(String),
    ValueBase64(String),
    Prefix(String),
    PrefixBase64(String),
}

impl Field {
    pub fn key(bytes: &[u8]) -> Self {
        Self::of(bytes, Self::Key, Self::KeyBase64)
    }

    pub fn value(bytes: &[u8]) -> Self {
        Self::of(bytes, Self::Value, Self::ValueBase64)
    }

    pub fn prefix(bytes: &[u8]) -> Self {
        Self::of(bytes, Self::Prefix, Self::PrefixBase64)
    }

    fn of(bytes: &[u8], text: fn(String) -> Self, base64: fn(String) -> Self) -> Self {
        let is_text =
            |text: &&str| !text.contains(|character: char| character.is_control() && !"\n\r\t".contains(character));
        let found = str::from_utf8(bytes).ok().filter(is_text);
        found.map_or_else(|| base64(BASE64_STANDARD.encode(bytes)), |found| text(found.to_owned()))
    }
}

/// A key up to its `depth`th `/`, or its last. One that begins the key does not count.
pub fn folder(key: &[u8], depth: usize) -> &[u8] {
    let ends = key.iter().enumerate().skip(1).filter(|(_, byte)| **byte == b'/').take(depth);
    &key[..ends.last().map_or(usize::from(key.starts_with(b"/")), |(index, _)| index + 1)]
}

#[cfg(test)]
mod tests {
    use quorate_fuzz::{Allowance, fuzz};
    use quorate_history::{Glob, parse_key};

    use super::*;

    #[test]
    fn a_fuzzed_key_is_harmless_to_show_and_can_be_typed_back() {
        let sample = "-/été/\\x41\\*?\u{1b}[2J\u{9b}\u{202e}\0 '";
        assert_eq!(show_key(sample.as_bytes()), r"-/été/\\x41\\*?\x1b[2J\xc2\x9b\xe2\x80\xae\x00 '");
        fuzz(&[sample], Allowance::USUAL, |key| {
            assert!(!show_key(key).contains(char::is_control));
            assert_eq!(parse_key(key_argument(key).as_bytes()), key);
            let glob = Glob::parse(&prefix_argument(key)).unwrap();
            assert!(glob.matches(&[key, b"/more"].concat()));
            key.split_last().is_none_or(|(_, shorter)| !glob.matches(shorter))
        });
    }

    #[test]
    fn only_a_star_is_special_in_a_glob() {
        let matches = |glob, key: &str| Glob::parse(glob).unwrap().matches(key.as_bytes());
        assert!(matches("/a/*/z", "/a/b/c/z") && matches("[a]?", "[a]?") && matches(r"a\b", r"a\b"));
        assert!(!matches("/a/", "/a/b") && !matches("a?", "ab") && !matches(r"a\*", "ab"));
    }
}
