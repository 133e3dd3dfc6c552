//! The flag syntax of Go, in which the Deployments of coreos/etcd-operator are written.

use std::{
    ffi::OsString,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
};

/// Parses the process's arguments, taking `-flag` for `--flag` and the last of a flag that is repeated.
pub fn parse_flags<Cli: clap::Parser>() -> Cli {
    parse_from(std::env::args_os()).unwrap_or_else(|error| error.exit())
}

pub(super) fn parse_from<Cli: clap::Parser>(words: impl IntoIterator<Item = OsString>) -> Result<Cli, clap::Error> {
    let command = Cli::command().args_override_self(true);
    Cli::from_arg_matches(&command.try_get_matches_from(words.into_iter().filter_map(translate))?)
}

fn translate(word: OsString) -> Option<OsString> {
    let Some(text) = word.to_str() else { return Some(word) };
    // Require two letters, so that `-h` and `-1` stay as they are.
    let is_long = matches!(text.as_bytes(), [b'-', b'a'..=b'z', b'a'..=b'z', ..]);
    let text = if is_long { format!("-{text}") } else { text.to_owned() };
    match text.strip_prefix("--version=").map(boolean) {
        Some(Ok(is_asked)) => is_asked.then(|| "--version".into()),
        _ => Some(text.into()),
    }
}

pub(super) fn boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err("it must be true or false"),
    }
}

/// Addresses to listen on, of which the first that works is taken.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Listen(pub Vec<SocketAddr>);

impl Listen {
    /// `[::]` takes both families; the second address is for hosts without IPv6.
    pub fn everywhere(port: u16) -> Self {
        Self(vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()])
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        // To Go, 0.0.0.0 means both families too.
        if let Some(("" | "0.0.0.0", port)) = text.rsplit_once(':') {
            return port.parse().map(Self::everywhere).map_err(|_| format!("{port:?} is no port"));
        }
        let found = text.to_socket_addrs().map_err(|error| format!("it must be HOST:PORT or :PORT: {error}"))?;
        Ok(Self(found.collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_lack_its_host() {
        assert_eq!(Listen::parse(":9090"), Ok(Listen::everywhere(9090)));
        assert_eq!(Listen::parse("0.0.0.0:9090"), Ok(Listen::everywhere(9090)));
        assert_eq!(Listen::parse("[::1]:1"), Ok(Listen(vec![(Ipv6Addr::LOCALHOST, 1).into()])));
        for wrong in ["", "8080", ":", ":70000", "127.0.0.1"] {
            assert!(Listen::parse(wrong).is_err(), "{wrong}");
        }
    }
}
