//! From a complete response to an entry in the store.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, HeaderValue, header};

use super::compression::is_compressible;
use super::entry::{Content, Entry, Life, Selector, Stamp};
use super::hints::Hint;
use super::outcome::Reason;
use super::personal::{take_personal, time_left_of_login};
use super::respond::Row;
use super::storing::{Terms, ended_at, is_null, may_share_error};
use super::tag::{Place, Tag, Tags};
use super::tag_table::Validity;
use super::tagging as tags;
use crate::base::memory::{BUDGET, Reservation};
use crate::base::time::Moment;
use crate::json::{Document, JsonRule, Wanted};
use crate::message::coding::Unreadable;
use crate::message::fields::{append_member, has_any, is_json, lists};
use crate::patterns::template::{PastLimits, Scope, Template};
use crate::proxy::read::Read;
use crate::proxy::read::fill::{Fetched, Fill, Landed};
use crate::upstream::inspect::inspect;

/// A refresh may take longer than its result lives. That still answers for this long, so that a hot key's next refresh
/// can begin in time.
const HANDOVER: Duration = Duration::from_millis(100);

/// What a route's rules and tags make of a body.
struct Reading {
    error: bool,
    null: bool,
    tags: Result<Vec<String>, Reason>,
}

impl Fill {
    pub async fn keep(mut self, mut head: Parts, body: Bytes, terms: Result<Terms, Reason>) -> Fetched {
        let mut row = Row::unread(&self.read.route.rules, head.status);
        let reading = self.read_body(&head, &body).await;
        let now = Moment::now();
        let built = match reading {
            Ok(reading) => {
                let null = reading.null || is_null(head.status);
                row = Row::of(head.status, null);
                let terms = if reading.null { self.judge(head.status, &head.headers, true) } else { terms };
                terms.and_then(|terms| Ok((self.describe(&head, terms, null, reading, now)?, terms)))
            }
            Err(reason) => Err(reason),
        };
        let built = built.and_then(|built| Ok((built, self.room_for(&body)?)));
        let (((selector, tags, life), terms), _room) = match built {
            Ok(built) => built,
            Err(reason) => {
                self.share_error(&head, &body);
                return self.refuse(head, body.into(), reason, row);
            }
        };
        let personal = take_personal(&mut head.headers, terms.is_own_lifetime);
        let entry = Arc::new(Entry { null: row == Row::Absent, tags, ..self.entry(&mut head, &body, selector, life) });
        let refused = self.store(&entry, now).err();
        self.share(&entry);
        self.end_previous();
        self.land(Landed::Entry(entry.clone()));
        head.headers.extend(personal);
        Fetched::Entry { entry, headers: head.headers, refused, revalidated: self.revalidated }
    }

    /// An entry is a copy of its body.
    fn room_for(&self, body: &[u8]) -> Result<Reservation, Reason> {
        if body.len() > BUDGET.large_limit() / 2 {
            return Err(Reason::TooLarge);
        }
        self.read.proxy.store.reserve(body.len()).ok_or(Reason::NoRoom)
    }

    async fn read_body(&self, head: &Parts, body: &Bytes) -> Result<Reading, Reason> {
        let (read, rules) = (&self.read, &self.read.route.rules);
        // A real 404 or 500 means what its status says, whatever its body holds.
        let has_content = head.status.is_success() && !body.is_empty();
        // A server that fails halfway may still end its message properly, and then only the JSON shows the cut.
        let may_be_cut =
            !self.revalidated && !head.headers.contains_key(header::CONTENT_LENGTH) && is_json(&head.headers);
        let must_be_json = may_be_cut || rules.error_when.is_some() || rules.tags.iter().any(Template::reads_response);
        if !has_content || !(must_be_json || rules.null_when.is_some()) {
            return Ok(read.reading(None));
        }
        let filters = rules.error_when.iter().chain(&rules.null_when).map(JsonRule::wanted);
        let wanted: Wanted = filters.chain(rules.tags.iter().flat_map(Template::wanted_of_response)).collect();
        let reader = read.clone();
        match inspect(&head.headers, body, &wanted, move |body| reader.reading(Some(&body))).await {
            Ok(Reading { error: true, .. }) => Err(Reason::ErrorWhen),
            Ok(reading) => Ok(reading),
            Err(Unreadable::NotJson) if !must_be_json => Ok(read.reading(None)),
            Err(why) => Err(why.into()),
        }
    }

    /// Whom the response fits, which writes end it, and how long it lives.
    fn describe(
        &self,
        head: &Parts,
        terms: Terms,
        null: bool,
        reading: Reading,
        now: Moment,
    ) -> Result<(Selector, Tags, Life), Reason> {
        let read = &self.read;
        let selector = read.route.keying.selector(&head.headers, terms.by_credential).ok_or(Reason::VaryStar)?;
        // The upstream saw the address that seawall added, which no key holds.
        let by_address = selector.vary().iter().chain(&read.route.rules.vary).any(|name| name == "x-forwarded-for");
        if by_address && !read.head.headers.contains_key("x-forwarded-for") {
            return Err(Reason::Request);
        }
        let mut names = reading.tags?;
        names.extend(tags::named_by(&head.headers));
        let mut tags: Tags = path_tags(read.lineage(), null).chain(tags::of_names(&names)?).collect();
        tags.push(read.route.keying.tag());
        let mut life = terms.life;
        if self.timely.is_some() {
            life.serve_until = life.serve_until.max(now + HANDOVER);
        }
        if read.key.caller.has_credentials {
            let mut fields = read.route.keying.fields(&read.head.headers);
            fields.retain(|field| field.in_base || terms.by_credential || selector.vary().contains(field.header));
            tags.extend(read.route.keying.credentials.entry_tags(&fields));
            if fields.iter().any(|field| field.header == header::AUTHORIZATION)
                && let Some(left) = time_left_of_login(&read.head.headers, SystemTime::now())
            {
                if left.is_zero() {
                    return Err(Reason::LoginExpired);
                }
                life = ended_at(life, now + left);
            }
        }
        tags.shrink_to_fit();
        let life = read.proxy.tags.settle(life, &tags, self.began, now);
        Ok((selector, tags, life))
    }

