//! The gate's part in a read that the cache cannot answer.

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, Response};
use smallvec::SmallVec;

use super::bloom_gate::{Gate, Verdict};
use super::check::{Check, GateDecision};
use super::gated_route::GatedRoute;
use super::readings::{Reading, splits};
use crate::message::body::Body;
use crate::patterns::fold::{fold, splits_one_way};
use crate::patterns::path::{Parameters, Pattern, Segment, segments};
use crate::patterns::template::{PastLimits, Scope};

/// A request whose id the gate's filter lacks.
pub struct Suspect {
    gate: Arc<Gate>,
    readings: Readings,
    decision: GateDecision,
}

/// Most paths have one reading, which needs no allocation.
type Readings = SmallVec<[Reading; 1]>;

/// `None` if the request may pass. An error is the gate's own reply.
pub fn screen(gated: &GatedRoute, request: &Parts) -> Result<Option<Box<Suspect>>, Box<Response<Body>>> {
    let Some(readings) = ids_of(gated, request) else { return Ok(None) };
    match gated.gate.admit(&readings, &request.headers) {
        GateDecision::Pass => Ok(None),
        GateDecision::Refuse(reply) => Err(Box::new(reply)),
        decision => Ok(Some(Box::new(Suspect { gate: gated.gate.clone(), readings, decision }))),
    }
}

/// The gate's verdict on a request. Unlike `screen`, this starts no check.
pub fn verdict(gated: &GatedRoute, request: &Parts) -> Option<Verdict> {
    ids_of(gated, request).map(|readings| gated.gate.verdict_on(&readings))
}

/// `None` if the request names no id.
fn ids_of(gated: &GatedRoute, request: &Parts) -> Option<Readings> {
    let (pattern, path) = (&gated.path, request.uri.path());
    let read =
        |parameters: Parameters| match gated.id.expand(&Scope::new(&parameters, request.uri.query(), &request.headers))
        {
            Ok(ids) if ids.is_empty() => None,
            Ok(ids) => Some(ids),
            Err(PastLimits) => Some(Reading::new()),
        };
    if splits_one_way(path) {
        return read(pattern.capture(&segments(path).collect::<Vec<_>>())).map(|reading| [reading].into());
    }
    let matching = splits(path).into_iter().filter(|split| matches(pattern, split));
    let readings: Vec<Reading> = matching.map(|split| read(pattern.capture(&split))).collect::<Option<_>>()?;
    (!readings.is_empty()).then_some(readings.into())
}

impl Suspect {
    /// Waits for a permit to check. `None` if the id has become known meanwhile; an error is the gate's own reply.
    pub async fn begin_check(self, request: &HeaderMap) -> Result<Option<Check>, Response<Body>> {
        let decision = match self.decision {
            GateDecision::Wait => self.gate.wait(&self.readings, request).await,
            decided => decided,
        };
        match decision {
            GateDecision::Refuse(reply) => Err(reply),
            GateDecision::Verify(check) => Ok(Some(check)),
            GateDecision::Pass | GateDecision::Wait => Ok(None),
        }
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
