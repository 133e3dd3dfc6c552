//! The AWS shared files `credentials` and `config`.

use std::collections::{BTreeMap, BTreeSet};

use ini::{Ini, ParseOption};

use crate::{Error, SecretData, secret};

pub(super) const CREDENTIALS: &str = "credentials";
pub(super) const CONFIG: &str = "config";
const DEFAULT: &str = "default";

type Settings = BTreeMap<String, String>;

#[derive(PartialEq, Eq)]
#[cfg_attr(test, derive(Debug))]
pub(super) struct Profile {
    pub key_id: String,
    pub secret_key: String,
    pub token: Option<String>,
    pub region: String,
}

impl Profile {
    pub fn read(secret: &SecretData) -> Result<Self, Error> {
        let mut credentials = profiles(secret, CREDENTIALS)?;
        let mut config = profiles(secret, CONFIG)?;
        if credentials.is_empty() && !config.values().any(|settings| settings.contains_key("aws_access_key_id")) {
            return Err(Error::MissingKey { key: CREDENTIALS });
        }
        let (file, name) = match credentials.is_empty() {
            false => (CREDENTIALS, choose(CREDENTIALS, &credentials)?),
            true => (CONFIG, choose(CONFIG, &config)?),
        };
        let mut settings = match config.remove(&name) {
            Some(settings) => settings,
            None if config.is_empty() => Settings::new(),
            None => config.remove(&choose(CONFIG, &config)?).unwrap_or_default(),
        };
        let keys = credentials.remove(&name).unwrap_or_default();
        if keys.contains_key("aws_access_key_id") {
            // A token is valid only with the key that it was issued for.
            settings.retain(|setting, _| !setting.starts_with("aws_"));
        }
        settings.extend(keys);
        Self::from_settings(file, &name, &settings)
    }

    fn from_settings(file: &'static str, name: &str, settings: &Settings) -> Result<Self, Error> {
        let refuse = |problem: String| Error::BadKey { key: file, problem: format!("{problem} in profile {name:?}") };
        if settings.contains_key("role_arn") {
            return Err(refuse("can only give static keys, but role_arn is set".to_owned()));
        }
        // These go into HTTP headers, where object_store panics on anything else.
        let optional = |setting: &str| match settings.get(setting) {
            Some(value) if !value.chars().all(|c| c == ' ' || c.is_ascii_graphic()) => {
                Err(refuse(format!("has a character outside printable ASCII in {setting}")))
            }
            value => Ok(value.cloned()),
        };
        let required = |setting: &str| optional(setting)?.ok_or_else(|| refuse(format!("has no {setting}")));
        let region = settings.get("region").map_or("us-east-1", String::as_str);
        if !is_plain(region) {
            let problem = "has a region that is not made of letters, digits, '-' and '_'".to_owned();
            return Err(Error::BadKey { key: CONFIG, problem });
        }
        Ok(Self {
            key_id: required("aws_access_key_id")?,
            secret_key: required("aws_secret_access_key")?,
            token: optional("aws_session_token")?.or(optional("aws_security_token")?),
            region: region.to_owned(),
        })
    }
}

/// The settings of a Secret that has no keys.
pub(super) fn config(secret: &SecretData) -> Result<Settings, Error> {
    let mut config = profiles(secret, CONFIG)?;
    Ok(if config.is_empty() { None } else { config.remove(&choose(CONFIG, &config)?) }.unwrap_or_default())
}

pub(super) fn is_plain(region: &str) -> bool {
    region.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'))
}

/// `default`, or else the only profile there is.
fn choose(file: &'static str, profiles: &BTreeMap<String, Settings>) -> Result<String, Error> {
    let names: BTreeSet<&str> = profiles.keys().map(String::as_str).collect();
    match names.first() {
        _ if names.contains(DEFAULT) => Ok(DEFAULT.to_owned()),
        Some(only) if names.len() == 1 => Ok((*only).to_owned()),
        _ => Err(Error::BadKey {
            key: file,
            problem: format!("has the profiles {names:?}; name the one to use [default]"),
        }),
    }
}

