//! The labels and annotations that a spec gives to an object.

use std::collections::BTreeMap;

use quorate_core::api::EtcdClusterSpec;

use crate::names::{annotation, label};

const OUR_PREFIX: &str = "etcd.database.coreos.com/";

#[derive(Clone, Debug, Default)]
pub struct Metadata {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

impl Metadata {
    pub fn of_claims(spec: &EtcdClusterSpec) -> Result<Self, String> {
        let Some(pod) = &spec.pod else { return Ok(Self::default()) };
        Self::checked(
            ("spec.pod.claimLabels", &pod.claim_labels),
            ("spec.pod.claimAnnotations", &pod.claim_annotations),
        )
    }

    /// Each map comes with its field. Kubernetes would refuse a bad key only when the object is needed.
    pub(super) fn checked(
        (labels_field, labels): (&str, &BTreeMap<String, String>),
        (annotations_field, annotations): (&str, &BTreeMap<String, String>),
    ) -> Result<Self, String> {
        for (key, value) in labels {
            if is_reserved_label(key) {
                return Err(format!("{labels_field}: {key:?} is reserved for the operator"));
            } else if !is_key(key) || !(value.is_empty() || is_name(value)) {
                return Err(format!("{labels_field}: {key:?} with its value is no valid label"));
            }
        }
        for key in annotations.keys() {
            if is_reserved_annotation(key) {
                return Err(format!("{annotations_field}: {key:?} is reserved for the operator"));
            } else if !is_key(key) {
                return Err(format!("{annotations_field}: {key:?} is no valid key"));
            }
        }
        Ok(Self { labels: labels.clone(), annotations: annotations.clone() })
    }
}

pub(super) fn is_reserved_label(key: &str) -> bool {
    key == label::APP || key.starts_with("etcd_") || key.starts_with(OUR_PREFIX)
}

pub(super) fn is_reserved_annotation(key: &str) -> bool {
    key == annotation::VERSION || key.starts_with(OUR_PREFIX)
}

fn is_key(key: &str) -> bool {
    key.split_once('/').map_or(is_name(key), |(prefix, name)| is_dns_name(prefix) && is_name(name))
}

fn is_name(text: &str) -> bool {
    is_word(text, |letter| letter.is_ascii_alphanumeric(), "-_.")
}

pub(super) fn is_dns_name(text: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    text.len() <= 253 && text.split('.').all(|label| is_word(label, is_plain, "-"))
}

fn is_word(text: &str, is_plain: fn(char) -> bool, inside: &str) -> bool {
    text.len() <= 63
        && text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|letter| is_plain(letter) || inside.contains(letter))
}
