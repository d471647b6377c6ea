//! From an HTTP request to a verdict: read, write or pass.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use http::request::Parts;
use http::{Method, header};
use smallvec::SmallVec;

use super::arguments::Variables;
use super::cause::WriteCause;
use super::documents::Documents;
use super::envelope::{Envelope, Envelopes, Members, may_name_a_parameter};
use super::operation::{FieldScope, ListedField, Listing, MAX_TOKENS, Operation, OperationKind};
use crate::base::digest::{Digest, Key};
use crate::config;
use crate::config::dependency::Dependency;

/// A longer body is not read, and so is a write.
pub const MAX_REQUEST_LENGTH: usize = 256 << 10;

/// A route's GraphQL endpoint.
pub struct GraphqlEndpoint {
    documents: Documents,
    /// The upstream has taken a document with its hash, so its clients can send the document of a hash.
    takes_registrations: AtomicBool,
}

#[derive(Clone, Debug)]
pub struct GraphqlRequest {
    pub verdict: GraphqlVerdict,
    /// Those of its operations that could be read.
    calls: SmallVec<[Call; 1]>,
    /// How many members it has, if it is a batch.
    pub batch: Option<usize>,
    /// It has a document with its hash.
    pub registers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GraphqlVerdict {
    /// The digest stands for the four parameters in the cache key.
    Read(Key),
    Write(WriteCause),
    /// It changes nothing, and its answer cannot be stored.
    Pass,
    PersistedQueryNotFound,
}

#[derive(Clone, Debug)]
struct Call {
    operation: Arc<Operation>,
    /// JSON, or empty.
    variables: Bytes,
}

/// One use of a listed field.
pub struct FieldUse<'a, 'request> {
    field: &'request ListedField,
    variables: &'a Variables<'request>,
}

impl GraphqlEndpoint {
    pub fn of(route: &config::RouteSettings) -> GraphqlEndpoint {
        let scope =
            |field: &config::GraphqlField| if field.personal { FieldScope::Personal } else { FieldScope::Group };
        GraphqlEndpoint::new(route.fields.iter().map(|(name, field)| (name.clone(), scope(field))).collect())
    }

    pub fn new(listing: Listing) -> GraphqlEndpoint {
        GraphqlEndpoint { documents: Documents::new(listing), takes_registrations: AtomicBool::new(false) }
    }

    /// The most memory that `classify` takes for a body of this length, while it runs.
    pub fn memory_to_classify(length: usize) -> usize {
        const FOR_A_BYTE: usize = 16;
        const FOR_A_TOKEN: usize = 256;
        length * FOR_A_BYTE + length.min(MAX_TOKENS) * FOR_A_TOKEN
    }

    pub fn classify(&self, head: &Parts, body: &Bytes) -> GraphqlRequest {
        if body.is_empty() && is_without_operation(head) {
            return GraphqlRequest::with(GraphqlVerdict::Pass);
        }
        let envelopes = match Envelopes::read(head, body) {
            Ok(envelopes) => envelopes,
            Err(cause) => return GraphqlRequest::with(GraphqlVerdict::Write(cause)),
        };
        let mut request = GraphqlRequest::with(GraphqlVerdict::Pass);
        request.batch = envelopes.is_batch.then_some(envelopes.list.len());
        let mut digest = Digest::default();
        digest.part([u8::from(envelopes.is_batch)]);
        let mut failure = None;
        let mut hashes_alone = 0;
        for envelope in &envelopes.list {
            let member = CheckedEnvelope::read(envelope);
            if let Ok(CheckedEnvelope { hash: Some(_), .. }) = member {
                request.registers |= envelope.document.is_some();
                hashes_alone += usize::from(envelope.document.is_none());
            }
            match member.and_then(|member| member.operation(&self.documents, &mut digest)) {
                Ok(operation) => request.calls.push(Call { operation, variables: variables_of(envelope, body) }),
                Err(cause) => failure = Some(cause),
            }
        }
        // A client sends a document once, so one that has just done so must not be asked for it again.
        let may_ask_for_documents = hashes_alone == envelopes.list.len() && self.takes_registrations.load(Relaxed);
        let has = |kind| request.operations().any(|operation| operation.kind == kind);
        request.verdict = match failure {
            Some(WriteCause::UnknownHash) if may_ask_for_documents => GraphqlVerdict::PersistedQueryNotFound,
            Some(cause) => GraphqlVerdict::Write(cause),
            None if has(OperationKind::Mutation) => GraphqlVerdict::Write(WriteCause::Mutation),
            None if has(OperationKind::Streaming) => GraphqlVerdict::Pass,
            None => GraphqlVerdict::Read(digest.finish()),
        };
        request
    }

    /// To be called when the upstream has answered a request with `data` and no `errors`.
    pub fn note_success(&self, request: &GraphqlRequest) {
        if request.registers {
            self.takes_registrations.store(true, Relaxed);
        }
    }
}

/// A GET for the server's own page, a health check, or the start of a WebSocket.
fn is_without_operation(head: &Parts) -> bool {
    let Some(query) = head.uri.query() else { return matches!(head.method, Method::GET | Method::HEAD) };
    head.method == Method::GET
        && head.headers.contains_key(header::UPGRADE)
        && !query.split('&').any(may_name_a_parameter)
}

/// An envelope whose variables and extensions have been read.
struct CheckedEnvelope<'a> {
    envelope: &'a Envelope<'a>,
    variables: Members<'a>,
    extensions: Members<'a>,
    hash: Option<&'a str>,
}

