//! Finds a gate's ids in the path of a write and in its response.

use std::sync::Arc;

use http::{HeaderMap, Method};
use serde_json::Value;

use super::{Gate, splits};
use crate::config;
use crate::json::{Document, JsonPath, elements, scalar_text};
use crate::message::fields::is_json;
use crate::patterns::fold::{fold, without_action};
use crate::patterns::path::{Pattern, Segment};
use crate::patterns::template::{Scope, Source, Template};

/// A gate, with the shape of the paths that name its rows.
#[derive(Clone)]
pub struct GatedRoute {
    pub gate: Arc<Gate>,
    pub(super) id: Template,
    /// The route's folded pattern. The first `row_length` segments name a row: for `/shops/{id}/reviews`, two.
    pub(super) path: Pattern,
    row_length: usize,
    /// The segments before the first part of the id: for `/repos/{org}/{name}`, one.
    root_length: usize,
    pub(super) id_is_in_path: bool,
    /// The members of a response that are likely to hold the id, beside `id` itself.
    id_names: Vec<String>,
    /// A digest of the settings that say where ids are. Log records carry it to show that their writer has this gate.
    pub seal: u64,
}

impl GatedRoute {
    pub fn new(route: &config::RouteSettings, gate: Arc<Gate>) -> Option<GatedRoute> {
        let settings = route.gate.as_ref()?;
        let id = settings.id.clone()?;
        let path = route.path.folded();
        let is_read = |name: &String| id.sources().any(|source| matches!(source, Source::Path(read) if read == name));
        let holds_id = |segment: &Segment| match segment {
            Segment::Literal(_) => false,
            Segment::Parameter(name) | Segment::Rest(name) => is_read(name),
        };
        let last_read = path.segments().iter().rposition(holds_id);
        let root_length = path.segments().iter().position(holds_id).unwrap_or(path.segments().len());
        let row_length = last_read.map_or(path.segments().len(), |index| index + 1);
        let parameter = match (id.sole_source(), last_read.map(|index| &path.segments()[index])) {
            (Some(Source::Query(name)), _) | (_, Some(Segment::Parameter(name) | Segment::Rest(name))) => Some(&**name),
            _ => None,
        };
        // Where an id has several parts, the source lists them joined, and a path needs only the last.
        let listed = id.sole_source().and(settings.ids.as_ref()).and_then(JsonPath::last_member);
        let id_names = listed.into_iter().chain(parameter).map(str::to_owned).collect();
        let seal = settings.fingerprint_of_ids(&route.path).short();
        Some(GatedRoute { gate, id, path, row_length, root_length, id_is_in_path: last_read.is_some(), id_names, seal })
    }

    pub fn name(&self) -> &str {
        self.path.as_str()
    }

    /// Whether a target is at or beneath the collection.
    pub fn covers(&self, target: &str) -> bool {
        self.readings(target).any(|path| path.len() >= self.root_length)
    }

    /// Whether some of the gate's rows are beneath a prefix.
    pub(super) fn overlaps(&self, prefix: &str) -> bool {
        self.readings(prefix).next().is_some()
    }

    pub(super) fn is_collection(&self, target: &str) -> bool {
        self.readings(target).any(|path| path.len() == self.collection_length())
    }

    pub(super) fn is_row(&self, target: &str) -> bool {
        self.readings(target).any(|path| self.has_row_length(&path))
    }

    /// The path of the collection that a target is at or beneath.
    pub(super) fn collection_of(&self, target: &str) -> Option<String> {
        let path = self.readings(target).find(|path| path.len() >= self.collection_length())?;
        Some(path[..self.collection_length()].iter().map(|segment| format!("/{segment}")).collect())
    }

    /// The ids of the row that a target is at, in every reading.
    pub(super) fn ids_at(&self, target: &str, headers: &HeaderMap) -> Vec<String> {
        self.ids(self.readings(target).filter(|path| self.has_row_length(path)), target, headers)
    }

