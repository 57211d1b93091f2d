//! The gate in front of a service's handlers.

pub(crate) mod adapter;
mod admission;
pub(crate) mod body;
pub(crate) mod builder;
pub(crate) mod config;
mod degrade;
mod describe;
pub(crate) mod head;
mod headers;
mod hints;
mod identity;
mod limit;
pub(crate) mod passage;
mod plan;
pub(crate) mod reply;
pub(crate) mod request;
mod routes;
mod rules;
pub(crate) mod stale;
pub(crate) mod ticket;

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use self::adapter::Adapter;
use self::admission::{Admission, Verdict};
use self::builder::GateBuilder;
use self::config::{Config, Limit, Route};
use self::hints::Hints;
use self::passage::Passage;
use self::rules::Rules;
use crate::tools::backend::Backend;
use crate::values::error::ConfigError;
use crate::values::store_error::StoreError;

/// Throttles, breaks the circuit and degrades, per route.
///
/// Build one for the whole service, and hand it to `GateLayer` or `GateMiddleware`. Clones are cheap
/// and share all state. Its `Display` lists what applies to each route.
#[derive(Clone)]
pub struct Gate(Arc<Inner>);

struct Inner {
    rules: Arc<Rules>,
    hints: Hints,
    built_on: ThreadId,
}

impl Gate {
    /// One token bucket per client address, on every route, such as `"100/min"`.
    ///
    /// # Errors
    ///
    /// If `rate` is not a count and a period.
    pub fn per_ip(rate: &str) -> Result<Self, ConfigError> {
        let route = Route::new().limit("per_ip");
        Self::builder().limit("per_ip", Limit::token_bucket(rate)).route("*", route).build()
    }

    /// A gate configured by a TOML file.
    ///
    /// # Errors
    ///
    /// For the first mistake found, with its line, its field and its fix.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::builder().config(Config::from_file(path)?).build()
    }

    /// A gate configured by the text of a TOML file.
    ///
    /// # Errors
    ///
    /// For the first mistake found, with its line, its field and its fix.
    pub fn from_toml(text: &str) -> Result<Self, ConfigError> {
        Self::builder().config(Config::from_toml(text)?).build()
    }

    /// Starts a gate configured in code.
    pub fn builder() -> GateBuilder {
        GateBuilder::default()
    }

    fn new(rules: Rules) -> Self {
        let rules = Arc::new(rules);
        Self(Arc::new(Inner { rules, hints: Hints::default(), built_on: thread::current().id() }))
    }

    /// Tries the store now. A gate that counts in memory is always ready.
    ///
    /// # Errors
    ///
    /// Why Redis cannot be used.
    pub async fn ready(&self) -> Result<(), StoreError> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.0.rules.context.redis {
            redis.ready().await?;
        }
        Ok(())
    }

    /// The backend `name`, to guard other calls with the breaker that its routes use.
    pub fn backend(&self, name: &str) -> Option<Backend> {
        let rules = &self.0.rules;
        rules.backends.iter().find(|backend| backend.name().eq_ignore_ascii_case(name)).cloned()
    }
}

/// Runs `request` through `gate` to `service`, which must be ready.
#[inline]
pub fn serve<A: Adapter>(gate: &Gate, service: &mut A::Service, request: A::Request) -> Passage<A> {
    let Inner { rules, hints, .. } = &*gate.0;
    let admission = rules.admit(&A::view(&request), hints);
    let refused = matches!(admission, Admission::Now(Verdict { refusal: Some(_), .. }));
    if hints.should_search_headers(refused) && rules.clients.trusts_nobody() {
        hints.search_headers(&A::view(&request), rules.clients.header(), refused);
    }
    Passage::start(rules, admission, service, request)
}

/// For frameworks that build their app once per worker: called on the worker's thread, it warns if
/// the workers are each building a gate of their own.
pub fn start_worker(gate: &Gate) {
    if gate.0.built_on == thread::current().id() {
        hints::built_in_worker(
            BuildHasherDefault::<DefaultHasher>::new().hash_one(gate.to_string()),
        );
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.rules.fmt(f)
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").finish_non_exhaustive()
    }
}
