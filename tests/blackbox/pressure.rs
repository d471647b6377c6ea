//! Crowds of clients stay within the memory budget, and small requests are served beside them.

#![cfg(target_os = "linux")]

use std::time::Duration;

use futures_util::future::{join_all, select_all};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;

use crate::harness::{Barrier, Launch, Reply, Seawall, Upstream};
use crate::http2::{DATA, END_HEADERS, HEADERS, PREFACE, SETTINGS, frame, head};

const SETTINGS_FILE: &str = "workers = 2\ncache.memory = '64MiB'";
/// The budget is 32 MiB. The rest is for the allocator's slack.
const MOST_GROWTH_MIB: usize = 48;
const CROWD: usize = 1500;

fn peak_mib(seawall: &Seawall) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", seawall.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() / 1024
}

fn listener() -> TcpListener {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(16 << 10).unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    socket.listen(4096).unwrap()
}

/// Answers `/small`, and opens a tunnel for `/tunnel`. Otherwise it neither reads nor answers.
async fn deaf_upstream(listener: TcpListener) {
    loop {
        let mut socket = listener.accept().await.unwrap().0;
        tokio::spawn(async move {
            let mut start = [0; 1024];
            while let Ok(1..) = socket.read(&mut start).await {
                if start.starts_with(b"GET /small") {
                    let answer = b"HTTP/1.1 200 OK\r\nCache-Control: max-age=600\r\nContent-Length: 0\r\n\r\n";
                    _ = socket.write_all(answer).await;
                    continue;
                }
                if start.starts_with(b"GET /tunnel") {
                    _ = socket.write_all(b"HTTP/1.1 101 Yes\r\nConnection: upgrade\r\nUpgrade: a\r\n\r\n").await;
                }
                std::future::pending::<()>().await;
            }
        });
    }
}

/// Has a crowd send that much each, as far as seawall takes it, and checks memory and small requests meanwhile.
async fn withstand(count: usize, sent: &[u8]) {
    let listener = listener();
    let seawall = Launch::config(&format!("http://{}", listener.local_addr().unwrap()), SETTINGS_FILE).start().await;
    tokio::spawn(deaf_upstream(listener));
    assert!(seawall.get("/small").await.was_stored());
    let before = peak_mib(&seawall);
    let _crowd: Vec<TcpStream> = join_all((0..count).map(async |_| {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_send_buffer_size(32 << 10).unwrap();
        let mut socket = socket.connect(seawall.address).await.unwrap();
        _ = timeout(Duration::from_secs(2), socket.write_all(sent)).await;
        socket
    }))
    .await;
    for number in 0..10 {
        assert!(seawall.get("/small").await.is_hit());
        assert!(seawall.get(&format!("/small/{number}")).await.was_stored());
    }
    assert_eq!(seawall.admin("GET", "/healthz").await.status, 200);
    let growth = peak_mib(&seawall) - before;
    assert!(growth <= MOST_GROWTH_MIB, "grew by {growth} MiB");
}

#[tokio::test]
async fn unfinished_heads() {
    withstand(CROWD, format!("GET / HTTP/1.1\r\nHost: a\r\nX: {}", "x".repeat(60_000)).as_bytes()).await;
}

#[tokio::test]
async fn requests_that_the_upstream_does_not_answer() {
    withstand(CROWD, b"POST /held HTTP/1.1\r\nHost: a\r\nContent-Length: 0\r\n\r\n").await;
}

#[tokio::test]
async fn uploads_that_the_upstream_does_not_read() {
    let head = b"POST /held HTTP/1.1\r\nHost: a\r\nContent-Length: 9000000\r\n\r\n";
    withstand(400, &[head, &vec![0; 8 << 20][..]].concat()).await;
}

#[tokio::test]
async fn tunnels_that_the_upstream_does_not_read() {
    let head = b"GET /tunnel HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: a\r\n\r\n";
    withstand(400, &[head, &vec![0; 8 << 20][..]].concat()).await;
}

#[tokio::test]
async fn http_2_streams_with_full_windows() {
    let mut sent = [PREFACE, &frame(SETTINGS, 0, 0, b"")].concat();
    for stream in (1..400).step_by(2) {
        sent.extend(frame(HEADERS, END_HEADERS, stream, &head("POST", "/held")));
        sent.extend(frame(DATA, 0, stream, &[0; 300]));
    }
    withstand(50, &sent).await;
}

#[tokio::test]
async fn writes_past_the_budget_wait_or_are_refused_before_they_are_sent() {
    let held = Barrier::new();
    let answer = Reply::ok("done").after(&held);
    let upstream = Upstream::on(listener(), move |_| std::future::ready(answer.clone()));
    let seawall = Seawall::start(&upstream, SETTINGS_FILE).await;
    let before = peak_mib(&seawall);
    let write = || seawall.request("POST", "/orders").header("x-padding", "x".repeat(20_000)).body("order");
    let clients = join_all((0..CROWD).map(|_| write().begin())).await;
    upstream.wait_for_calls(100).await;
    assert_eq!(seawall.request("OPTIONS", "/").header("max-forwards", 0).await.status, 200);
    held.open();
    let responses = join_all(clients.into_iter().map(|client| client.response())).await;
    let (done, refused): (Vec<_>, Vec<_>) = responses.iter().partition(|response| response.status == 200);
    assert!(refused.iter().all(|response| response.status == 503 && response.header("retry-after") == Some("1")));
    assert_eq!(upstream.count(), done.len());
    assert!(peak_mib(&seawall) - before <= MOST_GROWTH_MIB);
}

#[tokio::test]
async fn a_browser_app_can_read_a_refusal_for_want_of_memory() {
    let (held, app) = (Barrier::new(), "https://app.test");
    let answer = Reply::ok("").header("access-control-allow-origin", app).after(&held);
    let upstream = Upstream::on(listener(), move |_| std::future::ready(answer.clone()));
    let seawall = Seawall::start(&upstream, SETTINGS_FILE).await;
    let read =
        |number| seawall.get(&format!("/{number}")).header("origin", app).header("x-padding", "x".repeat(20_000));
    held.open();
    read(0).await;
    held.shut();
    let clients = join_all((1..CROWD).map(|number| read(number).begin())).await;
    let (refused, ..) = select_all(clients.into_iter().map(|client| Box::pin(client.response()))).await;
    assert!(refused.text().contains("no memory"), "{refused:?}");
    let granted = ["access-control-allow-origin", "access-control-expose-headers"].map(|name| refused.header(name));
    assert_eq!((refused.status, granted), (503, [Some(app), Some("Retry-After")]));
}
