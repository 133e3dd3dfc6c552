use etcd_client::{Permission, PutOptions};
use quorate_core::{
    api::{Leases, PodPolicy, REVISION_BUMP, SeedOffer, StagedSnapshot},
    reason::Reason,
    seed::{Request, Seed, container, port, volume},
};

use super::{
    super::{globs::Globs, progress::Report, prove::prove, stage, survivor},
    *,
};

/// The stock containers of a seed, with a folder for its scratch volume and ports that are free.
struct Pod {
    scratch: tempfile::TempDir,
    program: PathBuf,
    request: Request,
    ports: [u16; 6],
    drops_users: bool,
}

impl Pod {
    fn new(program: &Path) -> Self {
        let shown = std::process::Command::new(program).arg("--version").output().unwrap().stdout;
        let version = String::from_utf8(shown).unwrap().split_whitespace().nth(2).unwrap().into();
        let request = Request { version, revision: 3 * REVISION_BUMP, member: "default".into(), least_ttl: 0 };
        Self {
            scratch: tempfile::tempdir().unwrap(),
            program: program.into(),
            request,
            ports: free_ports(),
            drops_users: false,
        }
    }

    fn run(&self, name: &str) -> Child {
        let seed = Seed {
            offer: &SeedOffer { from_member: Some("claim".into()), ..SeedOffer::default() },
            policy: &PodPolicy::default(),
            etcd_image: "",
            request: self.request.clone(),
            peer_url: "http://127.0.0.1:1",
            token: "token",
            data_dir: volume::scratch("data"),
            data: None,
            root_secret: None,
            survivor_user: None,
        };
        let mut all = seed.init_containers().into_iter().chain(seed.proof_containers());
        let localise = |word: String| {
            let word = word.replace("/usr/local/bin", self.program.parent().unwrap().to_str().unwrap());
            let word = word.replace(&volume::path(volume::SCRATCH), self.scratch.path().to_str().unwrap());
            let ports = [port::PROOF, port::REPLAY].concat().into_iter().zip(self.ports);
            ports
                .filter(|(from, _)| word.ends_with(&url(*from)))
                .map(|(from, to)| word.replace(&url(from), &url(to)))
                .next()
                .unwrap_or(word.clone())
        };
        let mut words =
            all.find(|container| container.name == name).unwrap().command.unwrap().into_iter().map(localise);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap()
    }

    async fn stage(&self, fetched: Fetched, leases: Leases, password: Option<&str>) -> Result<StagedSnapshot, Reason> {
        let wanted = stage::Wanted {
            request: &self.request,
            leases,
            capacity: None,
            globs: Globs::default(),
            drops_users: self.drops_users,
            expected: &[],
        };
        let (password, report) = (password.map(str::as_bytes), Report::default());
        stage::stage(fetched, wanted, password, self.scratch.path(), &report).await.map_err(|finding| finding.reason)
    }

