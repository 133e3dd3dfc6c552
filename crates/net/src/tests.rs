use std::{
    io::ErrorKind,
    time::{Duration, SystemTime},
};

use http_body_util::BodyExt;
use openssl::ssl::SslVersion;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    sync::mpsc,
};

use tower::ServiceExt;

use crate::{
    testing::{KEYS, LOOPBACK, Made, P256, answer, reserve},
    *,
};

const CA: &str = "basicConstraints=critical,CA:TRUE";

fn certificates(made: &Made) -> Vec<Certificate> {
    Certificate::read_all(made.certificate.as_bytes()).unwrap()
}

fn trusting(ca: &Made, client: Option<&Made>) -> Tls {
    let identity = client.map(|client| Identity::new(certificates(client), client.key.as_bytes()).unwrap());
    Tls { roots: Roots::Only(certificates(ca)), identity, ..Tls::default() }
}

fn connector(tls: Tls) -> Connector {
    Connector::new(tls, Duration::from_mins(5))
}

/// The body, or the root cause.
async fn get(connector: Connector, url: String) -> Result<String, String> {
    match Client::new(connector).send(http::Request::get(url).body(String::new()).unwrap()).await {
        Ok(answer) => Ok(String::from_utf8(answer.collect().await.unwrap().to_bytes().into()).unwrap()),
        Err(error) => {
            let error: &dyn std::error::Error = &*error;
            Err(std::iter::successors(Some(error), |error| error.source()).last().unwrap().to_string())
        }
    }
}

async fn visit(port: u16, tls: Tls) -> Result<(), String> {
    let server = format!("127.0.0.1:{port}");
    get(connector(tls), format!("https://{server}/")).await.map(drop).map_err(|error| error.replace(&server, "S"))
}

/// Both in a handshake and without one, which must agree.
async fn check(server: &Made, ca: &Made, name: &str) -> Result<(), String> {
    let live = visit(server.serve(None).await, Tls { server_name: Some(name.into()), ..trusting(ca, None) }).await;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs().cast_signed();
    let offline = verify(&certificates(server), &certificates(ca), Role::Server(name), now);
    assert_eq!(live, offline.clone().map_err(|refusal| format!("S is not trusted: {refusal}")));
    offline.map_err(|refusal| refusal.to_string())
}

fn followed_by(leaf: Made, above: &Made) -> Made {
    Made { certificate: leaf.certificate + &above.certificate, ..leaf }
}

#[tokio::test]
async fn every_kind_of_key_serves_as_its_own_ca_and_for_a_client_with_no_extensions() {
    for key in KEYS {
        let own = Made::self_signed("own", key);
        let client = own.sign("client", key, "", "");
        assert_eq!(visit(own.serve(Some(&own)).await, trusting(&own, Some(&client))).await, Ok(()), "{key}");
    }
}

#[tokio::test]
async fn what_go_takes_is_taken() {
    let root = Made::self_signed("root", P256);
    let middle = root.sign("middle", P256, CA, "");
    let leaf = middle.sign("leaf", P256, LOOPBACK, "");
    let with = |extension: &str| root.sign("leaf", P256, &format!("{LOOPBACK}\n{extension}"), "");
    let namesakes = followed_by(followed_by(Made::self_signed("root", P256), &root), &Made::self_signed("root", P256));
    for (server, ca, name) in [
        (&with("authorityKeyIdentifier=none"), &namesakes, "localhost"),
        (&followed_by(leaf.clone(), &middle), &root, "localhost"),
        (&leaf, &middle, "LocalHost."),
        (&leaf, &leaf, "127.0.0.1"),
        (&with("extendedKeyUsage=anyExtendedKeyUsage"), &root, "localhost"),
        (&root.sign("leaf", P256, "subjectAltName=IP:::1", ""), &root, "::1"),
        (&with("keyUsage=digitalSignature\nnsCertType=client"), &root, "localhost"),
        (&root.sign("leaf", P256, "subjectAltName=DNS:*.db.ns.svc", ""), &root, "a.db.ns.svc"),
    ] {
        assert_eq!(check(server, ca, name).await, Ok(()), "{name}");
    }
}

