//! Checks a [`StoreConfig`], and reads the environment variables and files that it names.

use std::env;
use std::time::Duration;

use redis::{IntoConnectionInfo, RedisConnectionInfo};

use super::client::{Deployment, Endpoint, Tls};
use super::config::{Location, MAX_REPLICAS, Secret, StoreConfig};
use super::limits;
use crate::values::error::{ConfigError, require, require_span};

/// Everything that a store depends on. Handles with equal settings share one store.
#[derive(PartialEq)]
pub(super) struct Settings {
    pub(super) deployment: Deployment,
    pub(super) prefix: String,
    pub(super) timeout: Duration,
}

impl StoreConfig {
    pub(super) fn resolve(&self) -> Result<Settings, ConfigError> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "_-.:/".contains(c);
        let prefix = (1..=64).contains(&self.prefix.len()) && self.prefix.chars().all(plain);
        require(prefix, "prefix", "must be 1 to 64 letters, digits or any of _-.:/")?;
        require(
            (1..=MAX_REPLICAS).contains(&self.replicas),
            "replicas",
            "must be from 1 to 100,000",
        )?;
        require_span(self.timeout, "timeout")?;
        let (prefix, timeout) = (self.prefix.clone(), self.timeout);
        Ok(Settings { deployment: self.deployment()?, prefix, timeout })
    }

    fn deployment(&self) -> Result<Deployment, ConfigError> {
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

    /// The result is never empty.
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
        let plain = format!("{}://{rest}", if secure { "redis" } else { scheme });
        let info = plain.into_connection_info().map_err(|_| invalid())?;
        let tls = secure.then(|| Tls::new(field, &self.tls.clone().unwrap_or_default()));
        Ok(Endpoint {
            address: info.addr().clone(),
            login: info.redis_settings().clone(),
            in_cluster: false,
            tls: tls.transpose()?,
            preload: limits::SOURCE,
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
