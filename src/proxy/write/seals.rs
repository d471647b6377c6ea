//! Only an instance that has a gate can tell the fleet of that gate's new rows. So each record in the log bears a seal
//! for each gate of its writer's, and a gate that misses its own is in doubt.

use crate::gate::Doubt;
use crate::model::record::{Created, Record};
use crate::proxy::Proxy;

impl Proxy {
    /// For a record on its way to the log.
    pub fn seal(&self, record: &mut Record) {
        record.created.extend(self.routes.load().gated().iter().map(|gated| Created::seal(gated.seal)));
    }

    /// For a record from the log.
    pub fn check_seals(&self, record: &Record) {
        // This one stands for a gap in the log, which brings its own doubt.
        if *record == Record::everything() {
            return;
        }
        for gated in self.routes.load().gated() {
            if !record.created.contains(&Created::seal(gated.seal)) {
                gated.gate.doubt(Doubt::Stranger);
            }
        }
    }
}
