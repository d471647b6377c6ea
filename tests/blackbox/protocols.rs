//! HTTP/1.0, HTTP/2 and gRPC, over IPv6, unix sockets and TLS.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Body as _;
use http_body_util::{BodyExt as _, Full};
use hyper::body::Incoming;
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio_rustls::TlsAcceptor;

use crate::harness::{Barrier, Connection, Launch, Reply, Seawall, Upstream, eventually, within};

pub type Http2 = SendRequest<Full<Bytes>>;

pub async fn http2(seawall: &Seawall) -> Http2 {
    let socket = TokioIo::new(TcpStream::connect(seawall.address).await.unwrap());
    let (sender, connection) = handshake(TokioExecutor::new(), socket).await.unwrap();
    tokio::spawn(connection);
    sender
}

pub async fn ask(client: &Http2, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Response<Incoming> {
    let request = Request::builder().method(method).uri(format!("http://api.test{path}"));
    let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    within("a response", client.clone().send_request(request.body(body.to_owned().into()).unwrap())).await.unwrap()
}

pub async fn text(response: Response<Incoming>) -> Bytes {
    within("a body", response.collect()).await.unwrap().to_bytes()
}

/// Relays a connection to the scripted upstream, which speaks only plain TCP.
async fn relay(mut outer: impl AsyncRead + AsyncWrite + Unpin, to: std::net::SocketAddr) {
    copy_bidirectional(&mut outer, &mut TcpStream::connect(to).await.unwrap()).await.ok();
}

#[tokio::test]
async fn http_1_0_needs_no_host_and_may_stop_sending_early() {
    let upstream = Upstream::answering(|_| Reply::status(200).chunk("a").chunk("b")).await;
    let seawall = Seawall::start(&upstream, "").await;
    let mut socket = TcpStream::connect(seawall.address).await.unwrap();
    socket.write_all(b"GET /old HTTP/1.0\r\n\r\n").await.unwrap();
    socket.shutdown().await.unwrap();
    let mut answer = String::new();
    within("the answer", socket.read_to_string(&mut answer)).await.unwrap();
    assert!(answer.starts_with("HTTP/1.0 200") && answer.ends_with("\r\n\r\nab"), "{answer}");
    assert_eq!(upstream.last_call().header("host"), Some(&*seawall.address.to_string()));
    assert_eq!(upstream.last_call().header("via"), Some("1.0 seawall"));
}

#[tokio::test]
async fn pipelined_requests_are_answered_in_order() {
    let upstream = Upstream::answering(|call| Reply::ok(call.target).max_age(60)).await;
    let seawall = Seawall::start(&upstream, "").await;
    let mut client = seawall.connect().await;
    let targets = ["/1", "/2", "/1", "/1", "/3"];
    let requests = targets.map(|target| format!("GET {target} HTTP/1.1\r\nHost: a\r\n\r\n")).concat();
    client.write_raw(requests + "nonsense\r\n\r\n").await;
    for target in targets {
        assert_eq!(client.read().await.unwrap().text(), target);
    }
    assert_eq!(client.read().await.unwrap().status, 400);
}

#[tokio::test]
async fn a_target_typed_without_escapes_is_sent_as_a_browser_would_send_it() {
    let upstream = Upstream::answering(|call| Reply::ok(format!("{} {}", call.target, call.text())).max_age(60)).await;
    let seawall = Seawall::start(&upstream, "").await;
    let mut client = seawall.connect().await;
    let like_a_head = "GET /?a<b HTTP/1.1\r\n\r\n";
    let cases = [
        (r#"/shops?where={"open":true}"#, "/shops?where={%22open%22:true}"),
        ("/`a`?price>=10&price<20", "/%60a%60?price%3E=10&price%3C20"),
        (r#"/"kept"?`too`"#, r#"/"kept"?`too`"#),
    ];
    for (typed, sent) in cases {
        client.write_raw(format!("GET {typed} HTTP/1.1\r\nHost: a\r\n\r\n")).await;
        assert_eq!(client.read().await.unwrap().text(), format!("{sent} "));
        let length = like_a_head.len();
        let head =
            format!("POST {typed} HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n");
        client.write_raw(head).await;
        assert_eq!(client.read_head().await.unwrap().status, 100);
        client.write_raw(like_a_head).await;
        assert_eq!(client.read().await.unwrap().text(), format!("{sent} {like_a_head}"));
    }
}

#[tokio::test]
async fn http_2_reaches_an_http_1_upstream_and_shares_its_cache() {
    let upstream = Upstream::answering(|call| Reply::ok(format!("got {}", call.text())).max_age(60)).await;
    let seawall = Seawall::start(&upstream, "").await;
    let client = http2(&seawall).await;
    let response = ask(&client, "POST", "/a?b", &[("cookie", "a=1"), ("cookie", "b=2")], "data").await;
    assert_eq!(text(response).await, "got data");
    let call = upstream.last_call();
    assert_eq!((&*call.target, call.header("host"), call.header("via")), ("/a?b", Some("api.test"), Some("2 seawall")));
    assert_eq!(call.headers.all("cookie"), ["a=1; b=2"]);

    assert!(seawall.get("/shared").await.was_stored());
    assert_eq!(text(ask(&client, "GET", "/shared", &[], "").await).await, "got ");
    assert_eq!(text(ask(&client, "HEAD", "/shared", &[], "").await).await, "");
    assert_eq!(upstream.count_of("/shared"), 1);
}

#[tokio::test]
async fn http_2_streams_are_independent() {
    let never = Barrier::new();
    let upstream = Upstream::answering(move |call| match call.path() {
        "/endless" => Reply::status(200).chunk("first").pause(&never),
        "/cut" => Reply::status(200).chunk("part").cut_off(),
        _ => Reply::ok(vec![b'x'; 3 << 20]),
    })
    .await;
    let seawall = Seawall::start(&upstream, "").await;
    let client = http2(&seawall).await;
    let _endless = ask(&client, "POST", "/endless", &[], "").await;
    let request = Request::post("http://api.test/cut").body(Full::default()).unwrap();
    let cut = async { client.clone().send_request(request).await?.collect().await };
    assert!(within("a reset", cut).await.is_err());
    assert_eq!(text(ask(&client, "POST", "/large", &[], &"y".repeat(3 << 20)).await).await.len(), 3 << 20);
    assert_eq!(upstream.last_call().body.len(), 3 << 20);
}

#[tokio::test]
async fn an_offer_of_h2c_is_declined() {
    let upstream = Upstream::answering(|_| Reply::ok("").max_age(60)).await;
    let seawall = Seawall::start(&upstream, "").await;
    let offer = seawall.get("/a").header("connection", "Upgrade, HTTP2-Settings").header("upgrade", "h2c");
    assert!(offer.header("http2-settings", "AAMAAABk").await.was_stored());
    assert_eq!((upstream.last_call().header("upgrade"), upstream.last_call().header("http2-settings")), (None, None));
}

async fn grpc_method(request: Request<Incoming>) -> Result<Response<seawall::message::body::Body>, Infallible> {
    assert_eq!(
        (request.uri().host(), &request.headers()["te"]),
        (Some("api.test"), &HeaderValue::from_static("trailers"))
    );
    let response = Response::builder().header("content-type", "application/grpc");
    if request.uri().path() == "/shop.Shops/Missing" {
        return Ok(response.header("grpc-status", 5).body(Default::default()).unwrap());
    }
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    let echo = Full::new(request.collect().await.unwrap().to_bytes()).with_trailers(async { Some(Ok(trailers)) });
    Ok(response.body(seawall::message::body::Body::stream(echo.map_err(Into::into))).unwrap())
}

#[tokio::test]
async fn grpc_statuses_arrive_in_trailers_and_in_a_lone_head() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let seawall =
        Launch::flags(&format!("http://{}", listener.local_addr().unwrap())).args(&["--ttl", "1m"]).start().await;
    tokio::spawn(async move {
        let socket = TokioIo::new(listener.accept().await.unwrap().0);
        Builder::new(TokioExecutor::new()).serve_connection(socket, service_fn(grpc_method)).await
    });
    let client = http2(&seawall).await;
    let headers = [("content-type", "application/grpc+proto"), ("te", "trailers")];

    let found = ask(&client, "POST", "/shop.Shops/Get", &headers, "\0\0\0\0\x01a").await.collect().await.unwrap();
    assert_eq!(found.trailers().unwrap()["grpc-status"], "0");
    assert_eq!(found.to_bytes(), "\0\0\0\0\x01a");

    let missing = ask(&client, "POST", "/shop.Shops/Missing", &headers, "\0\0\0\0\0").await;
    assert_eq!(missing.headers()["grpc-status"], "5");
    assert!(missing.body().is_end_stream(), "the head must end the stream");
}

#[tokio::test]
async fn an_https_upstream_must_be_trusted_for_its_name() {
    let upstream = Upstream::answering(|_| Reply::ok("secret")).await;
    let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    #[expect(deprecated, reason = "the provider that seawall is built with")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let config = config.with_no_client_auth().with_single_cert(vec![own.cert.der().clone()], own.signing_key.into());
    let (acceptor, inner) = (TlsAcceptor::from(Arc::new(config.unwrap())), upstream.address);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        loop {
            if let Ok(stream) = acceptor.accept(listener.accept().await.unwrap().0).await {
                tokio::spawn(relay(stream, inner));
            }
        }
    });
    let get = async |host: &str, fragment: &str, pem: String| {
        let launch = Launch::config(&format!("https://{host}:{port}"), fragment).file("ca.pem", pem);
        let roots = if fragment.is_empty() { "ca.pem" } else { "absent.pem" };
        launch.env("SSL_CERT_FILE", roots).start().await.get("/a").await
    };
    let given = "upstream.ca = 'ca.pem'";
    assert_eq!(get("localhost", given, own.cert.pem()).await.text(), "secret");
    assert_eq!(get("localhost", "", own.cert.pem()).await.text(), "secret");
    for refused in [get("localhost", given, other.cert.pem()).await, get("127.0.0.1", given, own.cert.pem()).await] {
        assert_eq!(refused.header("proxy-status"), Some("seawall; error=tls_certificate_error"));
    }
}

