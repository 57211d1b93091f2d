//! Changes a running gate's rules.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::config::Config;
use super::rules::Rules;
use super::{Gate, Inner};
use crate::metrics::{self, Labels};
use crate::values::error::ConfigError;

/// Reading the file by its path sees renames, symlink swaps and network file systems alike, where
/// change notifications miss some of each.
const READ_EVERY: Duration = Duration::from_millis(200);
/// A file that is only the start of the one in force may be in the middle of being rewritten.
const WAIT_FOR_THE_REST: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct Reloads {
    pub(super) count: u64,
    pub(super) error: Option<ConfigError>,
}

impl Gate {
    /// Replaces all rules at once. Requests in progress finish under the old ones.
    ///
    /// Limits and backends that keep their names keep their buckets, breakers and slots, and the
    /// hooks stay. A limit whose quota changes is walked through once, which takes some tens of
    /// milliseconds for a million keys.
    ///
    /// # Errors
    ///
    /// For the first mistake found. The old rules then stay in force.
    pub fn reload(&self, config: Config) -> Result<(), ConfigError> {
        self.apply(Ok(config))
    }

    /// Reloads from `path` whenever it changes, on a thread that ends with the gate.
    ///
    /// A file that is broken, empty or still changing leaves the old rules in force. The mistake is
    /// logged, counted and shown in the [snapshot](Self::snapshot).
    ///
    /// # Errors
    ///
    /// If the thread cannot be started.
    pub fn watch(&self, path: impl Into<PathBuf>) -> io::Result<()> {
        let (gate, path) = (Arc::downgrade(&self.0), std::path::absolute(path.into())?);
        let reloads = self.0.reloads.lock().count;
        thread::Builder::new()
            .name("limiter-watch".into())
            .spawn(move || watch(&gate, &path, reloads))
            .map(drop)
    }

    fn apply(&self, config: Result<Config, ConfigError>) -> Result<(), ConfigError> {
        // Only reloads take this lock; requests never do.
        let mut reloads = self.0.reloads.lock();
        let old = self.0.rules.load_full();
        let result = config
            .and_then(|config| Rules::new(&config, old.context.clone(), Some(&old)))
            .map(|new| {
                let new = Arc::new(new);
                self.0.rules.store(new.clone());
                self.0.reloaded.store(true, Release);
                new.take_over_from(&old);
            });
        reloads.count += u64::from(result.is_ok());
        reloads.error = result.clone().err();
        drop(reloads);
        match &result {
            Ok(()) => tracing::info!("reloaded the limits"),
            Err(error) => {
                tracing::error!(%error, "cannot reload the limits; the old ones stay in force")
            }
        }
        let outcome = if result.is_ok() { "applied" } else { "rejected" };
        metrics::RELOADS.with(&Labels::NONE.and("outcome", outcome)).increment(1);
        result
    }
}

/// `reloads` is their count when watching began: a file that has not changed since must not undo a
/// later one.
fn watch(gate: &Weak<Inner>, path: &Path, reloads: u64) {
    let mut latest = Config::read(path);
    let (mut since, mut handled, mut changed) = (Instant::now(), false, false);
    loop {
        thread::sleep(READ_EVERY);
        let Some(gate) = gate.upgrade().map(Gate) else { return };
        let text = Config::read(path);
        if text != latest {
            (latest, since, handled, changed) = (text, Instant::now(), false, true);
        } else if !handled && (changed || gate.0.reloads.lock().count == reloads) {
            let in_force = gate.0.rules.load().source.clone().unwrap_or_default();
            if text.as_deref() == Ok(&in_force) {
                (gate.0.reloads.lock().error, handled) = (None, true);
                continue;
            }
            let is_cut = |text: &str| {
                in_force.strip_prefix(text).is_some_and(|rest| !rest.trim().is_empty())
            };
            let cut_short =
                text.as_deref().is_ok_and(is_cut) && since.elapsed() < WAIT_FOR_THE_REST;
            let config = text.and_then(|text| Config::from_text_of(path, &text));
            let is_valid = |config: &Config| !config.routes.is_empty();
            if !(cut_short && config.as_ref().is_ok_and(is_valid)) {
                handled = true;
                // It has been reported.
                drop(gate.apply(config));
            }
        }
    }
}

impl Rules {
    /// Changes the state that is shared with `old`, now that these rules are known to be good.
    fn take_over_from(&self, old: &Self) {
        self.backends.iter().for_each(|backend| backend.take_over());
        for limit in &self.limits {
            if let Some(old) = old.limit(&limit.meter.name) {
                limit.take_over_from(old);
            }
        }
    }
}