    fn entry(&self, head: &mut Parts, body: &[u8], selector: Selector, life: Life) -> Entry {
        let compressible = is_compressible(head.status, &head.headers, body.len());
        prepare_for_reuse(&mut head.headers, compressible);
        let compressed =
            self.previous.as_ref().filter(|_| self.revalidated).map(|previous| previous.compressed.clone());
        Entry {
            key: self.read.key.narrow(&selector, &self.read.head.headers),
            selector,
            status: head.status,
            content: Content::new(&head.headers, body),
            life,
            null: false,
            compressible,
            tags: Tags::new(),
            stamp: Stamp::new(self.position),
            compressed: compressed.unwrap_or_default(),
            compression_ordered: AtomicBool::new(false),
        }
    }

    fn store(&self, entry: &Arc<Entry>, now: Moment) -> Result<(), Reason> {
        let Read { proxy, route, key, .. } = &*self.read;
        let validity = proxy.validity(entry);
        if validity == Validity::Invalid {
            return Err(Reason::Invalidated);
        }
        if entry.life.keep_until <= now {
            return Err(if entry.life.unsettled { Reason::Invalidated } else { Reason::Expired });
        }
        if !proxy.store.insert(key.base, entry, self.read.is_personal(entry)) {
            route.advice.not_stored(&self.read, Reason::TooLarge);
            return Err(Reason::TooLarge);
        }
        // After a write of unknown outcome it is kept only to cover for errors.
        if validity == Validity::Soft {
            return Err(Reason::Invalidated);
        }
        match route.rules.ttl {
            Some(_) => proxy.hints.clear(self.read.hint_key()),
            // Once the entry is gone, nothing else would show that this key is no long poll.
            None => proxy.hints.set(self.read.hint_key(), Hint::Storable, now),
        }
        match entry.life.is_reusable() {
            true => route.advice.stored(&self.read, self.previous.is_none()),
            false => route.advice.not_stored(&self.read, Reason::NoCache),
        }
        Ok(())
    }

    /// Those who wait get a server error too, or each of them would go and ask a failing upstream.
    fn share_error(&mut self, head: &Parts, body: &Bytes) {
        let route = &self.read.route;
        if self.permit.is_some()
            && may_share_error(&route.rules, head.status, &head.headers)
            && let Some(selector) = route.keying.selector(&head.headers, true)
            && let Ok(_room) = self.room_for(body)
        {
            let mut head = head.clone();
            take_personal(&mut head.headers, true);
            let error = self.entry(&mut head, body, selector, Life::spent(Moment::now()));
            self.land(Landed::Trouble(Some(Arc::new(error))));
        }
    }
}

impl Read {
    fn reading(&self, body: Option<&Document>) -> Reading {
        let rules = &self.route.rules;
        let [error, null] = [&rules.error_when, &rules.null_when]
            .map(|rule| rule.as_ref().zip(body).is_some_and(|(rule, body)| rule.matches(body)));
        Reading { error, null, tags: self.route_tags(body) }
    }

    fn route_tags(&self, response: Option<&Document>) -> Result<Vec<String>, Reason> {
        let (rules, mut names) = (&self.route.rules, Vec::new());
        if rules.tags.is_empty() {
            return Ok(names);
        }
        let parameters = rules.path.capture_for_tags(self.head.uri.path());
        let needs_request = !self.body.is_empty() && rules.tags.iter().any(Template::reads_request);
        let read_request = || {
            let wanted = rules.tags.iter().flat_map(Template::wanted_of_request).collect();
            Document::read(&HeaderMap::new(), &self.body, &wanted, BUDGET.empty())
        };
        let request = needs_request.then(read_request).transpose()?;
        let scope = Scope::new(&parameters, self.head.uri.query(), &self.head.headers);
        for template in &rules.tags {
            let values = template.expand_tags(&Scope { request: request.as_ref(), response, ..scope });
            names.extend(values.map_err(|PastLimits| Reason::TooManyTags)?);
        }
        Ok(names)
    }
}

/// The tags that an entry has from its path alone.
pub fn path_tags(lineage: &[Place], null: bool) -> impl Iterator<Item = Tag> {
    let nulls = lineage.iter().filter(move |_| null).map(|place| place.nulls());
    lineage.iter().skip(1).map(|place| place.subtree()).chain(nulls).chain(lineage.last().map(|place| place.here()))
}

/// Leaves the headers that every hit sends, so that a hit parses none.
fn prepare_for_reuse(headers: &mut HeaderMap, compressible: bool) {
    headers.remove(header::CONTENT_LENGTH);
    if has_any(headers, &[header::AGE]) {
        headers.remove(header::AGE);
    }
    if !has_any(headers, &[header::DATE]) {
        headers
            .extend(HeaderValue::try_from(httpdate::fmt_http_date(SystemTime::now())).map(|date| (header::DATE, date)));
    }
    if compressible && !lists(headers, header::VARY, b"accept-encoding") {
        append_member(headers, header::VARY, const { HeaderValue::from_static("Accept-Encoding") });
    }
}
