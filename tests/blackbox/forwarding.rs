//! What passes through, what is added, and what a client is told when the upstream fails.

use rustix::process::Signal;
use tokio::net::TcpSocket;

use crate::harness::{Barrier, Launch, Reply, Response, Seawall, Upstream, eventually, outlive};

/// With one worker there is one pool, so a test knows which connection is reused.
const ONE_POOL: &str = "workers = 1";

#[track_caller]
fn assert_problem(response: &Response, status: u16, error: &str) {
    assert_eq!(response.status, status, "{response:?}");
    assert_eq!(response.header("proxy-status"), Some(&*format!("seawall; error={error}")));
    assert_eq!(response.header("content-type"), Some("application/problem+json"));
    assert_eq!(response.json()["status"], status);
}

#[tokio::test]
async fn hop_by_hop_headers_stop_at_seawall() {
    let upstream = Upstream::answering(|_| {
        let reply = Reply::ok("hi").header("connection", "X-Inner, content-length").header("x-inner", "1");
        reply.header("keep-alive", "timeout=5").header("upgrade", "h2").header("x-kept", "1")
    })
    .await;
    let seawall = Seawall::start(&upstream, "").await;
    let request = seawall.request("POST", "/a").header("connection", "x-outer, Host, Content-Length").body("data");
    let request = request.header("x-outer", "1").header("keep-alive", "300").header("proxy-connection", "keep-alive");
    let response = request.header("upgrade", "websocket").header("te", "gzip, trailers").await;

    let call = upstream.last_call();
    for name in ["x-outer", "keep-alive", "proxy-connection", "upgrade"] {
        assert_eq!(call.header(name), None, "{name}");
    }
    assert_eq!(call.headers.all("connection"), ["TE"]);
    assert_eq!((call.header("host"), call.header("te"), call.text()), (Some("api.test"), Some("trailers"), "data"));
    for name in ["connection", "x-inner", "keep-alive", "upgrade"] {
        assert_eq!(response.header(name), None, "{name}");
    }
    assert_eq!((response.header("x-kept"), response.text()), (Some("1"), "hi"));
}

#[tokio::test]
async fn via_and_x_forwarded_for_are_appended() {
    let upstream = Upstream::answering(|_| Reply::ok("")).await;
    let seawall = Seawall::start(&upstream, "").await;
    seawall.get("/a").await;
    assert_eq!(upstream.last_call().headers.all("via"), ["1.1 seawall"]);
    assert_eq!(upstream.last_call().headers.all("x-forwarded-for"), ["127.0.0.1"]);

    let request = seawall.get("/b").header("via", "1.1 edge").header("x-forwarded-for", "192.0.2.1");
    request.header("x-forwarded-for", "192.0.2.2").await;
    assert_eq!(upstream.last_call().headers.all("via"), ["1.1 edge, 1.1 seawall"]);
    assert_eq!(upstream.last_call().headers.all("x-forwarded-for"), ["192.0.2.1, 192.0.2.2, 127.0.0.1"]);
}

#[tokio::test]
async fn an_absolute_target_names_the_host() {
    let upstream = Upstream::answering(|_| Reply::ok("")).await;
    let seawall = Seawall::start(&upstream, "").await;
    for (sent, target) in [("/a?b", "/a?b"), ("", "/"), ("?b", "/?b")] {
        seawall.get(&format!("http://shop.test:81{sent}")).await;
        let call = upstream.last_call();
        assert_eq!((&*call.target, call.headers.all("host")), (target, vec!["shop.test:81"]));
    }
    seawall.request("OPTIONS", "*").await;
    assert_eq!(upstream.last_call().target, "*");
}

#[tokio::test]
async fn upstream_connections_are_reused_after_every_kind_of_body() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/chunked" => Reply::status(200).chunk("a").chunk("b"),
        "/large" => Reply::ok(vec![b'x'; 1 << 20]),
        "/empty" => Reply::status(204),
        _ => Reply::ok("small"),
    })
    .await;
    let seawall = Seawall::start(&upstream, ONE_POOL).await;
    for target in ["/small", "/chunked", "/large", "/empty", "/last"] {
        seawall.get(target).await;
    }
    assert!(upstream.calls().iter().all(|call| call.connection == 1), "{:?}", upstream.calls());
}

