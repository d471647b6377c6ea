//! What is particular to HTTP/2: cancelled streams, early answers, and a gRPC upstream that sends calls away.

use bytes::Bytes;
use h2::client::SendRequest;
use http::{Request, Response};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::{Barrier, Launch, Reply, Seawall, Upstream, within};
use crate::protocols::{ask, http2, text};

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
const RESET: u8 = 3;
pub const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// In HPACK: the method, http, the path and the authority `a`.
pub fn head(method: &str, path: &str) -> Vec<u8> {
    [&[2, method.len() as u8], method.as_bytes(), &[0x86, 4, path.len() as u8], path.as_bytes(), b"\x01\x01a"].concat()
}

/// Its kind, its flags and its stream.
async fn next_frame(socket: &mut TcpStream) -> (u8, u8, u32) {
    let mut header = [0; 9];
    within("a frame", socket.read_exact(&mut header)).await.unwrap();
    let [high, middle, low, kind, flags, stream @ ..] = header;
    socket.read_exact(&mut vec![0; u32::from_be_bytes([0, high, middle, low]) as usize]).await.unwrap();
    (kind, flags, u32::from_be_bytes(stream))
}

async fn open_with(seawall: &Seawall, frames: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(seawall.address).await.unwrap();
    socket.write_all(&[PREFACE, &frame(SETTINGS, 0, 0, b""), frames].concat()).await.unwrap();
    socket
}

/// The flags of the answer's head. The connection must last until then.
async fn answer_to(stream: u32, socket: &mut TcpStream) -> u8 {
    loop {
        match next_frame(socket).await {
            (GOAWAY, ..) => panic!("the connection was closed"),
            (HEADERS, flags, number) if number == stream => return flags,
            _ => {}
        }
    }
}

#[tokio::test]
async fn seawalls_own_answer_to_head_has_no_body() {
    let upstream = Upstream::answering(|_| Reply::hang_up()).await;
    let seawall = Seawall::start(&upstream, "").await;
    let mut socket = open_with(&seawall, &frame(HEADERS, END_STREAM | END_HEADERS, 1, &head("HEAD", "/a"))).await;
    assert_eq!(answer_to(1, &mut socket).await, END_STREAM | END_HEADERS);
}

#[tokio::test]
async fn a_burst_of_cancelled_streams_spares_the_others() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|_| Reply::ok(""))).await;
    let seawall = Seawall::start(&upstream, "").await;
    let request = |stream, method| frame(HEADERS, END_STREAM | END_HEADERS, stream, &head(method, "/a"));
    let mut socket = open_with(&seawall, &request(1, "POST")).await;
    upstream.wait_for_calls(1).await;
    seawall.signal(Signal::STOP);
    let cancelled = (1..1500).flat_map(|n| [request(2 * n + 1, "GET"), frame(RESET, 0, 2 * n + 1, &[0, 0, 0, 8])]);
    socket.write_all(&cancelled.collect::<Vec<_>>().concat()).await.unwrap();
    seawall.signal(Signal::CONT);
    socket.write_all(&request(3001, "POST")).await.unwrap();
    upstream.wait_for_calls(2).await;
    held.open();
    answer_to(1, &mut socket).await;
}

async fn by_hand() -> (Seawall, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (Launch::flags(&format!("http://{}", listener.local_addr().unwrap())).start().await, listener)
}

async fn plain_client(seawall: &Seawall) -> SendRequest<Bytes> {
    let (client, connection) = h2::client::handshake(TcpStream::connect(seawall.address).await.unwrap()).await.unwrap();
    tokio::spawn(connection);
    client
}

#[tokio::test]
async fn an_early_success_ends_when_its_upload_does_or_falls_silent() {
    for is_finished in [true, false] {
        let (seawall, listener) = by_hand().await;
        let request = Request::put("http://a/file").header("content-length", 4).body(()).unwrap();
        let (response, mut upload) = plain_client(&seawall).await.send_request(request, false).unwrap();
        let mut app = listener.accept().await.unwrap().0;
        app.read_u8().await.unwrap();
        app.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok").await.unwrap();
        let (head, mut body) = within("the answer", response).await.unwrap().into_parts();
        assert_eq!(head.headers.get("content-length"), None, "it would tell the client that the answer is whole");
        assert_eq!(body.data().await.unwrap().unwrap(), "ok");
        if is_finished {
            upload.send_data("rest".into(), true).unwrap();
            let mut received = Vec::new();
            while !received.ends_with(b"rest") {
                received.push(within("the upload", app.read_u8()).await.unwrap());
            }
        }
        while let Some(piece) = within("the end of the answer", body.data()).await {
            assert!(piece.unwrap().is_empty());
        }
    }
}

/// Reads a whole call, and then sends these frames.
async fn send_a_call_away(listener: &TcpListener, frames: &[u8]) -> TcpStream {
    let mut socket = within("a connection", listener.accept()).await.unwrap().0;
    socket.read_exact(&mut [0; PREFACE.len()]).await.unwrap();
    socket.write_all(&frame(SETTINGS, 0, 0, b"")).await.unwrap();
    while next_frame(&mut socket).await != (DATA, END_STREAM, 1) {}
    socket.write_all(frames).await.unwrap();
    socket
}

#[tokio::test]
async fn a_grpc_call_that_the_upstream_did_not_take_goes_on_a_new_connection() {
    for refusal in [frame(GOAWAY, 0, 0, &[0; 8]), frame(RESET, 0, 1, &[0, 0, 0, 7])] {
        let (seawall, listener) = by_hand().await;
        tokio::spawn(async move {
            let _first = send_a_call_away(&listener, &refusal).await;
            let mut second = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
            let (request, mut responder) = second.accept().await.unwrap().unwrap();
            tokio::spawn(async move {
                let message = request.into_body().data().await.unwrap().unwrap();
                responder.send_response(Response::new(()), false).unwrap().send_data(message, true).unwrap();
            });
            second.accept().await;
        });
        let client = http2(&seawall).await;
        let response = ask(&client, "POST", "/shop.Shops/Buy", &[("content-type", "application/grpc")], "order").await;
        assert_eq!(text(response).await, "order");
    }
}

#[tokio::test]
async fn a_grpc_call_that_the_upstream_may_have_taken_is_not_sent_again() {
    let (seawall, listener) = by_hand().await;
    let client = http2(&seawall).await;
    let call = ask(&client, "POST", "/shop.Shops/Buy", &[("content-type", "application/grpc")], "order");
    let after_the_call = frame(GOAWAY, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 0]);
    let (response, ()) = tokio::join!(call, async { drop(send_a_call_away(&listener, &after_the_call).await) });
    assert_eq!(response.status(), 502);
}

#[tokio::test]
async fn an_upload_that_is_accepted_early_and_then_not_read_is_not_reset() {
    let (seawall, listener) = by_hand().await;
    let request = Request::put("http://a/file").body(()).unwrap();
    let (response, mut upload) = plain_client(&seawall).await.send_request(request, false).unwrap();
    upload.send_data(vec![0; 16 << 20].into(), false).unwrap();
    let mut app = listener.accept().await.unwrap().0;
    app.read_u8().await.unwrap();
    app.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await.unwrap();
    let _answer = within("the answer", response).await.unwrap();
    drop(app);
    // There is room for more only once all before it has been taken.
    upload.reserve_capacity(1);
    let room = within("the upload to be taken", std::future::poll_fn(|cx| upload.poll_capacity(cx))).await;
    assert!(matches!(room, Some(Ok(_))), "{room:?}");
}
