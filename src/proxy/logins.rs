//! A 401 shows that a login has ended, and with it goes what is stored for that caller.

use http::{HeaderMap, StatusCode};

use super::Proxy;
use super::routes::Route;
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::record::Record;

impl Proxy {
    /// Call it with the status that the upstream gave a request that carried these headers.
    pub(crate) async fn note_status(&self, request: &HeaderMap, status: StatusCode) {
        if status != StatusCode::UNAUTHORIZED {
            return;
        }
        let routes = self.routes.load_full();
        let keying = &routes.unrouted.keying;
        let Some(login) = keying.credentials.login(request) else { return };
        let mut tags = keying.credentials.write_tags(&keying.fields(request));
        tags.retain(|tag| tag.is_credential());
        let record = Record { tags, ..Record::default() };
        self.tags.append(&record, Moment::now());
        if let Some(fleet) = self.fleet().filter(|_| !self.is_cut_off())
            && Box::pin(fleet.redis.forget_login(login)).await
        {
            Box::pin(self.publish(record)).await;
        }
    }

    /// Lets any instance know that a 401 to this caller has an entry to end.
    pub(crate) fn remember_login(&'static self, route: &Route, request: &HeaderMap, entry: &Entry) {
        if let Some(fleet) = self.fleet()
            && entry.tags.iter().any(|tag| tag.is_credential())
            && let Some(login) = route.keying.credentials.login(request)
        {
            tokio::spawn(fleet.redis.remember_login(login, entry.life.keep_until.since(Moment::now())));
        }
    }
}
