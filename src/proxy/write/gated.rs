//! Where a gate's ids stand in a write's path and in its response.

use std::sync::Arc;

use http::HeaderMap;
use serde_json::Value;

use crate::gate::{Gate, is_text};
use crate::model::fold::fold;
use crate::model::json::{Document, JsonPath, elements, scalar_text};
use crate::model::pattern::{Pattern, Segment};
use crate::model::template::{Scope, Source, Template};
use crate::proxy::routes::Route;
use crate::routing::tree::segments;

/// A gate, with the shape of the paths that name its rows.
pub struct Gated {
    pub gate: Arc<Gate>,
    pub(super) id: Template,
    /// The route's folded pattern. The first `row_length` segments name a row: for `/shops/{id}/reviews`, two.
    path: Pattern,
    row_length: usize,
    pub(super) id_is_in_path: bool,
    /// The members of a response that are likely to hold the id, beside `id` itself. The first is the likeliest.
    id_names: Vec<String>,
}

/// A value in a response that may be a new row's id.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    pub(super) id: String,
    pub(super) member: String,
}

impl Gated {
    pub fn of(route: &Route) -> Option<Gated> {
        let settings = route.rules.gate.as_ref()?;
        let id = settings.id.clone()?;
        let path = route.rules.path.folded();
        let is_read = |name: &String| id.sources().any(|source| matches!(source, Source::Path(read) if read == name));
        let last_read = path.segments().iter().rposition(|segment| match segment {
            Segment::Literal(_) => false,
            Segment::Parameter(name) | Segment::Rest(name) => is_read(name),
        });
        let row_length = last_read.map_or(path.segments().len(), |index| index + 1);
        let parameter = match (id.sole_source(), last_read.map(|index| &path.segments()[index])) {
            (Some(Source::Query(name)), _) | (_, Some(Segment::Parameter(name) | Segment::Rest(name))) => Some(&**name),
            _ => None,
        };
        // Where an id has several parts, the source lists them joined, and a path needs only the last.
        let listed = id.sole_source().and(settings.ids.as_ref()).and_then(JsonPath::last_member);
        let id_names = listed.into_iter().chain(parameter).map(str::to_owned).collect();
        Some(Gated { gate: route.gate.clone()?, id, path, row_length, id_is_in_path: last_read.is_some(), id_names })
    }

    pub fn name(&self) -> &str {
        self.path.as_str()
    }

    /// Whether a member of this name is the likeliest to hold the id. `id` is as good as `shop_id`.
    pub(super) fn is_named_by(&self, member: &str) -> bool {
        self.id_names
            .first()
            .is_none_or(|name| name == member || (member == "id" && name.to_lowercase().ends_with("id")))
    }

    /// Whether a path has text in the place of an id. It may be an action, as in `/shops/bulk`, or a slug that changes.
    pub fn is_word(&self, path: &str) -> bool {
        let path: Vec<&str> = segments(path).collect();
        self.id_is_in_path
            && path.len() == self.row_length
            && self.agrees_with(&path)
            && path.last().is_some_and(|id| is_text(id))
    }

    /// Whether a create at this path makes one of the gate's rows.
    pub fn is_collection(&self, path: &str) -> bool {
        let path: Vec<&str> = segments(path).collect();
        path.len() + usize::from(self.id_is_in_path) == self.row_length && self.agrees_with(&path)
    }

    /// Whether a path matches the pattern as far as both go.
    pub(super) fn agrees_with(&self, path: &[&str]) -> bool {
        self.path.segments().iter().take(self.row_length).zip(path).all(|(segment, text)| match segment {
            Segment::Literal(literal) => *literal == fold(text),
            Segment::Parameter(_) | Segment::Rest(_) => true,
        })
    }

    /// The ids that a target names; `None` if it is not one of the gate's rows.
    pub(super) fn ids_at(&self, target: &str, headers: &HeaderMap) -> Option<Vec<String>> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let path: Vec<&str> = segments(path).collect();
        let parameters =
            (path.len() >= self.row_length && self.agrees_with(&path)).then(|| self.path.capture(&path))?;
        Some(self.id.expand(&Scope::new(&parameters, Some(query), headers)).unwrap_or_default())
    }
}

/// The ids in a create's response: `id`, `data.id` or `data`, for one row or a list of them.
pub fn ids_in(response: &Document, gates: &[Gated], path: &str) -> Vec<Candidate> {
    let (root, data) = (elements(response.root()), elements(&response.root()["data"]));
    let gates = gates.iter().filter(|gated| gated.is_collection(path) || gated.is_word(path));
    let names: Vec<&str> = gates.flat_map(|gated| &gated.id_names).map(String::as_str).chain(["id"]).collect();
    let members = root.iter().chain(data).flat_map(|row| names.iter().map(move |name| (&row[name], *name)));
    // `"data": 1` is more often the number of rows that were inserted.
    let bare = data.iter().filter(|id| !matches!(id.as_u64(), Some(0 | 1))).map(|id| (id, "id"));
    let candidate = |(id, member): (&Value, &str)| {
        Some(Candidate {
            id: scalar_text(id).filter(|text| !id.is_boolean() && !text.is_empty())?,
            member: member.into(),
        })
    };
    let mut ids: Vec<Candidate> = members.chain(bare).filter_map(candidate).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}
