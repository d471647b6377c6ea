//! A 401 shows that a login has ended, and with it goes what is stored for that caller.

use http::{HeaderMap, StatusCode};

use super::Proxy;
use crate::model::record::Record;
use crate::model::time::Moment;

impl Proxy {
    /// Call it with the status that the upstream gave a request that carried these headers.
    pub(super) async fn note_status(&self, request: &HeaderMap, status: StatusCode) {
        if status != StatusCode::UNAUTHORIZED {
            return;
        }
        let routes = self.routes.load_full();
        let keying = &routes.unrouted.keying;
        if keying.credentials.login(request).is_some() {
            let tags = keying.credentials.write_tags(&keying.fields(request));
            let record =
                Record { tags: tags.into_iter().filter(|tag| tag.is_credential()).collect(), ..Record::default() };
            self.tags.append(&record, Moment::now());
        }
    }
}
