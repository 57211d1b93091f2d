//! The gate in front of a service's handlers.

pub(crate) mod adapter;
mod admission;
pub(crate) mod body;
pub(crate) mod builder;
pub(crate) mod config;
mod counters;
mod degrade;
mod describe;
mod grpc;
pub(crate) mod head;
mod headers;
mod hints;
mod identity;
mod limit;
pub(crate) mod named;
pub(crate) mod passage;
mod reload;
pub(crate) mod reply;
pub(crate) mod request;
mod routes;
mod rules;
pub(crate) mod settlement;
pub(crate) mod snapshot;
pub(crate) mod stale;
mod terms;
pub(crate) mod ticket;

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::thread::{self, ThreadId};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use self::adapter::Adapter;
use self::builder::GateBuilder;
use self::config::{Config, Limit, Route};
use self::hints::Hints;
use self::named::NamedLimit;
use self::passage::Passage;
use self::reload::Reloads;
use self::reply::Reply;
use self::rules::Rules;
use crate::backend::Backend;
use crate::values::error::ConfigError;
use crate::values::refusal::Refusal;
use crate::values::store_error::StoreError;

/// Throttles, breaks the circuit and degrades, per route.
///
/// Build one for the whole service, and hand it to `GateLayer` or `GateMiddleware`. Clones are cheap
/// and share all state. Its `Display` lists what applies to each route.
#[derive(Clone)]
pub struct Gate(Arc<Inner>);

struct Inner {
    rules: ArcSwap<Rules>,
    /// The same, until `reloaded`. Reading these takes no atomic write, which is a fifth of the time
    /// that a request spends in memory. Rules with a store are not kept: they would stay connected.
    first: Option<Arc<Rules>>,
    reloaded: AtomicBool,
    reloads: Mutex<Reloads>,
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
        Self(Arc::new(Inner {
            first: (!rules.has_store()).then(|| rules.clone()),
            rules: ArcSwap::new(rules),
            reloaded: false.into(),
            reloads: Mutex::default(),
            hints: Hints::default(),
            built_on: thread::current().id(),
        }))
    }

    /// Tries the store now. A gate that counts in memory is always ready.
    ///
    /// # Errors
    ///
    /// Why Redis cannot be used.
    pub async fn ready(&self) -> Result<(), StoreError> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.0.rules.load_full().context.redis {
            redis.ready().await?;
        }
        Ok(())
    }

    /// The backend `name`, to guard other calls with the breaker and the slots that its routes use.
    /// It keeps the `timeout` that was in force then.
    pub fn backend(&self, name: &str) -> Option<Backend> {
        self.0.rules.load().backend_named(name).cloned()
    }

    /// The limit `name`, to check, peek or reset from a handler.
    pub fn limit(&self, name: &str) -> Option<NamedLimit> {
        NamedLimit::new(self.0.rules.load_full(), name)
    }

    /// The gate's usual reply to `refusal`, for the adapter's `respond`.
    pub fn reply(&self, refusal: &Refusal) -> Reply {
        self.0.rules.load().reply(refusal)
    }
}

/// Runs `request` through `gate` to `service`, which must be ready.
#[inline(always)]
pub fn serve<A: Adapter>(gate: &Gate, service: &mut A::Service, request: A::Request) -> Passage<A> {
    let Inner { rules: latest, first, reloaded, hints, .. } = &*gate.0;
    let loaded;
    let rules = match first {
        Some(rules) if !reloaded.load(Acquire) => rules,
        _ => {
            loaded = latest.load();
            &*loaded
        }
    };
    let admission = rules.admit(&A::view(&request), hints);
    let refused = admission.is_refusal();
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
        self.0.rules.load().fmt(f)
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").finish_non_exhaustive()
    }
}
