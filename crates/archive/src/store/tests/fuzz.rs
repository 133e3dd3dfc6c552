//! Damaged and hostile Secrets, endpoints and answers. No request is sent.

use futures::FutureExt;
use object_store::client::HttpRequestBody;
use quorate_fuzz::{Allowance, fuzz, fuzz_text, peak};

use super::secret;
use crate::{
    Error, SecretData,
    store::{
        aws, azure, ca, endpoint, failure, gcs, oss,
        target::{Given, Target},
    },
};

const AWS: &str =
    "# ours\n[default]\naws_access_key_id = id\naws_secret_access_key = \"s3/cr+t\"\naws_session_token: t\n";
const AWS_CONFIG: &str = "[profile default]\nregion = eu-west-1 ; note\n[sso-session s]\nsso_region = x\n";
/// JSON of any shape, or an INI file: an entry of a few bytes becomes a map.
const TREE: Allowance = Allowance { per_input_byte: 256, ..Allowance::USUAL };

fn given(secret: &SecretData) -> Given<'_> {
    Given { bucket: "b", endpoint: None, secret: Some(secret), private_ca: false, ambient: None }
}

/// Signing is where a bad character would reach a header. With fixed keys it sends no request.
fn signs(target: Result<Target, Error>) -> bool {
    let Ok(target) = target else { return false };
    let Ok(mut request) = http::Request::get(&target.bucket_url).body(HttpRequestBody::empty()) else { return false };
    target.signer.sign(&mut request).now_or_never().expect("signing waited for something").is_ok()
}

/// Damages each key in turn, from UTF-8 and from UTF-16.
fn fuzz_secret(pairs: &[(&str, &str)], allowance: Allowance, open: impl Fn(&Given) -> bool) {
    for (key, value) in pairs {
        let utf16: Vec<_> = format!("\u{feff}{value}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        fuzz(&[value.as_bytes(), value.as_bytes(), &utf16], allowance, |input| {
            let mut secret = secret(pairs);
            secret.insert((*key).to_owned(), input.into());
            open(&given(&secret))
        });
    }
}

#[test]
fn aws_files_survive_damage() {
    fuzz_secret(&[("credentials", AWS), ("config", AWS_CONFIG)], TREE, |given| signs(aws::target(given, false)));
}

#[test]
fn azure_keys_survive_damage() {
    let pairs = [("storage-account", "acct"), ("storage-key", "a2V5a2V5\na2V5"), ("cloud", "AzureChinaCloud")];
    fuzz_secret(&pairs, Allowance::USUAL, |given| signs(azure::target(given)));
}

#[test]
fn oss_keys_survive_damage() {
    let pairs = [("accessKeyID", "id"), ("accessKeySecret", "secret"), ("region", "oss-cn-beijing")];
    fuzz_secret(&pairs, Allowance::USUAL, |given| signs(oss::target(given, false)));
}

#[test]
fn gcs_keys_survive_damage() {
    fuzz_secret(&[("access-token", "ya29.x")], Allowance::USUAL, |given| signs(gcs::target(given)));
    let key = include_str!("throwaway-rsa.pem");
    let account =
        serde_json::json!({"type": "service_account", "private_key": key, "private_key_id": "k", "client_email": "a"});
    let user = r#"{"type": "authorized_user", "client_id": "i", "client_secret": "s", "refresh_token": "r"}"#;
    // Not signed, since a user's token would be fetched. A file that passes gets a client, with the system's CAs.
    fuzz(&[account.to_string().as_str(), user], TREE.plus(4 << 20), |file| {
        gcs::target(&given(&[("credentials.json".to_owned(), file.into())].into())).is_ok()
    });
}

#[test]
fn a_credentials_file_as_large_as_a_secret_is_refused_unparsed() {
    let sections: String = (0..100_000).map(|number| format!("[{number}]\na=b\n")).collect();
    let objects = format!("[{}0]", r#"{"":0},"#.repeat(140_000));
    let secret = secret(&[("credentials", &sections), ("credentials.json", &objects)]);
    let opens: [fn(&Given) -> _; 2] = [|given| aws::target(given, false), gcs::target];
    for open in opens {
        let (outcome, held) = peak(|| open(&given(&secret)).map(drop));
        assert!(held < 1 << 20, "{held}");
        assert!(outcome.unwrap_err().to_string().ends_with("is larger than 64 KiB"));
    }
}

#[test]
fn a_ca_bundle_survives_damage() {
    let one = rcgen::generate_simple_self_signed(["ca".to_owned()]).unwrap().cert.pem();
    fuzz(&[format!("{one}# Theirs\n{one}")], Allowance::USUAL, |bundle| {
        ca::read(&[(ca::KEY.to_owned(), bundle.into())].into()).is_ok()
    });
}

#[test]
fn an_endpoint_survives_damage() {
    let secret = secret(&[("credentials", AWS)]);
    // A byte that is not UTF-8 becomes nine, and the URL is copied at each step.
    let allowance = Allowance { per_input_byte: 160, ..Allowance::USUAL };
    fuzz_text(&["minio.example:9000", "http://[::1]:10000/account/"], allowance, |text| {
        endpoint::parse(Some(text))
            .is_ok_and(|endpoint| signs(aws::target(&Given { endpoint, ..given(&secret) }, false)))
    });
}

fn described(answer: &str) -> String {
    failure::describe(&std::io::Error::other(answer), &["hunter2".to_owned()])
}

#[test]
fn a_stores_error_survives_damage() {
    let answers = [
        "status code: 403 Forbidden: <Error><Code>Denied</Code><Message>hunter2\n</Message></Error>",
        r#"status code: 400 Bad Request: {"error": "Denied", "error_description": "hunter2"}"#,
    ];
    fuzz_text(&answers, TREE, |answer| {
        let line = described(answer);
        assert!(!line.contains("hunter2") && line.chars().count() <= 300, "{line}");
        line.contains("Denied")
    });
}

#[test]
fn a_stores_error_of_megabytes_is_not_built_into_a_tree() {
    let answer = format!(r#"status code: 400 Bad Request: {{"a": [{}0]}}"#, r#"{"":0},"#.repeat(150_000));
    let (line, held) = peak(|| described(&answer));
    assert!(line == "400 Bad Request" && held < 4 * answer.len() as u64, "{line}: {held}");
}
