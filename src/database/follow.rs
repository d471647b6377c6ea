//! What runs in the background: getting a stream and getting another when it fails, and polling the catalogue.

use std::time::Duration;

use tokio::time::sleep;

use super::driver::Error;
use super::part::Database;
use super::reader;
use super::recorder::Recorder;
use super::relay;
use crate::base::digest::{Digest, Key};
use crate::base::time::Moment;
use crate::cache::record::Record;
use crate::fleet::redis::reader::LeaseRequest;
use crate::fleet::shared_cache::Fleet;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// A reading takes up to four queries, and an idle instance runs less than one a second.
const CATALOGUE_POLL: Duration = Duration::from_secs(5);
/// A large catalogue is polled less often, so that it takes no more than this share of a server's core.
const CATALOGUE_SHARE: u32 = 50;
const LONGEST_CATALOGUE_POLL: Duration = Duration::from_secs(30);

/// Follows the database for as long as the process lives. `log` applies a record here at once, and queues it for the
/// fleet.
pub async fn follow(database: &Database, log: &(dyn Fn(Record) + Sync), fleet: Option<&Fleet>) {
    let recorder = Recorder { database, log };
    // First, since a fleet's heartbeat would otherwise make this instance ready before it knows any table.
    tokio::join!(read_catalogue(recorder), database.queries.prepare());
    let barrier = database.barrier.serve(&database.queries);
    tokio::join!(barrier, poll_catalogue(recorder), follow_across_reloads(recorder, fleet));
}

/// Lets another instance take over at once, for a process that is about to end.
pub async fn resign(database: &Database, fleet: &Fleet) {
    fleet.reader_lease(group_of(database), LeaseRequest::Release).await;
}

/// Returns the time until the next reading.
async fn read_catalogue(recorder: Recorder<'_>) -> Duration {
    let began = Moment::now();
    if let Err(error) = recorder.refresh_catalogue().await {
        report(recorder.database, &error);
        return CATALOGUE_POLL;
    }
    (Moment::now().since(began) * CATALOGUE_SHARE).clamp(CATALOGUE_POLL, LONGEST_CATALOGUE_POLL)
}

async fn poll_catalogue(recorder: Recorder<'_>) {
    let mut rest = CATALOGUE_POLL;
    loop {
        sleep(rest).await;
        rest = read_catalogue(recorder).await;
    }
}

/// A gate that a reload brings needs a stream that has looked out for its ids from the start.
async fn follow_across_reloads(recorder: Recorder<'_>, fleet: Option<&Fleet>) {
    let database = recorder.database;
    let mut interests = database.interests.subscribe();
    loop {
        let (group, gates) = (group_of(database), database.interests().gate_settings());
        tokio::select! {
            () = keep_a_stream(recorder, fleet, group) => {}
            () = async { _ = interests.wait_for(|interests| interests.gate_settings() != gates).await } => {}
        }
        database.state.stop();
        if let Some(fleet) = fleet {
            fleet.reader_lease(group, LeaseRequest::Release).await;
        }
    }
}

async fn keep_a_stream(recorder: Recorder<'_>, fleet: Option<&Fleet>, group: Key) {
    let database = recorder.database;
    let mut pause = Duration::ZERO;
    loop {
        match fleet {
            Some(fleet) => relay::listen(database, fleet, group, Moment::now() + pause).await,
            None => sleep(pause).await,
        }
        let began = Moment::now();
        let error = match fleet {
            Some(fleet) => tokio::select! {
                error = reader::read(recorder) => error,
                () = relay::hold(database, fleet, group) => Error("another instance has become the reader".into()),
            },
            None => reader::read(recorder).await,
        };
        database.state.stop();
        report(database, &error);
        if let Some(fleet) = fleet {
            fleet.reader_lease(group, LeaseRequest::Release).await;
        }
        // A stream that fails at once must not be reopened at once, since each new one empties the cache.
        let lasted = database.state.current_at().since(began) > LONGEST_RETRY;
        pause = if lasted { FIRST_RETRY } else { (pause * 2).clamp(FIRST_RETRY, LONGEST_RETRY) };
    }
}

/// Instances share a reader if it does all that each of them would. Their `depends_on` may differ.
fn group_of(database: &Database) -> Key {
    let (settings, url, mut digest) = (&database.settings, &database.settings.url, Digest::default());
    digest.part(format!("{}:{}/{}", url.host, url.port, url.database)).part(&settings.publication);
    digest.part(url.socket.as_deref().map(|socket| socket.as_os_str().as_encoded_bytes()).unwrap_or_default());
    let mut ignore: Vec<String> = settings.ignore.iter().map(ToString::to_string).collect();
    ignore.sort();
    digest.part(ignore.join("\n")).part(database.interests().gate_settings().join("\n")).finish()
}

fn report(database: &Database, error: &Error) {
    if database.state.fail(&error.0) {
        let database = &database.settings.url;
        tracing::warn!(%database, "cannot follow the database, so what depends on it is not trusted: {error}");
    }
}
