//! A miss, from the plan to the answer.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode, header};

use super::commit::commit;
use super::fetch::fetch;
use super::fill::{Fill, Purpose};
use super::plan::{Extent, FetchPlan, Situation};
use super::refresh;
use super::request::Read;
use super::result::{Committed, FetchResult};
use super::serve::{serve_refused, serve_stale, serve_with};
use super::verify::verified;
use super::wait::{LeadOrWait, lead_or_wait};
use crate::admission::permit::UpstreamResult;
use crate::base::detach::run_to_completion;
use crate::cache::hints::Hint;
use crate::cache::lookup::Miss;
use crate::cache::outcome::{Detail, Fate, Outcome, Reason};
use crate::cache::respond::{HeaderSource, tailored};
use crate::gate::screen::Suspect;
use crate::proxy::answer::Answer;
use crate::proxy::parts::Proxy;
use crate::proxy::pass::send_as_it_came;

/// How long a request waits on another's fetch if its key may be a long poll.
const UNKNOWN_KEY_WAIT: Duration = Duration::from_secs(1);

impl Proxy {
    async fn miss(&'static self, read: Arc<Read>, mut miss: Miss) -> Answer {
        // 1. Decide whether to share a fetch. If so, lead it or wait for it.
        let situation = situation(self, &read, &miss);
        let mut wait_until = None;
        let (extent, leader) = match FetchPlan::choose(&situation) {
            FetchPlan::Uncached(reason) => return Box::pin(forward_uncached(self, &read, &miss, reason)).await,
            FetchPlan::Alone(extent) => (extent, None),
            FetchPlan::Shared { if_alone, may_be_long_poll } => {
                wait_until = may_be_long_poll.then(|| read.request.arrived + UNKNOWN_KEY_WAIT);
                match lead_or_wait(self, &read, &mut miss, wait_until).await {
                    LeadOrWait::Answered(answer) => return answer,
                    LeadOrWait::Lead(leader) => (Extent::Whole, Some(leader)),
                    LeadOrWait::Alone => (if_alone, None),
                }
            }
        };
        let mut fill = Fill::new(&read, miss, Purpose::Client(extent), leader);

        // 2. In a fleet, take another instance's entry, or the lease to fetch it for all.
        let committed = if let Some(from_redis) = fill.get_or_lease(self, wait_until).await {
            from_redis.into()
        } else {
            // 3. Pass the breaker, the rate limit and the cap on fills.
            match fill.admit(self, &read, situation.takes_slot(extent)).await {
                Err(refusal) => FetchResult::Refused(refusal).into(),
                Ok(permit) => {
                    // 4. Fetch, and store the answer in memory and in Redis.
                    let download = fetch(self, &mut fill, &permit).await;
                    let committed = commit(self, &mut fill, download).await;
                    permit.report(committed.result.upstream_result());
                    committed
                }
            }
        };

        // 5. Wake those who wait, and answer this request.
        fill.finish(&committed.result);
        answer(self, &fill, committed).await
    }

    /// Runs a miss so that it outlives its client while others wait for it, and tells the gate what it found.
    pub(in crate::proxy) fn answer_miss(
        &'static self,
        read: Arc<Read>,
        miss: Miss,
        suspect: Option<Box<Suspect>>,
    ) -> Pin<Box<dyn Future<Output = Answer> + Send>> {
        let answer = run_to_completion(read.clone(), || self.miss(read.clone(), miss));
        if read.route.gate.is_none() {
            return Box::pin(answer);
        }
        Box::pin(async move { verified(&read.route, &read.request.head.headers, suspect, answer).await })
    }
}

fn situation(proxy: &Proxy, read: &Read, miss: &Miss) -> Situation {
    let hint = if miss.previous.is_none() { proxy.cache.hint(&read.request.key, read.request.arrived) } else { None };
    let is_checked_for_each_use = miss.previous.as_ref().is_some_and(|entry| !entry.lifetime.is_reusable());
    Situation {
        has_route: read.route.is_configured,
        ttl: read.route.rules.ttl,
        has_json_rules: read.route.rules.has_json_rules(),
        hint,
        is_known: miss.is_known,
        is_partial: read.request.is_partial(),
        may_be_signed_as_sent: read.may_be_signed_as_sent(),
        loses_credentials: read.loses_credentials(),
        must_go_as_sent: matches!(hint, Some(Hint::Unstorable(reason)) if read.must_go_as_sent(reason)),
        cannot_wait: miss.is_outage_check || is_checked_for_each_use || read.wants_events(),
    }
}

