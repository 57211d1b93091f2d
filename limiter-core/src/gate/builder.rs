//! Builds a gate from a configuration, a clock and hooks.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::Gate;
use super::config::{ClientConfig, Config, Limit, QuotaHeaders, Route};
use super::degrade::FallbackFn;
use super::head::RequestHead;
use super::identity::KeyFn;
use super::limit::CostFn;
use super::reply::Reply;
use super::request::RequestView;
use super::rules::{Context, Rules};
use super::ticket::Answer;
use crate::algorithms::breaker::Outcome;
use crate::algorithms::slots::Priority;
use crate::backend::BackendConfig;
#[cfg(feature = "redis")]
use crate::store::redis::{Redis, StoreConfig};
use crate::values::error::ConfigError;
use crate::values::refusal::Refusal;
use crate::values::time::Clock;

type ReplyFn = Box<dyn Fn(&Refusal, Reply) -> Reply + Send + Sync>;
type PriorityFn = Box<dyn Fn(&dyn RequestView) -> Option<Priority> + Send + Sync>;
pub(super) type FailureFn = Box<dyn Fn(&Answer<'_>) -> Option<Outcome> + Send + Sync>;

/// The user's closures.
#[derive(Default)]
pub(super) struct Hooks {
    /// By name, in lower case.
    pub(super) keys: BTreeMap<String, KeyFn>,
    /// By the name of the limit, in lower case.
    pub(super) costs: BTreeMap<String, CostFn>,
    pub(super) reply: Option<ReplyFn>,
    pub(super) priority: Option<PriorityFn>,
    pub(super) failure: Option<FailureFn>,
    /// With the patterns of their routes, as typed.
    pub(super) fallbacks: Vec<(String, FallbackFn)>,
}

/// Builds a [`Gate`]: from settings in code, or from a file's [`Config`] with hooks added.
///
/// ```
/// use limiter_core::{Gate, KeyPart, Limit, Route};
///
/// let gate = Gate::builder()
///     .limit("per_ip", Limit::token_bucket("100/s").burst(200))
///     .limit("tenant", Limit::token_bucket("1000/min").key([KeyPart::Custom("tenant".into())]))
///     .key_fn("tenant", |request| Some(request.header("host")?.split('.').next()?.to_lowercase()))
///     .route("*", Route::new().limit("per_ip").limit("tenant"))
///     .route("/healthz", Route::new().exempt())
///     .build()?;
/// # Ok::<(), limiter_core::ConfigError>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct GateBuilder {
    config: Config,
    hooks: Hooks,
    clock: Option<Clock>,
}

impl GateBuilder {
    /// Replaces all settings so far, such as with [`Config::from_file`].
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// See [`Config::store`].
    #[cfg(feature = "redis")]
    pub fn store(self, store: StoreConfig) -> Self {
        Self { config: self.config.store(store), ..self }
    }

    /// See [`Config::client`].
    pub fn client(self, client: ClientConfig) -> Self {
        Self { config: self.config.client(client), ..self }
    }

    /// See [`Config::headers`].
    pub fn headers(self, headers: impl IntoIterator<Item = QuotaHeaders>) -> Self {
        Self { config: self.config.headers(headers), ..self }
    }

    /// See [`Config::limit`].
    pub fn limit(self, name: impl Into<String>, limit: Limit) -> Self {
        Self { config: self.config.limit(name, limit), ..self }
    }

    /// See [`Config::backend`].
    pub fn backend(self, name: impl Into<String>, backend: BackendConfig) -> Self {
        Self { config: self.config.backend(name, backend), ..self }
    }

    /// See [`Config::route`].
    pub fn route(self, pattern: impl Into<String>, route: Route) -> Self {
        Self { config: self.config.route(pattern, route), ..self }
    }

    /// Default [`Clock::system`].
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Supplies the key part `custom:NAME`. For `None`, the client's address is used.
    pub fn key_fn(
        mut self,
        name: &str,
        key: impl Fn(&dyn RequestView) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.keys.insert(name.to_lowercase(), Arc::new(key));
        self
    }

    /// Works out what a request costs the limit `name`; `None` leaves the route's cost.
    pub fn cost_fn(
        mut self,
        name: &str,
        cost: impl Fn(&dyn RequestView) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.costs.insert(name.to_ascii_lowercase(), Arc::new(cost));
        self
    }

    /// Replaces the reply to a refusal. The hook gets the usual one, to change or discard.
    /// `Retry-After` and the quota headers are still added.
    pub fn reply_fn(
        mut self,
        reply: impl Fn(&Refusal, Reply) -> Reply + Send + Sync + 'static,
    ) -> Self {
        self.hooks.reply = Some(Box::new(reply));
        self
    }

    /// Sets a request's priority, such as from its user; `None` leaves the route's.
    pub fn priority_fn(
        mut self,
        priority: impl Fn(&dyn RequestView) -> Option<Priority> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.priority = Some(Box::new(priority));
        self
    }

    /// Decides what a handler's answer tells the breaker; `None` leaves it to the usual rule, by
    /// which a 5xx or an error is a failure.
    pub fn failure_fn(
        mut self,
        failure: impl Fn(&Answer<'_>) -> Option<Outcome> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.failure = Some(Box::new(failure));
        self
    }

    /// Gives the route with this `pattern` a fallback in code. It runs if there is no stale copy.
    /// If it gives `None`, or nothing within 5 s, the route's fixed fallback or the refusal is sent.
    pub fn fallback_fn<F>(
        mut self,
        pattern: impl Into<String>,
        fallback: impl Fn(RequestHead, Refusal) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Option<Reply>> + Send + 'static,
    {
        let fallback: FallbackFn =
            Arc::new(move |request, refusal| Box::pin(fallback(request, refusal)));
        self.hooks.fallbacks.push((pattern.into(), fallback));
        self
    }

    /// Checks the configuration and builds the gate. It does not wait for Redis.
    ///
    /// # Errors
    ///
    /// For the first mistake found, with its place and its fix.
    pub fn build(self) -> Result<Gate, ConfigError> {
        let (config, context) = self.into_parts();
        Rules::new(&config, context, None).map(Gate::new)
    }

    /// Checks the configuration as [`build`](Self::build) does, but never connects to Redis. Returns
    /// what would apply to each route.
    ///
    /// # Errors
    ///
    /// For the first mistake found, with its place and its fix.
    pub fn check(self) -> Result<String, ConfigError> {
        let (config, context) = self.into_parts();
        #[cfg(feature = "redis")]
        let context = {
            let redis = config.store.clone().map(Redis::dormant).transpose();
            Context {
                redis: redis.map_err(|error| config.locate(error.within("store")))?,
                ..context
            }
        };
        Rules::new(&config, context, None).map(|rules| rules.to_string())
    }

    fn into_parts(self) -> (Config, Context) {
        let context = Context {
            #[cfg(feature = "redis")]
            redis: None,
            clock: self.clock.unwrap_or_default(),
            hooks: Arc::new(self.hooks),
        };
        (self.config, context)
    }
}

impl fmt::Debug for GateBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GateBuilder").field("config", &self.config).finish_non_exhaustive()
    }
}
