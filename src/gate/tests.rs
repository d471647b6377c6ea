//! The gate as a whole, over a file of ids.

use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCESS_CONTROL_ALLOW_ORIGIN as ALLOW_ORIGIN, CONTENT_TYPE, HeaderName, ORIGIN, VARY};
use http::{HeaderMap, Response};
use tempfile::NamedTempFile;

use super::bloom_gate::{MAX_CHECKS, UNLISTABLE};
use super::check::GateDecision;
use super::known::MAX_LEARNED;
use super::readings::Reading;
use super::*;
use crate::base::time::Moment;
use crate::config::{self, Rate};
use crate::message::body::Body;

struct Fixture {
    gate: Arc<Gate>,
    file: NamedTempFile,
    config: config::Config,
}

impl Fixture {
    /// The rate is so slow that no budget comes back while a test runs.
    fn new(verify: u32, keys: &str) -> Fixture {
        let file = NamedTempFile::new().unwrap();
        let text = format!(
            "upstream.url = 'http://127.0.0.1:1'\n[[route]]\npath = '/shops/{{id}}'\nshared = true\n[route.gate]\n\
             false_positive_rate = 1e-9\ncomplete = true\n{}",
            keys.replace("FILE", &format!("source = 'file:{}'", file.path().display()))
        );
        let mut config = config::parse(&text).unwrap();
        config.routes[0].gate.as_mut().unwrap().verify = Rate { count: verify, per: Duration::from_hours(1000) };
        Fixture { gate: Gate::new(&config.routes[0]).unwrap(), file, config }
    }

    async fn loaded(verify: u32, keys: &str, ids: &str) -> Fixture {
        let fixture = Fixture::new(verify, &format!("FILE\n{keys}"));
        fixture.load(ids).await.unwrap();
        fixture
    }

    /// The load counts as begun after every doubt so far has settled.
    async fn load(&self, ids: &str) -> Result<(), String> {
        std::fs::write(&self.file, ids.replace(' ', "\n")).unwrap();
        let began = Moment::now() + config::DEFAULT_SETTLE * 2;
        self.gate.load(self.gate.settings.source.as_ref().unwrap(), &self.config.upstream, began).await
    }

    fn verdicts<const N: usize>(&self, ids: [&str; N]) -> [Verdict; N] {
        ids.map(|id| self.gate.verdict(id))
    }

    fn admit(&self, id: &str) -> GateDecision {
        self.gate.admit(&one(id), &HeaderMap::new())
    }

    fn granted(&self, origin: &'static str) -> Option<String> {
        let response = refusal(self.gate.admit(&one("99"), &headers([(ORIGIN, origin)])));
        response.headers().get(ALLOW_ORIGIN).map(|value| value.to_str().unwrap().to_owned())
    }

    fn learn(&self, id: &str) {
        self.gate.id_hashes(id).into_iter().for_each(|id_hash| self.gate.learn(id_hash));
    }
}

