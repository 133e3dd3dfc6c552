//! Root's password, tokens, declared users and their Secrets.

use cluster_operator::{
    names::role_of,
    objects::UserCall::{self, *},
    settings::access::{Grant as Permission, grants},
};

use super::*;

fn with_auth() -> Moment {
    Moment::settled_with(|model| model.ask_for_password(Password(1))).after(10_000)
}

fn with_secret(moment: &Moment, name: &str, view: UserSecretView) -> Moment {
    moment.with(|moment| _ = moment.credentials.user_secrets.insert(name.into(), view))
}

fn secret(secret: Child<()>) -> UserSecretView {
    UserSecretView { secret, is_wanted: true, has_password: true, problem: None }
}

/// The spec declares `app`, and etcd has this of it.
fn with_user(sound: &Moment, edit: impl FnOnce(&mut EtcdUser)) -> Moment {
    let app: UserPolicy =
        from_value(json!({"name": "app", "permissions": [{"prefix": "a/", "access": "Read"}]})).unwrap();
    let mut found =
        EtcdUser { roles: Some(vec![role_of("app")]), grants: Some(grants(&app)), has_other_password: false };
    edit(&mut found);
    with_secret(sound, "app", secret(present((), true)))
        .spec(|spec| spec.auth.as_mut().unwrap().users.push(app))
        .with(|moment| moment.credentials.etcd_users = Some(Ok([("app".into(), found)].into())))
}

fn calls(moment: &Moment) -> Vec<UserCall> {
    let of = |write| if let Write::User { calls, .. } = write { calls } else { Vec::new() };
    moment.plan().writes.into_iter().flat_map(of).collect()
}

#[test]
fn only_what_differs_of_a_user_is_written() {
    let sound = with_auth();
    with_user(&sound, |_| {}).says("Settled");
    let grant =
        |key: &str, end: &str| Permission { key: key.into(), range_end: end.into(), access: Some(Access::Read) };
    let new = with_user(&sound, |user| *user = EtcdUser::default());
    new.says("Bringing etcd's users in line").does("set up user app");
    assert_eq!(calls(&new), [AddRole, Grant(grant("a/", "a0")), AddUser, GrantRole]);

    let drifted = with_user(&sound, |user| {
        user.roles.as_mut().unwrap().push("root".into());
        (user.grants, user.has_other_password) = (Some([grant("a/", "z"), grant("b/", "b0")].into()), true);
    });
    let mended = [Revoke(grant("a/", "z")), Grant(grant("a/", "a0")), Revoke(grant("b/", "b0"))];
    assert_eq!(calls(&drifted), [&mended[..], &[SetPassword, RevokeRole("root".into())]].concat());

    let undeclared = with_user(&sound, |_| {}).spec(|spec| spec.auth.as_mut().unwrap().users.clear());
    assert_eq!(calls(undeclared.does("remove user app")), [DeleteUser, DeleteRole]);
    with_user(&sound, |user| user.grants = None).says("UserTaken").does_not("user app");
    for unsound in [new.dropped(), new.alarmed(AlarmKind::Corrupt), with_secret(&new, "app", secret(Child::Missing))] {
        assert_eq!(calls(&unsound), []);
    }
}

#[test]
fn a_users_secret_is_written_once_it_has_a_password_and_certificates_and_goes_with_the_user() {
    let (sound, written) = (with_auth(), "write the Secret of user app");
    let missing = secret(Child::Missing);
    let troubled = UserSecretView { problem: Some("no key".into()), ..missing.clone() };
    with_secret(&sound, "app", UserSecretView { has_password: false, ..missing.clone() }).does(written);
    with_secret(&sound, "app", troubled.clone()).says("User app: no key").does(written);
    with_secret(&sound, "app", UserSecretView { has_password: false, ..troubled }).does_not(written);
    with_secret(&sound.set("TLS", json!({"auto": {}})), "app", missing).does_not(written);
    with_secret(&sound, "app", UserSecretView { is_wanted: false, ..secret(present((), true)) }).does("delete Secret");
}

#[test]
fn the_kit_is_kept_for_as_long_as_the_spec_asks_for_one() {
    let sound = settled().with(|moment| moment.credentials.kit_can_be_made = true);
    let recipient = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p";
    sound.set("recovery", json!({"recipients": [recipient]})).does("encrypt the Secrets");
    sound.set("recovery", json!({"recipients": ["typo"]})).says("InvalidSpec: spec.recovery");
    sound.with(|moment| moment.credentials.kit = present(String::new(), true)).does("delete Secret");
}

