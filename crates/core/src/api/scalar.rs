//! Values that travel as strings: etcd's IDs, durations and sizes.

use std::{borrow::Cow, fmt, num::ParseIntError, str::FromStr, time::Duration};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// etcd's IDs are 64 bits wide, which JSON numbers cannot hold, so they are stored as etcd prints them: in hex.
macro_rules! hex_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String", into = "String")]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = ParseIntError;

            fn from_str(text: &str) -> Result<Self, ParseIntError> {
                u64::from_str_radix(text, 16).map(Self)
            }
        }

        impl TryFrom<String> for $name {
            type Error = ParseIntError;

            fn try_from(text: String) -> Result<Self, ParseIntError> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> String {
                id.to_string()
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({"type": "string", "pattern": "^[0-9a-f]{1,16}$"})
            }
        }
    };
}

hex_id! {
    /// The ID of an etcd cluster.
    ClusterId
}

hex_id! {
    /// The ID of an etcd member.
    MemberId
}

/// The schema pattern of a duration field. [`parse_duration`] reads whatever matches it.
pub(super) const DURATION_PATTERN: &str =
    "^([0-9]{1,6}h([0-9]{1,6}m)?([0-9]{1,6}s)?|[0-9]{1,6}m([0-9]{1,6}s)?|[0-9]{1,6}s)$";

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a duration such as 90s, 10m or 1h30m")]
pub struct InvalidDuration(String);

/// Reads a duration such as `90s` or `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration, InvalidDuration> {
    let signed = text.parse::<jiff::SignedDuration>().ok();
    signed.and_then(|signed| signed.try_into().ok()).ok_or_else(|| InvalidDuration(text.to_owned()))
}

/// Reads a size such as `4Gi`.
pub fn parse_bytes(quantity: &Quantity) -> Option<u64> {
    // With a digit after the 20 of `u64::MAX`, parse-size overflows as it rounds.
    if quantity.0.bytes().filter(u8::is_ascii_digit).count() > 20 {
        return None;
    }
    // The API stores a fractional size such as 0.1Gi in thousandths.
    match quantity.0.strip_suffix('m') {
        Some(thousandths) => thousandths.parse::<u64>().ok().map(|thousandths| thousandths.saturating_add(500) / 1000),
        None => parse_size::parse_size(&quantity.0).ok(),
    }
}

#[cfg(test)]
mod tests {
    use quorate_fuzz::{Allowance, fuzz_text};

    use super::*;

    #[test]
    fn ids_keep_all_64_bits_in_json() {
        let json = serde_json::to_string(&MemberId(u64::MAX - 1)).unwrap();
        assert_eq!(json, r#""fffffffffffffffe""#);
        assert_eq!(serde_json::from_str::<MemberId>(&json).unwrap(), MemberId(u64::MAX - 1));
    }

    #[test]
    fn a_size_reads_the_same_as_typed_and_as_stored() {
        for (typed, stored) in [("1.5Gi", "1536Mi"), ("0.1Gi", "107374182400m"), ("1e9", "1G"), ("1024", "1Ki")] {
            let read = |text: &str| parse_bytes(&Quantity(text.into())).unwrap();
            assert_eq!(read(typed), read(stored), "{typed}");
        }
    }

    #[test]
    fn a_size_that_rounds_past_64_bits_is_refused() {
        assert_eq!(parse_bytes(&Quantity("18446744073709551615.5Gi".into())), None);
    }

    #[test]
    fn durations_need_a_unit_and_cannot_be_negative() {
        assert_eq!(parse_duration("1h30m").unwrap(), Duration::from_secs(5400));
        assert_eq!(parse_duration("500ms").unwrap(), Duration::from_millis(500));
        for text in ["", "10", "-5s", "soon"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn fuzzed_scalars_are_read_or_refused() {
        fuzz_text(&["1h30m15s", "500ms", "PT1.5H"], Allowance::USUAL, |text| parse_duration(text).is_ok());
        let sizes = ["1.5Gi", "107374182400m", "12e6", "1024"];
        fuzz_text(&sizes, Allowance::USUAL, |text| parse_bytes(&Quantity(text.to_owned())).is_some());
        fuzz_text(&["8e9e05c52164694d"], Allowance::USUAL, |text| text.parse::<MemberId>().is_ok());
    }
}
