//! A fill carries one caller's credentials. It is shared only if that caller is still in the group:
//!
//! ```text
//! ann    check: member ............ fill: an admin's answer, check: admin, so it is not stored
//! app                   promotes ann
//! ```

use http::{HeaderMap, StatusCode};

use super::logins::{self, CheckedCaller};
use crate::auth::claim::ClaimState;
use crate::auth::login::Login;
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::cache::key::Audience;
use crate::cache::new_entry::Description;
use crate::cache::outcome::Reason;
use crate::cache::storing::ended_at;
use crate::cache::tag_table::Validity;
use crate::cache::tagging;
use crate::proxy::parts::Proxy;
use crate::proxy::read::request::Read;

/// `None` on a route without `shared_by`.
pub fn caller_of(read: &Read) -> Option<CheckedCaller<'_>> {
    let claim = read.route.claim.as_ref()?;
    Some(CheckedCaller { route: &read.route, claim, headers: &read.request.head.headers, peer: &read.peer })
}

/// To be asked once the response has arrived. An error is the reason why it may not be stored.
pub async fn may_store(proxy: &'static Proxy, read: &Read, status: StatusCode) -> Result<(), Reason> {
    let (Audience::Group(group), Some(caller)) = (read.request.key.audience, caller_of(read)) else { return Ok(()) };
    // These speak of one caller's login, whatever lifetime they state.
    if matches!(status.as_u16(), 302 | 303 | 307 | 401 | 403) || status.is_server_error() {
        return Err(Reason::Status);
    }
    let is_confirmed = Box::pin(login_in(proxy, caller, group)).await.is_some();
    if is_confirmed && caller.claim.state() == ClaimState::Sharing { Ok(()) } else { Err(Reason::Unconfirmed) }
}

/// Adds what `shared_by` asks of an entry. Returns the headers that it has taken out, which are for this caller alone.
pub fn fit_to_audience(read: &Read, began: Moment, entry: &mut Description, response: &mut HeaderMap) -> HeaderMap {
    let mut withheld = HeaderMap::new();
    match (read.request.key.audience, &read.route.claim) {
        // No later check would show that this caller's login has been revoked.
        (Audience::Ungrouped, Some(claim)) => {
            entry.storable.lifetime = ended_at(entry.storable.lifetime, began + claim.check.settings.ttl);
        }
        (Audience::Group(_), Some(claim)) => {
            entry.database_tags.push(claim.tag);
            for name in claim.withheld_headers() {
                withheld.extend(response.get_all(&name).iter().map(|value| (name.clone(), value.clone())));
                response.remove(name);
            }
            entry.tag_names.extend(tagging::named_by(&withheld));
        }
        _ => {}
    }
    withheld
}

/// The caller's login, if the caller is in the group as of now.
pub async fn login_in(proxy: &'static Proxy, caller: CheckedCaller<'_>, group: Key) -> Option<Login> {
    let login = match kept_current(proxy, caller).await {
        Some(login) => login,
        None => logins::check(proxy, caller).await,
    };
    (login.group(caller.claim.grouping) == Some(group)).then_some(login)
}

/// The remembered login, if `auth.depends_on` names where it lives and nothing there has changed up to now.
async fn kept_current(proxy: &Proxy, caller: CheckedCaller<'_>) -> Option<Login> {
    let (database, check) = (proxy.database.as_ref()?, &caller.claim.check);
    if !check.settings.depends_on.as_deref().is_some_and(|named| database.follows_all(named)) {
        return None;
    }
    let login = logins::remembered(proxy, check.key(caller.headers).0, Moment::now())?;
    // The fetch may have seen a commit that the stream has yet to bring.
    let has_caught_up = database.barrier().await.is_none();
    proxy.catch_up().await;
    let entry = login.entry();
    let is_current = proxy.cache.validity(entry) == Validity::Valid && !proxy.outage(Moment::now()).affects(entry);
    (has_caught_up && is_current && !entry.lifetime.unsettled).then_some(login)
}
