//! Where Redis is, and what to do without it.

use std::error::Error;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};

use super::credentials::{Credentials, Hook};

pub(super) const MAX_REPLICAS: u64 = 100_000;

/// What a limit does while Redis is unavailable.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum OnOutage {
    /// Each replica enforces its share of the quota in memory.
    #[default]
    Local,
    /// Everything passes.
    Allow,
    /// Nothing passes: 503.
    Refuse,
}

/// The settings of a [`Redis`](crate::Redis) store: the `[store]` table.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct StoreConfig {
    pub(crate) location: Location,
    pub(crate) prefix: String,
    pub(crate) replicas: u64,
    pub(crate) timeout: Duration,
    pub(crate) on_outage: OnOutage,
    pub(crate) username: Option<String>,
    pub(crate) password_env: Option<Secret>,
    pub(crate) password_file: Option<Secret<PathBuf>>,
    pub(crate) credentials: Option<Hook>,
    pub(crate) tls: Option<TlsConfig>,
}

/// The certificates for `rediss://` URLs, as PEM files that are read for each new connection. They
/// need the cargo feature `redis-tls`.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
#[must_use]
pub struct TlsConfig {
    pub(crate) ca_file: Option<PathBuf>,
    pub(crate) cert_file: Option<PathBuf>,
    pub(crate) key_file: Option<PathBuf>,
    pub(crate) server_name: Option<String>,
}

impl TlsConfig {
    /// Trusts the system's authorities, and has no certificate of its own.
    pub fn new() -> Self {
        Self::default()
    }

    /// Trusts only the authorities in this file.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { ca_file: Some(path.into()), ..self }
    }

    /// The name that every server's certificate must have. By default that is the server's own host or, for a
    /// master that a cluster or Sentinel announces, also the host of any URL in the settings.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Some(name.into()), ..self }
    }

    /// The certificate to show a server that asks for one.
    pub fn client_cert(self, cert_file: impl Into<PathBuf>, key_file: impl Into<PathBuf>) -> Self {
        Self { cert_file: Some(cert_file.into()), key_file: Some(key_file.into()), ..self }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Location {
    Url(Secret),
    UrlEnv(Secret),
    Cluster(Vec<Secret>),
    Sentinel { master: String, nodes: Vec<Secret> },
}

/// A URL, or the name of a variable or a file, which may by mistake be the password itself. It is never printed.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret<T = String>(pub(crate) T);

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl StoreConfig {
    /// One server, such as `redis://127.0.0.1:6379`. Every key starts with `prefix`, so that two
    /// services never share buckets by accident.
    pub fn url(url: impl Into<String>, prefix: impl Into<String>) -> Self {
        Self::at(Location::Url(Secret(url.into())), prefix.into())
    }

    /// One server, whose URL is in the environment variable `name`.
    pub fn url_env(name: impl Into<String>, prefix: impl Into<String>) -> Self {
        Self::at(Location::UrlEnv(Secret(name.into())), prefix.into())
    }

    /// A Redis Cluster, found through any of `nodes`.
    pub fn cluster(
        nodes: impl IntoIterator<Item = impl Into<String>>,
        prefix: impl Into<String>,
    ) -> Self {
        Self::at(
            Location::Cluster(nodes.into_iter().map(|url| Secret(url.into())).collect()),
            prefix.into(),
        )
    }

    /// The server that the sentinels at `nodes` know as `master`.
    pub fn sentinel(
        master: impl Into<String>,
        nodes: impl IntoIterator<Item = impl Into<String>>,
        prefix: impl Into<String>,
    ) -> Self {
        let nodes = nodes.into_iter().map(|url| Secret(url.into())).collect();
        Self::at(Location::Sentinel { master: master.into(), nodes }, prefix.into())
    }

    pub(crate) fn at(location: Location, prefix: String) -> Self {
        let timeout = Duration::from_millis(100);
        Self {
            location,
            prefix,
            replicas: 1,
            timeout,
            on_outage: OnOutage::default(),
            username: None,
            password_env: None,
            password_file: None,
            credentials: None,
            tls: None,
        }
    }

    /// The ACL user, in place of any in the URL.
    pub fn username(self, username: impl Into<String>) -> Self {
        Self { username: Some(username.into()), ..self }
    }

    /// The environment variable that holds the password, in place of any in the URL.
    pub fn password_env(self, name: impl Into<String>) -> Self {
        Self { password_env: Some(Secret(name.into())), ..self }
    }

    /// The file that holds the password, in place of any in the URL. It is read for each new connection and
    /// once a second, and open connections log in again when it changes.
    pub fn password_file(self, path: impl Into<PathBuf>) -> Self {
        Self { password_file: Some(Secret(path.into())), ..self }
    }

    /// Gets the password from `hook`, for tokens that expire. It is called at the start, again
    /// [before the token expires](Credentials::valid_for), and early if Redis rejects that. Open connections
    /// then log in again. While the hook fails, its last token stays in use, and its error is logged.
    ///
    /// The hook runs on a thread of its own within a Tokio runtime, and has 30 s to answer.
    pub fn credentials<F, E>(self, hook: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        let hook = Hook(Arc::new(move || hook().map_err(Into::into).boxed()));
        Self { credentials: Some(hook), ..self }
    }

    /// The certificates for `rediss://`.
    pub fn tls(self, tls: TlsConfig) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// The fleet size that is assumed until Redis has told it. Default 1.
    pub fn replicas(self, replicas: u64) -> Self {
        Self { replicas, ..self }
    }

    /// The longest that a request waits for Redis, queueing and connecting included. Default 100 ms.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// What limits do while Redis is unavailable, unless they say otherwise. Default [`OnOutage::Local`].
    pub fn on_outage(self, on_outage: OnOutage) -> Self {
        Self { on_outage, ..self }
    }
}