#[tokio::test]
async fn unix_sockets_work_on_both_sides() {
    let upstream = Upstream::answering(|_| Reply::ok("local")).await;
    let directory = tempfile::tempdir().unwrap();
    let (front, back) = (directory.path().join("front.sock"), directory.path().join("back.sock"));
    let (listener, inner) = (UnixListener::bind(&back).unwrap(), upstream.address);
    tokio::spawn(async move { relay(listener.accept().await.unwrap().0, inner).await });
    let launch =
        || Launch::config(&format!("unix:{}", back.display()), &format!("listen = 'unix:{}'", front.display()));

    let killed = launch().spawn();
    eventually("the socket", async || UnixStream::connect(&front).await.is_ok()).await;
    assert_ne!(launch().spawn().exit_code().await, Some(0), "a live socket must not be taken");
    drop(killed);

    let seawall = launch().spawn();
    eventually("the stale socket to be replaced", async || UnixStream::connect(&front).await.is_ok()).await;
    let mut client = Connection::over(UnixStream::connect(&front).await.unwrap());
    assert_eq!(client.send(seawall.get("/a")).await.text(), "local");
    assert_eq!(upstream.last_call().header("x-forwarded-for"), None);
}

#[tokio::test]
async fn ipv6_works_on_both_sides() {
    let upstream = Upstream::on(TcpListener::bind("[::1]:0").await.unwrap(), async |_| Reply::ok("six"));
    let seawall = Seawall::start(&upstream, "listen = '[::1]:0'").await;
    assert_eq!(seawall.get("/a").await.text(), "six");
    assert_eq!(upstream.last_call().header("x-forwarded-for"), Some("::1"));
}

