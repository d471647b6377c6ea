//! The gate's part in a read that the cache cannot answer.

use std::ops::Deref;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, Response, StatusCode};

use super::{Admission, Gate, Reading, Verdict, splits};
use crate::cache::outcome::{Detail, Fate, Outcome};
use crate::cache::respond::{Answer, Row};
use crate::message::body::Body;
use crate::patterns::fold::{fold, splits_one_way};
use crate::patterns::path::{Pattern, Segment};
use crate::patterns::template::{PastLimits, Scope};
use crate::proxy::routes::Route;
use crate::routes::tree::segments;

/// A request whose id the gate's filter lacks.
pub struct Suspect {
    gate: Arc<Gate>,
    readings: Readings,
    admission: Admission,
}

/// Most paths have one reading, which needs no list.
enum Readings {
    One(Reading),
    Many(Vec<Reading>),
}

impl Deref for Readings {
    type Target = [Reading];

    fn deref(&self) -> &[Reading] {
        match self {
            Readings::One(reading) => std::slice::from_ref(reading),
            Readings::Many(readings) => readings,
        }
    }
}

impl Route {
    /// An error is the gate's own reply.
    pub fn screen(&self, request: &Parts) -> Result<Option<Box<Suspect>>, Box<Response<Body>>> {
        let Some((gate, readings)) = self.gated_ids(request) else { return Ok(None) };
        match gate.admit(&readings, &request.headers) {
            Admission::Pass => Ok(None),
            Admission::Refuse(reply) => Err(Box::new(reply)),
            admission => Ok(Some(Box::new(Suspect { gate: gate.clone(), readings, admission }))),
        }
    }

    /// What the gate makes of a request, with every kind of suspect as `Suspect`. Unlike `screen`, it takes no check.
    pub fn verdict(&self, request: &Parts) -> Option<Verdict> {
        self.exact_verdict(request).map(|verdict| if verdict.passes() { verdict } else { Verdict::Suspect })
    }

    pub fn exact_verdict(&self, request: &Parts) -> Option<Verdict> {
        self.gated_ids(request).map(|(gate, readings)| gate.verdict_on(&readings))
    }

    /// `None` unless there is a gate, and the request names an id.
    fn gated_ids(&self, request: &Parts) -> Option<(&Arc<Gate>, Readings)> {
        let (gate, template) = (self.gate.as_ref()?, self.rules.gate.as_ref()?.id.as_ref()?);
        let (pattern, path) = (&self.rules.path, request.uri.path());
        let read = |parameters: &[(String, String)]| match template.expand(&Scope::new(
            parameters,
            request.uri.query(),
            &request.headers,
        )) {
            Ok(ids) if ids.is_empty() => None,
            Ok(ids) => Some(ids),
            Err(PastLimits) => Some(Reading::new()),
        };
        if splits_one_way(path) {
            let reading = read(&pattern.capture(&segments(path).collect::<Vec<_>>()))?;
            return Some((gate, Readings::One(reading)));
        }
        let matching = splits(path).into_iter().filter(|split| matches(pattern, split));
        let readings: Vec<Reading> = matching.map(|split| read(&pattern.capture(&split))).collect::<Option<_>>()?;
        (!readings.is_empty()).then_some((gate, Readings::Many(readings)))
    }

    /// The gate takes its CORS headers from the upstream's own nulls.
    pub fn show_gate(&self, request: &HeaderMap, answer: &Answer) {
        if let (Some(gate), Row::Absent) = (&self.gate, answer.row) {
            gate.saw_null(request, answer.response.headers());
        }
    }
}

impl Suspect {
    /// Runs `fetch` if the gate allows it, and tells the gate what came of it.
    pub async fn verify(self, request: &HeaderMap, fetch: impl Future<Output = Answer>) -> Answer {
        let admission = match self.admission {
            Admission::Wait => self.gate.wait(&self.readings, request).await,
            decided => decided,
        };
        let check = match admission {
            Admission::Refuse(reply) => return Answer::own(reply),
            Admission::Verify(check) => check,
            Admission::Pass | Admission::Wait => return fetch.await,
        };
        let mut answer = fetch.await;
        match &mut answer.outcome {
            Some(Outcome::Forwarded { fate: Fate::Passed | Fate::Stored, detail, .. }) => {
                *detail = Some(Detail::GateVerify);
                if answer.row == Row::Absent {
                    self.gate.saw_null(request, answer.response.headers());
                } else if answer.row == Row::Present || answer.response.status() == StatusCode::NOT_MODIFIED {
                    check.present();
                }
            }
            // Only the request that fetched has asked the upstream anything.
            Some(Outcome::Hit { .. } | Outcome::Forwarded { fate: Fate::Collapsed, .. }) => check.unused(),
            None => {}
        }
        answer
    }
}

fn matches(pattern: &Pattern, path: &[String]) -> bool {
    let segments = pattern.segments();
    let has_length = match segments.last() {
        Some(Segment::Rest(_)) => path.len() + 1 >= segments.len(),
        _ => path.len() == segments.len(),
    };
    has_length
        && segments.iter().zip(path).all(|(segment, text)| match segment {
            Segment::Literal(literal) => fold(literal) == fold(text),
            _ => true,
        })
}
