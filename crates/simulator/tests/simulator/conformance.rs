//! Plays one script on the model and on real etcd processes, and requires the same outcome of every step.
//!
//! The real outcomes pass through the operator's own reading of errors and exits, so that is checked too.

use std::{
    collections::BTreeMap, env, fs, mem::discriminant, net::Ipv4Addr, path::PathBuf, process::Stdio, time::Duration,
};

use cluster_operator::{
    act,
    names::NO_BLANK_START,
    objects::EtcdCall,
    observe::{Crash, Owner, PodState},
};
use quorate_core::{api::MemberId, etcd};
use serde_json::json;
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};

use super::raft::Raft;

const PATIENCE: Duration = Duration::from_secs(120);
/// etcd counts a peer as connected only after 5 s, and offers no way to ask whether it does.
const HEALTH_INTERVAL: Duration = Duration::from_secs(6);
/// How much of its log the kubelet keeps of a container that failed.
const LAST_WORDS: usize = 2048;

struct Twins {
    program: PathBuf,
    directory: tempfile::TempDir,
    address: Ipv4Addr,
    processes: BTreeMap<char, Child>,
    model: Raft,
}

impl Twins {
    fn url(&self, name: char, base: u32) -> String {
        format!("http://{}:{}", self.address, base + u32::from(name))
    }

    fn peer_url(&self, name: char) -> String {
        self.url(name, 23000)
    }

    fn list(&self, names: &str) -> String {
        names.chars().map(|name| format!("{name}={}", self.peer_url(name))).collect::<Vec<_>>().join(",")
    }

    fn model_id(&self, name: char) -> MemberId {
        let member = self.model.members.iter().find(|member| member.peer_url == self.peer_url(name));
        member.map_or(MemberId(999), |member| member.id)
    }

    async fn client(&self, name: char) -> etcd_client::Client {
        etcd::connect(&self.url(name, 22000), None).await.unwrap()
    }

    async fn real_id(&self, name: char) -> MemberId {
        let list = self.client('a').await.member_list().await.unwrap();
        MemberId(
            list.members()
                .iter()
                .find(|listed| listed.peer_urls()[0] == self.peer_url(name))
                .map_or(999, |listed| listed.id()),
        )
    }

    fn file(&self, name: char, rest: &str) -> PathBuf {
        self.directory.path().join(format!("{name}{rest}"))
    }

    fn spawn(&mut self, name: char, list: &str, state: &str) {
        let (client, peer) = (self.url(name, 22000), self.peer_url(name));
        let child = Command::new(&self.program)
            .args(["--name", &name.to_string(), "--initial-cluster", list, "--initial-cluster-state", state])
            .args(["--listen-client-urls", &client, "--advertise-client-urls", &client])
            .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
            // No election but those that the script asks for, however busy the machine.
            .args(["--pre-vote", "--election-timeout=5000", "--data-dir"])
            .arg(self.file(name, ""))
            .stdout(Stdio::null())
            .stderr(fs::File::create(self.file(name, ".log")).unwrap())
            .kill_on_drop(true)
            .spawn();
        self.processes.insert(name, child.unwrap());
    }

    async fn await_up(&mut self, names: &str) {
        for name in names.chars() {
            let answers = async {
                while self.client(name).await.status().await.is_err() {
                    sleep(Duration::from_millis(50)).await;
                }
            };
            timeout(PATIENCE, answers).await.unwrap();
            let id = self.model_id(name);
            self.model.up.insert(id);
            self.model.members.iter_mut().for_each(|member| member.started |= member.id == id);
        }
        sleep(HEALTH_INTERVAL).await;
    }

    async fn kill(&mut self, name: char) {
        self.processes.remove(&name).unwrap().kill().await.unwrap();
        self.model.up.remove(&self.model_id(name));
        sleep(HEALTH_INTERVAL).await;
    }

    async fn exit_of(&mut self, name: char, list: &str, state: &str) -> Crash {
        self.spawn(name, list, state);
        let status = timeout(PATIENCE, self.processes.remove(&name).unwrap().wait()).await.unwrap().unwrap();
        let log = fs::read_to_string(self.file(name, ".log")).unwrap();
        let exit = json!({"exitCode": status.code(), "message": log[log.len().saturating_sub(LAST_WORDS)..]});
        let etcd = json!({"name": "etcd", "restartCount": 1, "state": {"terminated": exit}});
        let pod = serde_json::from_value(json!({"status": {"containerStatuses": [etcd]}})).unwrap();
        let PodState::Crashing { cause, message } = cluster_operator::observe::pod::view(&pod, Owner::Nobody).state
        else {
            panic!("{log}")
        };
        println!("{}: {name} exits as {cause:?}: {message}", self.program.display());
        cause
    }

    async fn fails_blank(&mut self, name: char, list: &str, state: &str) {
        let _ = fs::remove_dir_all(self.file(name, ""));
        let expected = self.model.start_blank(&name.to_string(), list, state == "new");
        assert_eq!(Err(self.exit_of(name, list, state).await), expected, "{name} as {state} with {list}");
        let _ = fs::remove_dir_all(self.file(name, ""));
    }

    /// Returns whether both accepted the call.
    async fn call(&mut self, via: char, about: char, call: fn(MemberId) -> EtcdCall) -> bool {
        self.compare(via, call(self.real_id(about).await), call(self.model_id(about))).await
    }

