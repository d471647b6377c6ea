//! A route's `shared_by` claims that the callers in a group all get the same answer. This is how far it is believed.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use http::HeaderName;
use parking_lot::RwLock;
use thread_local::ThreadLocal;

use super::check::AuthCheck;
use crate::base::digest::{Digest, Key};
use crate::cache::key::Audience;
use crate::cache::record::Record;
use crate::cache::tag::Tag;
use crate::config;

pub const MATCHES_NEEDED: u32 = 20;
const COMPARE_ONE_IN: u32 = 200;
const MAX_DOUBTS: u32 = 16;
const MAX_WITHHELD_HEADERS: usize = 32;
/// Marks a record that refutes the claims whose tags it names.
const REFUTATION: Tag = Tag(0x0a07_4000_0000_0303);

pub struct Claim {
    pub check: AuthCheck,
    /// Which of `Auth::groupings` is the route's.
    pub grouping: usize,
    /// Carried by the entries that its groups share.
    pub tag: Tag,
    route: &'static str,
    matches: AtomicU32,
    /// The differences that a change may yet explain.
    doubts: AtomicU32,
    refuted_by: OnceLock<String>,
    reads_since_comparison: ThreadLocal<Cell<u32>>,
    is_comparing: AtomicBool,
    withheld_headers: RwLock<Vec<HeaderName>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimState {
    Testing,
    Sharing,
    Refuted,
}

/// Nothing crosses between callers while this is held.
pub struct OpenDoubt(Arc<Claim>);

/// The one comparison that a route runs in the background.
pub struct SpotCheckTurn(Arc<Claim>);

impl ClaimState {
    pub const ALL: [ClaimState; 3] = [ClaimState::Testing, ClaimState::Sharing, ClaimState::Refuted];

    pub fn name(self) -> &'static str {
        match self {
            ClaimState::Testing => "testing",
            ClaimState::Sharing => "sharing",
            ClaimState::Refuted => "refuted",
        }
    }
}

impl Claim {
    /// `None` for a route without `shared_by`, and in shadow mode, which sends no request of its own.
    pub fn new(
        route: &config::RouteSettings,
        cache: &config::CacheSettings,
        label: &'static str,
    ) -> Option<Arc<Claim>> {
        let settings = route.auth.as_ref().filter(|_| !route.shadow)?;
        Some(Arc::new(Claim {
            check: AuthCheck::new(settings, route, cache),
            grouping: settings.groupings.iter().position(|shared_by| *shared_by == route.shared_by)?,
            tag: Tag::of(Digest::default().part("claim").part(route.fingerprint(cache).0).finish()),
            route: label,
            matches: AtomicU32::new(0),
            doubts: AtomicU32::new(0),
            refuted_by: OnceLock::new(),
            reads_since_comparison: ThreadLocal::new(),
            is_comparing: AtomicBool::new(false),
            withheld_headers: RwLock::default(),
        }))
    }

    #[inline]
    pub fn state(&self) -> ClaimState {
        // In this order: a doubt ends only after the refutation that it led to.
        let is_believed = self.matches.load(SeqCst) >= MATCHES_NEEDED && self.doubts.load(SeqCst) == 0;
        match self.refuted_by.get() {
            Some(_) => ClaimState::Refuted,
            None if is_believed => ClaimState::Sharing,
            None => ClaimState::Testing,
        }
    }

    /// Whose entry a caller reads. `is_shareable` is false for a read that is personal whatever the route claims.
    #[inline]
    pub fn audience(&self, group: Option<Key>, is_shareable: bool) -> Audience {
        match (group, self.state()) {
            (None, _) => Audience::Ungrouped,
            (Some(group), ClaimState::Sharing) if is_shareable => Audience::Group(group),
            (Some(group), ClaimState::Testing) if is_shareable => Audience::OnTrial(group),
            (Some(group), _) => Audience::Member(group),
        }
    }

    pub fn matches(&self) -> u32 {
        self.matches.load(SeqCst)
    }

    pub fn count_match(&self) {
        let before = self.matches.fetch_update(SeqCst, SeqCst, |count| (count < MATCHES_NEEDED).then_some(count + 1));
        if before == Ok(MATCHES_NEEDED - 1) {
            tracing::info!(route = self.route, "shared_by has passed its test");
        }
    }

    /// Counts a hit on a shared entry, and says whether it is to be compared with a fetch.
    #[inline]
    pub fn take_spot_check(self: &Arc<Claim>) -> Option<SpotCheckTurn> {
        let reads = self.reads_since_comparison.get_or_default();
        reads.set((reads.get() + 1) % COMPARE_ONE_IN);
        (reads.get() == 0 && !self.is_comparing.swap(true, SeqCst)).then(|| SpotCheckTurn(self.clone()))
    }

    /// `None` if too many differences are being looked into already.
    pub fn doubt(self: &Arc<Claim>) -> Option<OpenDoubt> {
        self.doubts.fetch_update(SeqCst, SeqCst, |count| (count < MAX_DOUBTS).then_some(count + 1)).ok()?;
        Some(OpenDoubt(self.clone()))
    }

