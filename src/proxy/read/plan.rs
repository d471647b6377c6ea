//! How a miss gets its answer. These decisions do no I/O.

use std::time::Duration;

use crate::cache::hints::Hint;
use crate::cache::outcome::Reason;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchPlan {
    /// One fetch for all who want the key. A request whose flight has nothing for it fetches `if_alone` by itself.
    Shared { if_alone: Extent, may_be_long_poll: bool },
    /// A fetch that nobody else waits for. Its answer may still be stored.
    Alone(Extent),
    /// The request is sent as it came, with its credentials, and nothing is stored.
    Uncached(Reason),
}

/// How much of the answer a fetch asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// All of it, even if the client sent a HEAD, a conditional or a range.
    Whole,
    /// As much as the client asked for.
    AsRequested,
}

/// What is known of a miss before anything is fetched.
#[derive(Clone, Copy, Debug, Default)]
pub struct Situation {
    pub has_route: bool,
    pub ttl: Option<Duration>,
    /// The gate and the breaker learn from what these rules find in a body, even if it is not stored.
    pub has_json_rules: bool,
    /// What the last answer for the key was like, if no entry is there to tell.
    pub hint: Option<Hint>,
    /// Something has been stored under the base key.
    pub is_known: bool,
    /// The request is a HEAD, a conditional or a range.
    pub is_partial: bool,
    pub may_be_signed_as_sent: bool,
    pub loses_credentials: bool,
    /// The last fill was not stored, perhaps because it left out this caller's credentials.
    pub must_go_as_sent: bool,
    /// No other request's fetch could answer it: it wants a stream, or an answer that is checked for each use.
    pub cannot_wait: bool,
}

impl FetchPlan {
    pub fn choose(situation: &Situation) -> FetchPlan {
        let never_stores = situation.ttl == Some(Duration::ZERO);
        let unstorable = match situation.hint {
            Some(Hint::Unstorable(reason)) => Some(reason),
            _ => None,
        };
        if let Some(reason) = unstorable.filter(|_| situation.must_go_as_sent) {
            return FetchPlan::Uncached(reason);
        }
        // A route that never stores needs a fill only so that its rules can read the body.
        if never_stores && (situation.loses_credentials || !situation.has_json_rules) {
            return FetchPlan::Uncached(Reason::Disabled);
        }
        let expects_entry = situation.has_stored() || situation.ttl.is_some();
        // A signature may cover the HEAD or the range, which a fill would turn into a whole GET.
        if expects_entry && !never_stores && situation.may_be_signed_as_sent {
            return FetchPlan::Uncached(Reason::Partial);
        }
        // Its answer is unlikely to be stored, so others would wait for nothing.
        if unstorable.is_some() || never_stores || (situation.is_partial && !expects_entry) {
            return FetchPlan::Alone(situation.extent(false));
        }
        let extent = situation.extent(expects_entry);
        if situation.cannot_wait {
            return FetchPlan::Alone(extent);
        }
        FetchPlan::Shared { if_alone: extent, may_be_long_poll: !expects_entry && !situation.has_route }
    }
}

impl Situation {
    /// Whether the fetch counts towards the cap on fills. A long poll must not, so only a fetch that is likely to be
    /// stored does: on a route, any whole fetch or the first for its key, and elsewhere one for a key that was stored.
    pub fn takes_slot(&self, extent: Extent) -> bool {
        if self.has_route {
            extent == Extent::Whole || (self.ttl.is_none() && self.hint.is_none())
        } else {
            extent == Extent::Whole && self.has_stored()
        }
    }

    fn has_stored(&self) -> bool {
        self.is_known || self.hint == Some(Hint::Storable)
    }

    /// Without its credentials, a conditional would be judged against somebody else's answer.
    fn extent(&self, expects_entry: bool) -> Extent {
        let wants_whole = expects_entry || self.loses_credentials;
        if wants_whole && !self.may_be_signed_as_sent { Extent::Whole } else { Extent::AsRequested }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn routed(seconds: u64) -> Situation {
        Situation { has_route: true, ttl: Some(Duration::from_secs(seconds)), ..Situation::default() }
    }

    #[test]
    fn a_plain_miss_shares_one_whole_fetch() {
        let shared = FetchPlan::Shared { if_alone: Extent::Whole, may_be_long_poll: false };
        assert_eq!(FetchPlan::choose(&routed(60)), shared);
        assert_eq!(FetchPlan::choose(&Situation { is_partial: true, ..routed(60) }), shared);
        assert!(routed(60).takes_slot(Extent::Whole));
    }

    #[test]
    fn an_unknown_key_without_a_route_may_be_a_long_poll() {
        let unknown = Situation::default();
        assert_eq!(
            FetchPlan::choose(&unknown),
            FetchPlan::Shared { if_alone: Extent::AsRequested, may_be_long_poll: true }
        );
        assert_eq!(
            FetchPlan::choose(&Situation { is_partial: true, ..unknown }),
            FetchPlan::Alone(Extent::AsRequested)
        );
        assert!(!unknown.takes_slot(Extent::Whole));
        assert!(Situation { hint: Some(Hint::Storable), ..unknown }.takes_slot(Extent::Whole));
    }

    #[test]
    fn nobody_waits_for_what_will_not_be_stored() {
        let no_store = Situation { hint: Some(Hint::Unstorable(Reason::NoStore)), ..routed(60) };
        assert_eq!(FetchPlan::choose(&no_store), FetchPlan::Alone(Extent::AsRequested));
        assert_eq!(FetchPlan::choose(&routed(0)), FetchPlan::Uncached(Reason::Disabled));
        assert_eq!(
            FetchPlan::choose(&Situation { has_json_rules: true, ..routed(0) }),
            FetchPlan::Alone(Extent::AsRequested)
        );
        assert_eq!(FetchPlan::choose(&Situation { cannot_wait: true, ..routed(60) }), FetchPlan::Alone(Extent::Whole));
    }

    #[test]
    fn what_a_fill_would_break_goes_as_it_came() {
        let refused =
            Situation { hint: Some(Hint::Unstorable(Reason::LoginRequired)), must_go_as_sent: true, ..routed(60) };
        assert_eq!(FetchPlan::choose(&refused), FetchPlan::Uncached(Reason::LoginRequired));
        let logged_in = Situation { loses_credentials: true, has_json_rules: true, ..routed(0) };
        assert_eq!(FetchPlan::choose(&logged_in), FetchPlan::Uncached(Reason::Disabled));
        let signed = Situation { may_be_signed_as_sent: true, is_partial: true, ..routed(60) };
        assert_eq!(FetchPlan::choose(&signed), FetchPlan::Uncached(Reason::Partial));
    }
}