fn headers<const N: usize>(pairs: [(HeaderName, &'static str); N]) -> HeaderMap {
    pairs.into_iter().map(|(name, value)| (name, value.parse().unwrap())).collect()
}

#[track_caller]
fn check(admission: GateDecision) -> Check {
    let GateDecision::Verify(check) = admission else { panic!("no check was given") };
    check
}

#[track_caller]
fn refusal(admission: GateDecision) -> Response<Body> {
    let GateDecision::Refuse(response) = admission else { panic!("the request was not refused") };
    response
}

fn one(id: &str) -> [Reading; 1] {
    [vec![id.to_owned()]]
}

/// The upstream had no row.
fn confirm(check: Check) {
    drop(check);
}

#[tokio::test]
async fn every_spelling_of_a_listed_id_is_present() {
    let fixture = Fixture::loaded(0, "", "7 550e8400-e29b-41d4-a716-446655440000").await;
    let spellings = ["7", "007", "%37", "7.json", "550E8400E29B41D4A716446655440000"];
    assert_eq!(fixture.verdicts(spellings), [Verdict::Present; 5]);
    assert_eq!(fixture.verdicts(["8", "-1", "550e8400-e29b-41d4-a716-446655440001"]), [Verdict::Suspect; 3]);
    assert_eq!(fixture.verdicts(["search", "7-slug"]), [Verdict::OtherShape; 2]);
}

#[tokio::test]
async fn free_text_is_gated_only_among_free_text() {
    assert_eq!(Fixture::loaded(0, "", "ann bob").await.verdicts(["eve", "7"]), [Verdict::Suspect; 2]);
    assert_eq!(Fixture::loaded(0, "", "``` Shops shop_id 1 2 ```").await.verdicts(["search"]), [Verdict::OtherShape]);
}

#[tokio::test]
async fn a_pattern_picks_out_the_id_and_suspects_the_rest() {
    let fixture = Fixture::new(0, "FILE\npattern = '([1-9][0-9]*)(?:-[a-z]+)?'");
    assert_eq!(fixture.verdicts(["search"]), [Verdict::NotLoaded]);
    fixture.load("7 8-old legacy").await.unwrap();
    fixture.learn("9-new");
    assert_eq!(fixture.verdicts(["7-slug", "%37-SLUG", "8", "8-renamed", "9", "legacy"]), [Verdict::Present; 6]);
    assert_eq!(fixture.verdicts(["6-slug", "search"]), [Verdict::Suspect, Verdict::Misfit]);
}

#[test]
fn a_pattern_needs_no_source() {
    let fixture = Fixture::new(0, "pattern = '[1-9][0-9]*'");
    fixture.gate.distrust(DistrustReason::UnseenCreate);
    assert_eq!(fixture.verdicts(["7", "0"]), [Verdict::Present, Verdict::Misfit]);
    assert_eq!(refusal(fixture.admit("x")).status(), 404);
}

#[tokio::test]
async fn an_id_stays_until_two_loads_have_missed_it() {
    let fixture = Fixture::loaded(0, "", "1 2 3").await;
    fixture.load("1 2").await.unwrap();
    assert!(fixture.load("").await.is_err());
    assert_eq!(fixture.verdicts(["3"]), [Verdict::Present]);
    fixture.load("1 2").await.unwrap();
    assert_eq!(fixture.verdicts(["3"]), [Verdict::Suspect]);
}

#[tokio::test]
async fn a_learned_id_outlives_loads_until_the_source_has_taken_it_over() {
    let fixture = Fixture::new(0, "FILE");
    fixture.learn("8");
    fixture.learn("9");
    for ids in ["1 2", "1 2", "1 2", "1 2 9", "1 2", "1 2"] {
        assert_ne!(fixture.verdicts(["9"]), [Verdict::Suspect]);
        fixture.load(ids).await.unwrap();
    }
    assert_eq!(fixture.verdicts(["8", "9"]), [Verdict::Present, Verdict::Suspect]);
}

#[tokio::test]
async fn too_many_learned_ids_bring_a_load_and_then_doubt() {
    let fixture = Fixture::loaded(0, "", "1").await;
    let learn = |count: usize| (0..count as u64).for_each(|n| fixture.gate.learn(n));
    learn(MAX_LEARNED / 3);
    assert!(fixture.gate.state.read().trust.next_load() < Moment::now() + Duration::from_secs(60));
    assert_eq!(refusal(fixture.admit("2")).status(), 404);
    learn(MAX_LEARNED + 1);
    assert_eq!(refusal(fixture.admit("2")).status(), 429);
    for _ in 0..3 {
        assert_eq!(fixture.gate.state.read().known.learned().len(), MAX_LEARNED);
        fixture.load("1").await.unwrap();
    }
    assert_eq!(fixture.gate.state.read().known.learned().len(), 0);
}

#[tokio::test]
async fn only_checks_that_were_made_spend_the_budget() {
    let fixture = Fixture::loaded(2, "", "1").await;
    (0..100).for_each(|_| check(fixture.admit("2")).unused());
    (0..2).for_each(|_| confirm(check(fixture.admit("2"))));
    let response = refusal(fixture.admit("2"));
    assert_eq!((response.status().as_u16(), &response.headers()["cache-control"]), (404, &"no-store".parse().unwrap()));
}

#[tokio::test]
async fn being_proved_wrong_turns_404_into_429_until_a_load() {
    let fixture = Fixture::loaded(1, "", "1").await;
    check(fixture.admit("2")).present();
    confirm(check(fixture.admit("9")));
    assert_eq!(fixture.verdicts(["2", "3"]), [Verdict::Present, Verdict::Suspect]);
    assert!(refusal(fixture.admit("3")).headers().contains_key("retry-after"));
    fixture.load("1 2 3").await.unwrap();
    assert!(matches!(fixture.admit("3"), GateDecision::Pass));
    assert_eq!(refusal(fixture.admit("9")).status(), 404);
}

#[tokio::test]
async fn a_word_that_exists_is_learned_without_doubt_even_where_nothing_is_verified() {
    let fixture = Fixture::loaded(0, "", "1").await;
    check(fixture.admit("search")).present();
    (0..UNLISTABLE.count).for_each(|_| confirm(check(fixture.admit("x"))));
    assert!(matches!(fixture.admit("search"), GateDecision::Pass));
    assert_eq!(["y", "2"].map(|id| refusal(fixture.admit(id)).status()), [429, 404]);
}

#[tokio::test]
async fn a_check_that_a_create_overtook_raises_no_doubt() {
    let fixture = Fixture::loaded(1, "", "1").await;
    let overtaken = check(fixture.admit("2"));
    fixture.learn("2");
    overtaken.present();
    assert!(!fixture.gate.state.read().trust.is_distrusted());
}

#[tokio::test(start_paused = true)]
async fn suspects_wait_for_the_checks_in_flight() {
    let fixture = Fixture::loaded(1, "", "1").await;
    let mut checks: Vec<Check> = (0..MAX_CHECKS).map(|_| check(fixture.admit("2"))).collect();
    assert!(matches!(fixture.admit("3"), GateDecision::Wait));
    let none = HeaderMap::new();
    let wait = async |id| fixture.gate.wait(&one(id), &none).await;
    assert_eq!(refusal(wait("3").await).status(), 429);

    let (next_turn, ()) = tokio::join!(biased; wait("3"), async { checks.pop().unwrap().unused() });
    let verdict = async {
        fixture.learn("4");
        confirm(check(next_turn));
    };
    let began = tokio::time::Instant::now();
    let (first, learned, last, ()) = tokio::join!(biased; wait("3"), wait("4"), wait("5"), verdict);
    assert_eq!([refusal(first).status(), refusal(last).status()], [404, 404]);
    assert!(matches!(learned, GateDecision::Pass));
    assert_eq!(began.elapsed(), Duration::ZERO);
}

#[tokio::test]
async fn each_origin_is_granted_what_the_upstream_grants_it() {
    let fixture = Fixture::loaded(0, "", "1").await;
    let saw = |origin, response| fixture.gate.saw_null(&headers([(ORIGIN, origin)]), &response);
    saw("https://a", headers([(ALLOW_ORIGIN, "https://a")]));
    saw("https://b", headers([(ALLOW_ORIGIN, "*"), (VARY, "Accept, origin")]));
    assert_eq!(fixture.granted("https://a").unwrap(), "https://a");
    assert_eq!(fixture.granted("https://c"), None);
    saw("https://b", headers([(ALLOW_ORIGIN, "*")]));
    assert_eq!(fixture.granted("https://c").unwrap(), "*");
    saw("https://a", HeaderMap::new());
    assert_eq!([fixture.granted("https://a"), fixture.granted("https://c")], [None, None]);
}

#[tokio::test]
async fn a_new_origin_is_asked_about_even_in_a_flood() {
    let fixture = Fixture::loaded(1, "", "1").await;
    confirm(check(fixture.admit("2")));
    let request = headers([(ORIGIN, "https://a")]);
    check(fixture.gate.admit(&one("2"), &request));
    fixture.gate.saw_null(&request, &headers([(ALLOW_ORIGIN, "https://a")]));
    assert_eq!(fixture.granted("https://a").unwrap(), "https://a");
    let (other, now) = (headers([(ORIGIN, "https://b")]), Moment::now());
    let admit = || fixture.gate.decide(&one("2"), &other, now, || fixture.gate.checks.clone().try_acquire_owned().ok());
    assert!((0..100).filter(|_| matches!(admit(), GateDecision::Verify(_))).count() <= 4);
}

#[tokio::test]
async fn the_reply_can_be_the_apps_own() {
    let fixture =
        Fixture::loaded(0, r#"reply = { status = 200, body = '{"data":null}', headers = { a = 'b' } }"#, "1").await;
    let (head, body) = refusal(fixture.admit("2")).into_parts();
    assert_eq!(head.status, 200);
    assert_eq!([&head.headers[CONTENT_TYPE], &head.headers["a"]], ["application/json", "b"]);
    assert!(matches!(body, Body::Whole(bytes) if bytes == r#"{"data":null}"#));
}

#[tokio::test]
async fn the_loop_reports_its_first_try_and_ends_with_the_gate() {
    let Fixture { gate, config, .. } = Fixture::new(0, "FILE");
    let running = tokio::spawn(gate.clone().run(Box::leak(Box::new(config.upstream)), None, None));
    gate.first_try().await;
    assert_eq!(gate.verdict("1"), Verdict::NotLoaded);
    drop(gate);
    running.await.unwrap();
}
