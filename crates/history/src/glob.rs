//! Keys as text, and patterns of them. Keys are any bytes, and stay data.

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

pub fn parse_key(typed: &[u8]) -> Vec<u8> {
    unescape(typed).map(|(byte, _)| byte).collect()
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

    /// What every matching key begins with.
    pub fn prefix(&self) -> Vec<u8> {
        unescape(self.typed.as_bytes()).take_while(|symbol| *symbol != (b'*', false)).map(|(byte, _)| byte).collect()
    }

    pub fn as_str(&self) -> &str {
        &self.typed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_shown_as_it_is_typed() {
        for (key, shown) in [
            (&b"a \"b'*"[..], "a \"b'*"),
            ("é\u{202e}".as_bytes(), r"é\xe2\x80\xae"),
            (b"\\x41\n\xff", r"\\x41\x0a\xff"),
        ] {
            assert_eq!((show_key(key), parse_key(shown.as_bytes())), (shown.to_owned(), key.to_vec()));
        }
        assert_eq!(parse_key(br"\*\q\x4\xzz\"), br"*\q\x4\xzz\");
        assert_eq!(show_value(b"a\n\t\\\x1b"), "a\n\t\\\\x1b");
    }

    #[test]
    fn only_a_star_that_is_not_escaped_is_a_wildcard() {
        for (typed, prefix, matching, other) in [
            ("/a/*/z", "/a/", "/a/b/c/z", "/a/b/c"),
            (r"a\*b*", "a*b", "a*bc", "axbc"),
            (r"a\x2a", "a*", "a*", "ab"),
            (r"a\\*", r"a\", r"a\b", "a*"),
            ("a?", "a?", "a?", "ab"),
        ] {
            let glob = Glob::parse(typed).unwrap();
            assert_eq!((glob.as_str(), glob.prefix()), (typed, prefix.into()));
            assert!(glob.matches(matching.as_bytes()) && !glob.matches(other.as_bytes()), "{typed}");
        }
    }
}
