//! What the scripted upstream does with one call.

use std::io::Result;

use tokio::io::AsyncWriteExt as _;

use super::wire::Stream;
use super::{Barrier, Headers};

/// A response with `Content-Length`, or chunked once it has a `chunk`.
#[derive(Clone, Default)]
pub struct Reply {
    /// `None` sends no head of its own.
    status: Option<u16>,
    headers: Headers,
    after: Option<Barrier>,
    body: Vec<Step>,
    chunked: bool,
    cut_off: bool,
    close: bool,
}

#[derive(Clone)]
enum Step {
    Send(Vec<u8>),
    Wait(Barrier),
}

impl Reply {
    pub fn status(status: u16) -> Reply {
        Reply { status: Some(status), ..Reply::default() }
    }

    pub fn ok(body: impl Into<Vec<u8>>) -> Reply {
        Reply::status(200).body(body)
    }

    /// A 200 of `application/json`.
    pub fn json(body: impl ToString) -> Reply {
        Reply::ok(body.to_string()).header("content-type", "application/json")
    }

    /// Exactly these bytes. The connection stays open unless `close` follows.
    pub fn raw(bytes: impl Into<Vec<u8>>) -> Reply {
        Reply::default().body(bytes)
    }

    /// Closes the connection without a byte.
    pub fn hang_up() -> Reply {
        Reply::default().close()
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Reply {
        self.headers.add(name, value);
        self
    }

    pub fn cache_control(self, value: impl ToString) -> Reply {
        self.header("cache-control", value)
    }

    pub fn max_age(self, seconds: u32) -> Reply {
        self.cache_control(format!("max-age={seconds}"))
    }

    /// Appends to the body.
    pub fn body(mut self, bytes: impl Into<Vec<u8>>) -> Reply {
        self.body.push(Step::Send(bytes.into()));
        self
    }

    pub fn chunk(self, bytes: impl Into<Vec<u8>>) -> Reply {
        Reply { chunked: true, ..self.body(bytes) }
    }

    /// Sends nothing until the barrier is open.
    pub fn after(self, barrier: &Barrier) -> Reply {
        Reply { after: Some(barrier.clone()), ..self }
    }

    /// Stops at this point of the body until the barrier is open.
    pub fn pause(mut self, barrier: &Barrier) -> Reply {
        self.body.push(Step::Wait(barrier.clone()));
        self
    }

    /// Promises more of the body than it sends, then closes the connection.
    pub fn cut_off(self) -> Reply {
        Reply { cut_off: true, ..self.close() }
    }

    /// Closes the connection afterwards, without notice.
    pub fn close(self) -> Reply {
        Reply { close: true, ..self }
    }

    /// Returns whether the connection stays open.
    pub(super) async fn send(mut self, stream: &mut Stream, method: &str) -> Result<bool> {
        if let Some(barrier) = &self.after {
            barrier.wait().await;
        }
        let mut out = Vec::new();
        if let Some(status) = self.status {
            let bodiless = matches!(status, 100..200 | 204 | 304);
            if self.chunked {
                self.headers.add("transfer-encoding", "chunked");
            } else if !bodiless {
                let sent = self.body.iter().map(|step| if let Step::Send(bytes) = step { bytes.len() } else { 0 });
                self.headers.add_if_absent("content-length", sent.sum::<usize>() + 100 * usize::from(self.cut_off));
            }
            out = self.headers.head(&format!("HTTP/1.1 {status} Scripted"));
            if bodiless || method == "HEAD" {
                (self.body, self.chunked) = (Vec::new(), false);
            }
        }
        for step in self.body {
            match step {
                Step::Send(bytes) if self.chunked && !bytes.is_empty() => {
                    out.extend([format!("{:x}\r\n", bytes.len()).as_bytes(), &bytes, b"\r\n"].concat());
                }
                Step::Send(bytes) => out.extend(bytes),
                Step::Wait(barrier) => {
                    stream.write_all(&std::mem::take(&mut out)).await?;
                    barrier.wait().await;
                }
            }
        }
        if self.chunked && !self.cut_off {
            out.extend(b"0\r\n\r\n");
        }
        stream.write_all(&out).await?;
        stream.flush().await?;
        Ok(!self.close)
    }
}
