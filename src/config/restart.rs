//! Which keys a running process cannot change. docs/deployment.md lists them.

use super::settings::*;

impl Config {
    /// The keys that differ in `next`, and that only a restart can apply.
    pub fn needs_restart_for(&self, next: &Config) -> Vec<&'static str> {
        // Taken apart in full, so that a new key does not compile until it is placed on one side.
        let Config {
            listen,
            workers,
            upstream,
            admin,
            cache,
            redis,
            database,
            auth: _,
            routes: _,
            writes: _,
            warm: _,
            access_log: _,
            shadow: _,
        } = self;
        let UpstreamSettings { url, timeout, max_fills, ca } = upstream;
        let CacheSettings {
            memory,
            max_body,
            tracked_tags,
            session_cookies: _,
            ignore_cookies: _,
            credential_headers: _,
            version: _,
            follows_database: _,
        } = cache;
        let admins = admin.as_ref().zip(next.admin.as_ref());
        let keys = [
            ("listen", *listen != next.listen),
            ("workers", *workers != next.workers),
            ("upstream.url", *url != next.upstream.url),
            ("upstream.timeout", *timeout != next.upstream.timeout),
            ("upstream.max_fills", *max_fills != next.upstream.max_fills),
            ("upstream.ca", *ca != next.upstream.ca),
            ("[admin]", admin.is_some() != next.admin.is_some()),
            ("admin.listen", admins.is_some_and(|(AdminSettings { listen, token: _ }, next)| *listen != next.listen)),
            ("admin.token", admins.is_some_and(|(admin, next)| admin.token != next.token)),
            ("cache.memory", *memory != next.cache.memory),
            ("cache.max_body", *max_body != next.cache.max_body),
            ("cache.tracked_tags", *tracked_tags != next.cache.tracked_tags),
            ("[redis]", *redis != next.redis),
            ("[database]", *database != next.database),
        ];
        keys.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect()
    }
}