#[tokio::test]
async fn a_read_is_retried_when_a_reused_connection_drops_and_a_write_never_is() {
    let upstream = Upstream::answering(|call| match (call.path(), call.nth) {
        ("/racy", 1) => Reply::hang_up(),
        _ => Reply::ok("fine").header("keep-alive", "timeout=60"),
    })
    .await;
    let seawall = Seawall::start(&upstream, ONE_POOL).await;
    seawall.get("/warm").await;
    assert_eq!(seawall.get("/racy").await.text(), "fine");
    assert_eq!(upstream.count_of("/racy"), 2);

    for (method, body) in [("POST", "data"), ("PUT", "data"), ("DELETE", "")] {
        seawall.get("/warm").await;
        let (before, reused) = (upstream.count(), upstream.last_call().connection);
        assert_problem(&seawall.request(method, "/racy").body(body).await, 502, "connection_terminated");
        assert_eq!((upstream.count(), upstream.last_call().connection), (before + 1, reused));
    }
}

#[tokio::test]
async fn a_read_is_not_retried_when_a_new_connection_drops() {
    let upstream = Upstream::answering(|_| Reply::hang_up()).await;
    let seawall = Seawall::start(&upstream, "").await;
    assert_problem(&seawall.get("/a").await, 502, "connection_terminated");
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_connection_is_not_reused_past_its_keep_alive_time() {
    let upstream = Upstream::answering(|_| Reply::ok("").header("keep-alive", "max=9, timeout=0")).await;
    let seawall = Seawall::start(&upstream, ONE_POOL).await;
    seawall.request("POST", "/a").await;
    seawall.request("POST", "/a").await;
    assert_eq!(upstream.last_call().connection, 2);
}

#[tokio::test]
async fn requests_recover_when_the_upstream_comes_back() {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://localhost:{}", socket.local_addr().unwrap().port());
    let seawall = Launch::config(&url, "").start().await;
    for _ in 0..20 {
        assert_problem(&seawall.get("/a?token=secret").await, 502, "connection_refused");
    }
    seawall.wait_for_log("refused the connection").await;
    assert!(seawall.log().matches("refused the connection").count() < 10, "{}", seawall.log());
    assert!(!seawall.log().contains("secret"));

    let _upstream = Upstream::on(socket.listen(16).unwrap(), async |_| Reply::ok("back"));
    eventually("an answer", async || seawall.get("/a").await.text() == "back").await;
}

#[tokio::test]
async fn a_silent_upstream_is_a_504() {
    let never = Barrier::new();
    let upstream = Upstream::answering(never.holding(|_| Reply::ok(""))).await;
    let seawall = Seawall::start(&upstream, "upstream.timeout = '500ms'").await;
    let (read, write) = tokio::join!(seawall.get("/a"), seawall.request("POST", "/b").body("data"));
    assert_problem(&read, 504, "http_response_timeout");
    assert_problem(&write, 504, "http_response_timeout");
}

#[tokio::test]
async fn a_malformed_reply_is_a_502() {
    const REPLIES: [&str; 7] = [
        "hello\r\n\r\n",
        "HTTP/1.1 20 OK\r\n\r\n",
        "HTTP/1.1 200 OK\r\nno colon\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n",
    ];
    let upstream = Upstream::answering(|call| Reply::raw(REPLIES[call.target[1..].parse::<usize>().unwrap()])).await;
    let seawall = Seawall::start(&upstream, "").await;
    for number in 0..REPLIES.len() {
        assert_problem(&seawall.get(&format!("/{number}")).await, 502, "http_protocol_error");
    }
}

#[tokio::test]
async fn a_chunked_reply_loses_a_length_that_contradicts_it() {
    let reply = "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nall\r\n0\r\n\r\n";
    let upstream = Upstream::answering(move |_| Reply::raw(reply)).await;
    assert_eq!(Seawall::start(&upstream, "").await.get("/a").await.text(), "all");
}

#[tokio::test]
async fn bytes_after_a_response_reach_no_other_request() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/long" => {
            Reply::raw("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhiHTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n!")
        }
        _ => Reply::ok("mine"),
    })
    .await;
    let seawall = Seawall::start(&upstream, ONE_POOL).await;
    assert_eq!(seawall.get("/long").await.text(), "hi");
    assert_eq!(seawall.request("POST", "/next").await.text(), "mine");
}

