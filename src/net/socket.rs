//! A socket that batches small writes: they are buffered until the thread has run its ready tasks, and then sent
//! together with those of other sockets.
//!
//! Waking a sleeping reader can cost as much as the write itself, and in a batch only the first write pays for it. A
//! lone request is not delayed, because no other task is ready.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::AbortHandle;

use super::charge::{Charge, is_memory_short};

/// Larger writes bypass the buffer, since copying them costs too much. An HTTP/2 frame fits.
const SMALL_WRITE: usize = 17 * 1024;
const MAX_BUFFERED: usize = 64 * 1024;
const MAX_BUFFERED_WHEN_SHORT: usize = 1024;
/// A batch of this many sockets is sent at once, which bounds the delay of the first.
const MAX_BATCH: usize = 64;

thread_local! {
    static BATCH: RefCell<Vec<Socket>> = const { RefCell::new(Vec::new()) };
}

/// A write counts as done once it is buffered. Await `sent` or a shutdown before dropping the last clone, or a slow
/// reader loses the buffered bytes.
#[derive(Clone)]
pub struct Socket(Arc<Mutex<SocketState>>);

struct SocketState {
    /// Holds a unix socket too: reads, writes and shutdowns are the same system calls for every stream socket.
    stream: TcpStream,
    buffer: Vec<u8>,
    /// Covers the bytes that stay in `buffer` after a batch is sent.
    charge: Charge,
    is_in_batch: bool,
    /// Sends the rest of `buffer` if the kernel had no room for it in the batch.
    retry_task: Option<AbortHandle>,
    /// Waits for `buffer` to empty.
    writer: Option<Waker>,
    /// The error of a buffered write, which every later write returns.
    failure: Option<ErrorKind>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Socket {
        let state = SocketState {
            stream,
            buffer: Vec::new(),
            charge: Charge::default(),
            is_in_batch: false,
            retry_task: None,
            writer: None,
            failure: None,
        };
        Socket(Arc::new(Mutex::new(state)))
    }

    /// Registers a connected, non-blocking TCP or unix socket with the current runtime.
    pub fn from_fd(fd: impl Into<OwnedFd>) -> io::Result<Socket> {
        TcpStream::from_std(fd.into().into()).map(Socket::new)
    }

    pub fn poll_readable(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        self.0.lock().stream.poll_read_ready(cx)
    }

    /// How many bytes wait in the kernel to be read.
    pub fn arrived(&self) -> io::Result<usize> {
        Ok(rustix::io::ioctl_fionread(&self.0.lock().stream)? as usize)
    }

    /// Copies the bytes that have arrived, without consuming them.
    pub fn poll_peek(&self, cx: &mut Context, space: &mut [u8]) -> Poll<io::Result<usize>> {
        self.0.lock().stream.poll_peek(cx, &mut ReadBuf::new(space))
    }

    /// Resolves once the kernel has all that was written.
    pub async fn sent(&self) -> io::Result<()> {
        poll_fn(|cx| self.0.lock().poll_sent(cx)).await
    }

    /// Whether the socket buffers bytes that the peer has no room for.
    pub fn is_backed_up(&self) -> bool {
        self.0.lock().retry_task.is_some()
    }

    /// Makes closing the socket send a TCP reset, which no client mistakes for the end of a body.
    pub fn reset_on_close(&self, reset: bool) {
        _ = SockRef::from(&self.0.lock().stream).set_linger(reset.then_some(Duration::ZERO));
    }

    fn join_batch(&self) {
        let size = BATCH.with_borrow_mut(|batch| {
            batch.push(self.clone());
            batch.len()
        });
        if size >= MAX_BATCH {
            drop(BatchFlush);
        } else if size == 1 {
            // A new task runs after all that are ready now.
            let flush = BatchFlush;
            tokio::spawn(async move { drop(flush) });
        }
    }
}

/// Sends the thread's batch when it is dropped.
struct BatchFlush;

impl Drop for BatchFlush {
    fn drop(&mut self) {
        BATCH.with_borrow_mut(|batch| {
            for Socket(shared) in batch.drain(..) {
                let mut state = shared.lock();
                state.is_in_batch = false;
                state.try_send();
                let left = state.buffer.capacity();
                state.charge.set(left);
                if !state.buffer.is_empty() && state.retry_task.is_none() {
                    state.retry_task =
                        Some(tokio::spawn(send_when_there_is_room(Arc::downgrade(&shared))).abort_handle());
                }
            }
        });
    }
}

async fn send_when_there_is_room(state: Weak<Mutex<SocketState>>) {
    poll_fn(|cx| {
        let Some(state) = state.upgrade() else { return Poll::Ready(()) };
        let state = &mut *state.lock();
        while !state.buffer.is_empty() {
            let sent = ready!(Pin::new(&mut state.stream).poll_write(cx, &state.buffer));
            state.record_send(sent);
        }
        Poll::Ready(())
    })
    .await;
}

impl Drop for SocketState {
    fn drop(&mut self) {
        self.retry_task.take().inspect(AbortHandle::abort);
    }
}

