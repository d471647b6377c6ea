//! Redis behind TLS and passwords, through a failover too.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::fleet::{ROUTES, instances};
use crate::fleet_outages::until_shared;
use crate::harness::*;

const PASSWORD: &str = "requirepass hush\nmasterauth hush";

/// NAME.crt and NAME.key for the authority `ca`, for `server` and `client`, which it signed, and for the self-signed
/// `self`. Each is for the name localhost, and for no IP address.
struct Certificates(TempDir);

impl Certificates {
    fn new() -> Certificates {
        let files = Certificates(tempfile::tempdir().unwrap());
        let parameters = |name: &str| {
            let mut parameters = CertificateParams::new(["localhost".into()]).unwrap();
            parameters.distinguished_name.push(DnType::CommonName, name);
            parameters
        };
        let (mut authority, key) = (parameters("ca"), KeyPair::generate().unwrap());
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        files.save("ca.key", key.serialize_pem());
        let authority = CertifiedIssuer::self_signed(authority, key).unwrap();
        files.save("ca.crt", authority.pem());
        for name in ["server", "client", "self"] {
            let key = KeyPair::generate().unwrap();
            let certificate = match name {
                "self" => parameters(name).self_signed(&key),
                _ => parameters(name).signed_by(&key, &authority),
            };
            files.save(&format!("{name}.crt"), certificate.unwrap().pem());
            files.save(&format!("{name}.key"), key.serialize_pem());
        }
        files
    }

    fn save(&self, file: &str, text: String) {
        std::fs::write(self.path(file), text).unwrap();
    }

    fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    /// Lines of redis.conf. By default, Redis asks for a client certificate.
    fn serving(&self, name: &str) -> String {
        let (ca, stem) = (self.path("ca.crt"), self.path(name));
        format!(
            "tls-port SPARE_PORT\ntls-replication yes\ntls-cluster yes\ntls-ca-cert-file {ca}\n\
             tls-cert-file {stem}.crt\ntls-key-file {stem}.key\n"
        )
    }

    /// Keys of the `[redis]` table.
    fn trusting(&self, file: &str) -> String {
        let (ca, stem) = (self.path(file), self.path("client"));
        format!("ca = '{ca}', cert = '{stem}.crt', key = '{stem}.key'")
    }
}

#[tokio::test]
async fn a_self_signed_certificate_works_however_its_file_was_saved() {
    let (files, upstream) = (Certificates::new(), Upstream::answering(obliging).await);
    let redis = Redis::start_with(Deployment::Single, &files.serving("self"), "").await;
    let pem = std::fs::read_to_string(files.path("self.crt")).unwrap();
    files.save("windows.crt", format!("\u{feff}{}\r\n", pem.replace('\n', "\r\n")));
    let [a, b] = instances(&upstream, &(redis.config(&files.trusting("windows.crt")) + ROUTES)).await;
    until_shared(&a, &b).await;
}

#[tokio::test]
async fn ca_replaces_the_roots_of_the_system() {
    let (files, upstream) = (Certificates::new(), Upstream::answering(obliging).await);
    let redis = Redis::start_with(Deployment::Single, &(files.serving("server") + "tls-auth-clients no"), "").await;
    let start = async |keys: &str, system_roots: &str| {
        let launch = Launch::config(&upstream.url(), &(redis.config(keys) + ROUTES));
        launch.env("SSL_CERT_FILE", &files.path(system_roots)).start().await
    };
    until_shared(&start("", "ca.crt").await, &start(&files.trusting("ca.crt"), "missing.crt").await).await;
    start(&files.trusting("self.crt"), "ca.crt").await.wait_for_log("its certificate is not trusted").await;
}

#[tokio::test]
async fn a_failed_handshake_is_logged_with_its_fix() {
    let (files, upstream) = (Certificates::new(), Upstream::answering(obliging).await);
    for (served, keys, host, fix) in [
        ("ca", files.trusting("ca.crt"), "localhost", "basicConstraints=CA:FALSE"),
        ("server", files.trusting("ca.crt"), "127.0.0.1", "subjectAltName"),
        ("server", format!("ca = '{}'", files.path("ca.crt")), "localhost", "redis.cert and redis.key"),
    ] {
        let redis = Redis::start_with(Deployment::Single, &files.serving(served), "").await;
        let seawall = Seawall::start(&upstream, &(redis.config(&keys).replace("localhost", host) + ROUTES)).await;
        seawall.wait_for_log("Redis is out of reach").await;
        assert!(seawall.log().contains(fix), "{}", seawall.log());
        assert!(seawall.get("/rows/1").await.was_stored());
    }
}

#[tokio::test]
async fn a_fleet_follows_a_sentinel_failover() {
    let (files, upstream) = (Certificates::new(), Upstream::answering(obliging).await);
    let sentinels = files.serving("server") + "requirepass other\nsentinel auth-pass main hush";
    let redis = Redis::start_with(Deployment::Sentinel, &(files.serving("server") + PASSWORD), &sentinels).await;
    let config = redis.config(&(files.trusting("ca.crt") + ", password = 'hush'")) + ROUTES;
    let [a, b] = instances(&upstream, &config).await;
    until_shared(&a, &b).await;
    redis.fail_over().await;
    recovers(&a, &b).await;
}

/// The nodes announce IP addresses, which their certificate does not list.
#[tokio::test]
async fn a_fleet_follows_a_cluster_failover() {
    let (files, upstream) = (Certificates::new(), Upstream::answering(obliging).await);
    let settings = files.serving("server") + PASSWORD;
    let mut redis = Redis::start_with(Deployment::Cluster, &settings, "").await;
    let [a, b] = instances(&upstream, &(redis.config(&files.trusting("ca.crt")) + ROUTES)).await;
    until_shared(&a, &b).await;
    let heads = redis.on_masters::<Vec<String>>("KEYS test:head:*").await;
    let holder = heads.iter().position(|keys| !keys.is_empty()).unwrap();
    let replica = redis.cluster_replica(holder, &settings).await;
    redis.servers[holder].kill();
    replica.call::<()>("CLUSTER FAILOVER TAKEOVER").await;
    recovers(&a, &b).await;
}

async fn recovers(a: &Seawall, b: &Seawall) {
    for seawall in [a, b] {
        eventually("the failover to be noticed", async || {
            seawall.get("/rows/0").await;
            seawall.log().contains("failed over")
        })
        .await;
    }
    until_shared(a, b).await;
    b.assert_ends(a.request("PUT", "/rows/1"), &["/rows/1"], &["/rows/2"]).await;
    assert!(!a.log().contains("hush"));
}
