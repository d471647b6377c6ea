//! Counts and advice by GraphQL operation and field. Clients choose those names, so each table is bounded.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::LazyLock;

use parking_lot::Mutex;
use thread_local::ThreadLocal;

use super::metrics::{GRAPHQL_OPERATIONS, GRAPHQL_UNLISTED, Scrape};
use crate::cache::outcome::Class;
use crate::routes::graphql::{GraphqlRequest, WriteCause};

/// On all routes together. Later ones share one label.
const MAX_OPERATIONS: usize = 500;
/// On each route.
const MAX_FIELDS: usize = 100;
const MAX_NAME_LENGTH: usize = 100;
const FIELDS_IN_ADVICE: usize = 20;

type CountsByName = foldhash::HashMap<String, [u64; Class::ALL.len()]>;

/// The routes and operations that have a label of their own.
static LABELS: Mutex<BTreeSet<(&'static str, String)>> = Mutex::new(BTreeSet::new());
/// By route. Only a scrape takes another thread's lock.
static COUNTS: LazyLock<ThreadLocal<Mutex<BTreeMap<&'static str, CountsByName>>>> = LazyLock::new(ThreadLocal::new);

/// Each member of a batch counts, with the outcome of the whole.
pub fn count_operations(route: &'static str, request: &GraphqlRequest, class: Class) {
    let mut routes = COUNTS.get_or_default().lock();
    let counts = routes.entry(route).or_default();
    let mut count = |name: &str| match counts.get_mut(name) {
        Some(known) => known[class as usize] += 1,
        None => counts.entry(label_for(route, name).to_owned()).or_default()[class as usize] += 1,
    };
    if request.operations().next().is_none() {
        count("(unknown)");
    }
    for operation in request.operations() {
        count(operation.name.as_deref().unwrap_or("(anonymous)"));
    }
}

fn label_for<'a>(route: &'static str, name: &'a str) -> &'a str {
    const OTHER: &str = "(other)";
    if name.len() > MAX_NAME_LENGTH {
        return OTHER;
    }
    let (mut labels, label) = (LABELS.lock(), (route, name.to_owned()));
    if labels.len() >= MAX_OPERATIONS && !labels.contains(&label) {
        return OTHER;
    }
    labels.insert(label);
    name
}

pub fn add_operations(scrape: &mut Scrape) {
    let mut sums = BTreeMap::<(&str, String), [u64; Class::ALL.len()]>::new();
    for thread in COUNTS.iter() {
        for (route, by_name) in thread.lock().iter() {
            for (name, counts) in by_name {
                let sum = sums.entry((route, name.clone())).or_default();
                sum.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
            }
        }
    }
    for ((route, name), counts) in sums {
        for (class, count) in Class::ALL.into_iter().zip(counts).filter(|(_, count)| *count > 0) {
            scrape.add(&GRAPHQL_OPERATIONS, &[route, &name, class.name()], count);
        }
    }
}

/// What costs one route hits.
pub struct GraphqlAdvice {
    route: &'static str,
    /// How many successful fetches selected each field that is not listed.
    unlisted: Mutex<HashMap<String, u64>>,
    write_causes: Mutex<Vec<WriteCause>>,
}

impl GraphqlAdvice {
    pub fn new(route: &'static str) -> GraphqlAdvice {
        GraphqlAdvice { route, unlisted: Mutex::default(), write_causes: Mutex::default() }
    }

    /// For a query that succeeded, whose fields therefore exist.
    pub fn fetched_unlisted(&self, request: &GraphqlRequest) {
        let names = request.unlisted_fields();
        let mut unlisted = self.unlisted.lock();
        let is_first = unlisted.is_empty();
        for name in names.into_iter().filter(|name| name.len() <= MAX_NAME_LENGTH && !name.starts_with("__")) {
            if unlisted.len() < MAX_FIELDS || unlisted.contains_key(name) {
                *unlisted.entry(name.to_owned()).or_default() += 1;
            }
        }
        if is_first && let Some(advice) = advice_to_list(&unlisted) {
            tracing::info!(route = self.route, "{advice}");
        }
    }

    /// For a write that ran, and so ended entries.
    pub fn wrote(&self, cause: WriteCause) {
        if cause == WriteCause::Mutation {
            return;
        }
        let mut told = self.write_causes.lock();
        if !told.contains(&cause) {
            told.push(cause);
            tracing::info!(route = self.route, "{}", advice_on_write(cause));
        }
    }

    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::from_iter(advice_to_list(&self.unlisted.lock()));
        notes.extend(self.write_causes.lock().iter().copied().map(advice_on_write));
        notes
    }

    pub fn add_fields(&self, scrape: &mut Scrape) {
        for (field, count) in self.unlisted.lock().iter() {
            scrape.add(&GRAPHQL_UNLISTED, &[self.route, field], count);
        }
    }
}

/// The fields that are fetched most come first.
fn advice_to_list(unlisted: &HashMap<String, u64>) -> Option<String> {
    let mut fields: Vec<(&String, &u64)> = unlisted.iter().collect();
    fields.sort_by_key(|(name, count)| (std::cmp::Reverse(**count), *name));
    let names: Vec<&str> = fields.iter().take(FIELDS_IN_ADVICE).map(|(name, _)| name.as_str()).collect();
    (!names.is_empty()).then(|| format!("listing these fields in [route.fields] would buy hits: {}", names.join(", ")))
}

fn advice_on_write(cause: WriteCause) -> String {
    format!("a GraphQL request that may be a query was taken for a write, because {}", cause.explanation())
}
