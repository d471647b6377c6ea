//! NTLM and Negotiate, which log in a connection.

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::{Barrier, Call, Launch, Reply, Seawall, Upstream, outlive, within};
use crate::protocols::{ask, http2, text};

/// With one worker there is one pool, so a connection that was pooled would be the next to be used.
const ONE_POOL: &str = "workers = 1";

/// Answers with the number of the connection, in the framing that the path names.
fn connection_number(call: Call) -> Reply {
    let number = call.connection.to_string();
    let reply = match call.path() {
        "/chunked" => Reply::status(200).chunk(number),
        "/long" => Reply::ok(number + &" ".repeat(200_000)),
        "/last" => Reply::ok(number).header("connection", "close").close(),
        "/silently-last" => Reply::ok(number).close(),
        _ => Reply::ok(number),
    };
    reply.cache_control("no-store")
}

#[tokio::test]
async fn a_logged_in_connection_serves_its_client_and_nobody_else() {
    let upstream = Upstream::answering(connection_number).await;
    let seawall = Seawall::start(&upstream, ONE_POOL).await;
    for credentials in ["NTLM abc", "negotiate abc"] {
        let shared = seawall.request("POST", "/short").await.text().to_owned();
        let mut client = seawall.connect().await;
        let login = client.send(seawall.request("POST", "/short").header("authorization", credentials)).await;
        assert_ne!(login.text(), shared);
        for path in ["/short", "/chunked", "/long"] {
            assert_eq!(client.send(seawall.request("POST", path).body("a")).await.text().trim(), login.text());
            assert_ne!(seawall.request("POST", "/short").await.text(), login.text());
        }
        drop(client);
        assert_ne!(seawall.request("POST", "/short").await.text(), login.text());
    }
}

#[tokio::test]
async fn a_login_outlasts_a_rest_of_its_connection() {
    let upstream = Upstream::answering(connection_number).await;
    let seawall = Seawall::start(&upstream, ONE_POOL).await;
    let mut client = seawall.connect().await;
    let login = client.send(seawall.request("POST", "/").header("authorization", "NTLM abc")).await;
    outlive(3000).await;
    assert_eq!(client.send(seawall.request("POST", "/")).await.text(), login.text());
}

#[tokio::test]
async fn a_client_loses_its_connection_with_its_login() {
    let upstream = Upstream::answering(connection_number).await;
    let seawall = Seawall::start(&upstream, ONE_POOL).await;
    for path in ["/last", "/silently-last"] {
        let mut client = seawall.connect().await;
        let last = client.send(seawall.request("POST", path).header("authorization", "NTLM abc")).await;
        assert!(path == "/silently-last" || last.header("connection") == Some("close"), "{last:?}");
        assert!(client.read_until_closed().await.is_empty());
    }
}

#[tokio::test]
async fn the_streams_of_a_logged_in_http_2_client_take_turns_on_its_connection() {
    let upstream = Upstream::answering(connection_number).await;
    let seawall = Seawall::start(&upstream, ONE_POOL).await;
    let client = http2(&seawall).await;
    let login = text(ask(&client, "POST", "/", &[("authorization", "Negotiate abc")], "").await).await;
    let streams = (0..10).map(async |_| text(ask(&client, "POST", "/chunked", &[], "a").await).await);
    assert!(join_all(streams).await.iter().all(|number| *number == login));
    assert_ne!(seawall.request("POST", "/").await.body, login);
}

#[tokio::test]
async fn a_stream_that_waited_for_a_lost_login_is_not_sent_without_it() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(connection_number)).await;
    let seawall = Seawall::start(&upstream, ONE_POOL).await;
    let client = http2(&seawall).await;
    let login = ask(&client, "POST", "/last", &[("authorization", "NTLM abc")], "");
    let next = async {
        upstream.wait_for_calls(1).await;
        // The answer to a later stream shows that seawall has the one before it.
        let release = async {
            ask(&client, "OPTIONS", "/", &[("max-forwards", "0")], "").await;
            held.open();
        };
        tokio::join!(biased; ask(&client, "POST", "/", &[], ""), release).0
    };
    let (login, next) = tokio::join!(login, next);
    assert_eq!((login.status().as_u16(), next.status().as_u16(), upstream.count()), (200, 502, 1));
}

async fn read_through(socket: &mut TcpStream, end: &str) {
    let mut read = Vec::new();
    while !read.ends_with(end.as_bytes()) {
        read.push(within(end, socket.read_u8()).await.unwrap());
    }
}

#[tokio::test]
async fn a_challenge_during_an_upload_keeps_the_connection_until_the_client_leaves() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let seawall = Launch::flags(&format!("http://{}", listener.local_addr().unwrap())).start().await;
    let first = seawall.request("POST", "/").header("authorization", "NTLM abc").header("content-length", 8);
    let mut client = first.body("half").begin().await;
    let mut app = listener.accept().await.unwrap().0;
    read_through(&mut app, "half").await;
    app.write_all(b"HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n").await.unwrap();
    seawall.admin("GET", "/healthz").await;
    client.write_raw("rest").await;
    assert_eq!(client.read().await.unwrap().header("connection"), None);
    client.write(seawall.request("POST", "/").header("authorization", "NTLM def").body("again")).await;
    read_through(&mut app, "again").await;
    app.write_all(b"HTTP/1.1 204 Yes\r\n\r\n").await.unwrap();
    assert_eq!(client.response().await.status, 204);
    assert_eq!(within("the close", app.read(&mut [0])).await.unwrap(), 0);
}
