//! Finds etcd's settings in a pod's template: in its variables, its command line, a script or a configuration file.

use std::{collections::BTreeMap, path::Path};

use k8s_openapi::api::core::v1::{ConfigMap, Container, KeyToPath, PodSpec};
use kube::ResourceExt;
use serde_json::Value;

/// Bitnami's start-up script passes this file to etcd if it exists.
const BITNAMI_CONFIG: &str = "/opt/bitnami/etcd/conf/etcd.yaml";

#[derive(Clone, Debug, PartialEq)]
pub struct SecretKey {
    pub secret: String,
    pub key: String,
}

pub struct Settings<'a> {
    pod: &'a PodSpec,
    container: &'a Container,
    config_maps: &'a [ConfigMap],
    /// Those whose value is in no Secret.
    pub variables: BTreeMap<String, String>,
    flags: BTreeMap<String, String>,
}

impl<'a> Settings<'a> {
    pub fn of(pod: &'a PodSpec, container: &'a Container, config_maps: &'a [ConfigMap]) -> Self {
        let mut this = Self { pod, container, config_maps, variables: BTreeMap::new(), flags: BTreeMap::new() };
        this.read_variables();
        let flag =
            |name: &str| Some(name.strip_prefix("ETCD_")?.trim_start_matches("CFG_").to_lowercase().replace('_', "-"));
        this.flags = this.variables.iter().filter_map(|(name, value)| Some((flag(name)?, value.clone()))).collect();
        this.read_command();
        this.read_config_file();
        this
    }

    /// The value of one of etcd's flags. It keeps any variable that is known only at run time.
    pub fn get(&self, flag: &str) -> Option<&str> {
        self.flags.get(flag).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn is_on(&self, flag: &str) -> bool {
        matches!(self.get(flag), Some("true" | "yes" | "1"))
    }

    /// The key of a Secret that is mounted at this path.
    pub fn secret_at(&self, path: &str) -> Option<SecretKey> {
        let (volume, file) = self.mounted(path)?;
        let projected = volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten());
        let projected =
            projected.filter_map(|source| source.secret.as_ref()).map(|secret| (Some(&secret.name), &secret.items));
        let mut secrets =
            volume.secret.iter().map(|secret| (secret.secret_name.as_ref(), &secret.items)).chain(projected);
        secrets.find_map(|(name, items)| Some(SecretKey { secret: name?.clone(), key: key_of(items, &file)? }))
    }

    fn text_at(&self, path: &str) -> Option<&'a str> {
        let (volume, file) = self.mounted(path)?;
        let source = volume.config_map.as_ref()?;
        self.data(&source.name)?.get(&key_of(&source.items, &file)?).map(String::as_str)
    }

    /// The volume that holds a file, and the file's path in it.
    fn mounted(&self, path: &str) -> Option<(&'a k8s_openapi::api::core::v1::Volume, String)> {
        let mounts = self.container.volume_mounts.iter().flatten();
        let holders = mounts.filter_map(|mount| Some((mount, Path::new(path).strip_prefix(&mount.mount_path).ok()?)));
        let (mount, rest) = holders.max_by_key(|(mount, _)| mount.mount_path.len())?;
        let file = format!("{}/{}", mount.sub_path.as_deref().unwrap_or_default(), rest.display());
        let volume = self.pod.volumes.iter().flatten().find(|volume| volume.name == mount.name)?;
        Some((volume, file.trim_matches('/').to_owned()))
    }

    fn data(&self, config_map: &str) -> Option<&'a BTreeMap<String, String>> {
        self.config_maps.iter().find(|each| each.name_any() == config_map)?.data.as_ref()
    }

    fn read_variables(&mut self) {
        for source in self.container.env_from.iter().flatten() {
            let data = source.config_map_ref.as_ref().and_then(|named| self.data(&named.name));
            let prefix = source.prefix.as_deref().unwrap_or_default();
            self.variables
                .extend(data.into_iter().flatten().map(|(key, value)| (format!("{prefix}{key}"), value.clone())));
        }
        for variable in self.container.env.iter().flatten() {
            let named = variable.value_from.as_ref().and_then(|from| from.config_map_key_ref.as_ref());
            let value = variable.value.as_ref().or_else(|| self.data(&named?.name)?.get(&named?.key));
            if let Some(value) = value.map(|value| self.expand(value)) {
                self.variables.insert(variable.name.clone(), value);
            }
        }
    }

    fn expand(&self, text: &str) -> String {
        let put = |text: String, (name, value): (&String, &String)| {
            text.replace(&format!("$({name})"), value).replace(&format!("${{{name}}}"), value)
        };
        self.variables.iter().fold(text.to_owned(), put)
    }

    fn read_command(&mut self) {
        let split = |word: &String| {
            let word = self.expand(word);
            // The word is a script, names one, or is only itself.
            let script = self.text_at(&word).map(|file| self.expand(file));
            let script =
                script.or_else(|| word.contains(char::is_whitespace).then(|| word.clone())).unwrap_or_default();
            // Line by line, so that a quote that is no shell's spoils only its own.
            let inner: Vec<_> = script.replace("\\\n", " ").lines().filter_map(shlex::split).flatten().collect();
            std::iter::once(word).chain(inner)
        };
        let words: Vec<_> =
            [&self.container.command, &self.container.args].into_iter().flatten().flatten().flat_map(split).collect();
        for (index, word) in words.iter().enumerate() {
            let Some(flag) = word.strip_prefix("--") else { continue };
            let next = words.get(index + 1).filter(|next| !next.starts_with('-')).map_or("true", String::as_str);
            let (flag, value) = flag.split_once('=').unwrap_or((flag, next));
            self.flags.insert(flag.to_owned(), value.to_owned());
        }
    }

    fn read_config_file(&mut self) {
        let file = self.text_at(self.get("config-file").unwrap_or(BITNAMI_CONFIG));
        let Some(Value::Object(fields)) = file.and_then(|file| serde_saphyr::from_str(file).ok()) else { return };
        let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            let prefix = if name == "peer-transport-security" { "peer-" } else { "" };
            match value.as_object() {
                Some(tls) => {
                    let given = tls.iter().filter(|(_, value)| !value.is_null());
                    self.flags.extend(given.map(|(name, value)| (format!("{prefix}{name}"), plain(value))));
                }
                None => drop(self.flags.insert(name.clone(), plain(value))),
            }
        }
    }
}

fn key_of(items: &Option<Vec<KeyToPath>>, file: &str) -> Option<String> {
    match items {
        Some(items) => items.iter().find(|item| item.path == file).map(|item| item.key.clone()),
        None => Some(file.to_owned()),
    }
}
