//! The gate's part in a read that the cache cannot answer.

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, Response};

use crate::gate::{Admission, Gate, Verdict};
use crate::model::body::Body;
use crate::model::outcome::{Detail, Fate, Outcome};
use crate::model::template::Scope;
use crate::proxy::respond::{Answer, Row};
use crate::proxy::routes::Route;
use crate::routing::tree::segments;

/// A request whose id the gate's filter lacks.
pub struct Suspect {
    gate: Arc<Gate>,
    id: String,
    admission: Admission,
}

impl Route {
    /// An error is the gate's own reply.
    pub fn screen(&self, request: &Parts) -> Result<Option<Box<Suspect>>, Box<Response<Body>>> {
        let Some((gate, id)) = self.gated_id(request) else { return Ok(None) };
        match gate.admit(&id, &request.headers) {
            Admission::Pass => Ok(None),
            Admission::Refuse(reply) => Err(Box::new(reply)),
            admission => Ok(Some(Box::new(Suspect { gate: gate.clone(), id, admission }))),
        }
    }

    /// What the gate makes of a request. Unlike `screen`, it takes no check.
    pub fn verdict(&self, request: &Parts) -> Option<Verdict> {
        self.gated_id(request).map(|(gate, id)| gate.verdict(&id))
    }

    /// `None` unless there is a gate, and the request names exactly one id.
    fn gated_id(&self, request: &Parts) -> Option<(&Arc<Gate>, String)> {
        let (gate, template) = (self.gate.as_ref()?, self.rules.gate.as_ref()?.id.as_ref()?);
        let parameters = self.rules.path.capture(&segments(request.uri.path()).collect::<Vec<_>>());
        let scope = Scope::new(&parameters, request.uri.query(), &request.headers);
        let [id] = template.expand(&scope).ok()?.try_into().ok()?;
        Some((gate, id))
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
            Admission::Wait => self.gate.wait(&self.id, request).await,
            decided => decided,
        };
        let check = match admission {
            Admission::Refuse(reply) => return Answer::own(reply),
            Admission::Verify(check) => check,
            Admission::Pass | Admission::Wait => return fetch.await,
        };
        let mut answer = fetch.await;
        // Only the request that fetched has asked the upstream anything.
        if let Some(Outcome::Forwarded { fate: Fate::Passed | Fate::Stored, detail, .. }) = &mut answer.outcome {
            *detail = Some(Detail::GateVerify);
            match answer.row {
                Row::Absent => check.absent(request, answer.response.headers()),
                Row::Present => check.present(),
                Row::Unknown => {}
            }
        }
        answer
    }
}
