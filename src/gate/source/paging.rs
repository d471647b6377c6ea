//! Decides which page comes next, and whether the list has really ended. No I/O.

use std::collections::HashSet;
use std::fmt::Display;

use http::{HeaderMap, StatusCode, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::loaded_ids::SourcePage;
use crate::base::digest::Key;
use crate::message::target::{UNSENDABLE, resolve};

const PAGE: &str = "{page}";
const OFFSET: &str = "{offset}";
pub const LAST_ID: &str = "{last_id}";
/// Stands for `{last_id}` on the first page.
pub const FIRST_ID: &str = "0";

const MAX_PAGES: u64 = 200_000;
/// Some sources link onwards for ever, and others have empty pages in the middle.
const MAX_EMPTY_PAGES: u64 = 20;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

#[derive(Default)]
pub struct Paging<'a> {
    template: &'a str,
    /// Pages are found by filling in the template, rather than by links.
    counted: bool,
    target: String,
    page: u64,
    offset: u64,
    last_id: String,
    first_word: Option<String>,
    /// Each page begins with a heading line.
    has_heading: bool,
    page_size: u64,
    requests: u64,
    empty_in_a_row: u64,
    /// The checksums of counted pages, or the digests of linked targets.
    seen: HashSet<u64>,
}

impl<'a> Paging<'a> {
    pub fn new(template: &'a str, first_page: u64, follows_next: bool) -> Paging<'a> {
        let counted = !follows_next && [PAGE, OFFSET, LAST_ID].iter().any(|slot| template.contains(slot));
        let last_id = FIRST_ID.to_owned();
        let mut paging = Paging { template, counted, page: first_page, last_id, requests: 1, ..Paging::default() };
        paging.target = paging.filled();
        paging
    }

    pub fn target(&self) -> &str {
        &self.target
    }

    pub fn blame(&self, cause: impl Display) -> String {
        if self.requests == 1 { cause.to_string() } else { format!("request {}: {cause}", self.requests) }
    }

    /// Moves past a page; false at the end of the list. With `has_total`, a list that ends early is caught later.
    pub fn turn(&mut self, page: &SourcePage, has_total: bool) -> Result<bool, String> {
        if self.counted { self.count_on(page, has_total) } else { self.follow(page) }
    }

    /// Handles an error status; false at the end of the list.
    pub fn refused(&mut self, status: StatusCode) -> Result<bool, String> {
        match status.as_u16() {
            400 | 404 | 422 if self.try_other_start() => self.go(self.filled()),
            // How Django and PostgREST answer past the last page.
            404 | 416 if self.counted && !self.seen.is_empty() => Ok(false),
            401 | 403 => Err(format!("it answered {status}; send a token in `headers`")),
            300..400 => Err(format!("it answered {status}; set `source` to where it redirects")),
            _ => Err(format!("it answered {status}")),
        }
    }

    fn count_on(&mut self, page: &SourcePage, has_total: bool) -> Result<bool, String> {
        let repeats_a_word = page.first_word.is_some() && page.first_word == self.first_word;
        if repeats_a_word && self.template.contains(OFFSET) && !self.has_heading {
            self.has_heading = true;
            // The repeated word is a heading, so the first page had one row fewer than was counted.
            self.offset = self.offset.saturating_sub(1);
            return self.go(self.filled());
        }
        if page.rows <= u64::from(self.has_heading) {
            return if self.try_other_start() { self.go(self.filled()) } else { Ok(false) };
        }
        self.empty_in_a_row = if page.last_id.is_empty() { self.empty_in_a_row + 1 } else { 0 };
        if self.empty_in_a_row == MAX_EMPTY_PAGES || self.empty_in_a_row > 0 && self.template.contains(LAST_ID) {
            return Err("`ids` finds nothing in its rows".to_owned());
        }
        // Many servers that count from 1 answer page 0 with page 1.
        let may_repeat = self.template.contains(PAGE) && self.page == 1;
        if !page.last_id.is_empty() && !self.seen.insert(page.checksum) && !may_repeat {
            // Some servers repeat their last page for ever. But a full page that repeats may mean that paging is
            // ignored.
            return if page.rows < self.page_size || has_total {
                Ok(false)
            } else {
                Err("a page repeats; check the paging parameter's name, or set `total`".to_owned())
            };
        }
        self.page = self.page.saturating_add(1);
        self.offset += page.rows - u64::from(self.has_heading);
        self.first_word.clone_from(&page.first_word);
        self.page_size = self.page_size.max(page.rows);
        self.last_id.clone_from(&page.last_id);
        self.go(self.filled())
    }

    fn follow(&mut self, page: &SourcePage) -> Result<bool, String> {
        self.empty_in_a_row = if page.rows == 0 { self.empty_in_a_row + 1 } else { 0 };
        let Some(link) = &page.next else {
            if page.unfinished && self.seen.is_empty() {
                return Err("it has more pages; point `next` at their link, or put {page} in `source`".to_owned());
            }
            return Ok(false);
        };
        // The link's host is dropped, so the source's headers go to no other server.
        let next = utf8_percent_encode(&resolve(&self.target, link).1, UNSENDABLE).to_string();
        self.seen.insert(Key::of(&self.target).short());
        match self.seen.contains(&Key::of(&next).short()) {
            true if page.rows > 0 => Err("its links to the next page go in a circle".to_owned()),
            false if self.empty_in_a_row < MAX_EMPTY_PAGES => self.go(next),
            _ => Ok(false),
        }
    }

    /// If the first request found nothing, tries page 1 instead of page 0, or an empty `{last_id}` instead of 0.
    fn try_other_start(&mut self) -> bool {
        if self.requests == 1 && self.template.contains(PAGE) && self.page == 0 {
            self.page = 1;
        } else if self.requests == 1 && self.template.contains(LAST_ID) {
            self.last_id.clear();
        } else {
            return false;
        }
        true
    }

    fn go(&mut self, target: String) -> Result<bool, String> {
        if self.requests == MAX_PAGES {
            return Err(format!("it is too large, with over {MAX_PAGES} pages; ask for larger ones"));
        }
        (self.target, self.requests) = (target, self.requests + 1);
        Ok(true)
    }

    fn filled(&self) -> String {
        let numbered = self.template.replace(PAGE, &self.page.to_string()).replace(OFFSET, &self.offset.to_string());
        numbered.replace(LAST_ID, &utf8_percent_encode(&self.last_id, RESERVED).to_string())
    }
}

/// The target of `Link: <...>; rel="next"` (RFC 8288 3). A target may hold commas, so links are split at `<`.
pub fn next_link(headers: &HeaderMap) -> Option<String> {
    let is_next = |parameter: &str| {
        let (name, value) = parameter.split_once('=').unwrap_or_default();
        name.trim().eq_ignore_ascii_case("rel") && value.split([' ', '"']).any(|rel| rel.eq_ignore_ascii_case("next"))
    };
    let lines = headers.get_all(header::LINK).into_iter().filter_map(|line| str::from_utf8(line.as_bytes()).ok());
    let mut links = lines.flat_map(|line| line.split('<')).filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.split([';', ',']).any(is_next)).map(|(target, _)| target.to_owned())
}