impl SocketState {
    fn try_send(&mut self) {
        if !self.buffer.is_empty() {
            match SockRef::from(&self.stream).send(&self.buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                sent => self.record_send(sent),
            }
        }
    }

    fn record_send(&mut self, sent: io::Result<usize>) {
        match sent {
            Ok(count) if count < self.buffer.len() => return drop(self.buffer.drain(..count)),
            Ok(_) => {}
            Err(error) => self.failure = Some(error.kind()),
        }
        self.buffer = Vec::new();
        self.charge.set(0);
        self.retry_task.take().inspect(AbortHandle::abort);
        self.writer.take().inspect(Waker::wake_by_ref);
    }

    fn poll_sent(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        self.try_send();
        if !self.buffer.is_empty() {
            self.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(self.failure.map_or(Ok(()), |kind| Err(kind.into())))
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, cx: &mut Context, pieces: &[IoSlice]) -> Poll<io::Result<usize>> {
        let size = pieces.iter().map(|piece| piece.len()).sum();
        let mut state = self.0.lock();
        let most = if !state.buffer.is_empty() && is_memory_short() { MAX_BUFFERED_WHEN_SHORT } else { MAX_BUFFERED };
        if size > SMALL_WRITE || state.buffer.len() + size > most || state.failure.is_some() {
            ready!(state.poll_sent(cx))?;
        }
        if size > SMALL_WRITE {
            return Pin::new(&mut state.stream).poll_write_vectored(cx, pieces);
        }
        state.buffer.reserve(size);
        pieces.iter().for_each(|piece| state.buffer.extend_from_slice(piece));
        if !std::mem::replace(&mut state.is_in_batch, true) {
            drop(state);
            self.join_batch();
        }
        Poll::Ready(Ok(size))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        ready!(state.poll_sent(cx))?;
        Pin::new(&mut state.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
    use tokio::net::UnixStream;
    use tokio::runtime::Handle;
    use tokio::task::yield_now;

    use super::*;

    fn pair() -> (Socket, UnixStream) {
        let (near, far) = UnixStream::pair().unwrap();
        (Socket::from_fd(near.into_std().unwrap()).unwrap(), far)
    }

    /// Writes until the kernel is full and the socket holds the rest. Returns how much that was.
    async fn overfill(socket: &mut Socket) -> usize {
        let mut written = 0;
        while !socket.is_backed_up() {
            written += socket.write(&[7; 1000]).await.unwrap();
            yield_now().await;
        }
        written
    }

    #[tokio::test]
    async fn writes_of_any_size_arrive_whole_and_in_order() {
        for seed in 0..20 {
            let (mut socket, mut far) = pair();
            let mut chance = fastrand::Rng::with_seed(seed);
            let bytes: Vec<u8> = (0..1 << 20).map(|at: u32| (at % 251) as u8).collect();
            let mut pace = chance.fork();
            let writing = async {
                let mut rest = &bytes[..];
                while !rest.is_empty() {
                    let most = chance.choice([100, SMALL_WRITE, 3 * MAX_BUFFERED]).unwrap();
                    socket.write_all(rest.split_off(..chance.usize(1..=most).min(rest.len())).unwrap()).await.unwrap();
                    assert!(socket.0.lock().buffer.len() <= MAX_BUFFERED);
                    if chance.bool() {
                        yield_now().await;
                    }
                }
            };
            let reading = async {
                let mut read = Vec::new();
                while read.len() < bytes.len() {
                    (&mut far).take(pace.u64(1..30_000)).read_buf(&mut read).await.unwrap();
                    yield_now().await;
                }
                read
            };
            assert!(tokio::join!(writing, reading).1 == bytes, "seed {seed}");
        }
    }

    #[tokio::test]
    async fn a_shutdown_waits_for_a_slow_reader() {
        let (mut socket, mut far) = pair();
        let written = overfill(&mut socket).await;
        tokio::spawn(async move { socket.shutdown().await });
        assert_eq!(far.read_to_end(&mut Vec::new()).await.unwrap(), written);
    }

    #[tokio::test]
    async fn more_sockets_than_a_burst_are_all_sent_on_though_dropped() {
        let mut readers = Vec::new();
        for _ in 0..2 * MAX_BATCH + 1 {
            let (mut socket, far) = pair();
            socket.write_all(b"a").await.unwrap();
            readers.push(far);
        }
        for mut far in readers {
            assert_eq!(far.read_to_end(&mut Vec::new()).await.unwrap(), 1);
        }
    }

    #[tokio::test]
    async fn a_failed_send_fails_the_next_write() {
        let (mut socket, _) = pair();
        socket.write_all(b"a").await.unwrap();
        assert!(socket.sent().await.is_err() && socket.write_all(b"b").await.is_err());
    }

    #[tokio::test]
    async fn a_reader_that_never_reads_leaves_no_task_behind() {
        let (mut socket, _far) = pair();
        overfill(&mut socket).await;
        yield_now().await;
        drop(socket);
        yield_now().await;
        assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
    }
}
