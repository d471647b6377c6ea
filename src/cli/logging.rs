//! Logs go to standard error: readable on a terminal, one JSON object a line otherwise. One thread writes them, so
//! that a reader who stalls costs lines and never a request's time.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io::{self, IsTerminal as _, Write, stderr};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::{Context, SubscriberExt as _};
use tracing_subscriber::util::SubscriberInitExt as _;
use tracing_subscriber::{EnvFilter, Layer};

use crate::observe::metrics::LOG_LINES_LOST;

/// The most bytes that may be queued. Warnings may use twice as much, so that an access log cannot crowd them out.
const MAX_WAITING: usize = 1 << 20;
/// The writer rests this long between writes, so that a busy access log costs few system calls.
const BATCH_PAUSE: Duration = Duration::from_millis(2);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// The same warning is logged this often in each `REPEAT_WINDOW`, and then counted.
const MAX_REPEATS: u64 = 3;
const REPEAT_WINDOW: Duration = Duration::from_secs(5);
const MAX_DISTINCT: usize = 1024;
const SUMMARY: &str = "seawall::summary";

static QUEUE: Mutex<LogQueue> = Mutex::new(LogQueue { waiting: Vec::new(), is_writing: false, lost: 0 });
static QUEUED: Condvar = Condvar::new();
static WRITTEN: Condvar = Condvar::new();
/// How often each warning has come in this window.
static WARNINGS: Mutex<BTreeMap<Warning, u64>> = Mutex::new(BTreeMap::new());

struct LogQueue {
    waiting: Vec<u8>,
    is_writing: bool,
    lost: u64,
}

/// Flushes the queued lines when it is dropped.
pub struct Logs;

pub fn start() -> io::Result<Logs> {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).with_env_var("SEAWALL_LOG");
    let lines = tracing_subscriber::fmt::layer().with_writer(QueueWriter { room: MAX_WAITING }).with_target(false);
    let lines = if stderr().is_terminal() { lines.boxed() } else { lines.json().flatten_event(true).boxed() };
    tracing_subscriber::registry().with(lines).with(Repeats).with(filter.from_env_lossy()).init();
    std::thread::Builder::new().name("log".to_owned()).spawn(write_forever)?;
    Ok(Logs)
}

impl Drop for Logs {
    fn drop(&mut self) {
        summarise();
        let is_busy = |queue: &mut LogQueue| queue.is_writing || !queue.waiting.is_empty();
        WRITTEN.wait_while_for(&mut QUEUE.lock(), is_busy, FLUSH_TIMEOUT);
    }
}

fn write_forever() {
    let mut window_ends = Instant::now() + REPEAT_WINDOW;
    loop {
        let mut queue = QUEUE.lock();
        queue.is_writing = false;
        WRITTEN.notify_all();
        QUEUED.wait_while_until(&mut queue, |queue| queue.waiting.is_empty(), window_ends);
        let batch = std::mem::take(&mut queue.waiting);
        queue.is_writing = true;
        drop(queue);
        if stderr().write_all(&batch).is_err() {
            LOG_LINES_LOST.fetch_add(memchr::memchr_iter(b'\n', &batch).count() as u64, Relaxed);
        }
        if Instant::now() >= window_ends {
            summarise();
            window_ends = Instant::now() + REPEAT_WINDOW;
        }
        std::thread::sleep(BATCH_PAUSE);
    }
}

fn summarise() {
    let warnings = std::mem::take(&mut *WARNINGS.lock());
    for (Warning { message, fields }, count) in warnings.into_iter().filter(|(_, count)| *count > MAX_REPEATS) {
        let about = (!fields.is_empty()).then(|| fields.join(" "));
        tracing::warn!(target: SUMMARY, repeated = count - MAX_REPEATS, about, "{message}");
    }
    let lost = std::mem::take(&mut QUEUE.lock().lost);
    if lost > 0 {
        tracing::warn!(target: SUMMARY, lost, "log lines were dropped, because standard error was not read in time");
    }
}

#[derive(Clone, Copy)]
struct QueueWriter {
    room: usize,
}

impl MakeWriter<'_> for QueueWriter {
    type Writer = QueueWriter;

    fn make_writer(&self) -> QueueWriter {
        *self
    }

    fn make_writer_for(&self, event: &Metadata) -> QueueWriter {
        QueueWriter { room: if *event.level() <= Level::WARN { self.room * 2 } else { self.room } }
    }
}

impl Write for QueueWriter {
    /// The formatter hands over each line whole.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = QUEUE.lock();
        if queue.waiting.len() < self.room {
            queue.waiting.extend_from_slice(line);
            QUEUED.notify_one();
        } else {
            queue.lost += 1;
            LOG_LINES_LOST.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Warning {
    message: String,
    fields: Vec<String>,
}

/// Suppresses a warning that keeps repeating.
struct Repeats;

impl<S: Subscriber> Layer<S> for Repeats {
    fn event_enabled(&self, event: &Event, _: Context<S>) -> bool {
        if *event.metadata().level() > Level::WARN || event.metadata().target() == SUMMARY {
            return true;
        }
        let mut warning = Warning::default();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => warning.message = format!("{value:?}"),
            name => warning.fields.push(format!("{name}={value:?}")),
        });
        let mut warnings = WARNINGS.lock();
        if warnings.len() >= MAX_DISTINCT && !warnings.contains_key(&warning) {
            warning = Warning { message: "other warnings".to_owned(), fields: Vec::new() };
        }
        *warnings.entry(warning).and_modify(|count| *count += 1).or_insert(1) <= MAX_REPEATS
    }
}
