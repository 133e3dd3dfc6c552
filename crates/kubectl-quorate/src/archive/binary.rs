//! Keys and values are any bytes. On a command line, on a terminal and in JSON they stay data.

use std::ffi::OsString;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Serialize;
use wildcard::{Wildcard, WildcardBuilder};

/// A key as [`parse_key`] takes it back: `\xNN` for a byte that cannot be shown, and `\\` for a backslash.
pub fn show_key(key: &[u8]) -> String {
    escape(&key.iter().flat_map(|&byte| vec![byte; 1 + usize::from(byte == b'\\')]).collect::<Vec<_>>(), &[])
}

/// A value for a terminal, with its lines.
pub fn show_value(value: &[u8]) -> String {
    escape(value, &['\n', '\t'])
}

fn escape(bytes: &[u8], allowed: &[char]) -> String {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>();
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            // Rust's own escaping knows the invisible characters, and those that turn the text around.
            if character.is_ascii_graphic() || character.escape_debug().len() == 1 || allowed.contains(&character) {
                text.push(character);
            } else {
                text.push_str(&hex(character.encode_utf8(&mut [0; 4]).as_bytes()));
            }
        }
        text.push_str(&hex(chunk.invalid()));
    }
    text
}

/// A key as a word of a command line, where it must not look like a flag.
pub fn key_argument(key: &[u8]) -> String {
    let text = show_key(key);
    text.strip_prefix('-').map(|rest| format!("\\x2d{rest}")).unwrap_or(text)
}

/// The glob of all keys with this prefix.
pub fn prefix_argument(prefix: &[u8]) -> String {
    key_argument(prefix).replace('*', "\\*") + "*"
}

pub fn parse_key(typed: &OsString) -> Vec<u8> {
    unescape(typed.as_encoded_bytes()).map(|(byte, _)| byte).collect()
}

/// Each byte, and whether it was escaped. A backslash that begins no escape stands for itself.
fn unescape(mut rest: &[u8]) -> impl Iterator<Item = (u8, bool)> {
    std::iter::from_fn(move || {
        let coded = rest.strip_prefix(b"\\x").and_then(|digits| hex::decode(digits.get(..2)?).ok());
        let (byte, length) = match (coded, rest) {
            (Some(coded), _) => (coded[0], 4),
            (_, [b'\\', byte @ (b'\\' | b'*'), ..]) => (*byte, 2),
            _ => (*rest.first()?, 1),
        };
        rest = &rest[length..];
        Some((byte, length > 1))
    })
}

/// `*` stands for any bytes, `/` too.
#[derive(Clone)]
pub struct Glob {
    pattern: Wildcard<'static>,
    typed: String,
}

impl Glob {
    /// For clap.
    pub fn parse(typed: &str) -> Result<Self, String> {
        let symbols = unescape(typed.as_bytes()).flat_map(|symbol| match symbol {
            (byte @ b'\\', _) | (byte @ b'*', true) => vec![b'\\', byte],
            (byte, _) => vec![byte],
        });
        let pattern = WildcardBuilder::from_owned(symbols.collect()).without_one_metasymbol().build();
        Ok(Self { pattern: pattern.map_err(|error| error.to_string())?, typed: typed.to_owned() })
    }

    pub fn matches(&self, key: &[u8]) -> bool {
        self.typed == "*" || self.pattern.is_match(key)
    }

    /// What to add when nothing has matched.
    pub fn advice(&self) -> String {
        match self.typed.contains('*') {
            true => String::new(),
            false => format!(" For a prefix, write {}", crate::output::command([format!("{}*", self.typed)])),
        }
    }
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

    use super::*;

    #[test]
    fn a_fuzzed_key_is_harmless_to_show_and_can_be_typed_back() {
        let sample = "-/été/\\x41\\*?\u{1b}[2J\u{9b}\u{202e}\0 '";
        assert_eq!(show_key(sample.as_bytes()), r"-/été/\\x41\\*?\x1b[2J\xc2\x9b\xe2\x80\xae\x00 '");
        fuzz(&[sample], Allowance::USUAL, |key| {
            assert!(!show_key(key).contains(char::is_control));
            assert_eq!(parse_key(&key_argument(key).into()), key);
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
