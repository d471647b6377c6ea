//! What one route would have made of a request, and whether its copy was as good as the real answer.
//!
//! The copies are ordinary entries, so they expire, are evicted and are invalidated as real ones would be. A key holds
//! its route's settings, `shadow` among them, so no route that serves can ever find one.

use std::sync::Arc;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, header};

use crate::base::digest::Digest;
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::header_kinds::{HeaderKind, header_kind, is_negotiating};
use crate::cache::lookup::{Lookup, Miss};
use crate::cache::outcome::{Class, Reason};
use crate::cache::storing::{Storable, is_null, is_trouble};
use crate::cache::tag_table::Validity;
use crate::message::body::Body;
use crate::observe::counters::{Counter, Counts};
use crate::proxy::parts::Proxy;
use crate::proxy::read::commit::commit;
use crate::proxy::read::comparison::is_same_content;
use crate::proxy::read::download::{CompleteResponse, Download};
use crate::proxy::read::fill::{Fill, Purpose};
use crate::proxy::read::request::Read;

/// In a copy: a digest of whoever fetched it. A copy made from an answer that lacked its body has none.
const FETCHED_BY: HeaderName = HeaderName::from_static("seawall-shadow-caller");

/// Made when the request arrives, and concluded once the upstream has answered.
pub struct Prediction {
    fill: Fill,
    class: Class,
    copy: Option<Arc<Entry>>,
}

/// The upstream's answer, with the status of the whole one if it is partial.
pub struct RealAnswer {
    pub head: Parts,
    pub body: RealBody,
}

pub enum RealBody {
    Whole(Bytes),
    /// It answers a HEAD, a conditional or a range.
    Partial,
    Unread(Reason),
}

#[derive(Clone, Copy)]
pub struct Conclusion {
    pub class: Class,
    pub not_stored: Option<Reason>,
    pub comparison: Option<Comparison>,
}

#[derive(Clone, Copy)]
pub struct Comparison {
    pub is_another_caller: bool,
    pub has_differed: bool,
}

impl Prediction {
    pub fn new(read: &Arc<Read>, found: Lookup) -> Prediction {
        let (class, miss) = match found {
            Lookup::Fresh(copy) => (Class::Hit, Miss::despite(copy)),
            Lookup::Stale(copy) => (Class::Stale, Miss::despite(copy)),
            Lookup::Miss(miss) => (Class::Miss, miss),
        };
        let copy = miss.previous.clone().filter(|_| class != Class::Miss);
        Prediction { fill: Fill::new(read, miss, Purpose::Shadow, None), class, copy }
    }

    pub fn needs_body(&self, head: &Parts) -> bool {
        self.judge(head).is_ok() || self.fill.read.route.rules.has_json_rules() || self.copy.is_some()
    }

    pub async fn conclude(mut self, proxy: &'static Proxy, real: &RealAnswer) -> Conclusion {
        let (request, mut class) = (&self.fill.read.request, self.class);
        // A fetch that was under way on arrival has ended, and this request would have waited for it.
        if class == Class::Miss
            && let Lookup::Fresh(entry) | Lookup::Stale(entry) =
                proxy.look_up(&request.key, &request.head.headers, Moment::now())
        {
            (class, self.copy) = (Class::Collapsed, Some(entry));
        }
        let comparison = self.compare(proxy, real).await;
        let mut not_stored = None;
        if matches!(class, Class::Miss | Class::Stale) {
            let response = self.as_fetched(real);
            not_stored = commit(proxy, &mut self.fill, response).await.result.not_stored();
        }
        match not_stored {
            Some(_) if class == Class::Miss => Conclusion { class: Class::Uncached, not_stored, comparison },
            _ => Conclusion { class, not_stored: None, comparison },
        }
    }

    fn judge(&self, head: &Parts) -> Result<Storable, Reason> {
        self.fill.judge(head.status, &head.headers, is_null(head.status))
    }

    fn as_fetched(&self, real: &RealAnswer) -> Download {
        let (mut head, storable) = (real.head.clone(), self.judge(&real.head));
        head.headers.remove(FETCHED_BY);
        let unread = |head, reason| Download::Unread { head, body: Body::empty(), reason };
        let body = match (&real.body, storable) {
            (_, Err(reason)) if head.status.is_server_error() => return unread(head, reason),
            (RealBody::Unread(reason), _) => return unread(head, storable.err().unwrap_or(*reason)),
            (RealBody::Partial, _) => Bytes::new(),
            (RealBody::Whole(body), _) => {
                head.headers.insert(FETCHED_BY, caller(&self.fill.read.request.head.headers));
                body.clone()
            }
        };
        Download::Complete(CompleteResponse { head, body, storable, is_revalidated: false })
    }

    /// An error says nothing about the copy, and nor does an answer that a write has overtaken.
    async fn compare(&self, proxy: &Proxy, real: &RealAnswer) -> Option<Comparison> {
        let (Some(copy), RealAnswer { head, body: RealBody::Whole(body) }) = (&self.copy, real) else { return None };
        if head.status.is_server_error() || is_trouble(head.status) || proxy.cache.validity(copy) != Validity::Valid {
            return None;
        }
        let fetched_by = copy.content.header(&FETCHED_BY)?;
        let has_same_content = is_same_content(copy, &head.headers, body.clone()).await?;
        let location = head.headers.get(header::LOCATION).map(HeaderValue::as_bytes);
        let has_same_head = copy.status == head.status && copy.content.header(&header::LOCATION) == location;
        Some(Comparison {
            is_another_caller: fetched_by != caller(&self.fill.read.request.head.headers).as_bytes(),
            has_differed: !(has_same_head && has_same_content),
        })
    }
}

impl Conclusion {
    pub fn add_to(&self, counts: &Counts<Counter>) {
        counts.shadow[self.class as usize].add(1);
        if let Some(reason) = self.not_stored {
            counts.not_stored[reason as usize].add(1);
        }
        if let Some(Comparison { is_another_caller, has_differed }) = self.comparison {
            counts.compared[usize::from(is_another_caller)].add(1);
            counts.differed[usize::from(is_another_caller)].add(u64::from(has_differed));
        }
    }
}

/// A digest of every header that could name a caller, whatever the route makes of it: the route is what is being tested.
fn caller(request: &HeaderMap) -> HeaderValue {
    let may_name_caller = |name: &HeaderName| {
        matches!(header_kind(name), HeaderKind::Credential | HeaderKind::Other)
            && name != "referer"
            && !is_negotiating(name)
    };
    let mut fields: Vec<_> = request.iter().filter(|(name, _)| may_name_caller(name)).collect();
    fields.sort_by_key(|(name, _)| name.as_str());
    let mut digest = Digest::default();
    for (name, value) in fields {
        digest.part(name).part(value);
    }
    digest.finish().short().into()
}