/// Turns the result of a request's own fetch into its answer.
async fn answer(proxy: &'static Proxy, fill: &Fill, Committed { result, response }: Committed) -> Answer {
    let (read, cause) = (&fill.read, fill.miss.cause);
    if result.is_error()
        && let Some(copy) = fill.miss.stale_if_error()
    {
        let status = matches!(result, FetchResult::Unstorable { .. }).then(|| response.status());
        return serve_stale(proxy, read, copy, Outcome::Forwarded { cause, status, fate: Fate::Passed, detail: None });
    }
    match result {
        FetchResult::Fetched { entry, not_stored, is_revalidated } => {
            let (fate, detail) = match not_stored {
                None => (Fate::Stored, entry.is_null.then_some(Detail::Null)),
                Some(reason) => (Fate::Passed, Some(Detail::NotStored(reason))),
            };
            let status = is_revalidated.then_some(StatusCode::NOT_MODIFIED);
            let headers = HeaderSource::Ready(response.into_parts().0.headers);
            serve_with(proxy, read, &entry, headers, Outcome::Forwarded { cause, status, fate, detail })
        }
        FetchResult::FromRedis { entry, has_waited } => {
            refresh::serve_from_redis(proxy, read, &entry, has_waited.then_some(cause))
        }
        FetchResult::Unstorable { status, reason, .. } if needs_its_own_request(fill, status, reason) => {
            drop(response);
            Box::pin(send_with_credentials(proxy, read, &fill.miss, reason)).await
        }
        FetchResult::Unstorable { reason, existence, .. } => {
            let response =
                if fill.extent() == Extent::Whole { tailored(response, &read.request.head) } else { response };
            Answer { response, outcome: Outcome::passed(cause, Some(reason)), existence }
        }
        FetchResult::Failed { failure, .. } => {
            Answer::new(proxy.forwarder.failed(read.as_client_request(), &failure), Outcome::passed(cause, None))
        }
        FetchResult::Refused(refusal) => serve_refused(proxy, read, &fill.miss, refusal),
    }
}

/// A fill leaves out credentials and ranges. That is harmless only while its answer is everybody's.
fn needs_its_own_request(fill: &Fill, status: StatusCode, reason: Reason) -> bool {
    let (read, head) = (&fill.read, &fill.read.request.head);
    // A slow body goes out unread, and might have been found to ask for a login.
    let may_hide_an_error = read.route.rules.error_when.is_some() || read.graphql().is_some();
    let is_everybodys = status.is_server_error() || (reason == Reason::Slow && !may_hide_an_error);
    let has_lost_range = || {
        fill.extent() == Extent::Whole
            && status == StatusCode::OK
            && head.method == Method::GET
            && head.headers.contains_key(header::RANGE)
    };
    ((read.must_go_as_sent(reason) && !is_everybodys) || has_lost_range()) && !read.client_left.initialized()
}

/// Forwards without storing. Only a signed HEAD or range, on a route with a lifetime, counts towards the cap on fills.
async fn forward_uncached(proxy: &'static Proxy, read: &Read, miss: &Miss, reason: Reason) -> Answer {
    let takes_slot = reason == Reason::Partial && read.route.rules.has_lifetime();
    let permit = match proxy.admission.acquire(read.as_permit_request(), takes_slot, std::future::pending).await {
        Ok(permit) => permit,
        Err(refusal) => return serve_refused(proxy, read, miss, refusal),
    };
    let answer = send_with_credentials(proxy, read, miss, reason).await;
    permit.report(UpstreamResult::Answered(answer.response.status()));
    answer
}

async fn send_with_credentials(proxy: &Proxy, read: &Read, miss: &Miss, reason: Reason) -> Answer {
    let (request, outcome) = (&read.request, Outcome::passed(miss.cause, Some(reason)));
    send_as_it_came(proxy, &read.route, &request.head, request.body.clone().into(), &read.peer, outcome).await
}
