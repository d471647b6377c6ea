//! The log tells of requests and errors, keeps secrets, and never holds up a request.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt as _, BufReader};

use crate::harness::{CATCH_ALL, Connection, Launch, Request, Seawall, Upstream, command, obliging, within};

const TRACE: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

fn lines(seawall: &Seawall, text: &str) -> Vec<Value> {
    seawall.log().lines().filter(|line| line.contains(text)).map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn the_access_log_has_a_line_for_each_request_and_no_secret() {
    let upstream = Upstream::answering(obliging).await;
    let launch = Launch::config(&upstream.url(), CATCH_ALL).args(&["--access-log"]).env("SEAWALL_LOG", "trace");
    let seawall = launch.start().await;
    let request = seawall.get("/a\"b;jsessionid=SECRET?key=SECRET").header("traceparent", TRACE);
    let request = request.header("authorization", "Bearer SECRET").header("cookie", "sid=SECRET");
    request.clone().await;
    assert_eq!(upstream.last_call().header("traceparent"), Some(TRACE));
    request.await;
    seawall.request("DELETE", "/last").header("traceparent", "00-SECRET-00").await;
    seawall.wait_for_log("/last").await;

    let lines = lines(&seawall, r#""message":"request""#);
    let told = |line: &Value| json!([line["method"], line["path"], line["status"], line["outcome"], line["trace_id"]]);
    let expected = json!([
        ["GET", "/a\"b", 200, "miss", &TRACE[3..35]],
        ["GET", "/a\"b", 200, "hit", &TRACE[3..35]],
        ["DELETE", "/last", 200, "write", null],
    ]);
    assert_eq!(lines.iter().map(told).collect::<Value>(), expected);
    assert_eq!((&lines[0]["route"], &lines[0]["client"]), (&json!("/{*rest}"), &json!("127.0.0.1")));
    assert!(!seawall.log().contains("SECRET"), "{}", seawall.log());
}

#[tokio::test]
async fn a_repeated_error_is_summarised_and_requests_are_not_logged_unasked() {
    let seawall = Launch::flags("http://127.0.0.1:1").start().await;
    for number in 0..100 {
        assert_eq!(seawall.get(&format!("/{number}")).await.status, 502);
    }
    let told = || lines(&seawall, "refused the connection");
    let total = || told().iter().map(|line| line["repeated"].as_u64().unwrap_or(1)).sum::<u64>();
    crate::harness::eventually("every error to be told of", async || total() == 100).await;
    assert!(told().len() <= 20, "{}", seawall.log());
    assert!(lines(&seawall, r#""message":"request""#).is_empty());
}

#[tokio::test]
async fn a_log_that_nobody_reads_holds_up_no_request() {
    let upstream = Upstream::answering(obliging).await;
    let mut command = tokio::process::Command::from(command());
    command.args(["--upstream", &upstream.url(), "--listen", "127.0.0.1:0", "--ttl", "5m", "--access-log"]);
    let mut child = command.stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    let mut next_with = async |text: &str| loop {
        let line = within(text, log.next_line()).await.unwrap().unwrap();
        if line.contains(text) {
            break serde_json::from_str::<Value>(&line).unwrap();
        }
    };
    let address = next_with("listening").await["address"].as_str().unwrap().parse().unwrap();

    // Three times what the pipe and the queue hold.
    let (mut connection, request) = (Connection::open(address).await, Request::new(address, "GET", &"/a".repeat(500)));
    for _ in 0..3000 {
        assert_eq!(connection.send(request.clone()).await.status, 200);
    }
    assert!(next_with("log lines were dropped").await["lost"].as_u64().unwrap() > 1000);
}