impl<'a> CheckedEnvelope<'a> {
    fn read(envelope: &'a Envelope) -> Result<CheckedEnvelope<'a>, WriteCause> {
        let variables = Members::of_parameter(envelope.variables.as_deref())?;
        let extensions = Members::of_parameter(envelope.extensions.as_deref())?;
        Ok(CheckedEnvelope { envelope, variables, hash: extensions.persisted_hash()?, extensions })
    }

    /// Finds its operation, and adds all that the answer depends on to `key`.
    fn operation(&self, documents: &Documents, key: &mut Digest) -> Result<Arc<Operation>, WriteCause> {
        let name = self.envelope.operation_name.as_deref();
        let operation = documents.operation(self.envelope.document, self.hash, name)?;
        key.part(operation.tokens.0).part([u8::from(name.is_some())]).part(name.unwrap_or_default());
        self.variables.add_to(key);
        self.extensions.add_to(key);
        Ok(operation)
    }
}

/// What a body lends is not copied, and so stays counted with the body.
fn variables_of(envelope: &Envelope, body: &Bytes) -> Bytes {
    match &envelope.variables {
        Some(Cow::Borrowed(json)) => body.slice_ref(json.as_bytes()),
        Some(Cow::Owned(json)) => Bytes::copy_from_slice(json.as_bytes()),
        None => Bytes::new(),
    }
}

impl GraphqlRequest {
    /// A request of which no operation is known.
    pub fn with(verdict: GraphqlVerdict) -> GraphqlRequest {
        GraphqlRequest { verdict, calls: SmallVec::new(), batch: None, registers: false }
    }

    /// What a request has been found to be, if it is GraphQL.
    #[inline]
    pub fn of(head: &Parts) -> Option<&Arc<GraphqlRequest>> {
        head.extensions.get()
    }

    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.calls.iter().map(|call| &*call.operation)
    }

    /// Each member of a batch as a request of its own, or else this request.
    pub fn queries(&self) -> impl Iterator<Item = GraphqlRequest> {
        self.calls
            .iter()
            .map(|call| GraphqlRequest { calls: [call.clone()].into(), ..GraphqlRequest::with(self.verdict) })
    }

    /// Whether all of its root fields and object fields are in `[route.fields]`.
    pub fn is_listed(&self) -> bool {
        self.operations().all(|operation| operation.unlisted.is_empty())
    }

    pub fn unlisted_fields(&self) -> BTreeSet<&str> {
        self.operations().flat_map(|operation| &operation.unlisted).map(String::as_str).collect()
    }

    /// Whether an alias gives this name to another field, or takes it from its own.
    pub fn renames(&self, name: &str) -> bool {
        self.operations().any(|operation| operation.renamed.binary_search_by(|known| known.as_str().cmp(name)).is_ok())
    }

    pub fn is_personal(&self) -> bool {
        self.operations().any(|operation| operation.is_personal)
    }

    /// Whether `shared_by` applies to it.
    pub fn may_be_shared(&self) -> bool {
        self.is_listed() && !self.is_personal()
    }

    pub fn for_each_listed_field(&self, mut visit: impl FnMut(&FieldUse)) {
        for Call { operation, variables } in &self.calls {
            // `classify` has read these variables once already.
            let given = Members::of_parameter(str::from_utf8(variables).ok()).unwrap_or_default();
            let variables = Variables { given, defaults: &operation.defaults };
            for field in &operation.listed {
                visit(&FieldUse { field, variables: &variables });
            }
        }
    }
}

impl FieldUse<'_, '_> {
    /// What the route says that this use depends on.
    pub fn depends_on<'route>(&self, route: &'route config::RouteSettings) -> &'route [Dependency] {
        let Some(listed) = route.fields.get(self.name()) else { return &[] };
        let narrow = listed.narrow.iter().find(|narrowing| narrowing.applies_to(&self.arguments()));
        narrow.map_or(&listed.depends_on, |narrowing| &narrowing.depends_on)
    }

    pub fn name(&self) -> &str {
        &self.field.name
    }

    pub fn name_in_response(&self) -> &str {
        self.field.alias.as_ref().unwrap_or(&self.field.name)
    }

    /// Each argument, with its value if that is one scalar.
    fn arguments(&self) -> Vec<(String, Option<String>)> {
        let sole_value = |name| <[String; 1]>::try_from(self.argument(name)).ok().map(|[value]| value);
        self.field.arguments.members().iter().map(|(name, _)| (name.clone(), sole_value(name))).collect()
    }

    /// The values of an argument such as `id` or `where.id`. None if it, or an element of it, is missing or null.
    pub fn argument(&self, path: &str) -> Vec<String> {
        let path: Vec<&str> = path.split('.').collect();
        self.field.arguments.scalars(&path, self.variables).unwrap_or_default()
    }
}
