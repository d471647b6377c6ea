//! WebSocket and other upgrades: after a 101, bytes are copied both ways until the two sides are done.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf as _, Bytes};
use http::{HeaderValue, Request, Response, header, response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::failure::{Failure, FailureKind};
use super::stall::STALL_LIMIT;
use crate::message::body::Body;
use crate::net::{Charge, Deadline, Need};

/// Below the read size at which a connection switches to larger buffers, which a tunnel does not need.
const PIECE: usize = 8000;
const SMALL_PIECE: usize = 512;
/// The memory of a tunnel's task and upstream socket.
const TUNNEL_COST: usize = 3 * 1024;

/// The client's side of the tunnel, if the request asks for one.
pub fn offer(request: &mut Request<Body>) -> Option<OnUpgrade> {
    request.extensions_mut().remove::<OnUpgrade>().filter(|_| request.headers().contains_key(header::UPGRADE))
}

pub fn open(client: Option<OnUpgrade>, mut head: response::Parts) -> Result<Response<Body>, Failure> {
    let (Some(client), Some(upstream)) = (client, head.extensions.remove::<OnUpgrade>()) else {
        return Err(Failure::new(FailureKind::Malformed, "it switched protocols unasked"));
    };
    tokio::spawn(async move {
        if let Ok((client, upstream)) = tokio::try_join!(client, upstream) {
            relay(TokioIo::new(client), TokioIo::new(upstream)).await;
        }
    });
    head.headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    Ok(Response::from_parts(head, Body::empty()))
}

/// Each direction runs to its own end, so data that a side sent before it broke is still delivered.
async fn relay<T: AsyncRead + AsyncWrite + Unpin>(mut client: T, mut upstream: T) {
    let _charge = Charge::of(TUNNEL_COST);
    let (mut up, mut down) = (Direction::default(), Direction::default());
    let mut deadline = None;
    poll_fn(|cx| {
        let is_up_done = up.poll(&mut client, &mut upstream, cx).is_ready();
        let is_down_done = down.poll(&mut upstream, &mut client, cx).is_ready();
        if is_up_done && is_down_done {
            Poll::Ready(())
        } else if up.is_broken || down.is_broken {
            deadline.get_or_insert_with(|| Deadline::after(STALL_LIMIT)).poll(cx)
        } else {
            Poll::Pending
        }
    })
    .await;
}

/// One direction of a tunnel. It has a buffer only while its receiver is behind.
#[derive(Default)]
struct Direction {
    unsent: Bytes,
    charge: Charge,
    has_read_all: bool,
    is_done: bool,
    is_broken: bool,
}

impl Direction {
    fn poll<T: AsyncRead + AsyncWrite + Unpin>(&mut self, from: &mut T, to: &mut T, cx: &mut Context) -> Poll<()> {
        while !self.is_done {
            if !self.unsent.is_empty() {
                let written = ready!(write(to, &self.unsent, &mut self.is_broken, cx));
                self.unsent.advance(written);
            } else if self.has_read_all {
                self.is_broken |= ready!(Pin::new(&mut *to).poll_shutdown(cx)).is_err();
                self.is_done = true;
            } else {
                self.unsent = Bytes::new();
                self.charge.set(0);
                // TLS buffers whatever the socket had no room for.
                self.is_broken |= ready!(Pin::new(&mut *to).poll_flush(cx)).is_err();
                ready!(self.poll_copy(from, to, cx));
            }
        }
        Poll::Ready(())
    }

    fn poll_copy<T: AsyncRead + AsyncWrite + Unpin>(&mut self, from: &mut T, to: &mut T, cx: &mut Context) -> Poll<()> {
        let mut space = [MaybeUninit::uninit(); PIECE];
        let size = if Need::Bulk.has_room(PIECE) { PIECE } else { SMALL_PIECE };
        let mut buffer = ReadBuf::uninit(&mut space[..size]);
        self.is_broken |= ready!(Pin::new(from).poll_read(cx, &mut buffer)).is_err();
        let piece = buffer.filled();
        self.has_read_all = piece.is_empty();
        if !self.has_read_all {
            let written = match write(to, piece, &mut self.is_broken, cx) {
                Poll::Ready(written) => written,
                Poll::Pending => 0,
            };
            self.unsent = Bytes::copy_from_slice(&piece[written..]);
            self.charge.set(self.unsent.len());
        }
        Poll::Ready(())
    }
}

/// Discards bytes for a side that has gone. If they stayed unread, closing would reset their sender's connection, and
/// the sender would lose data that it has not received yet.
fn write(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8], is_broken: &mut bool, cx: &mut Context) -> Poll<usize> {
    match ready!(Pin::new(to).poll_write(cx, bytes)) {
        Ok(written) if written > 0 => Poll::Ready(written),
        _ => {
            *is_broken = true;
            Poll::Ready(bytes.len())
        }
    }
}

#[cfg(test)]
mod tests {
    use socket2::SockRef;
    use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
    use tokio::net::UnixStream;

    use super::*;
    use crate::net::Socket;

    const BUFFER: usize = 16 * 1024;

    #[tokio::test]
    async fn a_slow_reader_gets_what_was_sent_before_a_reset() {
        let ((mut client, front), (mut back, mut app)) = (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        SockRef::from(&front).set_send_buffer_size(1).unwrap();
        back.write_all(b"unread, so that closing is a reset").await.unwrap();
        app.write_all(&[7; BUFFER]).await.unwrap();
        drop(app);
        let [front, back] = [front, back].map(|stream| Socket::from_fd(stream.into_std().unwrap()).unwrap());
        tokio::spawn(relay(front.clone(), back));
        while !front.is_backed_up() {
            tokio::task::yield_now().await;
        }
        drop(front);
        assert_eq!(client.read_to_end(&mut Vec::new()).await.unwrap(), BUFFER);
    }

    #[tokio::test]
    async fn a_side_that_can_no_longer_be_written_to_is_still_heard_out() {
        let ((client, front), (back, mut app)) = (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        SockRef::from(&front).set_send_buffer_size(1).unwrap();
        app.write_all(&[7; 8 * BUFFER]).await.unwrap();
        drop(app);
        let [front, back] = [front, back].map(|stream| Socket::from_fd(stream.into_std().unwrap()).unwrap());
        tokio::spawn(relay(front, back));
        let (mut reader, mut writer) = client.into_split();
        writer.write_all(&vec![1; 1 << 20]).await.unwrap();
        assert_eq!(reader.read_to_end(&mut Vec::new()).await.unwrap(), 8 * BUFFER);
    }
}
