//! Builds a gate from a configuration, a clock and hooks.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::handle::Gate;
use super::reload::Rulebook;
use crate::algorithms::breaker::Outcome;
use crate::algorithms::slots::Priority;
use crate::backend::BackendConfig;
use crate::config::{ClientConfig, Config, Limit, QuotaHeaders, Route, Settings};
use crate::gate::identity::{RequestHead, RequestView};
use crate::gate::rules::{Answer, Context, FallbackFn, Hooks, Registry};
use crate::metrics::Labels;
use crate::values::error::{ConfigError, require_name};
use crate::values::refusal::Refusal;
use crate::values::reply::Reply;
use crate::values::time::Clock;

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
    config: Option<Config>,
    /// What the methods of the builder have set.
    own: Config,
    name: Option<String>,
    hooks: Hooks,
    clock: Option<Clock>,
}

impl GateBuilder {
    /// Starts from `config`, such as one from [`Config::from_file`]. What the other methods set, before
    /// or after this, takes precedence and outlasts every reload.
    pub fn config(self, config: Config) -> Self {
        Self { config: Some(config), ..self }
    }

    /// Tells this gate from others in one process: its metrics get the label `gate`. Default none.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// See [`Config::store`].
    #[cfg(feature = "redis")]
    pub fn store(self, store: crate::store::redis::StoreConfig) -> Self {
        Self { own: self.own.store(store), ..self }
    }

    /// See [`Config::client`].
    pub fn client(self, client: ClientConfig) -> Self {
        Self { own: self.own.client(client), ..self }
    }

    /// See [`Config::headers`].
    pub fn headers(self, headers: impl IntoIterator<Item = QuotaHeaders>) -> Self {
        Self { own: self.own.headers(headers), ..self }
    }

    /// See [`Config::shed`].
    pub fn shed(self, shed: bool) -> Self {
        Self { own: self.own.shed(shed), ..self }
    }

    /// See [`Config::limit`].
    pub fn limit(self, name: impl Into<String>, limit: Limit) -> Self {
        Self { own: self.own.limit(name, limit), ..self }
    }

    /// See [`Config::backend`].
    pub fn backend(self, name: impl Into<String>, backend: BackendConfig) -> Self {
        Self { own: self.own.backend(name, backend), ..self }
    }

    /// See [`Config::route`].
    pub fn route(self, pattern: impl Into<String>, route: Route) -> Self {
        Self { own: self.own.route(pattern, route), ..self }
    }

    /// Sets the clock. Default [`Clock::system`].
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
        self.hooks.costs.insert(name.trim().to_ascii_lowercase(), Arc::new(cost));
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
        self.finish(|_| Ok(Registry::default())).map(|rulebook| Gate(Arc::new(rulebook)))
    }

    /// Checks the configuration as [`build`](Self::build) does, but never connects to Redis. Returns
    /// what would apply to each route.
    ///
    /// # Errors
    ///
    /// For the first mistake found, with its place and its fix.
    pub fn check(self) -> Result<String, ConfigError> {
        let rulebook = self.finish(|settings| Registry::offline(settings.store.clone()))?;
        Ok(rulebook.rules.load().to_string())
    }

    fn finish(
        self,
        registry: fn(&Settings) -> Result<Registry, ConfigError>,
    ) -> Result<Rulebook, ConfigError> {
        let labels = match self.name {
            Some(name) => require_name(&name)
                .map_err(|error| error.within("name"))
                .map(|()| Labels::NONE.and("gate", name))?,
            None => Labels::default(),
        };
        let context = Context::new(self.clock.unwrap_or_default(), self.hooks, labels);
        match self.config {
            Some(config) => Rulebook::new(&config, self.own.code, context, registry),
            None => Rulebook::new(&self.own, Settings::default(), context, registry),
        }
    }
}

impl fmt::Debug for GateBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GateBuilder")
            .field("config", &self.config)
            .field("own", &self.own)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cost_fn_reaches_its_limit_however_the_name_is_typed() {
        let gate = Gate::builder()
            .limit("api", Limit::token_bucket("10/s"))
            .route("*", Route::new().limit("api"))
            .cost_fn(" API ", |_| Some(2))
            .build()
            .unwrap();
        assert!(gate.0.rules.load().limit_named("api").unwrap().cost_fn.is_some());
    }
}