    /// Also shows that the proof tells other data from this.
    async fn restore_and_prove(&self, staged: &StagedSnapshot) -> (Child, Client) {
        assert!(self.run(container::RESTORE).wait().await.unwrap().success());
        let (mut etcd, ports) = (self.run(container::PROOF), *self.ports.first_chunk().unwrap());
        assert_eq!(prove(self.scratch.path(), ports).await.as_ref(), Ok(staged), "{}", self.program.display());
        let other = StagedSnapshot { digest: Some(1), ..staged.clone() };
        std::fs::write(self.scratch.path().join(stage::EXPECTED), serde_json::json!(other).to_string()).unwrap();
        assert_eq!(prove(self.scratch.path(), ports).await.unwrap_err().reason, Reason::ProofFailed);
        etcd.kill().await.unwrap();
        alone(&self.program, &self.scratch.path().join("data")).await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn restored_data_has_a_higher_revision_the_targets_password_and_no_session_unless_asked() {
    for (program, leases) in programs().iter().flat_map(|program| [(program, Leases::End), (program, Leases::Keep)]) {
        let source = tempfile::tempdir().unwrap();
        let (_etcd, mut client) = alone(program, source.path()).await;
        let session = client.lease_grant(600, None).await.unwrap().id();
        client.put("lock", "mine", Some(PutOptions::new().with_lease(session))).await.unwrap();
        client.put("gone", "", None).await.unwrap();
        client.delete("gone", None).await.unwrap();
        client.user_add("root", "old", None).await.unwrap();
        client.role_add("root").await.unwrap();
        client.user_grant_role("root", "root").await.unwrap();
        client.auth_enable().await.unwrap();
        client.update_user(Some(("root".into(), "old".into()))).await.unwrap();

        let pod = Pod::new(program);
        assert_eq!(pod.stage(snapshot(&mut client).await, leases, None).await, Err(Reason::AuthEnabled));
        let staged = pod.stage(snapshot(&mut client).await, leases, Some("new")).await.unwrap();
        assert_eq!((staged.revision, staged.starts_at, staged.keys), (4, 3 * REVISION_BUMP, Some(1)));
        let (_etcd, mut client) = pod.restore_and_prove(&staged).await;
        assert!(client.update_user(Some(("root".into(), "old".into()))).await.is_err());
        client.update_user(Some(("root".into(), "new".into()))).await.unwrap();
        assert_eq!(contents(&mut client).await, ["lock=mine"]);
        let lease = client.get("lock", None).await.unwrap().kvs()[0].lease();
        assert_eq!(client.lease_time_to_live(lease, None).await.unwrap().granted_ttl(), 600);
        let is_alive = client.lease_time_to_live(session, None).await.unwrap().ttl() > 0;
        assert_eq!((lease == session, is_alive), (leases == Leases::Keep, leases == Leases::Keep));
        let next = client.put("next", "", None).await.unwrap().header().unwrap().revision();
        assert_eq!(next, staged.starts_at + 1);
        assert!(client.get("lock", Some(GetOptions::new().with_revision(4))).await.is_err(), "it is compacted");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_lease_runs_down_in_the_proof() {
    let program = &programs()[0];
    let (source, pod) = (tempfile::tempdir().unwrap(), Pod::new(program));
    let (_etcd, mut client) = alone(program, source.path()).await;
    let lease = client.lease_grant(2, None).await.unwrap().id();
    client.put("brief", "", Some(PutOptions::new().with_lease(lease))).await.unwrap();
    let staged = pod.stage(snapshot(&mut client).await, Leases::Keep, None).await.unwrap();
    assert!(pod.run(container::RESTORE).wait().await.unwrap().success());
    let _etcd = pod.run(container::PROOF);
    sleep(Duration::from_secs(7)).await;
    assert_eq!(prove(pod.scratch.path(), *pod.ports.first_chunk().unwrap()).await, Ok(staged));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_members_files_give_every_acknowledged_write() {
    for program in programs() {
        let (folder, [a_client, a_peer, b_client, b_peer]) = (tempfile::tempdir().unwrap(), free_ports());
        let data = |name: &str| folder.path().join(name);
        let list = format!("--initial-cluster=a={},b={}", url(a_peer), url(b_peer));
        let mut members = [
            start(&program, &data("a"), [a_client, a_peer], &["--name=a", &list]),
            start(&program, &data("b"), [b_client, b_peer], &["--name=b", &list]),
        ];
        let mut client = serving(a_client).await;
        for number in 0..20 {
            etcd::within(TIMEOUT, client.put(format!("key{number}"), "value", None)).await.unwrap();
        }
        members.iter_mut().for_each(|member| member.start_kill().unwrap());
        for (member, name) in members.iter_mut().zip(["a", "b"]) {
            member.wait().await.unwrap();
            let pod = Pod::new(&program);
            survivor::copy(&data(name), pod.scratch.path(), &Report::default()).unwrap();
            let _etcd = pod.run(container::REPLAY);
            let read = async |ahead| survivor::read(pod.scratch.path(), *pod.ports.last_chunk().unwrap(), ahead).await;
            let ahead = (22, "hourly".to_owned());
            assert_eq!(read(Some(&ahead)).await.err().unwrap().reason, Reason::MemberBehindBackup);
            let staged = pod.stage(read(None).await.unwrap(), Leases::End, None).await.unwrap();
            let (_etcd, mut client) = pod.restore_and_prove(&staged).await;
            assert_eq!(contents(&mut client).await.len(), 20, "{name} of {}", program.display());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn dropping_users_leaves_root_with_the_targets_password_or_nobody_if_authentication_was_off() {
    for (program, is_on) in programs().iter().flat_map(|program| [(program, true), (program, false)]) {
        let source = tempfile::tempdir().unwrap();
        let (_etcd, mut client) = alone(program, source.path()).await;
        client.put("key", "value", None).await.unwrap();
        for name in ["root", "app"] {
            client.user_add(name, "production", None).await.unwrap();
            client.role_add(name).await.unwrap();
            client.user_grant_role(name, name).await.unwrap();
        }
        client.role_grant_permission("app", Permission::read_write("key")).await.unwrap();
        client.user_grant_role("root", "app").await.unwrap();
        if is_on {
            client.auth_enable().await.unwrap();
            client.update_user(Some(("root".into(), "production".into()))).await.unwrap();
        }

        let pod = Pod { drops_users: true, ..Pod::new(program) };
        let staged = pod.stage(snapshot(&mut client).await, Leases::End, Some("staging")).await.unwrap();
        let (_etcd, mut client) = pod.restore_and_prove(&staged).await;
        if is_on {
            for name in ["root", "app"] {
                assert!(client.update_user(Some((name.into(), "production".into()))).await.is_err(), "{name}");
            }
            client.update_user(Some(("root".into(), "staging".into()))).await.unwrap();
            assert_eq!(client.user_get("root").await.unwrap().roles(), ["root"]);
        }
        let left = &["root"][..usize::from(is_on)];
        assert_eq!(client.user_list().await.unwrap().users(), left);
        assert_eq!(client.role_list().await.unwrap().roles(), left);
        assert_eq!(contents(&mut client).await, ["key=value"]);
    }
}
