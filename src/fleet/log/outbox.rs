//! Records that wait to be appended to the log, and appended ones that a failover could still lose. No I/O or clock.

use std::collections::VecDeque;
use std::time::Duration;

use crate::base::time::Moment;
use crate::cache::record::Record;
use crate::fleet::redis::log::{BATCH, LogRecord};

/// A queue with this many records is replaced by one record that invalidates everything.
const CAPACITY: usize = 10_000;
/// A larger record is split, so that the log's length bounds its size.
const TAGS_IN_A_LINE: usize = 128;
const IDS_IN_A_LINE: usize = 32;
/// A deposed master can go on acknowledging appends for ten seconds and more.
const AT_RISK_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Outbox {
    tickets: u64,
    waiting: VecDeque<PendingRecord>,
    sent: VecDeque<PendingRecord>,
}

struct PendingRecord {
    ticket: u64,
    line: LogRecord,
    written: Moment,
    queued_or_sent: Moment,
}

impl Outbox {
    /// Returns the record's ticket. Records are appended in the order of their tickets.
    pub fn push(&mut self, mut record: Record, now: Moment) -> u64 {
        let (tags, created) = (std::mem::take(&mut record.tags), std::mem::take(&mut record.created));
        // Ids go before tags: a read that finds a null invalidated must not be refused by the gate.
        let (mut ids, mut tags) = (created.chunks(IDS_IN_A_LINE).peekable(), tags.chunks(TAGS_IN_A_LINE).peekable());
        while ids.peek().is_some() || tags.peek().is_some() {
            let created = ids.next().unwrap_or_default().to_vec();
            let tags = tags.next_if(|_| ids.peek().is_none()).unwrap_or_default().to_vec();
            self.queue(LogRecord { record: Record { tags, created, ..record.clone() }, lost_ids: false }, now, now);
        }
        self.tickets
    }

    pub fn last_ticket(&self) -> u64 {
        self.tickets
    }

    pub fn unsent(&self) -> usize {
        self.waiting.len()
    }

    /// The next records to append, each with the rest of its settle time, and the ticket of the last one.
    pub fn batch(&self, now: Moment) -> (Vec<LogRecord>, Option<u64>) {
        let batch = self.waiting.iter().take(BATCH);
        let lines = batch.clone().map(|pending| {
            let mut line = pending.line.clone();
            line.record.settle = (pending.written + line.record.settle).since(now);
            line
        });
        (lines.collect(), batch.map(|pending| pending.ticket).next_back())
    }

    pub fn acknowledge(&mut self, ticket: u64, now: Moment) {
        while let Some(pending) = self.waiting.pop_front_if(|pending| pending.ticket <= ticket) {
            add(&mut self.sent, PendingRecord { queued_or_sent: now, ..pending });
        }
    }

    /// Whether an append is recent enough that a failover could lose it.
    pub fn is_at_risk(&mut self, now: Moment) -> bool {
        while self.sent.pop_front_if(|pending| pending.queued_or_sent + AT_RISK_FOR < now).is_some() {}
        !self.sent.is_empty()
    }

    pub fn send_again(&mut self, now: Moment) {
        for pending in std::mem::take(&mut self.sent) {
            self.queue(pending.line, pending.written, now);
        }
    }

    fn queue(&mut self, line: LogRecord, written: Moment, queued_or_sent: Moment) {
        self.tickets += 1;
        add(&mut self.waiting, PendingRecord { ticket: self.tickets, line, written, queued_or_sent });
    }
}

fn add(queue: &mut VecDeque<PendingRecord>, pending: PendingRecord) {
    if queue.len() >= CAPACITY {
        let lost_ids = queue.iter().any(|held| held.line.lost_ids || !held.line.record.created.is_empty());
        // The replacement takes the new ticket, so that the acknowledgement of an earlier batch cannot remove it.
        *queue = [PendingRecord { line: LogRecord::everything(lost_ids), ..pending }].into();
    }
    queue.push_back(pending);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::record::{Created, NewId};
    use crate::cache::tag::Tag;

    fn record(tags: u64, ids: usize) -> Record {
        let created = vec![Created { gate: "/a/{id}".into(), id: NewId::Hash(1) }; ids];
        Record { tags: (1..=tags).map(Tag).collect(), settle: Duration::from_secs(5), created, ..Record::default() }
    }

    #[test]
    fn a_large_record_is_split_with_its_ids_first_and_its_settle_runs_on() {
        let mut outbox = Outbox::default();
        let ticket = outbox.push(record(130, 33), Moment(0));
        let (lines, last) = outbox.batch(Moment(2_000_000));
        let sizes: Vec<_> = lines.iter().map(|line| (line.record.created.len(), line.record.tags.len())).collect();
        assert_eq!((sizes, last), (vec![(32, 0), (1, 128), (0, 2)], Some(ticket)));
        assert_eq!(lines[0].record.settle, Duration::from_secs(3));
    }

    #[test]
    fn a_full_outbox_collapses_and_an_earlier_batch_does_not_take_that_with_it() {
        let mut outbox = Outbox::default();
        let in_flight = outbox.push(record(1, 1), Moment(0));
        (0..CAPACITY).for_each(|_| _ = outbox.push(record(1, 0), Moment(0)));
        outbox.acknowledge(in_flight, Moment(0));
        let (lines, _) = outbox.batch(Moment(0));
        assert_eq!((lines.len(), &lines[0].record.tags[..], lines[0].lost_ids), (2, &[Tag::ALL][..], true));
    }

    #[test]
    fn only_recent_appends_are_sent_again() {
        let mut outbox = Outbox::default();
        for (tags, second) in [(1, 0), (2, 20)] {
            let ticket = outbox.push(record(tags, 0), Moment(second * 1_000_000));
            outbox.acknowledge(ticket, Moment(second * 1_000_000));
        }
        assert!(outbox.unsent() == 0 && outbox.is_at_risk(Moment(40_000_000)));
        outbox.send_again(Moment(40_000_000));
        let (lines, _) = outbox.batch(Moment(40_000_000));
        assert_eq!(lines.iter().map(|line| line.record.tags.len()).collect::<Vec<_>>(), [2]);
    }
}
