//! Follows the configuration file, and applies it on SIGHUP or when it has changed.
//!
//! The content is polled, so it does not matter how it got there: in place, by a rename or by a swapped symlink.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::time::{Instant, timeout};

use crate::app::App;
use crate::config::{self, Config, Overrides};
use crate::observe::metrics::HAS_RELOAD_FAILED;

const POLL: Duration = Duration::from_millis(250);
/// A file must stay the same for this long, since its writer may be halfway.
const STILL: Duration = Duration::from_millis(750);
/// The wait for a file that is a prefix of the running one, and so may be truncated.
const STILL_IF_SHORTER: Duration = Duration::from_secs(3);

type FileText = Result<String, config::Error>;

pub struct ConfigWatcher {
    file: Option<PathBuf>,
    overrides: Overrides,
    /// The text of the settings in force.
    running: String,
}

impl ConfigWatcher {
    pub fn load(file: Option<PathBuf>, overrides: Overrides) -> Result<(ConfigWatcher, Config), config::Error> {
        let running = config::read(file.as_deref())?;
        let config = config::load_text(file.as_deref(), &running, &overrides)?;
        // A pipe can be read only once.
        Ok((ConfigWatcher { file: file.filter(|file| file.is_file()), overrides, running }, config))
    }

    /// Runs for as long as the process does.
    pub async fn follow(mut self, app: &App, mut hangup: Signal) {
        let Some(file) = self.file.clone() else {
            while hangup.recv().await.is_some() {
                tracing::warn!("there is no file to reload; start seawall with --config FILE");
            }
            return;
        };
        let (mut seen, mut due) = (Ok(self.running.clone()), None);
        loop {
            let asked = timeout(POLL, hangup.recv()).await.is_ok();
            let path = file.clone();
            let Ok(content) = tokio::task::spawn_blocking(move || config::read(Some(&path))).await else { continue };
            if content != seen {
                due = Some(Instant::now() + self.stillness(&content));
                seen = content;
            }
            if asked || due.is_some_and(|due| due <= Instant::now()) {
                due = None;
                let result = self.apply(app, &file, &seen);
                HAS_RELOAD_FAILED.store(result.is_err(), Ordering::Relaxed);
                if let Err(cause) = result {
                    tracing::error!("not reloaded, and the old settings stay: {cause}");
                }
            }
        }
    }

    fn stillness(&self, content: &FileText) -> Duration {
        let is_shorter = |text: &String| text.len() < self.running.len() && self.running.starts_with(text);
        if content.as_ref().is_ok_and(is_shorter) { STILL_IF_SHORTER } else { STILL }
    }

    fn apply(&mut self, app: &App, file: &Path, content: &FileText) -> Result<(), String> {
        let text = content.as_ref().map_err(config::Error::for_log)?;
        // With --upstream, an empty file would be valid and would remove every route.
        if text.trim_start_matches('\u{feff}').trim().is_empty() {
            return Err(format!("{}: the file is empty", file.display()));
        }
        app.reload(&config::load_text(Some(file), text, &self.overrides).map_err(|error| error.for_log())?)?;
        self.running.clone_from(text);
        Ok(())
    }
}