#[tokio::test]
async fn a_drain_serves_what_still_arrives_and_finishes_what_is_in_flight() {
    let held = Barrier::new();
    let slow = Reply::ok("slow").after(&held);
    let upstream =
        Upstream::answering(move |call| if call.path() == "/slow" { slow.clone() } else { Reply::ok("") }).await;
    let mut seawall = Seawall::start(&upstream, "").await;
    let (mut idle, multiplexed) = (seawall.connect().await, http2(&seawall).await);
    let old = seawall.request("POST", "/slow").begin().await;
    let new = tokio::spawn(async move { text(ask(&multiplexed, "POST", "/slow", &[], "").await).await });
    upstream.wait_for_calls(2).await;

    let pid = rustix::process::Pid::from_raw(seawall.pid() as i32).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    eventually("a request to move on", async || seawall.get("/a").await.header("connection") == Some("close")).await;
    assert!(idle.read_until_closed().await.is_empty());
    held.open();
    assert_eq!((old.response().await.text(), new.await.unwrap()), ("slow", "slow".into()));
    assert_eq!(seawall.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_bare_port_listens_on_ipv4_and_ipv6() {
    let upstream = Upstream::answering(|_| Reply::ok("")).await;
    let seawall = Seawall::start(&upstream, "listen = ':0'").await;
    for client in ["127.0.0.1", "::1"] {
        let address = std::net::SocketAddr::new(client.parse().unwrap(), seawall.address.port());
        Connection::open(address).await.send(seawall.request("POST", "/a")).await;
        assert_eq!(upstream.last_call().header("x-forwarded-for"), Some(client));
    }
}
