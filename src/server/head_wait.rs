//! Waits for the rest of a request's head, or for memory, before the connection is given hyper's buffers.
//!
//! When memory is short, what the client has sent stays in the kernel, which slows the client down.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::StatusCode;
use memchr::memmem;
use tokio::io::AsyncReadExt as _;

use super::activity::{HEAD_LIMIT, LastResponse};
use super::reserve::RequestClass;
use super::stream::{ClientStream, Stage};
use super::validate::MAX_HEAD;
use super::{http1, memory};
use crate::message::problem::Problem;
use crate::net::{Charge, Need, Pauses, Socket, is_memory_short, timeout};

const SMALL_HEAD: usize = 2 * 1024;
/// With this much waiting in the kernel, a request is taken to be large.
const LARGE_REQUEST: usize = 32 * 1024;
/// The free memory that a request of any kind needs to begin.
const ENTRY_COST: usize = 96 * 1024;
/// A read may be a hit, which needs no room, so it is not kept waiting for long.
const READ_MEMORY_WAIT: Duration = Duration::from_secs(1);

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; MAX_HEAD]);
}

struct UnreadBytes {
    size: usize,
    ends_head: bool,
    /// The bytes start a GET, a HEAD or an HTTP/2 connection.
    may_be_hit: bool,
    /// `None` for HTTP/2.
    class: Option<RequestClass>,
}

pub fn is_needed(stream: &ClientStream) -> bool {
    stream.has_unread() || is_memory_short()
}

pub async fn serve(mut stream: ClientStream) -> Stage {
    let activity = stream.activity.clone();
    let mut head = stream.take_unread();
    let mut charge = Charge::default();
    let waited = tokio::select! {
        biased;
        waited = timeout(HEAD_LIMIT, wait_for_head(&mut stream.socket, &mut head, &mut charge)) => waited,
        () = poll_fn(|cx| if activity.must_close(cx) { Poll::Ready(()) } else { Poll::Pending }) => {
            return Stage::Close(stream);
        }
    };
    match waited {
        Some(Ok(Some(arrived))) if head.is_empty() => wait_for_room(&stream, arrived).await,
        Some(Ok(_)) => stream.unread(&head),
        Some(Err(error)) if error.kind() == io::ErrorKind::OutOfMemory => {
            return http1::refuse(stream, &memory::refusal());
        }
        Some(Err(_)) => return Stage::Close(stream),
        None => {
            let detail = format!("A request's head must arrive within {} s.", HEAD_LIMIT.as_secs());
            return http1::refuse(stream, &Problem::refusal(StatusCode::REQUEST_TIMEOUT, detail));
        }
    }
    drop((head, charge));
    Box::pin(http1::serve(stream)).await
}

/// Returns once hyper can parse or refuse the head. Earlier parts are read into `head`; the last stays in the socket.
async fn wait_for_head(
    socket: &mut Socket,
    head: &mut Vec<u8>,
    charge: &mut Charge,
) -> io::Result<Option<UnreadBytes>> {
    if has_blank_line(head) {
        return Ok(None);
    }
    if !head.is_empty() && !charge.try_set(head.len(), if head.len() > SMALL_HEAD { Need::Bulk } else { Need::Urgent })
    {
        return Err(io::ErrorKind::OutOfMemory.into());
    }
    let mut pauses = Pauses::default();
    loop {
        let arrived = poll_fn(|cx| poll_arrived(socket, head, cx)).await?;
        let size = head.len() + arrived.size;
        if arrived.ends_head || arrived.size == 0 || size >= MAX_HEAD {
            return Ok(Some(arrived));
        }
        if charge.try_set(size, Need::Speed) {
            head.reserve_exact(arrived.size);
            (&mut *socket).take(arrived.size as u64).read_buf(head).await?;
        } else {
            pauses.take_one().await;
            while socket.arrived()? == arrived.size && !Need::Speed.has_room(arrived.size) {
                pauses.take_one().await;
            }
        }
    }
}

fn poll_arrived(socket: &Socket, before: &[u8], cx: &mut Context) -> Poll<io::Result<UnreadBytes>> {
    SCRATCH.with_borrow_mut(|scratch| {
        let size = ready!(socket.poll_peek(cx, scratch))?;
        let bytes = &scratch[..size];
        let seam = [&before[before.len().saturating_sub(2)..], &bytes[..size.min(2)]].concat();
        let ends_head = has_blank_line(bytes) || has_blank_line(&seam);
        let is_http2 = bytes.starts_with(b"PRI ");
        let may_be_hit = is_http2 || bytes.starts_with(b"GET ") || bytes.starts_with(b"HEAD ");
        let class = (ends_head && !is_http2).then(|| RequestClass::of_raw(bytes));
        Poll::Ready(Ok(UnreadBytes { size, ends_head, may_be_hit, class }))
    })
}

fn has_blank_line(bytes: &[u8]) -> bool {
    memmem::find(bytes, b"\n\r\n").is_some() || memmem::find(bytes, b"\n\n").is_some()
}

/// Waits a while for memory. The request is read in any case, and refused later only if it needs memory.
async fn wait_for_room(stream: &ClientStream, arrived: UnreadBytes) {
    let is_likely_hit = arrived.may_be_hit && stream.activity.last_response.load() == LastResponse::Immediate;
    if arrived.size == 0 || is_likely_hit || stream.activity.listener().service.is_essential() {
        return;
    }
    let need = if arrived.size >= LARGE_REQUEST { Need::Bulk } else { Need::Ordinary };
    if need == Need::Ordinary && arrived.class.is_some_and(RequestClass::has_free_slot) {
        return;
    }
    need.wait_for_room(ENTRY_COST, if arrived.may_be_hit { READ_MEMORY_WAIT } else { memory::MEMORY_WAIT }).await;
}
