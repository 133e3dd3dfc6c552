//! What each of a donor's containers runs.

use serde_json::json;

use super::{Blueprint, CLIENT_PORT, Launch, tls};
use crate::{
    freeze,
    inside::{Job, Log, Object, mount},
    replay,
};

/// The peer port is open only inside the pod.
const MEMBER: [&str; 3] = [
    "--name=donor",
    "--initial-cluster=donor=http://127.0.0.1:2380",
    "--initial-advertise-peer-urls=http://127.0.0.1:2380",
];

impl Blueprint<'_> {
    pub(super) fn fetch_command(&self, launch: &Launch) -> Vec<String> {
        ours(&match launch.store {
            Some(store) => Job::Fetch {
                object: Object { store: store.clone(), ambient: launch.settings.ambient_credentials },
                capacity: self.capacity(),
                version: self.version().to_string(),
                sha256: launch.sha256.map(str::to_owned),
            },
            None => Job::Copy,
        })
    }

    pub(super) fn attend_command(&self, launch: &Launch) -> Vec<String> {
        let log = launch.store.zip(self.source.and_then(|it| it.replay.as_ref())).map(|(store, replay)| Log {
            schedule: Object { store: store.clone().at(&replay.path), ambient: launch.settings.ambient_credentials },
            replay: replay.log.clone(),
            capacity: self.capacity(),
        });
        ours(&Job::Attend { host: launch.donor.host(), log })
    }

    pub(super) fn restore_command(&self) -> Vec<String> {
        let has_etcdutl = self.version().has_etcdutl();
        let tool = if has_etcdutl { "/usr/local/bin/etcdutl" } else { "/usr/local/bin/etcdctl" };
        let (snapshot, data_dir) = (mount::snapshot(), format!("--data-dir={}", mount::data_dir()));
        // The step before has just checked the same checksum.
        let command = [tool, "snapshot", "restore", &snapshot, &data_dir, "--skip-hash-check"];
        command.into_iter().chain(MEMBER).map(str::to_owned).collect()
    }

    pub(super) fn etcd_command(&self, launch: &Launch) -> Vec<String> {
        let files = mount::path(mount::TLS);
        let mut command = vec![
            "/usr/local/bin/etcd".to_owned(),
            format!("--data-dir={}", mount::data_dir()),
            format!("--listen-client-urls=https://0.0.0.0:{CLIENT_PORT}"),
            format!("--advertise-client-urls={}", launch.donor.endpoint()),
            format!("--cert-file={files}/{}", tls::SERVER_CERTIFICATE),
            format!("--key-file={files}/{}", tls::SERVER_KEY),
            format!("--trusted-ca-file={files}/{}", tls::CA),
        ];
        // No quota here: the operator holds the data against the target's, and says so if it does not fit.
        let fixed = ["--client-cert-auth", "--quota-backend-bytes=-1", "--listen-peer-urls=http://127.0.0.1:2380"];
        // etcd obeys this at every start, and a donor's containers start only once.
        let alone = launch.claim.map(|_| "--force-new-cluster");
        let for_replay = if self.replays() { replay::ETCD_FLAGS } else { &[] };
        let flags =
            fixed.into_iter().chain([freeze::ETCD_FLAG]).chain(MEMBER).chain(for_replay.iter().copied()).chain(alone);
        command.extend(flags.map(str::to_owned));
        command
    }
}

fn ours(job: &Job) -> Vec<String> {
    vec!["/usr/local/bin/restore-operator".to_owned(), "donor".to_owned(), json!(job).to_string()]
}
