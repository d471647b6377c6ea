//! One connection to one server. While it is down calls fail at once, so a hung server costs only the first few.

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, ErrorKind, PushInfo, PushKind, RedisError, RedisResult, Value};
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;

use super::Error;
use crate::model::time::Moment;

/// The least time allowed for DNS, TCP, TLS and the login together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(200);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub enum Lane {
    Quick,
    Bulk,
}

/// A server. Each of its connections is opened when it is first needed.
pub struct Node {
    pub client: Client,
    timeout: Duration,
    runtime: Handle,
    links: [OnceLock<(Arc<Link>, AbortHandle)>; 2],
}

pub struct Link {
    client: Client,
    timeout: Duration,
    state: watch::Sender<State>,
    answered: AtomicI64,
    warned: AtomicI64,
}

#[derive(Clone)]
enum State {
    /// There is no reason yet to expect a failure, so calls wait.
    Connecting,
    /// With what wakes the task that replaces it.
    Up(MultiplexedConnection, Arc<Notify>),
    Down,
}

impl Node {
    pub fn new(client: Client, timeout: Duration, runtime: Handle) -> Node {
        Node { client, timeout, runtime, links: Default::default() }
    }

    pub fn link(&self, lane: Lane) -> &Link {
        let start = || {
            let link = Arc::new(Link {
                client: self.client.clone(),
                timeout: self.timeout,
                state: watch::Sender::new(State::Connecting),
                answered: AtomicI64::new(Moment::LONG_AGO.0),
                warned: AtomicI64::new(Moment::LONG_AGO.0),
            });
            (link.clone(), self.runtime.spawn(link.keep_connected()).abort_handle())
        };
        &self.links[lane as usize].get_or_init(start).0
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.links.iter().filter_map(OnceLock::get).for_each(|(_, task)| task.abort());
    }
}

impl Link {
    /// `asking` follows a Cluster's ASK.
    pub async fn send(&self, command: &Cmd, asking: bool) -> Result<Value, Error> {
        let (mut connection, broken) = self.connection().await.ok_or(Error::Unreachable)?;
        let sent = Moment::now();
        let exchange = async {
            if !asking {
                return connection.send_packed_command(command).await?.extract_error();
            }
            let mut pipeline = redis::pipe();
            pipeline.cmd("ASKING").add_command(command.clone());
            connection.send_packed_commands(&pipeline, 1, 1).await?.pop().unwrap_or(Value::Nil).extract_error()
        };
        let Some(result) = patiently(self.timeout, exchange).await else {
            // A connection that answers others is busy, not dead.
            if self.answered.load(Ordering::Relaxed) < sent.0 {
                self.warn(&format!("it did not answer within {:?}", self.timeout));
                self.hang_up(&broken, State::Down);
            }
            return Err(Error::Unanswered);
        };
        self.answered.store(Moment::now().0, Ordering::Relaxed);
        result.map_err(|error| self.classify(error, &broken))
    }

    fn classify(&self, error: RedisError, broken: &Arc<Notify>) -> Error {
        match error.code() {
            None => {
                self.hang_up(broken, State::Connecting);
                return Error::Unanswered;
            }
            Some("NOSCRIPT" | "MOVED" | "ASK") => {}
            // Its name may lead to the new primary by now.
            Some("READONLY") => {
                self.warn("it is a replica, and seawall needs the primary");
                self.hang_up(broken, State::Down);
                return Error::Unreachable;
            }
            Some(_) => self.warn(&describe(&error)),
        }
        Error::Refused(error)
    }

    async fn connection(&self) -> Option<(MultiplexedConnection, Arc<Notify>)> {
        let mut state = self.state.borrow().clone();
        if matches!(state, State::Connecting) {
            let mut changes = self.state.subscribe();
            let settled =
                async { Some(changes.wait_for(|state| !matches!(state, State::Connecting)).await.ok()?.clone()) };
            state = patiently(self.timeout, settled).await??;
        }
        let State::Up(connection, broken) = state else { return None };
        Some((connection, broken))
    }

