//! The whole configuration, and how what a file says combines with what code says.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::client::{ClientConfig, QuotaHeaders};
use super::limit::Limit;
use super::route::Route;
use crate::backend::BackendConfig;
use crate::store::redis::StoreConfig;
use crate::values::error::ConfigError;

/// Everything that the configuration file can say.
///
/// What its methods set lies over what it read from a file, and stays when [`Gate::watch`](crate::Gate::watch)
/// reads that file again. With serde it can be part of an app's own settings, in the file's form.
#[derive(Default, Clone)]
#[must_use]
pub struct Config {
    pub(crate) file: Settings,
    pub(crate) code: Settings,
    pub(super) origin: Origin,
}

/// What one source has said. `None` is a setting that it has not mentioned.
#[derive(Default, Clone)]
pub(crate) struct Settings {
    pub(crate) store: Option<StoreConfig>,
    pub(crate) client: Option<ClientConfig>,
    pub(crate) headers: Option<Vec<QuotaHeaders>>,
    pub(crate) stale_max_bytes: Option<u64>,
    pub(crate) shed: Option<bool>,
    pub(crate) limits: Vec<(String, Limit)>,
    pub(crate) backends: Vec<(String, BackendConfig)>,
    pub(crate) routes: Vec<(String, Route)>,
}

impl Settings {
    pub(crate) fn client(&self) -> ClientConfig {
        self.client.clone().unwrap_or_default()
    }

    pub(crate) fn headers(&self) -> &[QuotaHeaders] {
        self.headers.as_deref().unwrap_or(&[QuotaHeaders::XRateLimit])
    }

    pub(crate) fn stale_max_bytes(&self) -> u64 {
        self.stale_max_bytes.unwrap_or(64 << 20)
    }

    /// These settings where they say something, and otherwise those of `base`. The limits, backends
    /// and routes of both add up.
    pub(crate) fn over(self, base: Self) -> Self {
        Self {
            store: self.store.or(base.store),
            client: self.client.or(base.client),
            headers: self.headers.or(base.headers),
            stale_max_bytes: self.stale_max_bytes.or(base.stale_max_bytes),
            shed: self.shed.or(base.shed),
            limits: base.limits.into_iter().chain(self.limits).collect(),
            backends: base.backends.into_iter().chain(self.backends).collect(),
            routes: base.routes.into_iter().chain(self.routes).collect(),
        }
    }

    /// Moves the limits, backends and routes out.
    pub(crate) fn take_entries(&mut self) -> Self {
        use std::mem::take;
        let (limits, backends) = (take(&mut self.limits), take(&mut self.backends));
        Self { limits, backends, routes: take(&mut self.routes), ..Self::default() }
    }

    /// Drops the limits, backends and routes that `other` defines too. `route_identity` gives the same
    /// text for two patterns that match the same requests.
    pub(crate) fn yielding_to(mut self, other: &Self, route_identity: fn(&str) -> String) -> Self {
        fn drop_twins<T>(
            own: &mut Vec<(String, T)>,
            other: &[(String, T)],
            tidy: fn(&str) -> String,
        ) {
            if !own.is_empty() {
                let taken: HashSet<_> = other.iter().map(|(name, _)| tidy(name.trim())).collect();
                own.retain(|(name, _)| !taken.contains(&tidy(name.trim())));
            }
        }
        drop_twins(&mut self.limits, &other.limits, str::to_ascii_lowercase);
        drop_twins(&mut self.backends, &other.backends, str::to_ascii_lowercase);
        drop_twins(&mut self.routes, &other.routes, route_identity);
        self
    }
}

/// Where the file's settings were read from.
#[derive(Default, Clone)]
pub(super) struct Origin {
    pub(super) file: Option<PathBuf>,
    pub(super) text: Option<Arc<str>>,
    /// By field.
    pub(super) lines: HashMap<String, usize>,
}

/// Shows the settings as they add up, and leaves out the file's text, which may hold a password.
impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let all = self.settings();
        f.debug_struct("Config")
            .field("store", &all.store)
            .field("client", &all.client())
            .field("headers", &all.headers())
            .field("stale_max_bytes", &all.stale_max_bytes())
            .field("shed", &all.shed)
            .field("limits", &all.limits)
            .field("backends", &all.backends)
            .field("routes", &all.routes)
            .field("origin", &self.origin.file)
            .finish()
    }
}

impl Config {
    /// No limits and no routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Counts in Redis instead of in memory.
    #[cfg(feature = "redis")]
    pub fn store(mut self, store: StoreConfig) -> Self {
        self.code.store = Some(store);
        self
    }

    /// Sets how the client is identified.
    pub fn client(mut self, client: ClientConfig) -> Self {
        self.code.client = Some(client);
        self
    }

    /// Sets the quota headers to send; `[]` for none. Default [`QuotaHeaders::XRateLimit`].
    pub fn headers(mut self, headers: impl IntoIterator<Item = QuotaHeaders>) -> Self {
        self.code.headers = Some(headers.into_iter().collect());
        self
    }

    /// Caps the memory of all stale copies. Default 64 MiB.
    pub fn stale_max_bytes(mut self, stale_max_bytes: u64) -> Self {
        self.code.stale_max_bytes = Some(stale_max_bytes);
        self
    }

    /// Whether to shed requests on every route when the process falls behind with its work. By default
    /// only the routes of a backend with [`Concurrency::Auto`](crate::Concurrency::Auto) do.
    pub fn shed(mut self, shed: bool) -> Self {
        self.code.shed = Some(shed);
        self
    }

    /// Defines a limit for routes to name.
    pub fn limit(mut self, name: impl Into<String>, limit: Limit) -> Self {
        self.code.limits.push((name.into(), limit));
        self
    }

    /// Defines a backend for routes to name.
    pub fn backend(mut self, name: impl Into<String>, backend: BackendConfig) -> Self {
        self.code.backends.push((name.into(), backend));
        self
    }

    /// Adds a rule for a pattern such as `"*"`, `"POST /login"` or `"/files/{*rest}"`.
    pub fn route(mut self, pattern: impl Into<String>, route: Route) -> Self {
        self.code.routes.push((pattern.into(), route));
        self
    }

    /// What code has set, laid over what was read.
    pub(crate) fn settings(&self) -> Settings {
        self.code.clone().over(self.file.clone())
    }

    /// The TOML that it was read from.
    pub(crate) fn source(&self) -> Option<Arc<str>> {
        self.origin.text.clone()
    }

    /// Adds the file, and the line of the field or else of the nearest table around it.
    pub(crate) fn locate(&self, error: ConfigError) -> ConfigError {
        let field = error.field();
        let mut tables = field.rmatch_indices('.').map(|(dot, _)| &field[..dot]);
        let line = |field: &str| self.origin.lines.get(field).copied();
        let line = line(field).or_else(|| tables.find_map(line));
        error.on_line(line).in_file(self.origin.file.as_deref())
    }
}