#[tokio::test]
async fn interim_responses_and_an_http_1_0_upstream_are_understood() {
    let reply = "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.0 200 OK\r\nX-Folded: a\r\n b\r\n\r\nto the end";
    let upstream = Upstream::answering(move |_| Reply::raw(reply).close()).await;
    let seawall = Seawall::start(&upstream, "").await;
    let mut connection = seawall.connect().await;
    for _ in 0..2 {
        let response = connection.send(seawall.get("/a")).await;
        assert_eq!((response.status, response.text(), response.header("x-folded")), (200, "to the end", Some("a b")));
    }
}

#[tokio::test]
async fn te_is_forwarded_as_an_option_of_the_new_connection() {
    let upstream = Upstream::answering(|_| Reply::ok("")).await;
    let seawall = Seawall::start(&upstream, "").await;
    seawall.request("POST", "/a").header("connection", "TE").header("te", "trailers").await;
    let call = upstream.last_call();
    assert_eq!((call.header("te"), call.header("connection")), (Some("trailers"), Some("TE")));
    seawall.request("POST", "/a").header("connection", "TE").header("te", "gzip").await;
    let call = upstream.last_call();
    assert_eq!((call.header("te"), call.header("connection")), (None, None));
}

#[tokio::test]
async fn max_forwards_counts_down_and_ends_at_seawall() {
    let upstream = Upstream::answering(|_| Reply::ok("")).await;
    let seawall = Seawall::start(&upstream, "").await;
    let options = seawall.request("OPTIONS", "*").header("max-forwards", 0).await;
    assert!(options.status == 200 && options.header("allow").unwrap().contains("GET"), "{options:?}");
    let trace = seawall.request("TRACE", "/a").header("max-forwards", 0).header("x-api-key", "secret").await;
    assert_eq!(trace.text(), "TRACE /a HTTP/1.1\r\nhost: api.test\r\nmax-forwards: 0\r\n\r\n");
    assert_eq!(upstream.count(), 0);

    let cases = [
        ("OPTIONS", "1", "0"),
        ("TRACE", "10", "9"),
        ("TRACE", "99999999999999999999999", "18446744073709551614"),
        ("OPTIONS", "-1", "-1"),
        ("POST", "0", "0"),
    ];
    for (method, sent, forwarded) in cases {
        seawall.request(method, "/a").header("max-forwards", sent).await;
        assert_eq!(upstream.last_call().header("max-forwards"), Some(forwarded));
    }
}

#[tokio::test]
async fn every_405_lists_the_allowed_methods() {
    let upstream = Upstream::answering(|_| Reply::ok("")).await;
    let seawall = Seawall::start(&upstream, "").await;
    let cases = [
        (seawall.request("CONNECT", "api.test:443"), "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS, TRACE, QUERY"),
        (seawall.admin("CONNECT", "api.test:443"), "GET, HEAD, POST"),
        (seawall.admin("DELETE", "/stats"), "GET, HEAD"),
        (seawall.admin("GET", "/purge"), "POST"),
    ];
    for (request, allowed) in cases {
        let response = request.await;
        assert_eq!((response.status, response.header("allow")), (405, Some(allowed)));
    }
}

#[tokio::test]
async fn answers_that_arrive_while_seawall_is_paused_are_delivered() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|_| Reply::ok("done"))).await;
    let seawall = Seawall::start(&upstream, "upstream.timeout = '2s'").await;
    let mut clients = Vec::new();
    for number in 0..20 {
        clients.push(seawall.request("POST", &format!("/orders/{number}")).begin().await);
    }
    upstream.wait_for_calls(clients.len()).await;
    seawall.signal(Signal::STOP);
    held.open();
    outlive(2200).await;
    seawall.signal(Signal::CONT);
    for client in clients {
        assert_eq!(client.response().await.text(), "done");
    }
}
