//! Makes a record known, here and to the fleet.

use crate::base::time::Moment;
use crate::cache::record::{Position, Record};
use crate::proxy::Proxy;

impl Proxy {
    /// Once this returns, no later read gets what the record names.
    pub(crate) async fn publish(&self, mut record: Record) {
        if !record.tags.is_empty() || !record.created.is_empty() {
            self.apply(&record);
            // It comes back through the log and is applied once more, which gives it its place among the fleet's.
            if let Some(fleet) = &self.fleet {
                self.seal(&mut record);
                fleet.log.publish(record).await;
            }
        }
    }

    pub(crate) fn apply(&self, record: &Record) -> Position {
        // The gate first: a read that finds the null gone must not find the id absent.
        if !record.created.is_empty() {
            let _steady = self.swapping.read();
            self.routes.load().teach_gates(&record.created);
        }
        self.tags.append(record, Moment::now())
    }
}