    /// Ends a connection, unless another has replaced it already.
    fn hang_up(&self, broken: &Arc<Notify>, next: State) {
        self.state.send_if_modified(|state| {
            let current = matches!(state, State::Up(_, held) if Arc::ptr_eq(held, broken));
            if current {
                *state = next;
            }
            current
        });
        broken.notify_one();
    }

    async fn keep_connected(self: Arc<Self>) {
        loop {
            let (began, broken) = (Moment::now(), Arc::new(Notify::new()));
            match connect(&self.client, self.timeout, broken.clone()).await {
                Ok(connection) => {
                    self.state.send_replace(State::Up(connection, broken.clone()));
                    broken.notified().await;
                    self.hang_up(&broken, State::Connecting);
                }
                Err(cause) => {
                    self.warn(&cause);
                    self.state.send_replace(State::Down);
                }
            }
            let rest = (began + RETRY.mul_f64(0.5 + fastrand::f64())).since(Moment::now());
            if !rest.is_zero() {
                self.state.send_replace(State::Down);
                tokio::time::sleep(rest).await;
            }
        }
    }

    fn warn(&self, cause: &str) {
        let now = Moment::now();
        let is_due = |last| (Moment(last) + BETWEEN_WARNINGS <= now).then_some(now.0);
        if self.warned.try_update(Ordering::Relaxed, Ordering::Relaxed, is_due).is_ok() {
            tracing::warn!(server = %self.client.get_connection_info().addr(), "a call to Redis failed: {cause}");
        }
    }
}

/// A connection that has just answered in time. `wake` hears of its end, and of any message that it subscribes to.
pub async fn connect(client: &Client, timeout: Duration, wake: Arc<Notify>) -> Result<MultiplexedConnection, String> {
    let on_push = move |push: PushInfo| {
        if matches!(push.kind, PushKind::Disconnection | PushKind::Message) {
            wake.notify_one();
        }
        Ok::<(), ()>(())
    };
    let settings =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None).set_push_sender(on_push);
    let opening = client.get_multiplexed_async_connection_with_config(&settings);
    let mut connection = answer(CONNECT_TIMEOUT.max(timeout), opening).await?;
    answer(timeout, redis::cmd("PING").exec_async(&mut connection)).await?;
    Ok(connection)
}

pub async fn answer<T>(limit: Duration, call: impl Future<Output = RedisResult<T>>) -> Result<T, String> {
    let result = patiently(limit, call).await.ok_or_else(|| format!("it did not answer within {limit:?}"))?;
    result.map_err(|error| describe(&error))
}

/// A time limit in two halves. A process that was paused wakes to a timer that has run out, and the second half
/// lets it read the answer that came meanwhile.
pub async fn patiently<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let mut work = std::pin::pin!(work);
    match tokio::time::timeout(limit / 2, &mut work).await {
        Ok(done) => Some(done),
        Err(_) => tokio::time::timeout(limit / 2, work).await.ok(),
    }
}

fn describe(error: &RedisError) -> String {
    let text = error.to_string();
    match () {
        _ if text.contains("NOAUTH") => "it wants a password; put one in the URL, or in redis.password".to_owned(),
        _ if text.contains("WRONGPASS") || error.kind() == ErrorKind::AuthenticationFailed => {
            "authentication failed: the password or the user name is wrong".to_owned()
        }
        _ if error.code() == Some("OOM") => "its memory is full; set maxmemory-policy to volatile-lru".to_owned(),
        _ if text.contains("can't run this command") => {
            "its user lacks a command that seawall needs, such as INFO; docs/fleet.md has the ACL".to_owned()
        }
        // Redis repeats the arguments of a command that it does not know, and those of a login hold the password.
        _ => text.split(", with args").next().unwrap_or_default().to_owned(),
    }
}
