//! A bound socket, TCP or unix.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt as _;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::net::SocketFlags;
use socket2::{Domain, SockAddr, SockRef, Socket, TcpKeepalive, Type};
use tokio::io::Interest;
use tokio::net::TcpStream;

use crate::config::Address;

/// The kernel caps the backlog at its own maximum.
const BACKLOG: i32 = 65_535;

pub struct Listener {
    socket: Socket,
    address: Address,
}

impl Listener {
    pub fn bind(address: &Address) -> io::Result<Listener> {
        let socket = match address {
            Address::Tcp(address) => bind_tcp(with_ipv4_fallback(*address, has_ipv6))?,
            Address::Unix(path) => bind_unix(path)?,
        };
        socket.listen(BACKLOG)?;
        socket.set_nonblocking(true)?;
        let address = socket.local_addr()?.as_socket().map_or_else(|| address.clone(), Address::Tcp);
        Ok(Listener { socket, address })
    }

    /// With the port that the system chose, if 0 was asked for.
    pub fn address(&self) -> Address {
        self.address.clone()
    }

    /// Only to learn when a client waits. tokio's own listeners would register each new socket with this runtime too.
    pub(super) fn register(self) -> io::Result<TcpStream> {
        TcpStream::from_std(self.socket.into())
    }
}

/// The new socket belongs to no runtime, so that any worker can take it.
pub(super) async fn accept(listener: &TcpStream) -> io::Result<(OwnedFd, Option<IpAddr>)> {
    let flags = (SocketFlags::NONBLOCK | SocketFlags::CLOEXEC).bits().cast_signed();
    let (socket, from) = listener.async_io(Interest::READABLE, || SockRef::from(listener).accept4(flags)).await?;
    Ok((socket.into(), from.as_socket().map(|from| from.ip())))
}

/// `[::]` means every interface, also on a host that has no IPv6.
fn with_ipv4_fallback(address: SocketAddr, has_ipv6: fn() -> bool) -> SocketAddr {
    if address.ip() == Ipv6Addr::UNSPECIFIED && !has_ipv6() {
        return (Ipv4Addr::UNSPECIFIED, address.port()).into();
    }
    address
}

fn has_ipv6() -> bool {
    bind_tcp((Ipv6Addr::UNSPECIFIED, 0).into()).is_ok()
}

fn bind_tcp(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // Accepted sockets inherit these two. Probes find the vanished client of a quiet stream or tunnel.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_mins(5)))?;
    socket.bind(&address.into())?;
    Ok(socket)
}

fn bind_unix(path: &Path) -> io::Result<Socket> {
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    if is_socket && UnixStream::connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
        std::fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_ipv6_every_interface_means_every_ipv4_one() {
        let bound = |address: &str, has_ipv6| with_ipv4_fallback(address.parse().unwrap(), has_ipv6).to_string();
        assert_eq!(bound("[::]:80", || false), "0.0.0.0:80");
        assert_eq!(bound("[::]:80", || true), "[::]:80");
        assert_eq!(bound("[::1]:80", || false), "[::1]:80");
    }
}
