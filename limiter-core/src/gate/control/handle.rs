//! The gate, as an app holds it.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io, thread};

use super::named::NamedLimit;
use super::reload::{Replaces, Rulebook};
use super::watch::watch;
use crate::backend::Backend;
use crate::config::Config;
use crate::values::error::ConfigError;
use crate::values::refusal::Refusal;
use crate::values::reply::Reply;
use crate::values::store_error::StoreError;

/// Throttles, breaks the circuit and degrades, per route.
///
/// Build one for the whole service, and hand it to `GateLayer` or `GateMiddleware`. Clones are cheap
/// and share all state. Its `Display` lists what applies to each route.
#[derive(Clone)]
pub struct Gate(pub(super) Arc<Rulebook>);

impl Gate {
    /// Replaces the rules at once. Requests in progress finish under the old ones.
    ///
    /// Limits and backends that keep their names keep their buckets, breakers and slots. The hooks
    /// stay, and so does all that the builder set beside a [`Config`]. A store, client or headers set
    /// in code stay until `config` sets others in code. A limit whose quota changes is walked through
    /// once, which takes some tens of milliseconds for a million keys.
    ///
    /// # Errors
    ///
    /// For the first mistake found. The old rules then stay in force.
    pub fn reload(&self, config: Config) -> Result<(), ConfigError> {
        self.0.reload(Ok(config), Replaces::Config)
    }

    /// Reloads from `path` whenever it changes, on a thread that ends with the gate. All that was set
    /// in code stays.
    ///
    /// A file that is broken, empty or still changing leaves the old rules in force. The mistake is
    /// logged, counted and shown in the [snapshot](Self::snapshot).
    ///
    /// # Errors
    ///
    /// If the thread cannot be started.
    pub fn watch(&self, path: impl Into<PathBuf>) -> io::Result<()> {
        let (rulebook, path) = (Arc::downgrade(&self.0), std::path::absolute(path.into())?);
        let version = self.0.rules.load().version;
        let thread = thread::Builder::new().name("limiter-watch".into());
        thread.spawn(move || watch(&rulebook, &path, version)).map(drop)
    }

    /// Tries the store now. A gate that counts in memory is always ready.
    ///
    /// # Errors
    ///
    /// Why Redis cannot be used.
    pub async fn ready(&self) -> Result<(), StoreError> {
        let redis = self.0.rules.load().redis.clone();
        match redis {
            Some(redis) => redis.ready().await,
            None => Ok(()),
        }
    }

    /// The backend `name`, to guard other calls with the breaker, slots and limits that its routes use.
    /// It follows the settings in force, and keeps the last ones while a reload has removed it.
    pub fn backend(&self, name: &str) -> Option<Backend> {
        Some(Backend::of(self.0.rules.load().backend_named(name)?.state.clone()))
    }

    /// The limit `name`, to check, peek or reset from a handler.
    pub fn limit(&self, name: &str) -> Option<NamedLimit> {
        let original = self.0.rules.load().limit_named(name)?.clone();
        Some(NamedLimit { rulebook: self.0.clone(), original, plan: None, quota: None })
    }

    /// The gate's usual reply to `refusal`, for the adapter's `respond`.
    pub fn reply(&self, refusal: &Refusal) -> Reply {
        self.0.rules.load().reply(refusal, None)
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.rules.load().fmt(f)
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").finish_non_exhaustive()
    }
}
