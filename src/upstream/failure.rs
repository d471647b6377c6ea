//! Why the upstream gave no answer, and what to tell the client and the log.

use std::error::Error;
use std::sync::Arc;
use std::{fmt, io};

use http::StatusCode;
use hyper::client::conn::TrySendError;

use crate::message::body::BodyError;
use crate::message::problem::Problem;

#[derive(Clone, Debug)]
pub struct Failure {
    kind: FailureKind,
    /// For the log only: it may name addresses that clients should not learn.
    cause: Arc<str>,
    delivered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FailureKind {
    Dns,
    Refused,
    Unreachable,
    ConnectTimeout,
    Certificate,
    Tls,
    Closed,
    LoginLost,
    ResponseTimeout,
    Malformed,
    HeadTooLarge,
    BodyCut,
    BodyStalled,
    UploadCut,
    UploadStalled,
}

impl FailureKind {
    /// The status, the error type of RFC 9209 2.3, and a sentence.
    fn describe(self) -> (StatusCode, &'static str, &'static str) {
        let (bad, late) = (StatusCode::BAD_GATEWAY, StatusCode::GATEWAY_TIMEOUT);
        match self {
            FailureKind::Dns => (bad, "dns_error", "The upstream's name did not resolve."),
            FailureKind::Refused => (bad, "connection_refused", "The upstream refused the connection."),
            FailureKind::Unreachable => (bad, "destination_unavailable", "The upstream could not be reached."),
            FailureKind::ConnectTimeout => {
                (late, "connection_timeout", "The upstream did not accept a connection in time.")
            }
            FailureKind::Certificate => (bad, "tls_certificate_error", "The upstream's certificate is not trusted."),
            FailureKind::Tls => (bad, "tls_protocol_error", "The TLS handshake with the upstream failed."),
            FailureKind::Closed => {
                (bad, "connection_terminated", "The upstream closed the connection before it answered.")
            }
            FailureKind::LoginLost => {
                (bad, "connection_terminated", "The upstream connection that this client logged in on has closed.")
            }
            FailureKind::ResponseTimeout => (late, "http_response_timeout", "The upstream did not answer in time."),
            FailureKind::Malformed => (bad, "http_protocol_error", "The upstream's response is not valid HTTP."),
            FailureKind::HeadTooLarge => {
                (bad, "http_response_header_section_size", "The upstream's response head is too large.")
            }
            FailureKind::BodyCut => (bad, "http_response_incomplete", "The upstream's response was cut off."),
            FailureKind::BodyStalled => (late, "connection_read_timeout", "The upstream's response stopped arriving."),
            FailureKind::UploadCut => {
                (StatusCode::BAD_REQUEST, "http_request_error", "The request's body is cut off or malformed.")
            }
            FailureKind::UploadStalled => {
                (StatusCode::REQUEST_TIMEOUT, "http_request_error", "The request's body made no progress for 60 s.")
            }
        }
    }
}

impl Failure {
    pub(super) fn new(kind: FailureKind, cause: impl fmt::Display) -> Failure {
        use FailureKind::*;
        let delivered = !matches!(kind, Dns | Refused | Unreachable | ConnectTimeout | Certificate | Tls | LoginLost);
        Failure { kind, cause: cause.to_string().into(), delivered }
    }

    pub(super) fn of_exchange(error: &hyper::Error, delivered: bool) -> Failure {
        let kind = match error {
            _ if error.is_parse_too_large() => FailureKind::HeadTooLarge,
            _ if error.is_parse() => FailureKind::Malformed,
            _ => FailureKind::Closed,
        };
        Failure { delivered, ..Failure::new(kind, root(error)) }
    }

    /// For a response's body that broke while it was read.
    pub fn from_body_error(error: BodyError) -> Failure {
        Failure::new(if timed_out(&error) { FailureKind::BodyStalled } else { FailureKind::BodyCut }, root(&*error))
    }

    /// For a request's body that broke while it was read.
    pub fn from_upload_error(error: &BodyError) -> Failure {
        Failure::new(if timed_out(error) { FailureKind::UploadStalled } else { FailureKind::UploadCut }, root(&**error))
    }

    /// Remembers that an earlier try may have reached the upstream.
    pub(super) fn after_delivery(self) -> Failure {
        Failure { delivered: true, ..self }
    }

    pub fn problem(&self) -> Problem {
        let (status, error, sentence) = self.kind.describe();
        Problem::new(status, error, sentence)
    }

    /// False only if the upstream surely never got the request.
    pub fn maybe_delivered(&self) -> bool {
        self.delivered
    }

    pub fn is_clients_fault(&self) -> bool {
        matches!(self.kind, FailureKind::UploadCut | FailureKind::UploadStalled)
    }
}

impl<T> From<TrySendError<T>> for Failure {
    /// hyper gives the request back only if it never sent it.
    fn from(error: TrySendError<T>) -> Failure {
        Failure::of_exchange(error.error(), error.message().is_none())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let sentence = self.kind.describe().2;
        write!(f, "the {} ({})", sentence.trim_start_matches("The ").trim_end_matches('.'), self.cause)
    }
}

impl Error for Failure {}

fn root<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root)
}

fn timed_out(error: &BodyError) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::TimedOut)
}
