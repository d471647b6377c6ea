//! Asks the app who is calling, and remembers the answer. Whatever goes wrong, the caller ends up in no group.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, StatusCode};
use tokio::time::timeout;

use crate::auth::claim::Claim;
use crate::auth::group::{group_of, user_of};
use crate::auth::login::{CheckResult, CheckVerdict, Login};
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::cache::flights::Joined;
use crate::cache::key::RequestKey;
use crate::cache::lookup::Lookup;
use crate::cache::personal::time_left_of_login;
use crate::cache::record::Position;
use crate::cache::storing::ended_at;
use crate::cache::tag_table::Validity;
use crate::json::{Document, Wanted};
use crate::message::coding::Unreadable;
use crate::observe::counters::RouteCounters;
use crate::patterns::template::Scope;
use crate::proxy::forwarder::ClientRequest;
use crate::proxy::parts::Proxy;
use crate::proxy::route::Route;
use crate::server::Peer;
use crate::upstream::Retry;
use crate::upstream::inspect::{gather_briefly, inspect};

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER: usize = 256 << 10;
/// The route that a check's calls to the upstream are counted under.
const LABEL: &str = "(auth check)";

/// Whoever sent a read to a route with `shared_by`.
#[derive(Clone, Copy)]
pub struct CheckedCaller<'a> {
    pub route: &'a Arc<Route>,
    pub claim: &'a Arc<Claim>,
    pub headers: &'a HeaderMap,
    pub peer: &'a Peer,
}

#[inline]
pub fn remembered(proxy: &Proxy, key: Key, now: Moment) -> Option<Login> {
    match proxy.look_up(&RequestKey::bare(key), &HeaderMap::new(), now) {
        Lookup::Fresh(entry) | Lookup::Stale(entry) => Some(Login::of_entry(entry)),
        Lookup::Miss(_) => None,
    }
}

/// Anybody can invent a token, so a check passes the route's limit and the cap on fills. `None` if they refuse it.
pub async fn check_for_read(
    proxy: &'static Proxy,
    caller: CheckedCaller<'_>,
    head: &Parts,
    body: &[u8],
) -> Option<Login> {
    let key = caller.claim.check.key(caller.headers).0;
    let admit_and_check = async {
        if let Some(limit) = caller.route.limit() {
            limit.charge_read(&proxy.admission.buckets, head, &Bytes::copy_from_slice(body)).await.ok()?;
        }
        let _slot = proxy.admission.take_slot(&caller.route.load).await.ok()?;
        Some(check(proxy, caller).await)
    };
    once_for_all(proxy, key, admit_and_check).await
}

/// For a login that is near its end, so that a busy caller never waits for a check.
pub fn check_in_background(proxy: &'static Proxy, caller: CheckedCaller, key: Key) {
    let Joined::Leader(leader) = proxy.checks.join(key, proxy.cache.position(), |_| false) else { return };
    let (route, claim) = (caller.route.clone(), caller.claim.clone());
    let (headers, peer) = (caller.headers.clone(), caller.peer.clone());
    tokio::spawn(async move {
        let Ok(_slot) = proxy.admission.take_slot(&route.load).await else { return };
        leader
            .finish(check(proxy, CheckedCaller { route: &route, claim: &claim, headers: &headers, peer: &peer }).await);
    });
}

/// Asks the app now, whatever is remembered.
pub async fn check(proxy: &'static Proxy, caller: CheckedCaller<'_>) -> Login {
    let (sent, position) = (Moment::now(), proxy.cache.position());
    let (mut verdict, answer) = ask(proxy, caller).await;
    if verdict.result == CheckResult::Grouped {
        verdict = match anonymous_login(proxy, caller).await {
            Some(anonymous) => verdict.apart_from(&anonymous),
            None => CheckVerdict::alone(CheckResult::Failed),
        };
    }
    caller.route.counters.mine().checks[verdict.result as usize].add(1);
    remember(proxy, caller, &verdict, answer.as_ref(), sent, position)
}

/// What the same request gets without its credentials.
async fn anonymous_login(proxy: &'static Proxy, caller: CheckedCaller<'_>) -> Option<Login> {
    let headers = caller.claim.check.without_credentials(caller.headers);
    let anonymous = CheckedCaller { headers: &headers, ..caller };
    let check = async {
        let (sent, position) = (Moment::now(), proxy.cache.position());
        let (verdict, answer) = ask(proxy, anonymous).await;
        Some(remember(proxy, anonymous, &verdict, answer.as_ref(), sent, position))
    };
    once_for_all(proxy, caller.claim.check.key(&headers).0, check).await
}

