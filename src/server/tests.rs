//! The limits that take minutes, on a paused clock.

use std::io::ErrorKind;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream::iter;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt as _, StreamBody};
use socket2::SockRef;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpSocket, UnixStream};
use tokio::time::{Instant, sleep};

use super::http1::{CROWD, WITH_BUFFERS};
use super::listener_state::{ConnectionSlot, Lifecycle, ListenerState};
use super::{Listener, Peer, Reply, Service, Serving, connection};
use crate::config::Address;
use crate::message::body::Body;
use crate::net::Socket;
use crate::upstream::Failure;

const GET: &str = "GET / HTTP/1.1\r\nHost: a\r\n\r\n";
const LARGE: usize = 8 << 20;
/// A socket holds this as one small write, but the kernel's smallest buffers do not.
const MEDIUM: usize = 16_000;

struct Sample;

impl Service for Sample {
    fn call(&'static self, request: Request<Body>, _: &Peer) -> Reply {
        assert_ne!(request.uri().path(), "/panic-at-once");
        Reply::Later(Box::pin(async move {
            match request.uri().path() {
                "/large" => return Response::new(vec![0; LARGE].into()),
                "/medium" => return Response::new(vec![b'x'; MEDIUM].into()),
                "/cut" => return Response::new(Body::stream(StreamBody::new(iter([Err("cut".into())])))),
                "/panic-later" => panic!("as asked"),
                "/page" => return Response::new(vec![0; 2000].into()),
                "/deaf" => return Response::new("unheard".into()),
                "/echo" => return Response::new(format!("{:?}", request.map(drop)).into()),
                "/brief" => sleep(Duration::from_millis(200)).await,
                "/slow" => sleep(Duration::from_mins(20)).await,
                _ => {}
            }
            match request.collect().await {
                Ok(_) => Response::new("fine".into()),
                Err(error) => Failure::from_upload_error(&error).problem().response(),
            }
        }))
    }
}

/// A paused clock jumps to the next timer even while bytes are in a socket. This keeps the jumps short.
fn slow_the_clock() {
    tokio::spawn(async {
        loop {
            sleep(Duration::from_millis(100)).await;
        }
    });
}

async fn connect(sending: &str, over_limit: bool) -> UnixStream {
    slow_the_clock();
    let (mut client, server) = UnixStream::pair().unwrap();
    let mut slot = ConnectionSlot::take(&ListenerState::new(&Sample, &Address::Unix("a".into())));
    slot.over_limit = over_limit;
    tokio::spawn(connection::serve(Socket::from_fd(server.into_std().unwrap()).unwrap(), None, slot));
    client.write_all(sending.as_bytes()).await.unwrap();
    client
}

/// All that arrives, and the seconds until the connection closes.
async fn rest(client: &mut UnixStream) -> (String, u64) {
    let (began, mut bytes) = (Instant::now(), Vec::new());
    client.read_to_end(&mut bytes).await.unwrap();
    (String::from_utf8_lossy(&bytes).into(), began.elapsed().as_secs())
}

/// Pipelines that many pages and a last request, and reads nothing until the server has written all that it can.
async fn read_late(pages: usize, last: &str) -> String {
    let mut client = connect(&("GET /page HTTP/1.1\r\nHost: a\r\n\r\n".repeat(pages) + last), false).await;
    sleep(Duration::from_secs(10)).await;
    rest(&mut client).await.0
}

#[tokio::test(start_paused = true)]
async fn an_idle_connection_lasts_15_minutes_from_its_last_request() {
    let mut client = connect(GET, false).await;
    sleep(Duration::from_mins(14)).await;
    client.write_all(format!("{GET}\r\n").as_bytes()).await.unwrap();
    let (answers, seconds) = rest(&mut client).await;
    assert_eq!((answers.matches("HTTP/1.1").count(), answers.matches("fine").count()), (2, 2));
    assert!((900..905).contains(&seconds), "{seconds}");
}

/// Sends each piece once the server is done with the one before. Returns the answers without their dates.
async fn converse(pieces: &[&[u8]]) -> String {
    let (mut client, server) = UnixStream::pair().unwrap();
    let slot = ConnectionSlot::take(&ListenerState::new(&Sample, &Address::Unix("a".into())));
    tokio::spawn(connection::serve(Socket::from_fd(server.into_std().unwrap()).unwrap(), None, slot));
    let (mut reader, mut writer) = client.split();
    let sending = async {
        for piece in pieces {
            writer.write_all(piece).await.ok();
            sleep(Duration::from_millis(5)).await;
        }
        writer.shutdown().await.ok();
    };
    let mut answers = Vec::new();
    _ = tokio::join!(sending, reader.read_to_end(&mut answers));
    String::from_utf8_lossy(&answers).lines().filter(|line| !line.starts_with("date:")).collect()
}

