//! A write does what its own instance's settings say, and another instance may have settings that say more. So each
//! record in the log bears a seal for each of its writer's gates, and one for its write rules.

use std::borrow::Cow;

use super::effects::all_named_by;
use crate::cache::record::{Created, Record};
use crate::gate::Doubt;
use crate::proxy::Proxy;

impl Proxy {
    /// For a record on its way to the log.
    pub fn seal(&self, record: &mut Record) {
        let routes = self.routes.load();
        let seals = routes.gated().iter().map(|gated| gated.seal).chain(routes.seal_of_writes);
        record.created.extend(seals.map(Created::seal));
    }

    /// For a record from the log. It comes back with all that this instance's rules could have added to it.
    pub fn check_seals<'a>(&self, record: &'a Record) -> Cow<'a, Record> {
        let mut checked = Cow::Borrowed(record);
        // This one stands for a gap in the log, which brings its own doubt.
        if *record == Record::everything() {
            return checked;
        }
        let (routes, lacks) = (self.routes.load(), |seal| !record.created.contains(&Created::seal(seal)));
        for gated in routes.gated().iter().filter(|gated| lacks(gated.seal)) {
            gated.gate.doubt(Doubt::Stranger);
        }
        if routes.seal_of_writes.is_some_and(lacks) {
            checked.to_mut().tags.extend(routes.write_rules().iter().flat_map(|rule| all_named_by(rule)));
        }
        checked
    }
}
