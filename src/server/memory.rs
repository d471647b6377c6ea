//! Finds room in the memory budget for a request that cannot be answered at once.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use http::{Request, Response, Version};
use http_body::Body as _;
use hyper::upgrade::OnUpgrade;

use super::activity::Activity;
use super::reserve::{RequestClass, ReservedSlot};
use super::service::Reply;
use crate::base::memory::{BUDGET, SMALL};
use crate::message::body::Body;
use crate::message::fields;
use crate::message::problem::{Problem, Refuser};
use crate::net::{Need, is_memory_short};

pub const MEMORY_WAIT: Duration = Duration::from_secs(10);
/// The memory of the service's future and its copies of the header map.
const REQUEST_COST: usize = 8 * 1024;
/// The memory of a streamed body's chunks in transit.
pub const STREAM_COST: usize = 24 * 1024;
/// The memory of one entry in a header map.
const LINE_COST: usize = 100;
const LARGE_HEAD: usize = 8000;
/// A connection with more requests in flight than this gets a lower priority.
const ORDINARY_OPEN: usize = 16;
/// What a waiting request holds beside its own cost: its connection's buffers, or its part of a window.
const WAITING_COST: usize = 16 * 1024;

/// The bytes that all waiting requests hold.
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// The memory that a request holds until it is answered.
#[derive(Clone, Copy)]
pub struct MemoryDemand {
    pub bytes: usize,
    need: Need,
    /// Memory was short when the request arrived, so it may have to be refused.
    pub is_at_risk: bool,
    /// Known for a small request while memory is short.
    class: Option<RequestClass>,
}

impl MemoryDemand {
    pub const LARGE_ANSWER: MemoryDemand =
        MemoryDemand { bytes: STREAM_COST, need: Need::Bulk, is_at_risk: true, class: None };

    pub fn of(request: &Request<impl http_body::Body>, activity: &Activity) -> MemoryDemand {
        let head = if request.version() == Version::HTTP_2 {
            let lines = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
            lines.sum::<usize>() + request.uri().path_and_query().map_or(0, |target| target.as_str().len())
        } else {
            let bytes = activity.head_bytes.load(Relaxed);
            activity.head_bytes.store(0, Relaxed);
            bytes
        };
        let length = request.body().size_hint().exact();
        let body = match length {
            Some(length) => length.min(STREAM_COST as u64) as usize,
            // A gRPC call is counted by its windows, on both of its connections.
            None if request.version() == Version::HTTP_2 && fields::is_event_stream(request.headers()) => 0,
            None => STREAM_COST,
        };
        let is_bulk = head >= LARGE_HEAD
            || length.is_some_and(|length| length > SMALL as u64)
            || is_greedy(activity)
            || request.extensions().get::<OnUpgrade>().is_some();
        // The head is held as it was read, in a buffer up to twice its size, and as it is written upstream.
        let bytes = REQUEST_COST + 3 * head + LINE_COST * request.headers().len() + body;
        let class = || RequestClass::of(request.method().as_str().as_bytes(), request.uri().path().as_bytes());
        let need = if is_bulk { Need::Bulk } else { Need::Ordinary };
        let is_at_risk = is_memory_short();
        MemoryDemand { bytes, need, is_at_risk, class: (!is_bulk && is_at_risk).then(class) }
    }

    pub fn take_slot(self) -> Option<ReservedSlot> {
        self.class?.take_slot()
    }

    pub fn has_room(self) -> bool {
        self.need.has_room(self.bytes)
    }

    /// Starts the work when there is room, or refuses it unstarted. Waiters are limited, since waiting takes memory
    /// too.
    pub fn when_met(
        self,
        work: impl Future<Output = Response<Body>> + Send + 'static,
        add_cors: impl FnOnce(Response<Body>) -> Response<Body> + Send + 'static,
    ) -> Reply {
        let refuse = || add_cors(refusal().response());
        let Some(waiter) = Waiter::count(self.bytes + WAITING_COST) else { return Reply::Now(refuse()) };
        Reply::Later(Box::pin(async move {
            let has_room = self.need.wait_for_room(self.bytes, MEMORY_WAIT).await;
            drop(waiter);
            if has_room { work.await } else { refuse() }
        }))
    }
}

pub fn is_greedy(activity: &Activity) -> bool {
    activity.open_count() > ORDINARY_OPEN
}

/// Whether a response is large or endless, and the budget has no room for such a response.
pub fn lacks_room(response: &Response<Body>) -> bool {
    is_memory_short()
        && (response.size_hint().lower() > SMALL as u64 || fields::is_event_stream(response.headers()))
        && !Need::Bulk.has_room(STREAM_COST)
}

pub fn refusal() -> Problem {
    tracing::warn!("refusing requests for want of memory; raise cache.memory");
    let detail = "There is no memory for this request at the moment.";
    Problem::unavailable(Refuser::Overload, detail)
}

struct Waiter(usize);

impl Waiter {
    fn count(bytes: usize) -> Option<Waiter> {
        let add = |waiting| Some(waiting + bytes).filter(|sum| *sum <= BUDGET.limit() / 8);
        WAITING.try_update(Relaxed, Relaxed, add).ok().map(|_| Waiter(bytes))
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        WAITING.fetch_sub(self.0, Relaxed);
    }
}
