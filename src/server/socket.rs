//! TCP and unix sockets behind one type.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use super::Listener;
use crate::config::Address;

pub enum Socket {
    Tcp(TcpStream),
    Unix(UnixStream),
}

pub enum Acceptor {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Acceptor {
    pub fn new(listener: Listener) -> io::Result<Acceptor> {
        match listener.address() {
            Address::Tcp(_) => TcpListener::from_std(listener.socket.into()).map(Acceptor::Tcp),
            Address::Unix(_) => UnixListener::from_std(listener.socket.into()).map(Acceptor::Unix),
        }
    }

    pub async fn accept(&self) -> io::Result<(Socket, Option<IpAddr>)> {
        match self {
            Acceptor::Tcp(tcp) => tcp.accept().await.map(|(stream, from)| (Socket::Tcp(stream), Some(from.ip()))),
            Acceptor::Unix(unix) => unix.accept().await.map(|(stream, _)| (Socket::Unix(stream), None)),
        }
    }
}

impl Socket {
    /// Leaves the runtime that accepted it for the current one.
    pub fn move_here(self) -> io::Result<Socket> {
        match self {
            Socket::Tcp(stream) => TcpStream::from_std(stream.into_std()?).map(Socket::Tcp),
            Socket::Unix(stream) => UnixStream::from_std(stream.into_std()?).map(Socket::Unix),
        }
    }

    pub fn reader(&mut self) -> Pin<&mut (dyn AsyncRead + Unpin)> {
        match self {
            Socket::Tcp(stream) => Pin::new(stream),
            Socket::Unix(stream) => Pin::new(stream),
        }
    }

    pub fn writer(&mut self) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        match self {
            Socket::Tcp(stream) => Pin::new(stream),
            Socket::Unix(stream) => Pin::new(stream),
        }
    }

    pub fn poll_readable(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        match self {
            Socket::Tcp(stream) => stream.poll_read_ready(cx),
            Socket::Unix(stream) => stream.poll_read_ready(cx),
        }
    }

    /// Makes closing it a reset, which no client takes for the end of a body.
    pub fn reset_on_close(&self) -> io::Result<()> {
        match self {
            Socket::Tcp(stream) => SockRef::from(stream).set_linger(Some(Duration::ZERO)),
            Socket::Unix(_) => Ok(()),
        }
    }
}