    async fn add(&mut self, name: char) -> bool {
        let call = EtcdCall::AddLearner { peer_url: self.peer_url(name) };
        self.compare('a', call.clone(), call).await
    }

    async fn compare(&mut self, via: char, real: EtcdCall, modelled: EtcdCall) -> bool {
        // Boxed, because a debug build keeps a copy of this large future on the stack for each step of the script.
        let outcome = Box::pin(act::etcd::make(self.client(via).await, &real, &[])).await;
        let expected = self.model.call(self.model_id(via), &modelled);
        let agree = outcome.as_ref().map_err(discriminant) == expected.as_ref().map_err(discriminant);
        assert!(agree, "{}: {modelled:?} gave {outcome:?}, and the model {expected:?}", self.program.display());
        outcome.is_ok()
    }

    async fn downgrade_from(&mut self, minor: u64) {
        for (call, is_accepted) in [
            (EtcdCall::CancelDowngrade, true),
            (EtcdCall::EnableDowngrade { minor: minor - 2 }, false),
            (EtcdCall::EnableDowngrade { minor: minor - 1 }, true),
        ] {
            assert_eq!(self.compare('a', call.clone(), call.clone()).await, is_accepted, "{call:?}");
        }
        sleep(HEALTH_INTERVAL).await;
        assert!(self.add('f').await);
        self.fails_blank('f', &self.list("abf"), "existing").await;
        assert!(self.compare('a', EtcdCall::CancelDowngrade, EtcdCall::CancelDowngrade).await);
        assert!(self.model.start_blank("f", &self.list("abf"), false).is_ok());
        self.spawn('f', &self.list("abf"), "existing");
        self.await_up("f").await;
    }

    async fn lead_from_a(&mut self) {
        let leader = self.client('a').await.status().await.unwrap().leader();
        for name in "abc".chars() {
            if self.real_id(name).await.0 == leader {
                self.model.leader = Some(self.model_id(name));
                assert!(self.call(name, 'a', EtcdCall::MoveLeader).await);
            }
        }
    }
}

async fn play(program: PathBuf) {
    let version = String::from_utf8(Command::new(&program).arg("--version").output().await.unwrap().stdout).unwrap();
    let version = semver::Version::parse(version.split_whitespace().nth(2).unwrap()).unwrap();
    let lenient = version >= semver::Version::new(3, 6, 11) || (version.minor == 5 && version.patch >= 30);
    let address = Ipv4Addr::new(127, rand::random(), rand::random(), rand::random_range(2..255));
    let directory = tempfile::tempdir().unwrap();
    let mut both = Twins { program, directory, address, processes: BTreeMap::new(), model: Raft::default() };
    both.model = Raft::found("abc".chars().map(|name| both.peer_url(name)), version.minor, lenient);
    let (abc, abcd) = (both.list("abc"), both.list("abcd"));
    "abc".chars().for_each(|name| both.spawn(name, &abc, "new"));
    both.await_up("abc").await;
    both.lead_from_a().await;

    assert!(!both.call('b', 'c', EtcdCall::MoveLeader).await, "only the leader hands over");
    assert!(both.add('d').await);
    assert!(!both.add('d').await && !both.add('e').await, "one learner at a time");
    assert!(!both.call('a', 'd', EtcdCall::Promote).await, "it has not started");
    assert!(!both.call('a', 'b', EtcdCall::Promote).await, "it is a voter");
    assert!(!both.call('a', 'z', EtcdCall::Remove).await, "it does not exist");
    both.fails_blank('d', &both.list("abd"), "existing").await;
    both.fails_blank('d', NO_BLANK_START, "existing").await;
    assert!(both.model.start_blank("d", &abcd, false).is_ok());
    both.spawn('d', &abcd, "existing");
    both.await_up("d").await;
    assert!(both.call('a', 'd', EtcdCall::Promote).await);

    both.kill('d').await;
    assert_eq!(both.add('e').await, lenient, "three of four voters are up");
    assert_eq!(both.call('a', 'e', EtcdCall::Remove).await, lenient);
    assert!(both.call('a', 'd', EtcdCall::Remove).await);
    assert_eq!(both.exit_of('d', NO_BLANK_START, "existing").await, Crash::Other, "it has been removed");

    both.kill('c').await;
    assert!(!both.add('e').await, "two of three voters are up");
    assert!(!both.call('a', 'b', EtcdCall::Remove).await, "that would cost quorum");
    fs::write(both.file('c', "/member/snap/db"), [0xa5; 32768]).unwrap();
    assert_eq!(both.exit_of('c', NO_BLANK_START, "existing").await, Crash::DataCorrupt);
    for (list, state) in [(NO_BLANK_START, "existing"), (&abc, "new"), (&abc, "existing")] {
        both.fails_blank('c', list, state).await;
    }

    both.kill('b').await;
    assert!(!both.add('e').await, "there is no quorum");
    both.spawn('b', NO_BLANK_START, "existing");
    both.await_up("b").await;
    assert!(
        both.call('a', 'c', EtcdCall::Remove).await,
        "a member that may not start blank, and has data, starts as ever"
    );

    if version.minor >= 6 {
        both.downgrade_from(version.minor).await;
    }
}

#[tokio::test]
async fn real_etcd_follows_the_models_rules() {
    let programs = env::var_os("ETCD_PROGRAMS").expect("ETCD_PROGRAMS lists etcd programs, as PATH lists folders");
    futures::future::join_all(env::split_paths(&programs).map(play)).await;
}
