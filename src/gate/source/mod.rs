//! Reads every id that a source lists. Errors are sentences for the log, and never quote a query string or a header.

mod column;
mod json;
mod lines;
mod loaded_ids;
mod paging;
mod reader;
mod table;
#[cfg(test)]
mod tests;

use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use bytes::{Buf as _, Bytes};
use http::{HeaderValue, Request, StatusCode, header};
use http_body_util::BodyExt as _;
use tokio::sync::mpsc;
use tokio::time::timeout;

pub use self::loaded_ids::LoadedIds;
use self::loaded_ids::SourcePage;
use self::paging::Paging;
use self::reader::PageReader;
use crate::base::time::Moment;
use crate::config::{self, GateSource};
use crate::database::Database;
use crate::fleet::redis::Error;
use crate::fleet::redis::store::RedisStore;
use crate::json::JsonRule;
use crate::message::body::Body;
use crate::upstream::{Retry, Upstream};

pub const MAX_TIME: Duration = Duration::from_secs(30 * 60);

/// The servers that a source can be read from.
pub struct Servers<'a> {
    pub upstream: &'a config::UpstreamSettings,
    pub redis: Option<&'a RedisStore>,
    pub database: Option<&'static Database>,
}

pub async fn load(
    source: &GateSource,
    settings: &config::GateSettings,
    error_when: Option<&JsonRule>,
    Servers { upstream, redis, database }: Servers<'_>,
    expected: usize,
) -> Result<LoadedIds, String> {
    let mut reader = PageReader::new(settings, error_when);
    reader.loaded_ids.reserve(expected);
    let (server, target) = match source.clone() {
        GateSource::File(path) => {
            return blocking(move || read_file(&path, reader).map_err(|cause| format!("{}: {cause}", path.display())))
                .await;
        }
        GateSource::Set(set) => {
            let redis = redis.ok_or("there is no [redis] table")?;
            return read_set(redis, &set, reader.loaded_ids).await.map_err(|cause| format!("redis:{set}: {cause}"));
        }
        GateSource::Table(name) => {
            let database = database.ok_or("there is no [database] table")?;
            let read = move || {
                column::read(database, &name, reader.loaded_ids, MAX_TIME)
                    .map_err(|cause| format!("table:{name}: {cause}"))
            };
            return blocking(read).await;
        }
        GateSource::Url { origin, target } if origin != upstream.url => {
            let mut server = upstream.clone();
            (server.url, server.ca) = (origin, None);
            (server, target)
        }
        GateSource::Upstream { target } | GateSource::Url { target, .. } => (upstream.clone(), target),
    };
    let path = target.split('?').next().unwrap_or_default();
    let loaded = timeout(MAX_TIME, read_pages(&server, &target, settings, reader)).await;
    let loaded = loaded.unwrap_or_else(|_| Err(format!("it took over {}", humantime::format_duration(MAX_TIME))));
    loaded.map_err(|cause| format!("{path}: {cause}"))
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?
}

fn read_file(path: &Path, mut reader: PageReader) -> Result<LoadedIds, String> {
    let text = |error: io::Error| error.to_string();
    if !path.metadata().map_err(text)?.is_file() {
        return Err("it is not a file".to_owned());
    }
    let file = std::fs::File::open(path).map_err(text)?;
    let version = || file.metadata().map(|about| (about.len(), about.modified().ok())).map_err(text);
    let before = version()?;
    reader.read(&file)?;
    if version()? != before {
        return Err("it changed while it was read; write a new file and rename it into place".to_owned());
    }
    reader.loaded_ids.written = before.1.map(|modified| Moment::now() - modified.elapsed().unwrap_or_default());
    Ok(reader.loaded_ids)
}

/// SSCAN returns every member that is in the set for the whole of the scan.
async fn read_set(redis: &RedisStore, set: &str, mut loaded_ids: LoadedIds) -> Result<LoadedIds, String> {
    let mut cursor = 0;
    loop {
        let (next, members) = redis.scan(set, cursor).await.map_err(|error| match error {
            Error::Refused(error) => error.to_string(),
            Error::Unreachable | Error::Unanswered => "Redis is out of reach".to_owned(),
        })?;
        loaded_ids =
            blocking(move || members.iter().try_for_each(|id| loaded_ids.add(id).map(drop)).map(|()| loaded_ids))
                .await?;
        cursor = next;
        if cursor == 0 {
            return Ok(loaded_ids);
        }
    }
}

async fn read_pages(
    server: &config::UpstreamSettings,
    template: &str,
    settings: &config::GateSettings,
    mut reader: PageReader,
) -> Result<LoadedIds, String> {
    let client = Upstream::new(server)?;
    let mut paging = Paging::new(template, settings.first_page, settings.next.is_some());
    if template.contains(paging::LAST_ID) {
        // The first page lists the ids after `FIRST_ID`, so no page says whether that id itself exists.
        reader.loaded_ids.allow(paging::FIRST_ID)?;
    }
    loop {
        let (head, body) = request(paging.target(), settings)?.into_parts();
        let response =
            client.send(&head, &|_| {}, body, Retry::Allowed).await.map_err(|failure| paging.blame(failure))?;
        let (head, body) = response.into_parts();
        let more = if head.status.is_success() {
            let mut page;
            (reader, page) = read_body(body, reader, server.timeout).await.map_err(|cause| paging.blame(cause))?;
            page.unfinished |= head.status == StatusCode::PARTIAL_CONTENT;
            if settings.next.is_none() {
                page.next = paging::next_link(&head.headers);
            }
            paging.turn(&page, reader.loaded_ids.has_total())
        } else {
            paging.refused(head.status)
        };
        if !more.map_err(|cause| paging.blame(cause))? {
            return Ok(reader.loaded_ids);
        }
    }
}

fn request(target: &str, settings: &config::GateSettings) -> Result<Request<Body>, String> {
    let mut request = Request::get(target).body(Body::empty()).map_err(|error| format!("a page's address: {error}"))?;
    let headers = request.headers_mut();
    let accept = if settings.ids.is_some() { "application/json, */*;q=0.5" } else { "text/plain, */*;q=0.5" };
    headers.insert(header::ACCEPT, HeaderValue::from_static(accept));
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
    headers.insert(header::USER_AGENT, HeaderValue::from_static(concat!("seawall/", env!("CARGO_PKG_VERSION"))));
    headers.extend(settings.headers.clone());
    Ok(request)
}

/// Feeds a body to the reader, on a blocking thread, as it arrives.
async fn read_body(
    mut body: Body,
    mut reader: PageReader,
    idle_timeout: Duration,
) -> Result<(PageReader, SourcePage), String> {
    let (sender, receiver) = mpsc::channel(4);
    let read = blocking(move || reader.read(Chunks { receiver, chunk: Bytes::new() }).map(|page| (reader, page)));
    let feed = async move {
        while let Some(frame) = timeout(idle_timeout, body.frame()).await.map_err(|_| "its body stopped arriving")? {
            let frame = frame.map_err(|_| "its body was cut off")?;
            if sender.send(frame.into_data().unwrap_or_default()).await.is_err() {
                break;
            }
        }
        Ok::<(), &str>(())
    };
    let (read, fed) = tokio::join!(read, feed);
    fed?;
    read
}

struct Chunks {
    receiver: mpsc::Receiver<Bytes>,
    chunk: Bytes,
}

impl Read for Chunks {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = self.receiver.blocking_recv() else { return Ok(0) };
            self.chunk = chunk;
        }
        (&mut self.chunk).reader().read(into)
    }
}