fn profiles(secret: &SecretData, file: &'static str) -> Result<BTreeMap<String, Settings>, Error> {
    let mut profiles = BTreeMap::<String, Settings>::new();
    let Some(text) = secret::file(secret, file)? else { return Ok(profiles) };
    let lines: Vec<&str> = text.split('\n').flat_map(|line| line.trim().split('\r')).map(without_comment).collect();
    // The parser would join such a line to the next one. Neither its text nor the parser's message may be quoted.
    let not_ini = |line| Error::BadKey { key: file, problem: format!("is not an AWS INI file: see its line {line}") };
    let well_formed = |line: &&str| line.is_empty() || line.contains(['=', ':']) || line.ends_with(']');
    if let Some(index) = lines.iter().position(|line| !well_formed(line)) {
        return Err(not_ini(index + 1));
    }
    let options = ParseOption { enabled_escape: false, ..ParseOption::default() };
    let ini = Ini::load_from_str_opt(&lines.join("\n"), options).map_err(|error| not_ini(error.line))?;
    for (section, properties) in &ini {
        let name = match section.unwrap_or(DEFAULT).split_whitespace().collect::<Vec<_>>()[..] {
            [name] | ["profile", name] if name.eq_ignore_ascii_case(DEFAULT) => DEFAULT.to_owned(),
            ["sso-session" | "services", _] => continue,
            ["profile", ref name @ ..] | ref name => name.join(" "),
        };
        for (setting, value) in properties.iter().filter(|(_, value)| !value.is_empty()) {
            profiles.entry(name.clone()).or_default().insert(setting.to_ascii_lowercase(), value.to_owned());
        }
    }
    Ok(profiles)
}

/// A comment starts a line or follows white space, so that `#` and `;` may occur inside a password.
fn without_comment(line: &str) -> &str {
    let starts_comment = |&(at, _): &(usize, &str)| at == 0 || line[..at].ends_with(char::is_whitespace);
    line.match_indices(['#', ';']).find(starts_comment).map_or(line, |(at, _)| &line[..at]).trim()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "[default]\naws_access_key_id = AKID\naws_secret_access_key = s3/cr+t#\\=\n";
    const REGION: &str = "[default]\nregion = eu-west-1\n";

    fn read(credentials: impl Into<Vec<u8>>, config: &str) -> Result<Profile, Error> {
        Profile::read(&SecretData::from([(CREDENTIALS.into(), credentials.into()), (CONFIG.into(), config.into())]))
    }

    fn clean() -> Profile {
        Profile { key_id: "AKID".into(), secret_key: "s3/cr+t#\\=".into(), token: None, region: "eu-west-1".into() }
    }

    #[test]
    fn files_as_people_save_them_read_like_the_clean_form() {
        let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        assert_eq!(read(utf16, REGION).unwrap(), clean());
        for credentials in [
            CLEAN.to_owned(),
            CLEAN.trim_end().to_owned(),
            CLEAN.replace('\n', "\r\n"),
            CLEAN.replace('\n', "\r"),
            format!("\u{feff}{CLEAN}"),
            format!("# ours\n  ; theirs\n\n{}", CLEAN.replace('\n', "  # note\n    ")),
            CLEAN.replace("[default]", "[profile default]"),
            CLEAN.replace("[default]", "[ Default ]"),
            CLEAN.replace("[default]", "[backups]"),
            CLEAN.replace("[default]\n", ""),
            CLEAN.replace("aws_access_key_id = AKID", "AWS_ACCESS_KEY_ID=\"AKID\""),
            format!("[other]\naws_access_key_id = WRONG\n{CLEAN}aws_session_token =\n"),
        ] {
            assert_eq!(read(credentials.clone(), REGION).unwrap(), clean(), "{credentials:?}");
        }
    }

    #[test]
    fn settings_may_be_in_either_file() {
        let both = format!("{CLEAN}region = eu-west-1\n");
        assert_eq!(read(both.clone(), "").unwrap(), clean());
        assert_eq!(read("", &both).unwrap(), clean());
        assert_eq!(read(CLEAN, "[profile default]\r\nregion=eu-west-1\r\ns3 =\r\n  a = b\r\n").unwrap(), clean());
        assert_eq!(read(CLEAN, "").unwrap().region, "us-east-1");
    }

    #[test]
    fn a_session_token_is_used_only_with_its_own_key() {
        assert_eq!(read(format!("{CLEAN}aws_session_token = tok==\n"), REGION).unwrap().token.unwrap(), "tok==");
        assert_eq!(read(CLEAN, &format!("{REGION}aws_session_token = other\n")).unwrap(), clean());
    }

    #[test]
    fn unusable_files_are_refused_by_name_without_being_quoted() {
        for (credentials, config, cause) in [
            ("", REGION, "\"credentials\" is missing"),
            ("[default]\naws_access_key_id = hunter2", "", "no aws_secret_access_key"),
            ("[default]\naws_secret_access_key = hunter2", "", "no aws_access_key_id"),
            ("[a]\nx = hunter2\n[b]\nx = y", "", "profiles {\"a\", \"b\"}"),
            ("[default]\nhunter2\nx = y", "", "line 2"),
            (&format!("{CLEAN}aws_session_token = hunter2\u{7}x"), "", "aws_session_token"),
            (CLEAN, "[default]\nregion = hunter2.example/", "region"),
            (CLEAN, "[default]\nrole_arn = hunter2", "role_arn"),
        ] {
            let message = read(credentials, config).unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