    /// The same, in the reading that is closest to the target as it was sent.
    pub(super) fn ids_as_sent(&self, target: &str, headers: &HeaderMap) -> Vec<String> {
        self.ids(self.readings(target).take(1).filter(|path| self.has_row_length(path)), target, headers)
    }

    /// The ids of the row that a target is at or beneath, in every reading.
    pub(super) fn ids_within(&self, target: &str, headers: &HeaderMap) -> Vec<String> {
        self.ids(self.readings(target).filter(|path| path.len() >= self.row_length), target, headers)
    }

    fn ids(&self, paths: impl Iterator<Item = Vec<String>>, target: &str, headers: &HeaderMap) -> Vec<String> {
        let query = target.split_once('?').map(|(_, query)| query);
        let expand = |path: Vec<String>| self.id.expand(&Scope::new(&self.path.capture(&path), query, headers));
        paths.flat_map(expand).flatten().collect()
    }

    /// The ways to split a target's path that match the pattern as far as both go.
    fn readings(&self, target: &str) -> impl Iterator<Item = Vec<String>> {
        let path = target.split('?').next().unwrap_or_default();
        let mut splits = splits(path);
        // `/shops:import` acts on the collection. `/shops/7:copy` lies beneath its row, and is not the row itself.
        let acted_on = splits.iter().filter_map(|split| without_action(split));
        splits.extend(acted_on.filter(|split| split.len() <= self.collection_length()).collect::<Vec<_>>());
        splits.into_iter().filter(|path| {
            self.path.segments().iter().take(self.row_length).zip(path).all(|(segment, text)| match segment {
                Segment::Literal(literal) => *literal == fold(text),
                _ => true,
            })
        })
    }

    fn collection_length(&self) -> usize {
        self.row_length - usize::from(self.id_is_in_path)
    }

    fn has_row_length(&self, path: &[String]) -> bool {
        let is_open = matches!(self.path.segments()[..self.row_length].last(), Some(Segment::Rest(_)));
        path.len() == self.row_length || (is_open && path.len() > self.row_length)
    }

    /// Whether a write can change a row's id. It can change a slug, but not a number, a UUID or a credential.
    pub(super) fn has_slugs(&self) -> bool {
        !self.id_names.is_empty() && self.gate.lists_text()
    }
}

/// Whether the response to a write at `path` is worth reading for ids.
pub fn may_hold_ids(gates: &[GatedRoute], method: &Method, path: &str, response: &HeaderMap) -> bool {
    gates.iter().filter(|gated| !gated.gate.follows_table()).any(|gated| {
        let may_bring_an_id = || method == Method::POST || !gated.is_row(path) || gated.has_slugs();
        gated.is_collection(path) || (gated.covers(path) && is_json(response) && may_bring_an_id())
    })
}

/// The values in a write's response that may be ids: `id`, `data.id` or `data`, for one row or a list of them.
pub fn ids_in(response: &Document, gates: &[GatedRoute], path: &str) -> Vec<String> {
    let (root, data) = (elements(response.root()), elements(&response.root()["data"]));
    let gates = gates.iter().filter(|gated| gated.covers(path));
    let names: Vec<&str> = gates.flat_map(|gated| &gated.id_names).map(String::as_str).chain(["id"]).collect();
    let members = root.iter().chain(data).flat_map(|row| names.iter().map(move |name| &row[name]));
    let text = |id: &Value| scalar_text(id).filter(|text| !id.is_boolean() && !text.is_empty());
    let mut ids: Vec<String> = members.chain(data).filter_map(text).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// The names of the gates for which a response's row has the very member that holds their ids.
pub fn gates_with_id_in(response: &Document, gates: &[GatedRoute]) -> Vec<String> {
    let rows = [response.root(), &response.root()["data"]];
    let has_member = |name: &String| rows.iter().any(|row| row[name].is_string());
    let stated = gates.iter().filter(|gated| gated.id_names.first().is_some_and(has_member));
    stated.map(|gated| gated.name().to_owned()).collect()
}