/// Single-flight: `check` runs only if no other request's result will do.
async fn once_for_all(proxy: &'static Proxy, key: Key, check: impl Future<Output = Option<Login>>) -> Option<Login> {
    let (arrived, position) = (Moment::now(), proxy.cache.position());
    let mut leader = None;
    // A flight that began before a write may be outdated. The next one began after this request arrived.
    for _ in 0..2 {
        let joined = proxy.checks.join(key, proxy.cache.position(), |_| false);
        if let Some(login) = remembered(proxy, key, Moment::now()) {
            return Some(login);
        }
        match joined {
            Joined::Leader(new) => leader = Some(new),
            Joined::TableFull => {}
            Joined::Waiter(flight) => {
                let Some(login) = flight.result().await else { continue };
                let has_seen_writes =
                    position <= flight.position || proxy.cache.validity(login.entry()) == Validity::Valid;
                if has_seen_writes && arrived < login.entry().lifetime.keep_until {
                    return Some(login.clone());
                }
                continue;
            }
        }
        break;
    }
    let login = check.await?;
    if let Some(leader) = leader {
        leader.finish(login.clone());
    }
    Some(login)
}

async fn ask(proxy: &Proxy, caller: CheckedCaller<'_>) -> (CheckVerdict, Option<Document>) {
    let check = &caller.claim.check;
    let answer = match timeout(TIMEOUT, exchange(proxy, caller)).await {
        Ok(Ok(answer)) => answer,
        Ok(Err(result)) => return (CheckVerdict::alone(result), None),
        Err(_) => return (CheckVerdict::alone(CheckResult::Failed), None),
    };
    let groupings = &check.settings.groupings;
    let user = user_of(groupings, &answer, caller.headers).unwrap_or_else(|| check.key(caller.headers).0);
    let groups = groupings.iter().map(|shared_by| group_of(shared_by, &answer)).collect();
    (CheckVerdict::of_groups(user, groups), Some(answer))
}

/// The JSON of a 200, or else why there is none.
async fn exchange(proxy: &Proxy, caller: CheckedCaller<'_>) -> Result<Document, CheckResult> {
    let (head, body) = caller.claim.check.request(caller.headers);
    let request = ClientRequest { counters: RouteCounters::of(LABEL), head: &head, peer: caller.peer };
    let sent = proxy.forwarder.send(request, |_| {}, body.into(), Retry::Allowed).await;
    let (response, body) = sent.map_err(|_| CheckResult::Failed)?.into_parts();
    if response.status != StatusCode::OK {
        return Err(CheckResult::of_status(response.status));
    }
    if time_left_of_login(caller.headers, SystemTime::now()).is_some_and(|left| left.is_zero()) {
        return Err(CheckResult::Denied);
    }
    let body = gather_briefly(body, MAX_ANSWER).await.ok().and_then(|body| body.whole());
    let body = body.filter(|body| body.len() <= MAX_ANSWER).ok_or(CheckResult::Failed)?;
    match inspect(&response.headers, &body, &Wanted::everything(), |answer| answer).await {
        Ok(answer) => Ok(answer),
        // Such as a page that asks for a login.
        Err(Unreadable::NotJson) => Err(CheckResult::Ungrouped),
        Err(_) => Err(CheckResult::Failed),
    }
}

/// `sent` and `position` are from just before the check, so that a write during it ends the login.
fn remember(
    proxy: &'static Proxy,
    caller: CheckedCaller,
    verdict: &CheckVerdict,
    answer: Option<&Document>,
    sent: Moment,
    position: Position,
) -> Login {
    let (check, now) = (&caller.claim.check, Moment::now());
    let mut tags = check.tags(caller.headers);
    let mut lifetime = verdict.lifetime(check.settings.ttl, sent, now);
    if let Some(database) = &proxy.database {
        let scope = Scope { response: answer, ..Scope::new(&[], None, caller.headers) };
        let dependencies = database.dependencies(check.settings.depends_on.as_deref(), &scope);
        tags.extend(dependencies.tags);
        if let Some(max_age) = dependencies.max_age {
            lifetime = ended_at(lifetime, sent + max_age);
        }
    }
    if verdict.result == CheckResult::Grouped {
        if let Some(left) = time_left_of_login(caller.headers, SystemTime::now()) {
            lifetime = ended_at(lifetime, now + left);
        }
        // So that a 401 on any instance ends this login too.
        if let Some(fleet) = &proxy.fleet {
            for login in check.key_rules.credentials.logins(caller.headers) {
                fleet.remember_login(login, lifetime.keep_until);
            }
        }
    }
    let (key, lifetime) = (check.key(caller.headers).0, proxy.cache.settle(lifetime, &tags, sent, now));
    let login = Login::new(key, verdict, lifetime, tags, position);
    // Checks may overtake each other, and the later one knows better.
    if remembered(proxy, key, now).is_none_or(|held| held.entry().lifetime.born <= sent) {
        proxy.cache.insert(&RequestKey::bare(key), login.entry());
    }
    login
}
