//! The gate's part in a read that goes to the upstream: it rations the checks of unknown ids, and learns from them.

use http::{HeaderMap, StatusCode};

use crate::cache::outcome::{Detail, Fate, Outcome};
use crate::gate::screen::Suspect;
use crate::proxy::answer::{Answer, Existence};
use crate::proxy::route::Route;

/// Awaits `answer` if the gate allows it, and tells the gate what came of it.
pub async fn verified(
    route: &Route,
    request: &HeaderMap,
    suspect: Option<Box<Suspect>>,
    answer: impl Future<Output = Answer>,
) -> Answer {
    let mut check = None;
    if let Some(suspect) = suspect {
        check = match suspect.begin_check(request).await {
            Ok(check) => check,
            Err(refusal) => return Answer::of_gate(refusal),
        };
    }
    let mut answer = answer.await;
    // The gate takes its CORS headers from the upstream's own nulls.
    if let Some(gated) = route.gate.as_ref().filter(|_| answer.existence == Existence::Absent) {
        gated.gate.saw_null(request, answer.response.headers());
    }
    let Some(check) = check else { return answer };
    match answer.outcome {
        Outcome::Forwarded { fate: Fate::Passed | Fate::Stored, .. } => {
            answer.outcome = answer.outcome.with_detail(Detail::GateVerify);
            let is_not_modified = answer.response.status() == StatusCode::NOT_MODIFIED;
            if answer.existence == Existence::Present || (is_not_modified && answer.existence != Existence::Absent) {
                check.present();
            }
        }
        // Only the request that fetched has asked the upstream anything.
        Outcome::Hit { .. } | Outcome::Forwarded { fate: Fate::Collapsed, .. } => check.unused(),
        Outcome::Written | Outcome::Refused(_) => {}
    }
    answer
}
