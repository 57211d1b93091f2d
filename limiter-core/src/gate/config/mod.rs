//! The configuration, as the file and the builder both fill it. Nothing here is checked: that is
//! done once, when a gate is built.

mod file;
mod limit;
mod reader;
mod route;
#[cfg(feature = "redis")]
mod store;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

pub(super) use self::limit::Size;
pub use self::limit::{KeyPart, Limit, Plan};
pub use self::route::Route;
use crate::backend::BackendConfig;
#[cfg(feature = "redis")]
use crate::store::redis::StoreConfig;
use crate::values::error::ConfigError;

/// Everything that the configuration file can say.
#[derive(Debug, Clone)]
#[must_use]
pub struct Config {
    #[cfg(feature = "redis")]
    pub(super) store: Option<StoreConfig>,
    pub(super) client: ClientConfig,
    pub(super) headers: Vec<QuotaHeaders>,
    pub(super) stale_max_bytes: u64,
    pub(super) limits: Vec<(String, Limit)>,
    pub(super) backends: Vec<(String, BackendConfig)>,
    pub(super) routes: Vec<(String, Route)>,
    origin: Origin,
}

/// Where the settings were read from.
#[derive(Default, Clone)]
struct Origin {
    file: Option<PathBuf>,
    text: Option<Arc<str>>,
    lines: HashMap<String, usize>,
}

/// Leaves out the text, which may hold a password.
impl std::fmt::Debug for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Origin").field("file", &self.file).finish_non_exhaustive()
    }
}

impl Config {
    /// No limits and no routes.
    pub fn new() -> Self {
        Self {
            #[cfg(feature = "redis")]
            store: None,
            client: ClientConfig::new(),
            headers: vec![QuotaHeaders::XRateLimit],
            stale_max_bytes: 64 << 20,
            limits: Vec::new(),
            backends: Vec::new(),
            routes: Vec::new(),
            origin: Origin::default(),
        }
    }

    /// Counts in Redis instead of in memory.
    #[cfg(feature = "redis")]
    pub fn store(self, store: StoreConfig) -> Self {
        Self { store: Some(store), ..self }
    }

    /// Sets how the client is identified.
    pub fn client(self, client: ClientConfig) -> Self {
        Self { client, ..self }
    }

    /// Sets the quota headers to send; `[]` for none. Default [`QuotaHeaders::XRateLimit`].
    pub fn headers(self, headers: impl IntoIterator<Item = QuotaHeaders>) -> Self {
        Self { headers: headers.into_iter().collect(), ..self }
    }

    /// Caps the memory of all stale copies. Default 64 MiB.
    pub fn stale_max_bytes(self, stale_max_bytes: u64) -> Self {
        Self { stale_max_bytes, ..self }
    }

    /// Defines a limit for routes to name.
    pub fn limit(mut self, name: impl Into<String>, limit: Limit) -> Self {
        self.limits.push((name.into(), limit));
        self
    }

    /// Defines a backend for routes to name.
    pub fn backend(mut self, name: impl Into<String>, backend: BackendConfig) -> Self {
        self.backends.push((name.into(), backend));
        self
    }

    /// Adds a rule for a pattern such as `"*"`, `"POST /login"` or `"/files/{*rest}"`.
    pub fn route(mut self, pattern: impl Into<String>, route: Route) -> Self {
        self.routes.push((pattern.into(), route));
        self
    }

    /// The TOML that it was read from.
    pub(super) fn source(&self) -> Option<Arc<str>> {
        self.origin.text.clone()
    }

    /// Adds the file, and the line of the field or else of the nearest table around it.
    pub(super) fn locate(&self, error: ConfigError) -> ConfigError {
        let field = error.field();
        let mut tables = field.rmatch_indices('.').map(|(dot, _)| &field[..dot]);
        let line = |field: &str| self.origin.lines.get(field).copied();
        let line = line(field).or_else(|| tables.find_map(line));
        error.on_line(line).in_file(self.origin.file.as_deref())
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

/// The path of `name` inside `table`, quoted as the file would need it.
pub(super) fn field(table: &str, name: &str) -> String {
    let bare = name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_' || b == b'-');
    let dot = if table.is_empty() { "" } else { "." };
    if bare && !name.is_empty() {
        format!("{table}{dot}{name}")
    } else {
        format!("{table}{dot}{name:?}")
    }
}

/// A family of response headers that tell a client its quota.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuotaHeaders {
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset`.
    XRateLimit,
    /// `RateLimit` and `RateLimit-Policy`, as in draft-ietf-httpapi-ratelimit-headers-12.
    IetfDraft12,
}

/// How the client is identified: the `[client]` table.
#[derive(Debug, Clone)]
#[must_use]
pub struct ClientConfig {
    pub(super) trusted_proxies: Vec<String>,
    pub(super) header: Option<String>,
    pub(super) ipv6_prefix: u64,
    pub(super) credential_headers: Vec<String>,
}

impl ClientConfig {
    /// The client is the socket's peer, and no header is believed.
    pub fn new() -> Self {
        Self {
            trusted_proxies: Vec::new(),
            header: None,
            ipv6_prefix: 64,
            credential_headers: Vec::new(),
        }
    }

    /// The peers whose forwarding header is believed: networks, single addresses, or `"unix"`.
    pub fn trusted_proxies(self, proxies: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { trusted_proxies: proxies.into_iter().map(Into::into).collect(), ..self }
    }

    /// The header that those proxies set: `x-forwarded-for` (the default), `forwarded`, or one that
    /// holds a single address, such as `cf-connecting-ip`.
    pub fn header(self, name: impl Into<String>) -> Self {
        Self { header: Some(name.into()), ..self }
    }

    /// Headers that keep a request from public stale copies, beside `authorization`, `cookie` and
    /// `x-api-key`.
    pub fn credential_headers(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { credential_headers: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// The leading bits of an IPv6 address that make one client. Default 64.
    pub fn ipv6_prefix(self, bits: u8) -> Self {
        Self { ipv6_prefix: bits.into(), ..self }
    }
}

impl Default for ClientConfig {
    fn default() -> Self {
        Self::new()
    }
}
