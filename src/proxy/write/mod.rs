//! A write: the upstream commits, then the cache forgets, and only then does the client hear of it.

pub mod effects;
pub mod publish;
pub mod purge;
pub mod seals;

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Response, StatusCode};

use self::effects::{Ending, Findings, Write};
use super::Proxy;
use super::pass::send_on;
use super::routes::Routes;
use crate::admission::permit::Refusal;
use crate::admission::rate_limit::Rule;
use crate::base::detach::to_the_end;
use crate::cache::outcome::{Cause, Outcome};
use crate::cache::respond::Answer;
use crate::config;
use crate::json::Document;
use crate::locks::write_locks::{FENCING_TOKEN, Held, may_still_commit};
use crate::message::body::{Body, Gathered};
use crate::message::coding::Unreadable;
use crate::message::fields::is_event_stream;
use crate::message::problem::Problem;
use crate::observe::counters::Tally;
use crate::server::Peer;
use crate::upstream::inspect::{gather_briefly, gather_upload, inspect, no_room, read_upload};
use crate::upstream::{Failure, Retry};

type Answered = Result<Response<Body>, Failure>;

impl Proxy {
    pub(crate) async fn write(
        &'static self,
        tally: &'static Tally,
        routes: Arc<Routes>,
        rule: Option<Arc<config::Write>>,
        head: Parts,
        mut body: Body,
        peer: Peer,
    ) -> Answer {
        let mut write = Write::new(routes, rule.clone(), &head);
        let locking = rule.as_deref().filter(|rule| !rule.lock.is_empty());
        // With its body read, a slow upload holds no lock, and a waiter's hanging up is noticed.
        if write.reads_request() || locking.is_some() {
            body = match Box::pin(self.read_request(&mut write, &head.headers, body)).await {
                Ok(body) => body,
                Err(problem) if problem.status.is_server_error() => {
                    return self.refusal(tally, &head.headers, problem.response());
                }
                Err(problem) => return Answer::own(problem.response()),
            };
        }
        let admission = match self.abandoned.admit(&peer).await {
            Ok(admission) => admission,
            Err(problem) => return self.refusal(tally, &head.headers, problem.response()),
        };
        let held = match rule.as_deref().filter(|rule| locking.is_some() || rule.limit.is_some()) {
            Some(rule) => match Box::pin(self.admit_write(rule, &head, write.request.as_ref())).await {
                Ok(held) => held,
                Err(problem) => return self.refusal(tally, &head.headers, problem.response()),
            },
            None => None,
        };
        let in_flight = self.writes.subscribe();
        let exchange = async move {
            let _in_flight = in_flight;
            let token = held.as_ref().map(|held| held.token);
            let adapt = |head: &mut Parts| {
                send_on(head, &peer);
                head.headers.extend(token.map(|token| (FENCING_TOKEN, token.into())));
            };
            let result = self.send(tally, &head, &adapt, body, Retry::Never).await;
            if let Ok(response) = &result {
                self.note_status(&head.headers, response.status()).await;
            }
            let may_still_commit = may_still_commit(&result);
            let result = self.settle(Arc::new(write), result).await;
            if let Some(held) = held {
                held.release(may_still_commit).await;
            }
            result.unwrap_or_else(|failure| self.failed(tally, &head.headers, &failure))
        };
        Answer::new(to_the_end(admission, || exchange).await, Outcome::passed(Cause::Method, None))
    }

    /// Gives the write what its rule wants of the body. Unread, it is still sent, and invalidates broadly, unless its
    /// lock or limit is named in the body.
    async fn read_request(&self, write: &mut Write, headers: &HeaderMap, body: Body) -> Result<Body, Problem> {
        let (body, end) = gather_upload(body, self.max_body).await?;
        let read = match (&body, end) {
            _ if !write.reads_request() => return Ok(body),
            (Body::Whole(bytes), Gathered::Complete) => read_upload(headers, bytes, &write.wanted_of_request()).await,
            (_, Gathered::NoRoom) => Err(Unreadable::NoRoom(0)),
            (_, Gathered::TooLarge) => Err(Unreadable::TooLarge),
            _ => Err(Unreadable::NotJson),
        };
        match read {
            Ok(document) => write.request = Some(document),
            Err(Unreadable::NoRoom(_)) if write.is_guarded_by_request() => return Err(no_room()),
            Err(Unreadable::TooLarge) if write.is_locked_by_request() => {
                let detail = "The body is too large to be read for the name of its lock.";
                return Err(Problem::refusal(StatusCode::PAYLOAD_TOO_LARGE, detail).from_part("lock"));
            }
            Err(_) => {}
        }
        Ok(body)
    }

    /// The limit comes first, so that a caller who is over it takes no place in a lock's queue.
    async fn admit_write(
        &'static self,
        rule: &config::Write,
        head: &Parts,
        request: Option<&Document>,
    ) -> Result<Option<Held>, Problem> {
        if let Some(limit) = &rule.limit {
            let rule = Rule { limit, path: &rule.path, methods: &rule.methods };
            self.charge(rule, head, request).await.map_err(Refusal::problem)?;
        }
        if rule.lock.is_empty() { Ok(None) } else { self.lock(rule, head, request).await.map(Some) }
    }

    /// Resolves when no write is between the upstream and its invalidation, whether or not its client has stayed.
    pub async fn finish_writes(&self) {
        self.writes.closed().await;
    }

    /// Invalidates what the write may have changed. Routes that a reload brought meanwhile have their say too: they may
    /// hold what was read, or loaded into a gate, before the upstream committed.
    async fn settle(&self, mut write: Arc<Write>, mut result: Answered) -> Answered {
        loop {
            result = self.invalidate(&write, result).await;
            match write.after_reload(self.routes.load_full()) {
                Some(again) => write = Arc::new(again),
                None => return result,
            }
        }
    }

    async fn invalidate(&self, write: &Arc<Write>, result: Answered) -> Answered {
        let (head, body) = match result {
            Ok(response) => response.into_parts(),
            Err(failure) => {
                if failure.maybe_delivered() {
                    self.publish(write.record(Ending::Unknown, &HeaderMap::new(), write.findings(None))).await;
                }
                return Err(failure);
            }
        };
        let Some(ending) = Ending::of(head.status) else { return Ok(Response::from_parts(head, body)) };
        let wanted = head.status.is_success() && write.reads_response(&head.headers) && !is_event_stream(&head.headers);
        let body = if wanted { gather_briefly(body, self.max_body).await } else { Ok(body) };
        let findings = match &body {
            Ok(Body::Whole(bytes)) if wanted => self.findings(write, &head.headers, bytes).await,
            _ => write.findings(None),
        };
        if !findings.rejected {
            self.publish(write.record(ending, &head.headers, findings)).await;
        }
        body.map(|body| Response::from_parts(head, body))
    }

    async fn findings(&self, write: &Arc<Write>, headers: &HeaderMap, body: &Bytes) -> Findings {
        let reader = write.clone();
        let found = inspect(headers, body, &write.wanted_of_response(), move |body| reader.findings(Some(&body))).await;
        found.unwrap_or_else(|_| write.findings(None))
    }
}
