//! Finds a store's keys where its cloud's own tools keep them, and gives them the shape of a Secret.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use quorate_archive::SecretData;

use crate::exit::{Failure, Outcome};

pub struct Environment(BTreeMap<String, String>);

impl Environment {
    pub fn of_process() -> Self {
        let text =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self(text.collect())
    }

    pub fn first(&self, names: &[&str]) -> Option<String> {
        names
            .iter()
            .filter_map(|name| self.0.get(*name))
            .map(|value| value.trim().to_owned())
            .find(|value| !value.is_empty())
    }

    pub fn in_home(&self, path: &str) -> Option<PathBuf> {
        self.first(&["HOME", "USERPROFILE"]).map(|home| Path::new(&home).join(path))
    }

    /// The file that the variable names, which must exist, or else the one in the home folder, if it does.
    fn file(&self, variable: &str, in_home: &str) -> Outcome<Option<Vec<u8>>> {
        let usual = self.in_home(in_home);
        let path = self.first(&[variable]).map(PathBuf::from).or(usual.filter(|path| path.exists()));
        path.as_deref().map(read).transpose()
    }

    /// The first variable of each list is the one to ask for.
    fn require(&self, keys: &[(&str, &[&str])]) -> Outcome<SecretData> {
        let entry = |(key, names): &(&str, &[&str])| {
            let value = self.first(names).ok_or_else(|| Failure::new(format!("no credentials: set {}", names[0])))?;
            Ok(((*key).to_owned(), value.into_bytes()))
        };
        keys.iter().map(entry).collect()
    }
}

pub fn read(path: &Path) -> Outcome<Vec<u8>> {
    std::fs::read(path).map_err(|error| Failure::new(format!("cannot read {}: {error}", path.display())))
}

pub fn aws(environment: &Environment) -> Outcome<SecretData> {
    let line = |setting, names: &[&str]| {
        environment.first(names).map(|value| format!("{setting} = {value}\n")).unwrap_or_default()
    };
    let profile = environment.first(&["AWS_PROFILE"]).unwrap_or_else(|| "default".to_owned());
    let from_file = |variable, in_home| {
        Ok::<_, Failure>(section(&environment.file(variable, in_home)?.unwrap_or_default(), &profile))
    };
    let config = from_file("AWS_CONFIG_FILE", ".aws/config")?;
    let settings = if environment.first(&["AWS_ACCESS_KEY_ID"]).is_some() {
        // The profile may be for a role or for single sign-on, from which these keys were exported.
        let region =
            config.lines().filter(|line| line.to_lowercase().starts_with("region")).map(|line| format!("{line}\n"));
        let keys = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
        region.chain(keys.map(|key| line(key, &[&key.to_uppercase()]))).collect()
    } else {
        config + &from_file("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")?
    };
    if !settings.to_lowercase().contains("aws_access_key_id") {
        return Err(Failure::new(format!(
            "no credentials: the AWS profile {profile:?} has no keys. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, \
             as `aws configure export-credentials --format env` prints them"
        )));
    }
    let file = format!("[default]\n{settings}{}", line("region", &["AWS_REGION", "AWS_DEFAULT_REGION"]));
    Ok(SecretData::from([("credentials".into(), file.into_bytes())]))
}

/// The lines of one profile of an AWS shared file.
fn section(file: &[u8], profile: &str) -> String {
    let is_wanted = |name: &str| name == profile || (profile == "default" && name.eq_ignore_ascii_case(profile));
    let (text, mut is_inside) = (encoding_rs::UTF_8.decode(file).0, is_wanted("default"));
    let mut lines = String::new();
    for line in text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty()) {
        match line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((name, _)) => is_inside = is_wanted(name.trim().trim_start_matches("profile ").trim()),
            None if is_inside => lines.extend([line, "\n"]),
            None => {}
        }
    }
    lines
}

pub fn azure(environment: &Environment) -> Outcome<SecretData> {
    environment.require(&[
        ("storage-account", &["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"]),
        ("storage-key", &["AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY"]),
    ])
}

pub fn google(environment: &Environment) -> Outcome<SecretData> {
    if let Some(token) = environment.first(&["GOOGLE_OAUTH_ACCESS_TOKEN"]) {
        return Ok(SecretData::from([("access-token".into(), token.into_bytes())]));
    }
    let file =
        environment.file("GOOGLE_APPLICATION_CREDENTIALS", ".config/gcloud/application_default_credentials.json")?;
    let advice = "no credentials: set GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_OAUTH_ACCESS_TOKEN";
    Ok(SecretData::from([("credentials.json".into(), file.ok_or_else(|| Failure::new(advice))?)]))
}

pub fn alibaba(environment: &Environment) -> Outcome<SecretData> {
    let mut secret = environment
        .require(&[("accessKeyID", &["OSS_ACCESS_KEY_ID"]), ("accessKeySecret", &["OSS_ACCESS_KEY_SECRET"])])?;
    secret.extend(environment.first(&["OSS_REGION"]).map(|region| ("region".into(), region.into_bytes())));
    Ok(secret)
}

#[cfg(test)]
mod tests {
    use quorate_fuzz::{Allowance, fuzz};

    use super::*;

    #[test]
    fn an_aws_file_is_read_as_people_save_it() {
        let clean = "[default]\nregion = x\n[other]\nregion = y\n";
        let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [clean.replace('\n', "\r"), clean.replace("default", "Default"), clean.replace("[default]", "")];
        for file in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(section(&file, "default"), "region = x\n", "{file:?}");
        }
    }

    #[test]
    fn a_fuzzed_aws_file_gives_only_settings() {
        let file = "\u{feff}[other]\nregion = x\n[ profile ours ] # note\r\n  region = eu-west-1\n[next]\nregion = y\n";
        fuzz(&[file], Allowance::USUAL, |file| section(file, "ours") == "region = eu-west-1\n");
    }
}