    /// Returns the record that tells the cache and the other instances, unless the claim was refuted already.
    pub fn refute(&self, why: &str) -> Option<Record> {
        self.refuted_by.set(why.to_owned()).ok()?;
        tracing::warn!(route = self.route, "{}", refutation_advice(why));
        Some(Record { tags: vec![REFUTATION, self.tag], ..Record::default() })
    }

    pub fn is_refutation(record: &Record) -> bool {
        record.tags.contains(&REFUTATION)
    }

    /// Takes over another instance's refutation.
    pub fn hear(&self, refutation: &Record) {
        if refutation.tags.contains(&self.tag) {
            self.refute("another instance found that two callers in one group got different answers");
        }
    }

    /// The response headers that have differed within a group. No shared entry holds them.
    pub fn withheld_headers(&self) -> Vec<HeaderName> {
        self.withheld_headers.read().clone()
    }

    /// Returns the record that ends the shared entries, if they may hold one of these headers.
    pub fn withhold(&self, names: Vec<HeaderName>) -> Option<Record> {
        let mut withheld = self.withheld_headers.write();
        let known = withheld.len();
        for name in names {
            if withheld.contains(&name) {
                continue;
            }
            if withheld.len() == MAX_WITHHELD_HEADERS {
                return self.refute("too many response headers differ between callers in one group");
            }
            tracing::info!(route = self.route, header = name.as_str(), "shared entries go without this header");
            withheld.push(name);
        }
        (withheld.len() > known).then(|| Record { tags: vec![self.tag], ..Record::default() })
    }

    pub fn advice(&self) -> Option<String> {
        self.refuted_by.get().map(|why| refutation_advice(why))
    }
}

fn refutation_advice(why: &str) -> String {
    format!(
        "shared_by does not hold: {why}, and no write or change explains it. Each caller has its own copy until a \
         reload; add what the answer depends on to shared_by, or remove it"
    )
}

impl Drop for OpenDoubt {
    fn drop(&mut self) {
        self.0.doubts.fetch_sub(1, SeqCst);
    }
}

impl Drop for SpotCheckTurn {
    fn drop(&mut self) {
        self.0.is_comparing.store(false, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(path: &str) -> Arc<Claim> {
        let route = format!("[[route]]\npath = '{path}'\nttl = '1m'\nshared_by = '{{auth:$.role}}'");
        let config = config::parse(&format!("upstream.url = 'http://app'\nauth.check = '/me'\n{route}")).unwrap();
        Claim::new(&config.routes[0], &config.cache, "").unwrap()
    }

    #[test]
    fn a_group_shares_only_after_enough_matches_and_while_nothing_is_in_doubt() {
        let (claim, group) = (claim("/a"), Key::of("staff"));
        for _ in 0..MATCHES_NEEDED {
            assert_eq!(claim.audience(Some(group), true), Audience::OnTrial(group));
            claim.count_match();
        }
        assert_eq!(claim.audience(Some(group), true), Audience::Group(group));
        assert_eq!(claim.audience(Some(group), false), Audience::Member(group));
        assert_eq!(claim.audience(None, true), Audience::Ungrouped);
        let doubt = claim.doubt();
        assert_eq!(claim.audience(Some(group), true), Audience::OnTrial(group));
        drop(doubt);
        assert_eq!(claim.state(), ClaimState::Sharing);
    }

    #[test]
    fn a_refutation_is_final_and_reaches_the_same_route_elsewhere() {
        let [here, elsewhere, other_route] = ["/a", "/a", "/b"].map(claim);
        let record = here.refute("why").unwrap();
        assert!(Claim::is_refutation(&record) && here.refute("again").is_none());
        for claim in [&here, &elsewhere, &other_route] {
            claim.hear(&record);
            (0..MATCHES_NEEDED).for_each(|_| claim.count_match());
        }
        let states = [here.state(), elsewhere.state(), other_route.state()];
        assert_eq!(states, [ClaimState::Refuted, ClaimState::Refuted, ClaimState::Sharing]);
    }

    #[test]
    fn one_hit_in_200_is_compared_and_only_one_at_a_time() {
        let claim = claim("/a");
        assert_eq!((0..1000).filter(|_| claim.take_spot_check().is_some()).count(), 5);
        assert_eq!((0..1000).filter_map(|_| claim.take_spot_check()).collect::<Vec<_>>().len(), 1);
    }

    #[test]
    fn the_withheld_headers_are_bounded() {
        let claim = claim("/a");
        let withhold = |number| claim.withhold(vec![format!("x-{number}").parse().unwrap()]);
        assert!(withhold(0).is_some() && withhold(0).is_none());
        (0..100).for_each(|number| drop(withhold(number)));
        assert_eq!((claim.withheld_headers().len(), claim.state()), (MAX_WITHHELD_HEADERS, ClaimState::Refuted));
    }
}
