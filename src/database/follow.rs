//! What runs in the background: getting a stream and getting another when it fails, and polling the catalogue.

use std::time::Duration;

use tokio::time::sleep;

use super::driver::Error;
use super::relay::{self, LeaseRequest, Relay};
use super::{Database, reader};
use crate::base::digest::{Digest, Key};
use crate::base::time::Moment;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// A reading takes up to four queries, and an idle instance runs less than one a second.
const CATALOGUE_POLL: Duration = Duration::from_secs(5);
/// A large catalogue is polled less often, so that it takes no more than this share of a server's core.
const CATALOGUE_SHARE: u32 = 50;
const LONGEST_CATALOGUE_POLL: Duration = Duration::from_secs(30);

impl Database {
    /// Follows the database for as long as the process lives. `relay` is for an instance of a fleet.
    pub async fn run(&self, relay: Option<&dyn Relay>) {
        tokio::join!(self.barrier.serve(&self.queries), self.poll_catalogue(), self.follow_across_reloads(relay));
    }

    /// Lets another instance take over at once.
    pub async fn resign(&self, relay: &dyn Relay) {
        relay.exchange(self.group(), LeaseRequest::Release).await;
    }

    async fn poll_catalogue(&self) {
        loop {
            let began = Moment::now();
            let rest = match self.refresh_catalogue().await {
                Ok(()) => Moment::now().since(began) * CATALOGUE_SHARE,
                Err(error) => {
                    self.report(&error);
                    Duration::ZERO
                }
            };
            sleep(rest.clamp(CATALOGUE_POLL, LONGEST_CATALOGUE_POLL)).await;
        }
    }

    /// A gate that a reload brings needs a stream that has looked out for its ids from the start.
    async fn follow_across_reloads(&self, relay: Option<&dyn Relay>) {
        let mut interests = self.interests.subscribe();
        loop {
            let (group, gates) = (self.group(), self.interests().gate_settings());
            tokio::select! {
                () = self.follow(relay, group) => {}
                () = async { _ = interests.wait_for(|interests| interests.gate_settings() != gates).await } => {}
            }
            self.state.stop();
            if let Some(relay) = relay {
                relay.exchange(group, LeaseRequest::Release).await;
            }
        }
    }

    async fn follow(&self, relay: Option<&dyn Relay>, group: Key) {
        let mut pause = Duration::ZERO;
        loop {
            match relay {
                Some(relay) => relay::listen(self, relay, group, Moment::now() + pause).await,
                None => sleep(pause).await,
            }
            let began = Moment::now();
            let error = match relay {
                Some(relay) => tokio::select! {
                    error = reader::read(self) => error,
                    () = relay::hold(self, relay, group) => Error("another instance has become the reader".into()),
                },
                None => reader::read(self).await,
            };
            self.state.stop();
            self.report(&error);
            if let Some(relay) = relay {
                relay.exchange(group, LeaseRequest::Release).await;
            }
            // A stream that fails at once must not be reopened at once, since each new one empties the cache.
            let lasted = self.state.current_at().since(began) > LONGEST_RETRY;
            pause = if lasted { FIRST_RETRY } else { (pause * 2).clamp(FIRST_RETRY, LONGEST_RETRY) };
        }
    }

    /// Instances share a reader if it does all that each of them would. Their `depends_on` may differ.
    fn group(&self) -> Key {
        let (settings, url, mut digest) = (&self.settings, &self.settings.url, Digest::default());
        digest.part(format!("{}:{}/{}", url.host, url.port, url.database)).part(&settings.publication);
        digest.part(url.socket.as_deref().map(|socket| socket.as_os_str().as_encoded_bytes()).unwrap_or_default());
        let mut ignore: Vec<String> = settings.ignore.iter().map(ToString::to_string).collect();
        ignore.sort();
        digest.part(ignore.join("\n")).part(self.interests().gate_settings().join("\n")).finish()
    }

    fn report(&self, error: &Error) {
        if self.state.fail(&error.0) {
            let database = &self.settings.url;
            tracing::warn!(%database, "cannot follow the database, so what depends on it is not trusted: {error}");
        }
    }
}
