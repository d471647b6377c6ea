//! Builds the response to one request from an entry.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use bytes::{BufMut as _, Bytes, BytesMut};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, header};

use super::compression::Compressor;
use super::conditional::{PARTIAL_HEADERS, Portion, coded_etag, is_not_modified, may_resume_a_coded_body, portion};
use super::content::LocalContent;
use super::directives::forbids_transforming;
use super::entry::Entry;
use super::outcome::{Outcome, Reason};
use super::personal::token_header;
use crate::base::time::Moment;
use crate::message::body::Body;
use crate::message::coding::Coding;
use crate::message::fields::{CACHE_STATUS, has_any};

/// RFC 9110 15.4.5: a 304 says nothing more about a body that it does not carry.
const NOT_IN_304: [HeaderName; 4] =
    [header::CONTENT_TYPE, header::CONTENT_LENGTH, header::CONTENT_ENCODING, header::CONTENT_LANGUAGE];

/// Adds `Cache-Status`. seawall's own refusals have `Proxy-Status` instead.
pub fn add_cache_status(response: &mut HeaderMap, outcome: Outcome) {
    if let Outcome::Refused(_) = outcome {
        return;
    }
    let status = written(|out| {
        outcome.write(out);
        if outcome.reason() == Some(Reason::Token)
            && let Some(name) = token_header(response)
        {
            out.put_u8(b':');
            out.put_slice(name.as_ref());
        }
    });
    response.append(CACHE_STATUS, status);
}

/// The form of an entry that a request asks for.
pub struct Representation<'a> {
    entry: &'a Entry,
    content: LocalContent<'a>,
    body: Bytes,
    coding: Option<Coding>,
    form: Form,
}

/// The header table that a response is built in.
pub enum HeaderSource {
    /// The headers that the entry was made from.
    Ready(HeaderMap),
    /// A map that is cleared and reused, to save an allocation.
    Spare(HeaderMap),
}

enum Form {
    Whole,
    HeadOnly,
    NotModified,
    Range(Range<usize>),
    Unsatisfiable,
}

impl<'a> Representation<'a> {
    pub fn new(entry: &'a Arc<Entry>, request: &Parts, compressor: &Compressor) -> Representation<'a> {
        let content = entry.content.lend();
        let (asked, body) = (&request.headers, content.body());
        let field = |name: &HeaderName| entry.content.header(name);
        let is_partial = has_any(asked, &PARTIAL_HEADERS);
        let form = match request.method {
            Method::GET | Method::HEAD if is_partial && entry.status.is_success() && is_not_modified(asked, field) => {
                Form::NotModified
            }
            Method::HEAD => Form::HeadOnly,
            Method::GET if is_partial && entry.compressible && may_resume_a_coded_body(asked) => Form::Whole,
            Method::GET if is_partial && entry.status == StatusCode::OK => match portion(asked, body.len(), field) {
                Portion::Whole => Form::Whole,
                Portion::Bytes(range) => Form::Range(range),
                Portion::Unsatisfiable => Form::Unsatisfiable,
            },
            _ => Form::Whole,
        };
        // Ranges count the bytes as the upstream sent them.
        let may_compress = entry.compressible && !matches!(form, Form::Range(_) | Form::Unsatisfiable);
        let coding = may_compress.then(|| Coding::preferred(asked)).flatten().filter(|_| !forbids_transforming(asked));
        match coding.and_then(|coding| compressor.body(entry, coding)) {
            Some(body) => Representation { entry, content, body, coding, form },
            None => Representation { entry, content, body, coding: None, form },
        }
    }

    pub fn response(self, source: HeaderSource, now: Moment) -> Response<Body> {
        let Representation { entry, content, body, coding, form } = self;
        let mut headers = match source {
            HeaderSource::Ready(headers) => headers,
            HeaderSource::Spare(mut headers) => {
                headers.clear();
                for (name, value) in content.headers() {
                    headers.append(name, value);
                }
                headers
            }
        };
        let age = now.since(entry.lifetime.born).as_secs();
        headers.append(header::AGE, written(|out| out.put_slice(itoa::Buffer::new().format(age).as_bytes())));
        if let Some(coding) = coding {
            headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(coding.name()));
            if let Some(tag) = headers.get(header::ETAG).and_then(|tag| coded_etag(tag, coding)) {
                headers.insert(header::ETAG, tag);
            }
        }
        let length = body.len();
        let content_range = |span: &str| written(|out| out.put_slice(format!("bytes {span}/{length}").as_bytes()));
        let (status, body) = match form {
            Form::Whole => (entry.status, body),
            Form::HeadOnly => {
                if entry.status != StatusCode::NO_CONTENT {
                    headers.insert(header::CONTENT_LENGTH, length.into());
                }
                (entry.status, Bytes::new())
            }
            Form::NotModified => (not_modified(&mut headers), Bytes::new()),
            Form::Range(range) => {
                headers.insert(header::CONTENT_RANGE, content_range(&format!("{}-{}", range.start, range.end - 1)));
                (StatusCode::PARTIAL_CONTENT, body.slice(range))
            }
            Form::Unsatisfiable => {
                // The 416 must not be cached with the entry's lifetime.
                for name in NOT_IN_304.into_iter().chain([header::CACHE_CONTROL, header::EXPIRES]) {
                    headers.remove(name);
                }
                headers.insert(header::CONTENT_RANGE, content_range("*"));
                (StatusCode::RANGE_NOT_SATISFIABLE, Bytes::new())
            }
        };
        let mut response = Response::new(Body::Whole(body));
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response
    }
}

/// Adapts a whole response that was not stored to a HEAD or a conditional request.
pub fn tailored(mut response: Response<Body>, request: &Parts) -> Response<Body> {
    let field = |name: &HeaderName| response.headers().get(name).map(HeaderValue::as_bytes);
    let is_plain_read = matches!(request.method, Method::GET | Method::HEAD);
    if is_plain_read && response.status().is_success() && is_not_modified(&request.headers, field) {
        *response.status_mut() = not_modified(response.headers_mut());
    } else if request.method != Method::HEAD {
        return response;
    }
    response.map(|_| Body::empty())
}

fn not_modified(headers: &mut HeaderMap) -> StatusCode {
    for name in NOT_IN_304 {
        headers.remove(name);
    }
    StatusCode::NOT_MODIFIED
}

/// A short header value, cut from a buffer that the thread reuses.
fn written(write: impl FnOnce(&mut BytesMut)) -> HeaderValue {
    thread_local!(static SCRATCH: RefCell<BytesMut> = RefCell::new(BytesMut::with_capacity(4096)));
    SCRATCH.with_borrow_mut(|scratch| {
        write(scratch);
        HeaderValue::from_maybe_shared(scratch.split().freeze()).unwrap_or(HeaderValue::from_static(""))
    })
}
