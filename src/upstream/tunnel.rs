//! WebSocket and other upgrades: after a 101, bytes are copied both ways until the two sides are done.

use http::{HeaderValue, Request, Response, header, response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt as _, copy_bidirectional_with_sizes};
use tokio::time::timeout;

use super::STALL_LIMIT;
use super::failure::{Failure, Kind};
use crate::model::body::Body;

const BUFFER: usize = 16 * 1024;

/// The client's side of the tunnel, if the request asks for one.
pub fn offer(request: &mut Request<Body>) -> Option<OnUpgrade> {
    request.extensions_mut().remove::<OnUpgrade>().filter(|_| request.headers().contains_key(header::UPGRADE))
}

pub fn open(client: Option<OnUpgrade>, mut head: response::Parts) -> Result<Response<Body>, Failure> {
    let (Some(client), Some(upstream)) = (client, head.extensions.remove::<OnUpgrade>()) else {
        return Err(Failure::new(Kind::Malformed, "it switched protocols unasked"));
    };
    tokio::spawn(async move {
        if let Ok((client, upstream)) = tokio::try_join!(client, upstream) {
            relay(TokioIo::new(client), TokioIo::new(upstream)).await;
        }
    });
    head.headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    Ok(Response::from_parts(head, Body::empty()))
}

async fn relay<T: AsyncRead + AsyncWrite + Unpin>(mut client: T, mut upstream: T) {
    if let Err(error) = copy_bidirectional_with_sizes(&mut client, &mut upstream, BUFFER, BUFFER).await {
        tracing::debug!(%error, "a tunnel broke");
        // The last words of the side that broke may still be waiting for the other to read.
        _ = timeout(STALL_LIMIT, async { tokio::join!(client.shutdown(), upstream.shutdown()) }).await;
    }
}

#[cfg(test)]
mod tests {
    use socket2::SockRef;
    use tokio::io::AsyncReadExt as _;
    use tokio::net::UnixStream;

    use super::*;
    use crate::net::{Socket, Stream};

    #[tokio::test]
    async fn a_slow_reader_gets_what_was_sent_before_a_reset() {
        let ((mut client, front), (mut back, mut app)) = (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        SockRef::from(&front).set_send_buffer_size(1).unwrap();
        back.write_all(b"unread, so that closing is a reset").await.unwrap();
        app.write_all(&[7; BUFFER]).await.unwrap();
        drop(app);
        let [front, back] = [front, back].map(|stream| Socket::new(Stream::Unix(stream)));
        tokio::spawn(relay(front.clone(), back));
        while !front.is_backed_up() {
            tokio::task::yield_now().await;
        }
        drop(front);
        assert_eq!(client.read_to_end(&mut Vec::new()).await.unwrap(), BUFFER);
    }
}
