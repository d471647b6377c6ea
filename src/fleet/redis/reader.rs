//! The lease of the instance that reads the database for the fleet, with its heartbeat.

use std::time::Duration;

use super::{Error, Redis, Script};
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::database::driver::LogPosition;
use crate::database::state::StreamProgress;

static READER: Script = Script::new(include_str!("reader.lua"));

/// A reader that dies is replaced after this long.
const LEASE_MILLIS: u64 = 2000;

#[derive(Clone, Copy)]
pub enum LeaseRequest {
    Look,
    /// Takes the lease if it is free, or renews it, and leaves this heartbeat.
    Hold(Option<StreamProgress>),
    Release,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReaderLease {
    Free,
    Mine,
    /// With the holder's heartbeat, unless it has no stream yet.
    Taken(Option<StreamProgress>),
}

impl Redis {
    pub async fn reader_lease(&self, group: Key, me: u64, request: LeaseRequest) -> Result<ReaderLease, Error> {
        let (sent, me) = (Moment::now(), me.to_string());
        let (verb, heartbeat) = match request {
            LeaseRequest::Look => ("look", None),
            LeaseRequest::Hold(progress) => ("hold", progress.map(|progress| encode(progress, sent))),
            LeaseRequest::Release => ("release", None),
        };
        let arguments = (&me, verb, LEASE_MILLIS, heartbeat.unwrap_or_default());
        let (holder, heartbeat, age): (String, String, u64) =
            self.run(&READER, &[&self.key("reader", group)], arguments).await?;
        Ok(match holder {
            _ if holder.is_empty() => ReaderLease::Free,
            _ if holder == me => ReaderLease::Mine,
            _ => ReaderLease::Taken(decode(&heartbeat, sent - Duration::from_millis(age))),
        })
    }
}

/// Times travel as ages, since no two clocks agree.
fn encode(StreamProgress { passed, current_at, lag, is_held_up }: StreamProgress, now: Moment) -> String {
    let (age, lag) = (now.since(current_at).as_micros(), lag.as_micros());
    format!("{} {} {age} {lag} {}", passed.file, passed.offset, u8::from(is_held_up))
}

fn decode(heartbeat: &str, written: Moment) -> Option<StreamProgress> {
    let numbers: Vec<u64> = heartbeat.split(' ').map(|number| number.parse().ok()).collect::<Option<_>>()?;
    let [file, offset, age, lag, held_up] = numbers.try_into().ok()?;
    let current_at = written - Duration::from_micros(age);
    Some(StreamProgress {
        passed: LogPosition { file, offset },
        current_at,
        lag: Duration::from_micros(lag),
        is_held_up: held_up != 0,
    })
}
