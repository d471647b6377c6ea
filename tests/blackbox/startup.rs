//! Starting with flags, with a file, and with something wrong.

use tokio::net::{TcpListener, TcpSocket};

use crate::harness::*;

#[tokio::test]
async fn flags_alone_cache_everything_but_health_paths() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::with_flags(&upstream, &["--ttl", "30s"]).await;
    let cached = ["/", "/shops", "/shops/7/items?page=2", "/health-foods"];
    let all = [&cached[..], &["/health", "/healthz", "/readyz", "/livez", "/metrics", "/actuator/health"]].concat();
    seawall.hits_among(&all).await;
    assert_eq!(seawall.hits_among(&all).await, cached);
    assert_eq!(seawall.admin("GET", "/healthz").await.status, 200);
}

#[tokio::test]
async fn flags_override_the_file_and_the_file_reads_the_environment() {
    let (in_file, in_flag) = (Upstream::answering(obliging).await, Upstream::answering(obliging).await);
    let launch = || Launch::config("${API_URL}", "").env("API_URL", &in_file.url());
    launch().start().await.get("/a").await;
    let seawall = launch().args(&["--upstream", &in_flag.url(), "--ttl", "5m"]).start().await;
    seawall.prime(&["/a"]).await;
    assert_eq!((in_file.count(), in_flag.count()), (1, 1));
}

#[tokio::test]
async fn a_taken_port_says_so() {
    let upstream = Upstream::answering(obliging).await;
    let holder = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let taken = holder.local_addr().unwrap().to_string();
    for (listen, admin) in [(&*taken, "127.0.0.1:0"), ("127.0.0.1:0", &*taken)] {
        let (code, printed) = run(&["--upstream", &upstream.url(), "--listen", listen, "--admin", admin]).await;
        assert!(code != 0 && printed.contains(&taken) && printed.contains("in use"), "{code}: {printed}");
    }
}

#[tokio::test]
async fn an_upstream_that_is_down_at_start_delays_only_its_own_requests() {
    // Bound but not listening: the port is ours, and refuses connections.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let seawall = Launch::config(&format!("http://{}", socket.local_addr().unwrap()), CATCH_ALL).start().await;
    assert_problem(&seawall.get("/a").await, 502);

    let _upstream = Upstream::on(socket.listen(16).unwrap(), async |call| obliging(call));
    assert_eq!(seawall.get("/a").await.text(), "v1");
}

#[tokio::test]
async fn a_silent_upstream_ends_in_504() {
    let upstream = Upstream::answering(Barrier::new().holding(obliging)).await;
    let seawall = Seawall::start(&upstream, &format!("upstream.timeout = '200ms'\n{CATCH_ALL}")).await;
    for method in ["GET", "POST"] {
        assert_problem(&seawall.request(method, "/a").await, 504);
    }
}

#[track_caller]
fn assert_problem(response: &Response, status: u16) {
    assert_eq!((response.status, response.header("content-type")), (status, Some("application/problem+json")));
    assert_eq!(response.json()["status"], status);
    assert!(response.header("proxy-status").unwrap().starts_with("seawall; error="), "{response:?}");
}