async fn gather_a_crowd() -> Vec<UnixStream> {
    let crowd = join_all((0..CROWD).map(|_| connect("GET /slow HTTP/1.1\r\nHost: a\r\n\r\n", false))).await;
    while WITH_BUFFERS.get() < CROWD {
        sleep(Duration::from_millis(1)).await;
    }
    crowd
}

#[tokio::test(start_paused = true)]
async fn in_a_crowd_a_connection_gives_up_its_buffers_with_each_answer() {
    let _crowd = gather_a_crowd().await;
    let mut client = connect("", false).await;
    for _ in 0..3 {
        client.write_all(GET.as_bytes()).await.unwrap();
        assert!(client.read(&mut [0; 1000]).await.unwrap() > 0);
        assert_eq!(WITH_BUFFERS.get(), CROWD);
    }
}

#[tokio::test(start_paused = true)]
async fn a_crowd_changes_no_answer_however_the_requests_are_split() {
    let smuggling = format!("PUT /deaf HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n{GET}", GET.len());
    let requests = [
        GET,
        "\r\n",
        "GET /medium HTTP/1.1\r\nHost: a\r\n\r\n",
        "HEAD /page HTTP/1.1\r\nHost: a\r\n\r\n",
        "GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n",
        "PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\n\r\nabc",
        "PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nX: y\r\n\r\n",
        &smuggling,
    ];
    let mut chance = fastrand::Rng::with_seed(1);
    let scripts: Vec<(String, usize)> = (0..60)
        .map(|_| (GET.to_owned() + &[(); 5].map(|()| chance.choice(requests).unwrap()).concat(), chance.usize(5..90)))
        .collect();
    let answer_all = async || {
        let mut answers = Vec::new();
        for (script, size) in &scripts {
            answers.push(converse(&script.as_bytes().chunks(*size).collect::<Vec<_>>()).await);
        }
        answers
    };
    let alone = answer_all().await;
    let _crowd = gather_a_crowd().await;
    for ((script, alone), crowded) in scripts.iter().zip(alone).zip(answer_all().await) {
        assert!(alone.contains("fine") && crowded == alone, "{script:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_says_so_if_an_unread_body_ends_its_connection() {
    let head = "PUT /deaf HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n";
    for (with_head, later, answers) in [("ab", "", 2), ("a", "b", 1), ("", "ab", 1)] {
        let said = converse(&[format!("{head}{with_head}").as_bytes(), later.as_bytes(), GET.as_bytes()]).await;
        assert_eq!((said.matches("200 OK").count(), said.contains("connection: close")), (answers, answers == 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_head_that_comes_during_an_answer_is_read_like_any_other() {
    let wait = b"GET /brief HTTP/1.1\r\nHost: a\r\n\r\n";
    let escaped = converse(&[wait, b"GET /echo?a<b HTTP/1.1\r\nHost: a\r\n\r\n"]).await;
    assert!(escaped.contains("/echo?a%3Cb"), "{escaped}");
    let split = converse(&[wait, b"GET /echo HTTP/1.1\r\nHost: a\r\nX: ", b"GET /a<b HTTP/1.1\r\n\r\n"]).await;
    assert!(split.contains("GET /a<b HTTP/1.1"), "{split}");
    let both = b"PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n";
    assert!(converse(&[wait, both]).await.contains("not both"));
}

#[tokio::test(start_paused = true)]
async fn an_idle_http_2_connection_is_closed_too() {
    let mut client = connect("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0", false).await;
    let (_, seconds) = rest(&mut client).await;
    assert!((900..910).contains(&seconds), "{seconds}");
}

#[tokio::test(start_paused = true)]
async fn a_head_has_30_seconds_however_it_trickles() {
    for before in ["", GET] {
        let mut client = connect(&format!("{before}GET / HTTP/1.1\r\n"), false).await;
        for _ in 0..5 {
            sleep(Duration::from_secs(5)).await;
            client.write_all(b"X: y\r\n").await.unwrap();
        }
        let (answer, seconds) = rest(&mut client).await;
        assert!(answer.contains("HTTP/1.1 408") && answer.contains("within 30 s"), "{answer}");
        assert!((5..10).contains(&seconds), "{seconds}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_upload_may_be_slow_but_may_not_stop() {
    let mut client = connect("PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n", false).await;
    for _ in 0..3 {
        sleep(Duration::from_secs(50)).await;
        client.write_all(b"x").await.unwrap();
    }
    let (answer, seconds) = rest(&mut client).await;
    assert!(answer.starts_with("HTTP/1.1 408") && answer.contains("60 s"), "{answer}");
    assert!((60..63).contains(&seconds), "{seconds}");
}

#[tokio::test(start_paused = true)]
async fn a_reader_may_be_slow_but_may_not_stop() {
    for (pause, is_complete) in [(50, true), (70, false)] {
        let mut client = connect("GET /large HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n", false).await;
        let mut read = 0;
        for _ in 0..2 {
            sleep(Duration::from_secs(pause)).await;
            read += (&mut client).take(1 << 20).read_to_end(&mut Vec::new()).await.unwrap();
        }
        assert_eq!(read + rest(&mut client).await.0.len() > LARGE, is_complete);
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_answer_is_whole_however_full_the_kernel_is_when_the_connection_ends() {
    let last = "GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
    for count in (10..200).step_by(10) {
        let answers = read_late(count, last).await;
        assert!(answers.ends_with("fine") && answers.matches("HTTP/1.1 200").count() == count + 1, "{count}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cut_off_answer_takes_nothing_from_those_before_it() {
    let last = "GET /cut HTTP/1.1\r\nHost: a\r\n\r\n";
    for count in (10..200).step_by(10) {
        assert_eq!(read_late(count, last).await.matches('\0').count(), count * 2000);
    }
}

#[tokio::test(start_paused = true)]
async fn giving_up_on_the_end_of_an_answer_is_a_reset() {
    slow_the_clock();
    let (listener, client) = (TcpSocket::new_v4().unwrap(), TcpSocket::new_v4().unwrap());
    listener.set_send_buffer_size(1).unwrap();
    client.set_recv_buffer_size(1).unwrap();
    listener.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let listener = listener.listen(1).unwrap();
    let mut client = client.connect(listener.local_addr().unwrap()).await.unwrap();
    client.write_all(b"GET /medium HTTP/1.0\r\n\r\n").await.unwrap();
    let slot = ConnectionSlot::take(&ListenerState::new(&Sample, &Address::Unix("a".into())));
    connection::serve(Socket::new(listener.accept().await.unwrap().0), None, slot).await;
    assert_eq!(
        client.read_to_end(&mut Vec::new()).await.map_err(|error| error.kind()),
        Err(ErrorKind::ConnectionReset)
    );
}

#[tokio::test(start_paused = true)]
async fn a_slow_service_is_not_an_idle_connection() {
    let mut client = connect("GET /slow HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n", false).await;
    assert!(rest(&mut client).await.0.ends_with("fine"));
}

#[tokio::test(start_paused = true)]
async fn a_connection_past_the_limit_is_told_so_and_closed() {
    let (answer, seconds) = rest(&mut connect(GET, true).await).await;
    assert!(answer.starts_with("HTTP/1.1 503") && answer.contains("connection_limit_reached"), "{answer}");
    assert_eq!(seconds, 0);
}

#[tokio::test(start_paused = true)]
async fn a_drain_is_bounded() {
    slow_the_clock();
    let cases = [("", false, 1), (GET, true, 15), ("GET /slow HTTP/1.0\r\n\r\n", false, 31)];
    for (request, repeats, expected) in cases {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let serving = Serving::here(Listener::bind(&Address::Unix(path.clone())).unwrap(), &Sample);
        tokio::spawn(async move {
            while let Ok(mut client) = UnixStream::connect(&path).await {
                client.write_all(request.as_bytes()).await.ok();
                sleep(if repeats { Duration::from_millis(500) } else { Duration::from_hours(1) }).await;
            }
        });
        let began = Instant::now();
        serving.drain().await;
        assert_eq!(began.elapsed().as_secs(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_a_slow_http_2_reader_but_not_for_one_that_has_stopped() {
    slow_the_clock();
    for (pause, is_complete) in [(20, true), (70, false)] {
        let (mut client, server) = UnixStream::pair().unwrap();
        SockRef::from(&server).set_send_buffer_size(1).unwrap();
        let state = ListenerState::new(&Sample, &Address::Unix("a".into()));
        tokio::spawn(connection::serve(
            Socket::from_fd(server.into_std().unwrap()).unwrap(),
            None,
            ConnectionSlot::take(&state),
        ));
        client.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await.unwrap();
        // A HEADERS frame. In HPACK: GET, http, the path and the authority a.
        client.write_all(b"\0\0\x0e\x01\x05\0\0\0\x01\x82\x86\x04\x07/medium\x01\x01a").await.unwrap();
        sleep(Duration::from_secs(1)).await;
        state.lifecycle.store(Lifecycle::Closing);
        sleep(Duration::from_secs(pause)).await;
        let (answer, seconds) = rest(&mut client).await;
        assert_eq!(answer.contains(&"x".repeat(MEDIUM)), is_complete);
        assert!(seconds < 3, "{seconds}");
    }
}

const PREFACE: &str = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

async fn http2() -> h2::client::SendRequest<Bytes> {
    let mut builder = h2::client::Builder::new();
    let handshake = builder.initial_connection_window_size(1 << 20).handshake(connect("", false).await);
    let (client, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    client
}

async fn get(client: &h2::client::SendRequest<Bytes>, path: &str) -> Response<h2::RecvStream> {
    let request = Request::get(format!("http://a{path}")).body(()).unwrap();
    client.clone().ready().await.unwrap().send_request(request, true).unwrap().0.await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_panic_is_a_500_on_a_connection_that_goes_on() {
    for path in ["/panic-at-once", "/panic-later"] {
        let answers = converse(&[format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n").as_bytes(), GET.as_bytes()]).await;
        assert!(answers.starts_with("HTTP/1.1 500") && answers.ends_with("fine"), "{answers}");
        let client = http2().await;
        assert_eq!(get(&client, path).await.status(), StatusCode::INTERNAL_SERVER_ERROR);
        assert_eq!(get(&client, "/").await.status(), StatusCode::OK);
    }
}

#[tokio::test(start_paused = true)]
async fn an_http_2_head_has_30_seconds_whatever_other_streams_do() {
    let slow = b"\0\0\x0c\x01\x05\0\0\0\x01\x82\x86\x04\x05/slow\x01\x01a";
    // Part of a frame's header, part of its payload, and a frame that promises another.
    for unfinished in [&b"\0\0"[..], b"\0\0\x20\x01\x05\0\0\0\x03\x82", b"\0\0\x01\x01\x01\0\0\0\x03\x82"] {
        let mut client = connect(PREFACE, false).await;
        client.write_all(&[&slow[..], unfinished].concat()).await.unwrap();
        let (_, seconds) = rest(&mut client).await;
        assert!((30..33).contains(&seconds), "{seconds}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_http_2_stream_may_be_read_slowly_but_not_left_unread() {
    for (pause, is_complete) in [(5, true), (7, false)] {
        let client = http2().await;
        let mut body = get(&client, "/large").await.into_body();
        for _ in 0..pause {
            sleep(Duration::from_secs(10)).await;
            assert_eq!(get(&client, "/").await.status(), StatusCode::OK);
        }
        let mut read = 0;
        while let Some(Ok(piece)) = body.data().await {
            read += piece.len();
            _ = body.flow_control().release_capacity(piece.len());
        }
        assert_eq!(read == LARGE, is_complete);
    }
}

#[tokio::test(start_paused = true)]
async fn what_arrives_during_a_pause_is_not_late() {
    for (before, during) in [("GET / HTTP/1.0\r\n", "\r\n"), ("PUT / HTTP/1.0\r\nContent-Length: 1\r\n\r\n", "x")] {
        let mut client = connect(before, false).await;
        sleep(Duration::from_secs(1)).await;
        tokio::time::advance(Duration::from_mins(5)).await;
        client.write_all(during.as_bytes()).await.unwrap();
        assert!(rest(&mut client).await.0.ends_with("fine"));
    }
}

#[tokio::test(start_paused = true)]
async fn near_the_limit_idle_connections_make_room_for_new_ones() {
    slow_the_clock();
    let directory = tempfile::tempdir().unwrap();
    let address = Address::Unix(directory.path().join("socket"));
    let mut state = ListenerState::new(&Sample, &address);
    std::sync::Arc::get_mut(&mut state).unwrap().max_connections = 8;
    tokio::spawn(super::serving::accept(
        Listener::bind(&address).unwrap(),
        state,
        vec![tokio::runtime::Handle::current()],
    ));
    let mut clients = Vec::new();
    for _ in 0..20 {
        let mut client = UnixStream::connect(directory.path().join("socket")).await.unwrap();
        client.write_all(GET.as_bytes()).await.unwrap();
        let mut answer = [0; 12];
        client.read_exact(&mut answer).await.unwrap();
        assert_eq!(&answer, b"HTTP/1.1 200");
        clients.push(client);
        sleep(Duration::from_secs(2)).await;
    }
}
