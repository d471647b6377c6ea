//! Generated requests go to the upstream directly and through seawall. Only what a proxy must change may differ.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::harness::{Call, Connection, Headers, Reply, Request, Seawall, Upstream};

const CASES: u64 = 600;
const METHODS: [&str; 11] =
    ["GET", "GET", "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY", "PURGE"];
const SEGMENTS: [&str; 14] =
    ["shops", "007", "", ".", "..", "%2F", "%zz", "A.json", "a;b=c", "a+b", "{x}", "caf%C3%A9", "café", "*:@!$&'(),="];
const QUERIES: [&str; 8] = ["", "?", "?b=1&a=2", "?a=1&a=1", "?q=a+b%20c", "?f[x]={a:1}|^", "??/", "?utm_source=x&&"];
const VALUES: [&str; 8] = ["1", "", "a, b", "\"x, y\"", "a=1; b=2", "Bearer abc.def", "naïve", "tab\there"];
const HOSTS: [&str; 4] = ["api.test", "API.test:80", "[::1]:8080", "api.test."];
const STATUSES: [u16; 12] = [200, 200, 200, 201, 204, 302, 400, 404, 418, 500, 503, 599];
const REQUEST_NAMES: &str = "Accept Accept-Encoding Accept-Language Authorization Cookie Origin X-Api-Key X-Twice \
    x_under User-Agent traceparent Cache-Control Pragma Content-Type X-Forwarded-Proto Forwarded Referer";
const RESPONSE_NAMES: &str = "Set-Cookie Set-Cookie Vary ETag Location Link X-Twice Content-Type Server Warning";
/// Framing, and what seawall says that it adds.
const MAY_DIFFER: [&str; 6] = ["content-length", "transfer-encoding", "via", "x-forwarded-for", "cache-status", "date"];

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn fields(rng: &mut Rng, names: &'static str) -> Vec<(&'static str, &'static str)> {
    let names: Vec<_> = names.split_whitespace().collect();
    (0..rng.usize(..8)).map(|_| (pick(rng, &names), pick(rng, &VALUES))).collect()
}

fn pieces(rng: &mut Rng) -> Vec<Vec<u8>> {
    let piece = |rng: &mut Rng| {
        let mut bytes = vec![0; pick(rng, &[1, 7, 300, 9_000, 70_000])];
        rng.fill(&mut bytes);
        bytes
    };
    (0..rng.usize(..4)).map(|_| piece(rng)).collect()
}

fn request(seed: u64, to: std::net::SocketAddr) -> Request {
    let rng = &mut Rng::with_seed(seed);
    let path: String = (0..rng.usize(..4)).map(|_| format!("/{}", pick(rng, &SEGMENTS))).collect();
    let target = format!("/{seed}{path}{}", pick(rng, &QUERIES));
    let request = Request::new(to, pick(rng, &METHODS), &target).header("Host", pick(rng, &HOSTS));
    let request = fields(rng, REQUEST_NAMES).into_iter().fold(request, |request, (n, v)| request.header(n, v));
    match rng.u8(..4) {
        0 => request.body(pieces(rng).concat()),
        1 => {
            let chunks = pieces(rng).into_iter().chain([Vec::new()]);
            let body =
                chunks.flat_map(|chunk| [format!("{:X}\r\n", chunk.len()).into(), chunk, b"\r\n".into()].concat());
            request.header("Transfer-Encoding", "chunked").body(body.collect::<Vec<_>>())
        }
        _ => request,
    }
}

/// The same for both sendings of a request. It states no lifetime, so seawall must pass it on.
fn reply(call: Call) -> Reply {
    let rng = &mut Rng::with_seed(!call.path().split('/').nth(1).unwrap().parse::<u64>().unwrap());
    let reply = Reply::status(pick(rng, &STATUSES));
    let reply = fields(rng, RESPONSE_NAMES).into_iter().fold(reply, |reply, (name, value)| reply.header(name, value));
    let add = if rng.bool() { Reply::chunk } else { Reply::body };
    pieces(rng).into_iter().chain([call.body]).fold(reply, add)
}

/// Lines with one name keep their order; among names, order has no meaning.
fn comparable(headers: &Headers) -> BTreeMap<String, Vec<&str>> {
    let names = headers.0.iter().map(|(name, _)| name.to_lowercase()).filter(|name| !MAY_DIFFER.contains(&&**name));
    names.map(|name| (name.clone(), headers.all(&name))).collect()
}

#[tokio::test]
async fn nothing_else_differs_in_either_direction() {
    let upstream = Upstream::answering(reply).await;
    let seawall = Seawall::start(&upstream, "").await;
    let (mut direct, mut proxied) = (Connection::open(upstream.address).await, seawall.connect().await);
    for seed in 0..CASES {
        let (expected, sent) = (direct.send(request(seed, upstream.address)).await, upstream.last_call());
        let (response, call) = (proxied.send(request(seed, seawall.address)).await, upstream.last_call());
        let case = format!("{} {}: {response:?}", sent.method, sent.target);

        assert_eq!((call.nth, &call.method, &call.target), (2, &sent.method, &sent.target), "{case}");
        assert_eq!(comparable(&call.headers), comparable(&sent.headers), "{case}");
        assert!(call.body == sent.body, "the request's body: {case}");
        assert_eq!(response.status, expected.status, "{case}");
        assert_eq!(comparable(&response.headers), comparable(&expected.headers), "{case}");
        assert!(response.body == expected.body, "the response's body: {case}");
        for (length, kept) in [(&sent.headers, &call.headers), (&expected.headers, &response.headers)] {
            let length = length.get("content-length");
            assert!(length.is_none() || length == kept.get("content-length"), "Content-Length: {case}");
        }
    }
}