#[test]
fn the_token_key_changes_only_when_the_members_can_follow() {
    let (sound, written) = (with_auth(), "write the token key");
    let stale = sound.with(|moment| moment.credentials.token_key = present("key".into(), false));
    stale.does(written).set("size", json!(10)).does_not(written);
    let troubled = |moment: &Moment| moment.with(|moment| moment.secret_problem = Some("no Secret".into()));
    let new = Moment::of(&Scene::new(3, VOLUMES)).set("auth", json!({}));
    new.does(written).says("Preparing");
    troubled(&sound.with(|moment| moment.credentials.token_key = Child::Missing)).does(written);
}

#[test]
fn tokens_are_jwt_unless_the_spec_or_the_clusters_past_says_otherwise() {
    let wants = |moment: Moment| moment.view(|view| view.wanted.settings.value.tokens.is_some());
    let sound = with_auth();
    let older = sound.status(|status| status.defaults.as_mut().unwrap().jwt = false);
    assert!(wants(sound.clone()) && wants(sound.set("auth", json!(null))));
    assert!(wants(older.set("auth", json!({"tokens": "JWT"}))) && !wants(older));
    assert!(!wants(sound.set("auth", json!({"tokens": "Simple"}))));
    assert!(!wants(sound.set("etcd", json!({"extraArgs": ["--auth-token=simple"]}))));

    let joined = Moment::joined(3, 3);
    let with_login =
        joined.spec(|spec| spec.bootstrap.as_mut().unwrap().join.as_mut().unwrap().auth_secret = Some("s".into()));
    assert_eq!([joined, with_login].map(|moment| moment.view(|view| view.wants_jwt())), [false, true]);
}

#[test]
fn authentication_is_known_to_be_on_from_a_login_a_refusal_or_the_record() {
    let (open, sound) = (settled(), with_auth());
    let has_auth = |moment: &Moment| moment.view(|view| view.has_auth());
    let refused = |reason: Reason| open.with(|moment| moment.no_access = Some(reason.because("")));
    assert!(has_auth(&sound) && has_auth(&sound.without_quorum()) && has_auth(&refused(Reason::CredentialsNeeded)));
    assert!(!has_auth(&open) && !has_auth(&open.without_quorum()) && !has_auth(&refused(Reason::SecretProblem)));
    assert!(!has_auth(&sound.without_quorum().status(|status| status.awaiting_admission = true)));
}

#[test]
fn a_password_is_recorded_before_etcd_gets_it() {
    let asked = settled().set("auth", json!({})).with(|moment| moment.wanted_password = Some(Password(1)));
    asked.does("record root's password").does_not("turn on authentication");
    asked.without_quorum().does_not("record root's password");
    let next = RootPasswords { next: Some(Password(1)), ..RootPasswords::default() };
    let recorded = asked.with(|moment| moment.auth_secret = present(next, true));
    recorded.does("turn on authentication");
    recorded.set("auth", json!(null)).with(|moment| moment.wanted_password = None).does_not("turn on");

    settled().answers(|answer| answer.login = Some(Password(1))).does_not("record root's password");
    Moment::joined(3, 3).does_not("record").answers(|it| it.login = Some(Password(1))).does("record root's password");
    let turned_off = with_auth().set("auth", json!(null)).with(|moment| moment.wanted_password = None);
    turned_off.answers(|answer| answer.login = None).does_not("root's password");
}

#[test]
fn clients_keep_their_certificates_until_authentication_is_on() {
    let tls = Moment::settled_with(|model| model.use_own_certificates());
    let optional = tls.set("auth", json!({})).spec(|spec| {
        spec.tls.as_mut().unwrap().auto.as_mut().unwrap().client_certificates = from_value(json!("Optional")).unwrap()
    });
    optional.says("Clients need a certificate until");
    optional.answers(|answer| answer.login = Some(Password(1))).says("RollingOut");
    optional.status(|status| status.settings[0].value.tls.server_only = true).does_not_say("Clients need");
}

#[test]
fn a_restores_password_is_kept_until_a_login_shows_which_one_holds() {
    let (sound, records) = (with_auth(), "record root's password");
    let restored = Some(RestoredPassword { password: Password(2), member: sound.names[0].clone() });
    let passwords = RootPasswords { password: Some(Password(1)), next: None, restored };
    let after = sound.with(|moment| moment.auth_secret = present(passwords, true));
    after.does(records);
    after.without_quorum().does_not(records).record(0, |member| member.healthy_on = None).does_not(records);
}

#[test]
fn a_new_cluster_waits_only_for_a_token_key_that_it_is_given_and_cannot_read() {
    let (new, written) = (Moment::of(&Scene::new(3, VOLUMES)), "write the token key");
    let troubled = |moment: &mut Moment| moment.secret_problem = Some("no Secret".into());
    new.set("auth", json!({"tokenKeySecret": "key"})).does(written).with(troubled).does_not(written);
}
