//! Once a route shares, some of its hits are fetched as well, with their own caller's credentials, and compared.

use std::sync::Arc;

use super::confirm::caller_of;
use super::{keys, trial};
use crate::auth::claim::SpotCheckTurn;
use crate::auth::sample;
use crate::base::digest::Key;
use crate::cache::entry::Entry;
use crate::cache::key::{Audience, RequestKey};
use crate::cache::lookup::Miss;
use crate::cache::request::CacheRequest;
use crate::proxy::parts::Proxy;
use crate::proxy::read::commit::commit;
use crate::proxy::read::fetch::fetch;
use crate::proxy::read::fill::{Fill, Purpose};
use crate::proxy::read::request::Read;
use crate::proxy::route::Route;

/// Counts a hit, and says whether it is to be compared.
#[inline]
pub fn is_due(route: &Route, key: &RequestKey) -> Option<(Key, SpotCheckTurn)> {
    let Audience::Group(group) = key.audience else { return None };
    Some((group, route.claim.as_ref()?.take_spot_check()?))
}

/// The shared entry becomes the sample, and the fetch is on trial like those before the route shared.
pub async fn run(proxy: &'static Proxy, hit: Arc<Read>, shared: Arc<Entry>, (group, _turn): (Key, SpotCheckTurn)) {
    let (route, CacheRequest { head, body, arrived, position, .. }) = (&hit.route, &hit.request);
    let Some(caller) = caller_of(&hit).filter(|_| !hit.may_be_signed_as_sent()) else { return };
    let Some(slot) = proxy.admission.take_refresh_slot(&route.load).await else { return };
    trial::keep_sample(proxy, caller, &sample::key(&hit.request.key), &shared, None);

    let key = keys::for_audience(route, Audience::OnTrial(group), head, body);
    let read = Read::new(route, CacheRequest::new(head.clone(), body.clone(), key, *arrived, *position), &hit.peer);
    let miss = Miss { key: key.base, previous: None, ..Miss::despite(shared) };
    let mut fill = Fill::new(&read, miss, Purpose::Refresh, None);
    if let Ok(permit) = proxy.admission.acquire_for_refresh(fill.permit_request(&read), slot) {
        let download = fetch(proxy, &mut fill, &permit).await;
        permit.report(commit(proxy, &mut fill, download).await.result.upstream_result());
    }
}
