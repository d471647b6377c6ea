//! Bodies and tunnels pass as they come, and a cut is never taken for an end.

use std::time::Duration;

use tokio::io::{AsyncBufReadExt as _, AsyncReadExt as _, AsyncWriteExt as _, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::{Barrier, Connection, Launch, Reply, Seawall, Upstream, within};

type Socket = BufReader<TcpStream>;

/// An upstream whose every byte the test writes itself.
async fn by_hand(fragment: &str) -> (Seawall, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (Launch::config(&format!("http://{}", listener.local_addr().unwrap()), fragment).start().await, listener)
}

/// The next connection, and the head of its request.
async fn next_call(listener: &TcpListener) -> (Socket, String) {
    let mut socket = BufReader::new(within("a call", listener.accept()).await.unwrap().0);
    let head = read_through(&mut socket, "\r\n\r\n").await;
    (socket, head)
}

async fn read_through(socket: &mut Socket, end: &str) -> String {
    let mut text = String::new();
    while !text.ends_with(end) {
        text.push(within(end, socket.read_u8()).await.unwrap().into());
    }
    text
}

async fn say(socket: &mut Socket, text: &str) {
    socket.write_all(text.as_bytes()).await.unwrap();
}

async fn next_piece(connection: &mut Connection) -> String {
    String::from_utf8(connection.read_piece().await.unwrap().unwrap()).unwrap()
}

#[tokio::test]
async fn two_clients_each_get_every_event_at_once() {
    let (second, never) = (Barrier::new(), Barrier::new());
    let events = Reply::status(200).header("content-type", "text/event-stream").chunk("data: 1\n\n");
    let events = events.pause(&second).chunk("data: 2\n\n").pause(&never);
    let upstream = Upstream::answering(move |_| events.clone()).await;
    let seawall = Seawall::with_flags(&upstream, &["--ttl", "1m"]).await;
    let mut clients = [seawall.get("/events").begin().await, seawall.get("/events").begin().await];
    for client in &mut clients {
        assert_eq!(client.read_head().await.unwrap().status, 200);
        assert_eq!(next_piece(client).await, "data: 1\n\n");
    }
    second.open();
    for client in &mut clients {
        assert_eq!(next_piece(client).await, "data: 2\n\n");
    }
}

#[tokio::test]
async fn a_stream_ends_upstream_when_its_client_leaves() {
    let (seawall, listener) = by_hand("").await;
    let mut client = seawall.get("/events").begin().await;
    let (mut app, _) = next_call(&listener).await;
    say(&mut app, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n").await;
    client.read_head().await.unwrap();
    drop(client);
    assert!(within("the stream to close", app.fill_buf()).await.unwrap().is_empty());
}

#[tokio::test]
async fn an_upgrade_becomes_a_tunnel_that_keeps_early_bytes() {
    let (seawall, listener) = by_hand("route = [{ path = '/{*rest}', ttl = '1m' }]").await;
    let mut client = BufReader::new(TcpStream::connect(seawall.address).await.unwrap());
    say(&mut client, "GET /ws HTTP/1.1\r\nHost: a\r\nConnection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n\r\n")
        .await;
    let (mut app, head) = next_call(&listener).await;
    assert!(head.contains("connection: upgrade\r\n") && head.contains("upgrade: websocket\r\n"), "{head}");
    say(&mut app, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nearly").await;
    let head = read_through(&mut client, "\r\n\r\nearly").await;
    assert!(head.starts_with("HTTP/1.1 101") && head.contains("upgrade: websocket\r\n"), "{head}");

    say(&mut client, "ping").await;
    client.shutdown().await.unwrap();
    let mut heard = String::new();
    within("the client's end", app.read_to_string(&mut heard)).await.unwrap();
    say(&mut app, "pong").await;
    drop(app);
    within("the upstream's end", client.read_to_string(&mut heard)).await.unwrap();
    assert_eq!(heard, "pingpong");
}

#[tokio::test]
async fn a_refused_upgrade_leaves_an_ordinary_connection() {
    let upstream = Upstream::answering(|_| Reply::status(403)).await;
    let seawall = Seawall::start(&upstream, "").await;
    let mut client = seawall.connect().await;
    let upgrade = seawall.get("/ws").header("connection", "upgrade").header("upgrade", "websocket");
    assert_eq!(client.send(upgrade).await.status, 403);
    assert_eq!(client.send(seawall.get("/next")).await.status, 403);
}

#[tokio::test]
async fn the_upstream_decides_whether_a_client_continues() {
    let (seawall, listener) = by_hand("").await;
    let asking = || seawall.request("PUT", "/file").header("expect", "100-continue").header("content-length", 4);

    let mut client = asking().begin().await;
    let (mut app, head) = next_call(&listener).await;
    assert!(head.contains("expect: 100-continue"), "{head}");
    say(&mut app, "HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").await;
    assert_eq!(client.read_head().await.unwrap().status, 413);

    for interim in ["HTTP/1.1 100 Continue\r\n\r\n", ""] {
        let mut client = asking().begin().await;
        let (mut app, _) = next_call(&listener).await;
        say(&mut app, interim).await;
        assert_eq!(client.read_head().await.unwrap().status, 100);
        client.write_raw("data").await;
        read_through(&mut app, "data").await;
        say(&mut app, "HTTP/1.1 204 Stored\r\nConnection: close\r\n\r\n").await;
        assert_eq!(client.response().await.status, 204);
    }
}

#[tokio::test]
async fn both_bodies_flow_at_once_and_keep_their_trailers() {
    let (seawall, listener) = by_hand("").await;
    let request = seawall.request("POST", "/echo").header("transfer-encoding", "chunked").header("te", "trailers");
    let mut client = request.header("trailer", "x-sum").body("2\r\nup\r\n").begin().await;
    let (mut app, _) = next_call(&listener).await;
    read_through(&mut app, "up\r\n").await;
    say(&mut app, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nTrailer: x-sum\r\n\r\n4\r\ndown\r\n").await;
    client.read_head().await.unwrap();
    assert_eq!(next_piece(&mut client).await, "down");

    client.write_raw("0\r\nx-sum: 1\r\n\r\n").await;
    assert_eq!(read_through(&mut app, "\r\n\r\n").await, "0\r\nx-sum: 1\r\n\r\n");
    say(&mut app, "0\r\nx-sum: 2\r\n\r\n").await;
    client.write(seawall.get("/bye").header("connection", "close")).await;
    drop((app, listener));
    assert!(client.read_until_closed().await.starts_with(b"0\r\nx-sum: 2\r\n\r\n"));
}

#[tokio::test]
async fn a_slow_upload_is_not_the_upstreams_timeout() {
    let upstream = Upstream::answering(|call| Reply::ok(call.body)).await;
    let seawall = Seawall::start(&upstream, "upstream.timeout = '1s'").await;
    let mut client = seawall.request("POST", "/a").header("content-length", 4).body("sl").begin().await;
    tokio::time::sleep(Duration::from_millis(1500)).await;
    client.write_raw("ow").await;
    assert_eq!(client.response().await.text(), "slow");
}

#[tokio::test]
async fn a_cut_off_response_never_looks_complete() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/chunked" => Reply::status(200).chunk("part").cut_off(),
        _ => Reply::ok("part").cut_off(),
    })
    .await;
    let seawall = Seawall::start(&upstream, "").await;
    for target in ["/chunked", "/sized"] {
        let mut modern = seawall.request("POST", target).begin().await;
        assert_eq!(modern.read_head().await.unwrap().status, 200);
        assert_eq!(next_piece(&mut modern).await, "part");
        assert!(modern.read_piece().await.is_err());

        let mut old = seawall.connect().await;
        old.write_raw(format!("POST {target} HTTP/1.0\r\n\r\n")).await;
        assert!(old.read().await.is_err());
    }
}

#[tokio::test]
async fn an_http_1_0_stream_looks_complete_only_if_it_is() {
    for ending in ["whole", "killed", "half closed"] {
        let midway = Barrier::new();
        let pause = midway.clone();
        let upstream = Upstream::answering(move |_| Reply::status(200).chunk("part").pause(&pause).chunk("rest")).await;
        let seawall = Seawall::start(&upstream, "").await;
        let twin = std::net::TcpStream::connect(seawall.address).unwrap();
        twin.set_nonblocking(true).unwrap();
        let mut old = Connection::over(tokio::net::TcpStream::from_std(twin.try_clone().unwrap()).unwrap());
        old.write_raw("POST / HTTP/1.0\r\n\r\n").await;
        old.read_head().await.unwrap();
        assert_eq!(next_piece(&mut old).await, "part");
        match ending {
            "killed" => seawall.signal(rustix::process::Signal::KILL),
            "half closed" => twin.shutdown(std::net::Shutdown::Write).unwrap(),
            _ => {
                midway.open();
                assert_eq!(next_piece(&mut old).await, "rest");
            }
        }
        assert_eq!(old.read_piece().await.is_ok(), ending == "whole", "{ending}");
    }
}

#[tokio::test]
async fn a_cut_off_upload_never_looks_complete() {
    let (seawall, listener) = by_hand("").await;
    let request = seawall.request("POST", "/a").header("transfer-encoding", "chunked");
    let mut client = request.body("4\r\npart\r\n").begin().await;
    let (mut app, _) = next_call(&listener).await;
    read_through(&mut app, "part\r\n").await;
    client.write_raw("not a size\r\n").await;
    assert_eq!(client.response().await.status, 400);
    assert!(within("the upload to close", app.fill_buf()).await.unwrap().is_empty());
}

#[tokio::test]
async fn an_upload_reset_on_http_2_never_looks_complete() {
    let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
        [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
    };
    let (data, headers, reset, settings, end_headers) = (0, 1, 3, 4, 4);
    let (no_error, cancel) = (0, 8);
    let (seawall, listener) = by_hand("").await;
    for reason in [no_error, cancel] {
        let mut client = seawall.connect().await;
        client.write_raw("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await;
        // In HPACK: POST, http, the path / and the authority a.
        let head = frame(headers, end_headers, 1, b"\x83\x86\x84\x01\x01a");
        client.write_raw([frame(settings, 0, 0, b""), head, frame(data, 0, 1, b"part")].concat()).await;
        let (mut app, _) = next_call(&listener).await;
        read_through(&mut app, "part\r\n").await;
        client.write_raw(frame(reset, 0, 1, &[0, 0, 0, reason])).await;
        assert_eq!(within("the upload to close", app.fill_buf()).await.unwrap(), b"", "reason {reason}");
    }
}

#[tokio::test]
async fn an_early_refusal_reaches_a_client_that_is_still_sending() {
    let (seawall, listener) = by_hand("").await;
    let upload = seawall.request("POST", "/a").body(vec![0; 16 << 20]);
    let refuse = async {
        let (mut app, _) = next_call(&listener).await;
        say(&mut app, "HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\nConnection: close\r\n\r\nno").await;
    };
    let (response, ()) = tokio::join!(upload, refuse);
    assert_eq!((response.status, response.text()), (413, "no"));
}

#[tokio::test]
async fn only_an_early_refusal_tells_a_client_to_stop_sending() {
    let (seawall, listener) = by_hand("").await;
    for (status, connection) in [(202, None), (401, Some("close"))] {
        let mut client = seawall.request("POST", "/a").header("content-length", 9).body("first").begin().await;
        let (mut app, _) = next_call(&listener).await;
        say(&mut app, &format!("HTTP/1.1 {status} Early\r\nContent-Length: 0\r\n\r\n")).await;
        assert_eq!(client.read().await.unwrap().header("connection"), connection);
        client.write_raw("rest").await;
        assert_eq!(read_through(&mut app, "rest").await, "firstrest");
    }
}

fn peak_memory(seawall: &Seawall) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", seawall.pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

#[tokio::test]
async fn large_bodies_pass_in_flat_memory_and_an_unread_one_delays_nobody() {
    const SIZE: u64 = 128 << 20;
    let (seawall, listener) = by_hand("workers = 1").await;
    let before = peak_memory(&seawall);
    let mut client = BufReader::new(TcpStream::connect(seawall.address).await.unwrap());
    say(&mut client, &format!("PUT /big HTTP/1.1\r\nHost: a\r\nContent-Length: {SIZE}\r\n\r\n")).await;
    let (mut app, _) = next_call(&listener).await;
    let send = async |socket: &mut Socket| {
        let block = vec![7; 1 << 20];
        for _ in 0..SIZE >> 20 {
            socket.write_all(&block).await.unwrap();
        }
    };
    let receive = async |socket: &mut Socket| {
        let mut body = BufReader::with_capacity(1 << 20, socket.take(SIZE));
        assert_eq!(tokio::io::copy_buf(&mut body, &mut tokio::io::sink()).await.unwrap(), SIZE);
    };
    within("the upload", async { tokio::join!(send(&mut client), receive(&mut app)) }).await;

    say(&mut app, &format!("HTTP/1.1 200 OK\r\nContent-Length: {SIZE}\r\n\r\n")).await;
    let read_late = async {
        let other = seawall.get("/other").begin().await;
        say(&mut next_call(&listener).await.0, "HTTP/1.1 204 Fine\r\n\r\n").await;
        assert_eq!(other.response().await.status, 204);
        read_through(&mut client, "\r\n\r\n").await;
        receive(&mut client).await;
    };
    within("the download", async { tokio::join!(send(&mut app), read_late) }).await;
    assert!(peak_memory(&seawall) - before < 20 << 20, "from {before} to {}", peak_memory(&seawall));
}