#[tokio::test]
async fn what_go_refuses_is_refused_in_a_sentence_that_names_the_certificate() {
    let root = Made::self_signed("root", P256);
    let leaf = |key, extensions: &str, flags| root.sign("localhost", key, extensions, flags);
    let below = |above: Made| followed_by(above.sign("localhost", P256, LOOPBACK, ""), &above);
    let for_clients = "extendedKeyUsage=clientAuth";
    for (server, words) in [
        (root.sign_expired("localhost", LOOPBACK), r#"the certificate "CN=localhost" has expired"#),
        (leaf(P256, "", ""), "lacks localhost among its subject alternative names"),
        (leaf(P256, "subjectAltName=DNS:other", ""), "lacks localhost among"),
        (leaf(P256, &format!("{LOOPBACK}\n{for_clients}"), ""), r#"lacks the usage "server auth""#),
        (leaf(P256, LOOPBACK, "-sha1"), "is signed with SHA-1 or MD5"),
        (below(root.sign("above", "ec -pkeyopt ec_paramgen_curve:secp256k1", CA, "")), "has a key that is not RSA"),
        (Made::self_signed("other", P256), r#"is not signed by a trusted CA; its issuer is "CN=other""#),
        (Made::self_signed("root", P256).sign("localhost", P256, LOOPBACK, ""), "is not signed by a trusted CA"),
        (below(root.sign_expired("above", CA)), r#"the CA certificate "CN=above" has expired"#),
        (below(root.sign("above", "rsa:512", CA, "")), r#""CN=above" has a key that is not"#),
        (below(root.sign("above", P256, &format!("{CA}\n{for_clients}"), "")), r#""CN=above" lacks the usage"#),
        (below(root.sign("above", P256, LOOPBACK, "")), r#""CN=above" cannot be used: invalid CA"#),
        (below(root.sign("above", P256, "", "")), r#""CN=above" cannot be used: invalid CA"#),
    ] {
        let refusal = check(&server, &root, "localhost").await.unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
    let named = leaf(P256, "subjectAltName=DNS:a.db.test,DNS:b*.db.test", "");
    for name in ["127.0.0.1", ".db.test", "bb.db.test"] {
        assert!(check(&named, &root, name).await.unwrap_err().contains("among its subject"), "{name}");
    }
    let unknown = visit(root.serve(None).await, Tls::default()).await.unwrap_err();
    assert!(unknown.contains("is not signed by a trusted CA"), "{unknown}");
}

#[tokio::test]
async fn a_refusal_by_the_server_names_the_clients_certificate() {
    let (ca, other) = (Made::self_signed("ca", P256), Made::self_signed("other", P256));
    let port = ca.serve(Some(&ca)).await;
    let refusal = visit(port, trusting(&ca, Some(&other.sign("me", P256, "", "")))).await.unwrap_err();
    assert_eq!(refusal, r#"S refused the client certificate "CN=me": the server does not trust its CA"#);
    assert_eq!(visit(port, trusting(&ca, None)).await.unwrap_err(), "S demands a client certificate");
}

#[tokio::test]
async fn tls_below_1_2_is_refused() {
    let ca = Made::self_signed("ca", P256);
    for (version, outcome) in [(SslVersion::TLS1_2, Ok(())), (SslVersion::TLS1_1, Err("S lacks TLS 1.2 and 1.3"))] {
        let port = ca.serve_with(|context| context.set_max_proto_version(Some(version)).unwrap()).await;
        assert_eq!(visit(port, trusting(&ca, None)).await, outcome.map_err(str::to_owned));
    }
}

#[tokio::test]
async fn a_plain_server_that_is_taken_for_https_says_what_to_write() {
    for reply in ["HTTP/1.1 400 Bad Request\r\n\r\n", ""] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            let (mut socket, _) = listener.accept().await.unwrap();
            assert!(socket.read(&mut [0; 4096]).await.unwrap() > 0);
            socket.write_all(reply.as_bytes()).await.unwrap();
        });
        let error = visit(port, Tls { roots: Roots::Only(Vec::new()), ..Tls::default() }).await.unwrap_err();
        assert!(error.starts_with("S ") && error.ends_with("write http:// in the endpoint"), "{error}");
    }
}

#[tokio::test]
async fn a_file_of_roots_is_read_for_each_connection() {
    let (old, new) = (Made::self_signed("old", P256), Made::self_signed("new", P256));
    let (file, port) = (tempfile::NamedTempFile::new().unwrap(), new.serve(None).await);
    let connector = connector(Tls { roots: Roots::File(file.path().into()), ..Tls::default() });
    for (ca, is_trusted) in [(old, false), (new, true)] {
        std::fs::write(&file, ca.certificate).unwrap();
        assert_eq!(get(connector.clone(), format!("https://127.0.0.1:{port}")).await.is_ok(), is_trusted);
    }
}

#[tokio::test]
async fn a_proxy_tunnels_https_forwards_http_and_alone_sees_its_password() {
    let ca = Made::self_signed("ca", P256);
    let (port, listener) = (ca.serve(None).await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let proxy = format!("http://user:password@{}", listener.local_addr().unwrap());
    let (heads, mut seen) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (mut socket, mut head) = (BufReader::new(socket), String::new());
            while socket.read_line(&mut head).await.unwrap() > 2 {}
            heads.send(head.to_lowercase()).unwrap();
            if head.starts_with("CONNECT") {
                socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
                let _ =
                    copy_bidirectional(&mut socket, &mut TcpStream::connect(("127.0.0.1", port)).await.unwrap()).await;
            } else {
                socket.write_all(answer("").as_bytes()).await.unwrap();
            }
        }
    });
    let through =
        |except| connector(trusting(&ca, None)).with_proxies(Proxies::builder().all(&proxy).no(except).build());
    for (url, start) in
        [("https://127.0.0.1:1/a", "connect 127.0.0.1:1 "), ("http://127.0.0.1:1/a", "get http://127.0.0.1:1/a ")]
    {
        assert!(!get(through(""), url.to_owned()).await.unwrap().contains("authorization"));
        let head = seen.try_recv().unwrap();
        assert!(head.starts_with(start) && head.contains("proxy-authorization: basic "), "{head}");
    }
    get(through("127.0.0.0/8"), format!("https://127.0.0.1:{port}")).await.unwrap();
    assert!(seen.try_recv().is_err());
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let (made, other) = (Made::self_signed("me", P256), Made::self_signed("other", P256));
    let disabled: String = other.certificate.lines().map(|line| format!("# {line}\n")).collect();
    let dresses: [&dyn Fn(&str) -> String; 5] = [
        &|text| text.replace('\n', "\r\n"),
        &|text| format!("\u{feff}{}", text.trim_end()),
        &|text| format!("  {}", text.replace('\n', "\n\t  ")),
        &|text| format!("Bag Attributes\n  subject=/CN=me\n{text}\nthe end"),
        &|text| format!("{disabled}{text}"),
    ];
    for dress in dresses {
        let chain = Certificate::read_all(dress(&made.certificate).as_bytes()).unwrap();
        let identity = Identity::new(chain, dress(&made.key).as_bytes()).unwrap();
        assert_eq!(identity.chain.iter().map(Certificate::pem).collect::<String>(), made.certificate);
        assert_eq!(identity.key_pem(), made.key);
    }
    let utf16: Vec<_> = format!("\u{feff}{}", made.key).encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(Identity::new(certificates(&made), &utf16).unwrap().key_pem(), made.key);
    let problem = |made: &Made, key: &str| Identity::new(certificates(made), key.as_bytes()).err();
    assert_eq!(problem(&made, &other.key), Some(Unusable::OtherKey));
    assert_eq!(problem(&made, &made.certificate), Some(Unusable::NoKey));
    for key in ["ed448", "rsa:512", "ec -pkeyopt ec_paramgen_curve:secp256k1"] {
        let odd = Made::self_signed("odd", key);
        assert_eq!(problem(&odd, &odd.key), Some(Unusable::KeyType), "{key}");
    }
}

#[tokio::test]
async fn a_connection_ends_with_a_reset_only_if_asked() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url: http::Uri = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    let plain = connector(Tls::default());
    for (connector, end) in [(plain.clone(), Ok(0)), (plain.resetting_on_close(), Err(ErrorKind::ConnectionReset))] {
        let client = connector.oneshot(url.clone()).await.unwrap();
        let (mut server, _) = listener.accept().await.unwrap();
        drop(client);
        assert_eq!(server.read(&mut [0]).await.map_err(|error| error.kind()), end);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_reserved_port_is_given_out_once_and_a_server_can_listen_on_it() {
    // Ports that were let go would repeat about nine times among so many.
    let addresses: std::collections::BTreeSet<_> = (0..500).map(|_| reserve([127, 0, 0, 1])).collect();
    assert_eq!(addresses.len(), 500);
    let address = addresses.first().unwrap();
    assert_eq!(TcpStream::connect(address).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    let _server = TcpListener::bind(address).await.unwrap();
    TcpStream::connect(address).await.unwrap();
}
