//! What each of a donor's containers runs.

use serde_json::json;

use super::{
    protocol::{CLIENT_PORT, Job, Log, Object, mount},
    spec::{DonorSpec, PodInputs},
    tls,
};
use crate::{freeze, replay};

/// The peer port is open only inside the pod.
const MEMBER: [&str; 3] = [
    "--name=donor",
    "--initial-cluster=donor=http://127.0.0.1:2380",
    "--initial-advertise-peer-urls=http://127.0.0.1:2380",
];

impl DonorSpec<'_> {
    pub(super) fn fetch_command(&self, inputs: &PodInputs) -> Vec<String> {
        job_command(&match inputs.store {
            Some(store) => Job::Fetch {
                object: Object { store: store.clone(), ambient: inputs.settings.ambient_credentials },
                capacity: self.capacity(),
                version: self.version(),
                sha256: inputs.sha256.map(str::to_owned),
            },
            None => Job::Copy,
        })
    }

    pub(super) fn attend_command(&self, inputs: &PodInputs) -> Vec<String> {
        let log = inputs.store.zip(self.source.and_then(|source| source.replay.as_ref())).map(|(store, replay)| Log {
            schedule: Object { store: store.clone().at(&replay.path), ambient: inputs.settings.ambient_credentials },
            replay: replay.log.clone(),
            capacity: self.capacity(),
        });
        job_command(&Job::Attend { host: inputs.donor.host(), log })
    }

    pub(super) fn restore_command(&self) -> Vec<String> {
        let has_etcdutl = self.version().has_etcdutl();
        let tool = if has_etcdutl { "/usr/local/bin/etcdutl" } else { "/usr/local/bin/etcdctl" };
        let (snapshot, data_dir) = (mount::snapshot(), format!("--data-dir={}", mount::data_dir()));
        // The step before has just checked the same checksum.
        let command = [tool, "snapshot", "restore", &snapshot, &data_dir, "--skip-hash-check"];
        command.into_iter().chain(MEMBER).map(str::to_owned).collect()
    }

    pub(super) fn etcd_command(&self, inputs: &PodInputs) -> Vec<String> {
        let files = mount::path(mount::TLS);
        let mut command = vec![
            "/usr/local/bin/etcd".to_owned(),
            format!("--data-dir={}", mount::data_dir()),
            format!("--listen-client-urls=https://0.0.0.0:{CLIENT_PORT}"),
            format!("--advertise-client-urls={}", inputs.donor.endpoint()),
            format!("--cert-file={files}/{}", tls::SERVER_CERTIFICATE),
            format!("--key-file={files}/{}", tls::SERVER_KEY),
            format!("--trusted-ca-file={files}/{}", tls::CA),
        ];
        // No quota here. The operator compares the size with the cluster's quota, and reports data that does not fit.
        let fixed = ["--client-cert-auth", "--quota-backend-bytes=-1", "--listen-peer-urls=http://127.0.0.1:2380"];
        // etcd applies this flag at every start. That is safe, because a donor's containers never restart.
        let alone = inputs.claim.map(|_| "--force-new-cluster");
        let for_replay = if self.replays() { replay::ETCD_FLAGS } else { &[] };
        let flags =
            fixed.into_iter().chain([freeze::ETCD_FLAG]).chain(MEMBER).chain(for_replay.iter().copied()).chain(alone);
        command.extend(flags.map(str::to_owned));
        command
    }
}

fn job_command(job: &Job) -> Vec<String> {
    vec!["/usr/local/bin/restore-operator".to_owned(), "donor".to_owned(), json!(job).to_string()]
}
