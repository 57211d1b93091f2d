//! Where Redis is, and what to do without it.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt};

use redis::{IntoConnectionInfo, RedisConnectionInfo};

use super::connection::Endpoint;
use super::topology::Deployment;
use crate::values::error::{ConfigError, require, require_span};

pub(super) const MOST_REPLICAS: u64 = 100_000;

/// What a limit does while Redis is away.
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
    pub(crate) tls: Option<TlsConfig>,
}

/// The certificates for `rediss://` URLs, as PEM files. Needs the cargo feature `redis-tls`.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
#[must_use]
pub struct TlsConfig {
    pub(crate) ca_file: Option<PathBuf>,
    pub(crate) cert_file: Option<PathBuf>,
    pub(crate) key_file: Option<PathBuf>,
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

/// A URL, or a variable's name that may by mistake be the password itself. It is never printed.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret(pub(crate) String);

impl fmt::Debug for Secret {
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

    /// What limits do while Redis is away, unless they say otherwise. Default [`OnOutage::Local`].
    pub fn on_outage(self, on_outage: OnOutage) -> Self {
        Self { on_outage, ..self }
    }

    pub(super) fn resolve(&self) -> Result<Deployment, ConfigError> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "_-.:/".contains(c);
        let prefix = (1..=64).contains(&self.prefix.len()) && self.prefix.chars().all(plain);
        require(prefix, "prefix", "must be 1 to 64 letters, digits or any of _-.:/")?;
        require(
            (1..=MOST_REPLICAS).contains(&self.replicas),
            "replicas",
            "must be from 1 to 100,000",
        )?;
        require_span(self.timeout, "timeout")?;
        let single =
            |field, url: &str| self.log_in(self.endpoint(field, url)?).map(Deployment::Single);
        match &self.location {
            Location::Url(url) => single("url", &url.0),
            Location::UrlEnv(name) => single("url_env", &variable("url_env", name)?),
            Location::Cluster(urls) => {
                let seeds =
                    self.endpoints("cluster", urls)?.into_iter().map(|seed| self.log_in(seed));
                let seeds = seeds.collect::<Result<Vec<_>, _>>()?;
                require(seeds[0].login.db() == 0, "cluster", "a cluster has only database 0")?;
                Ok(Deployment::Cluster {
                    login: Endpoint { in_cluster: true, ..seeds[0].clone() },
                    seeds,
                })
            }
            Location::Sentinel { master, nodes } => {
                require(!master.is_empty(), "sentinel.master", "must name the master")?;
                let nodes = self.endpoints("sentinel.nodes", nodes)?;
                let login = self.log_in(nodes[0].clone())?;
                // Sentinels often have no password where the master has one, or the same.
                let other = |node: &Endpoint| match node.login.password() {
                    Some(_) => Some(RedisConnectionInfo::default()),
                    None => login.login.password().map(|_| login.login.clone()),
                };
                let logins = |node: &Endpoint| [Some(node.login.clone()), other(node)];
                let sentinels = nodes.iter().flat_map(|node| {
                    let with = |login: RedisConnectionInfo| Endpoint {
                        login: login.set_db(0),
                        ..node.clone()
                    };
                    logins(node).into_iter().flatten().map(with)
                });
                Ok(Deployment::Sentinel {
                    master: master.clone(),
                    sentinels: sentinels.collect(),
                    login,
                })
            }
        }
    }

    /// At least one.
    fn endpoints(&self, field: &str, urls: &[Secret]) -> Result<Vec<Endpoint>, ConfigError> {
        require((1..=100).contains(&urls.len()), field, "must list 1 to 100 nodes")?;
        urls.iter().map(|url| self.endpoint(field, &url.0)).collect()
    }

    fn endpoint(&self, field: &str, url: &str) -> Result<Endpoint, ConfigError> {
        let invalid =
            || ConfigError::new(field, "is not a Redis URL; write one like redis://127.0.0.1:6379");
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(invalid)?;
        require(!rest.contains('#'), field, "has a `#`; in a password, write it as %23")?;
        let secure = ["rediss", "valkeys"].iter().any(|tls| scheme.eq_ignore_ascii_case(tls));
        require(
            secure || self.tls.is_none(),
            "tls",
            "has no effect unless the URL starts with rediss://",
        )?;
        let feature = r#"TLS needs the cargo feature "redis-tls"; add it to the dependency"#;
        require(!secure || cfg!(feature = "redis-tls"), field, feature)?;
        let plain = format!("{}://{rest}", if secure { "redis" } else { scheme });
        let info = plain.into_connection_info().map_err(|_| invalid())?;
        #[cfg(feature = "redis-tls")]
        let tls = secure.then(|| super::tls::Tls::new(&self.tls.clone().unwrap_or_default()));
        Ok(Endpoint {
            address: info.addr().clone(),
            login: info.redis_settings().clone(),
            in_cluster: false,
            #[cfg(feature = "redis-tls")]
            tls: tls.transpose().map_err(|error| error.within("tls"))?,
        })
    }

    fn log_in(&self, mut endpoint: Endpoint) -> Result<Endpoint, ConfigError> {
        if let Some(name) = &self.password_env {
            endpoint.login = endpoint.login.set_password(variable("password_env", name)?);
        }
        if let Some(username) = &self.username {
            require(
                endpoint.login.password().is_some(),
                "username",
                "needs a password; set `password_env`",
            )?;
            endpoint.login = endpoint.login.set_username(username);
        }
        Ok(endpoint)
    }
}

/// A secret kept in a file usually ends in a line break that is no part of it.
fn variable(field: &str, name: &Secret) -> Result<String, ConfigError> {
    let is_plain =
        name.0.contains('_') && name.0.bytes().all(|b| b.is_ascii_uppercase() || b == b'_');
    let shown = if is_plain { &name.0 } else { "that it names" };
    let value = env::var(&name.0).ok().filter(|value| !value.trim().is_empty());
    let unset =
        || ConfigError::new(field, format_args!("the environment variable {shown} is not set"));
    Ok(value.ok_or_else(unset)?.trim_end_matches(['\r', '\n']).to_owned())
}
