//! The file as an editor sees it: how each value is spelled, where `settings` has what it means once it is read.
//!
//! A test keeps the keys of the two the same.
#![expect(dead_code, reason = "these types are only described, never built")]

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

/// In draft 7, which the editors' TOML plugins all read.
pub fn schema() -> serde_json::Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<Config>().into()
}

macro_rules! values {
    ($($name:ident: $schema:tt)*) => {$(
        struct $name;

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

// Any value may be a string that holds a `${VARIABLE}`.
values! {
    Flag: { "type": ["boolean", "string"], "pattern": r"^\s*(true|false)\s*$|\$\{" }
    Count: { "type": ["integer", "string"], "minimum": 0, "pattern": r"^\s*[0-9]+\s*$|\$\{" }
    Share: { "type": ["number", "string"], "minimum": 0, "maximum": 1, "pattern": r"[0-9]|\$\{" }
    Size: { "type": ["string", "integer"], "pattern": r"^[0-9]|\$\{", "examples": ["128MiB"] }
    Duration: { "type": "string", "pattern": r"[0-9].*[a-zA-Z]\s*$|\$\{", "examples": ["30s", "5m"] }
    Window: { "type": "string", "pattern": r"[a-zA-Z]\s*$|\$\{", "examples": ["1m", "forever"] }
    Rate: { "type": "string", "pattern": r"[0-9]\s*/|\$\{", "examples": ["10/s", "600/m"] }
    Method: { "type": "string", "examples": ["GET", "QUERY", "POST", "PUT", "PATCH", "DELETE"] }
    Word: { "type": ["string", "integer"] }
    OneOrMany: { "type": ["string", "array"], "items": { "type": "string" } }
    Anything: {}
}

type Headers = BTreeMap<String, Word>;

/// TOML has no null, so a key is no `Option`: each table lists those that it requires.
macro_rules! tables {
    ($($name:ident requires $required:tt $keys:tt)*) => {$(
        #[derive(JsonSchema)]
        #[schemars(deny_unknown_fields, extend("required" = $required))]
        struct $name $keys
    )*};
}

tables! {
    Config requires [] {
        /// Where clients connect: IP:PORT, :PORT or unix:PATH. Default: 127.0.0.1:8080.
        listen: String,
        /// Threads that serve requests. Default: the CPUs that the container may use, at most 4.
        workers: Count,
        /// Log a line for each request.
        access_log: Flag,
        /// Forward everything, and report what caching would have done.
        shadow: Flag,
        /// The API.
        upstream: UpstreamSettings,
        /// The listener for health checks, metrics, purges and the dashboard. Off unless given.
        admin: AdminSettings,
        /// The store in memory.
        cache: CacheSettings,
        /// What a fleet shares. Off unless given.
        redis: RedisSettings,
        /// The database whose changes invalidate entries. Off unless given.
        database: DatabaseSettings,
        /// How to ask the API who is calling, for routes with shared_by.
        auth: AuthSettings,
        /// How to cache reads. The most specific path wins.
        route: Vec<RouteSettings>,
        /// What a write invalidates, creates and locks.
        write: Vec<WriteSettings>,
        /// Entries that are fetched at start and kept fresh.
        warm: Vec<WarmSettings>,
    }
    UpstreamSettings requires [] {
        /// http://HOST:PORT, https://HOST or unix:PATH. Required, unless --upstream is given.
        url: String,
        /// The wait for a response's head. Default: 60s.
        timeout: Duration,
        /// Cache fills in flight. The rest queue, then get a stale copy or 503. Default: 256.
        max_fills: Count,
        /// A PEM file whose certificates replace the system's roots.
        ca: String,
    }
    AdminSettings requires [] {
        /// Default: 127.0.0.1:9901.
        listen: String,
        /// Sent as `Authorization: Bearer TOKEN`. Without one, purges work only on loopback.
        token: Word,
    }
    CacheSettings requires [] {
        /// Default: 128MiB, or half the container's limit if that is less.
        memory: Size,
        /// Larger responses stream through. Default: 8MiB.
        max_body: Size,
        /// The cookies that identify a caller. A name may end in `*`. Default: every cookie.
        session_cookies: Vec<String>,
        /// Cookies that routes with a ttl leave out of keys and fills. Default: well-known analytics cookies.
        ignore_cookies: Vec<String>,
        /// Headers that a shared route's fills go without, as they do Authorization. Default: X-Api-Key and the like.
        credential_headers: Vec<String>,
        /// Entries of one version never answer for another.
        version: Word,
        /// The tags in each of the two generations that remember writes. Default: 50000.
        tracked_tags: Count,
    }
    RedisSettings requires ["namespace"] {
        /// One server: redis://HOST:PORT, rediss://HOST:PORT or unix:PATH.
        url: String,
        /// Some nodes of a Cluster, in place of `url`.
        cluster: Vec<String>,
        /// The Sentinels, in place of `url`. Needs `master`.
        sentinels: Vec<String>,
        /// The name that the Sentinels know the master by.
        master: Word,
        /// The ACL user on the servers that hold data.
        username: Word,
        /// The password on the servers that hold data.
        password: Word,
        /// A PEM file whose certificates replace the system's roots.
        ca: String,
        /// A PEM file with a client certificate, for a server that asks for one. Needs `key`.
        cert: String,
        /// A PEM file with that certificate's private key.
        key: String,
        /// Instances with the same namespace are one fleet.
        namespace: Word,
        /// How long a write's response is held, so that every instance has heard of it. Default: 10ms.
        sync_window: Duration,
        /// Caps lifetimes while Redis is out of reach. Default: 10s.
        outage_ttl: Duration,
        /// Independent servers. A write lock then needs a majority of them.
        lock_nodes: Vec<String>,
        /// The wait for one call. Default: 250ms.
        timeout: Duration,
    }
    DatabaseSettings requires [] {
        /// postgres://USER:PASSWORD@HOST/NAME, or mysql:// for MySQL and MariaDB. Required, unless --database is given.
        url: String,
        /// The PostgreSQL publication to follow. Default: seawall.
        publication: Word,
        /// Tables, and columns such as users.last_login, whose change alone is no change.
        ignore: Vec<String>,
        /// What is fetched this soon after a change lives only until then. 0s if no replica is read. Default: 1s.
        settle: Duration,
        /// Caps lifetimes while the stream is down or behind. Default: 10s.
        outage_ttl: Duration,
    }
    AuthSettings requires ["check"] {
        /// The API's own "who am I", such as /api/me. It is asked with the caller's credentials.
        check: String,
        /// Makes the check a POST of this JSON.
        body: String,
        /// How long its answer stands, and so how long a revoked login lasts. Default: 10s.
        ttl: Duration,
        /// Tables, or rows such as `users.id = {response:$.id}`, whose change ends it sooner. Default: every table.
        depends_on: Vec<String>,
    }
    RouteSettings requires ["path"] {
        /// Such as /shops/{id}. {name} is one segment, {name:int} and {name:uuid} are typed, and {*name} is the remainder.
        path: String,
        /// Default: GET. QUERY and POST here are reads, keyed by their body.
        methods: Vec<Method>,
        /// The lifetime of a response that states none. 0s never caches.
        ttl: Duration,
        /// The route's lifetimes beat all that the upstream says, no-cache and no-store too.
        force_ttl: Flag,
        /// Each lifetime is cut by a random share up to this. Default: 0.2.
        jitter: Share,
        /// How long the old copy answers while it is refreshed. It adds to ttl. Default: none.
        stale_while_revalidate: Window,
        /// How long the old copy covers for a failing upstream. Default: 5m.
        stale_if_error: Duration,
        /// The lifetime of a 404, a 410 or a match of null_when. Default: ttl, at most 30s.
        null_ttl: Duration,
        /// A filter for errors inside a 200, such as `@.code != 200`. They are never stored.
        error_when: String,
        /// A filter for "not found" inside a 200, such as `@.data == null`.
        null_when: String,
        /// Every caller gets the same answer, fetched without credentials.
        shared: Flag,
        /// Callers share entries if the check in [auth] gives them the same values, such as {auth:$.role}.
        shared_by: OneOrMany,
        /// Send the caller's credentials with a shared fetch.
        forward_credentials: Flag,
        /// Store the response without Set-Cookie and headers that carry a token.
        drop_set_cookie: Flag,
        /// Request headers to add to the key.
        vary: Vec<String>,
        /// Request headers to leave out of the key, even if Vary names them.
        ignore_headers: Vec<String>,
        /// Query parameters to leave out of the key and the fill, such as utm_*.
        ignore_query: Vec<String>,
        /// Names that a write or a purge can invalidate, such as shop:{id}.
        tags: Vec<String>,
        /// Tables, or rows such as `shops.id = {id}`, whose change ends an entry. Default: every table.
        depends_on: Vec<String>,
        /// Queries are reads, and all else is a write. Default: for a path that ends in graphql, under a catch-all or a route that lists POST.
        graphql: Flag,
        /// GraphQL fields, by name. A query whose root and object fields are all here depends only on what they name.
        fields: BTreeMap<String, GraphqlField>,
        /// Always forward, and report what caching would have done.
        shadow: Flag,
        /// The answer in place of seawall's own 503 when there is no stale copy.
        fallback: ReplySettings,
        /// Answers floods of ids that do not exist.
        gate: GateSettings,
        /// A rate limit on what reaches the upstream.
        limit: LimitSettings,
    }
    GraphqlField requires [] {
        /// Tables, or rows such as `posts.id = {arg:id}`, whose change ends a query with this field. Default: none.
        depends_on: Vec<String>,
        /// A query with this field is never shared.
        personal: Flag,
    }
    GateSettings requires [] {
        /// A path on the upstream, a URL, file:PATH, redis:SET or table:TABLE.COLUMN. A path or URL may hold {page}, {offset} or {last_id}.
        source: String,
        /// The first {page}. Default: 0.
        first_page: Count,
        /// A JSONPath into each page, such as `$.data[*].id`. Default: one id a line.
        ids: String,
        /// A JSONPath to the next page's URL. Default: the Link header.
        next: String,
        /// A JSONPath to the number of ids. A load that finds clearly fewer has failed.
        total: String,
        /// Sent to the source.
        headers: Headers,
        /// A template for the id that a request asks for. Default: the path's last parameter.
        id: String,
        /// A regular expression for the whole id. A mismatch counts as absent, and a capture group is the id.
        pattern: String,
        /// The share of unknown ids that the filter lets through. Default: 0.001.
        false_positive_rate: Share,
        /// The time between loads. Default: 5m.
        reload: Duration,
        /// Absent ids that are still checked with the upstream. Default: 10/s.
        verify: Rate,
        /// Accept that anyone can learn which ids exist. A gate needs this, or `shared` on its route.
        reveal_existence: Flag,
        /// Every row is in the source, and every create passes through seawall. Then unknown ids get 404, not 429.
        complete: Flag,
        /// The gate's answer. Default: a 404.
        reply: ReplySettings,
    }
    ReplySettings requires [] {
        /// Default: 404 for a gate, and 200 for a fallback.
        status: Count,
        /// Added to the response.
        headers: Headers,
        /// A string is sent as it is, and anything else as JSON.
        body: Anything,
    }
    WriteSettings requires ["path"] {
        /// Such as /shops/{id}.
        path: String,
        /// Default: every unsafe method. GET may be listed.
        methods: Vec<Method>,
        /// If false, only what this rule names is invalidated. Default: true.
        defaults: Flag,
        /// Templates for tags, paths and prefixes, such as shop:{id} or /search/*.
        invalidates: Vec<String>,
        /// A template for the new row's path, such as /shops/{response:$.id}.
        creates: String,
        /// A filter for refusals inside a 2xx, which invalidate nothing.
        rejected_when: String,
        /// What is fetched this soon after the write lives only until then. Default: 1s.
        settle: Duration,
        /// A template, or a list of them. Writes with the same lock run one at a time.
        lock: OneOrMany,
        /// The wait for a lock, which ends in 503. Default: 10s.
        lock_wait: Duration,
        /// How long a lock is kept after a timeout or a lost connection. Default: 10s.
        lock_hold: Duration,
        /// A rate limit on these writes.
        limit: LimitSettings,
    }
    LimitSettings requires ["rate"] {
        /// Requests past it get 429.
        rate: Rate,
        /// A template, such as {header:x-api-key}. Each value has a bucket. Default: one bucket.
        key: String,
        /// One budget for all instances. Needs [redis].
        fleet: Flag,
    }
    WarmSettings requires ["url"] {
        /// The URL as clients ask for it.
        url: String,
        /// The other headers that those clients send.
        headers: Headers,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::Value;

    fn tables_in(schema: &Value, tables: &mut BTreeSet<BTreeSet<String>>) {
        let each = schema.get("items").or(schema.get("additionalProperties")).filter(|each| each.is_object());
        let Some(keys) = each.unwrap_or(schema)["properties"].as_object() else { return };
        tables.insert(keys.keys().cloned().collect());
        for (key, value) in keys {
            assert!(value["description"].is_string(), "`{key}` has no description");
            tables_in(value, tables);
        }
    }

    #[test]
    fn it_has_exactly_the_keys_that_are_read() {
        let mut described = BTreeSet::new();
        tables_in(&super::schema(), &mut described);
        let read = crate::config::hints::tables().into_iter().map(|(_, keys)| keys.into_iter().collect()).collect();
        let differing: Vec<_> = described.symmetric_difference(&read).collect();
        assert!(differing.is_empty(), "schema.rs and the settings differ in these tables: {differing:?}");
    }
}
