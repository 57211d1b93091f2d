//! Checks a [`StoreConfig`], and reads the environment variables and files that it names.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use redis::{ConnectionAddr, IntoConnectionInfo};

use super::client::{
    Deployment, Endpoint, Login, PasswordSource, Role, Rotation, Tls, read_password,
};
use super::config::{Location, MAX_REPLICAS, Secret, StoreConfig};
use super::key::FORMAT;
use crate::values::error::{ConfigError, require, require_span};

/// Everything that a store depends on. Handles with equal settings share one store.
#[derive(PartialEq)]
pub(super) struct Settings {
    pub(super) deployment: Deployment,
    pub(super) prefix: String,
    pub(super) timeout: Duration,
}

impl Settings {
    /// The start of the keys of one named limit, cache or the like.
    pub(super) fn stem(&self, kind: &str, name: &str) -> String {
        format!("{}:{FORMAT}:{kind}:{}:", self.prefix, name.to_ascii_lowercase())
    }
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
        let rotation = self.rotation()?;
        let log_in = |endpoint| self.log_in(endpoint, &rotation);
        let single = |field, url: &str| {
            let server = log_in(self.endpoint(field, url)?)?;
            Ok(Deployment::Single(Endpoint { role: Role::Standalone, ..server }))
        };
        match &self.location {
            Location::Url(url) => single("url", &url.0),
            Location::UrlEnv(name) => single("url_env", &variable("url_env", name)?),
            Location::Cluster(urls) => {
                let seeds = self.endpoints("cluster", urls)?.into_iter().map(log_in);
                let seeds = seeds.collect::<Result<Vec<_>, _>>()?;
                require(
                    seeds[0].login.fixed.db() == 0,
                    "cluster",
                    "a cluster has only database 0",
                )?;
                let login = master_of(&seeds, seeds[0].clone(), Role::ClusterMaster);
                Ok(Deployment::Cluster { login, seeds })
            }
            Location::Sentinel { master, nodes } => {
                require(!master.is_empty(), "sentinel.master", "must name the master")?;
                let nodes = self.endpoints("sentinel.nodes", nodes)?;
                let login = master_of(&nodes, log_in(nodes[0].clone())?, Role::Standalone);
                // Sentinels often have no password where the master has one, or the same.
                let other = |node: &Endpoint| match node.login.has_password() {
                    true => Some(Login::default()),
                    false => Some(login.login.clone()).filter(Login::has_password),
                };
                let logins = |node: &Endpoint| [Some(node.login.clone()), other(node)];
                let sentinels = nodes.iter().flat_map(|node| {
                    let with = |login: Login| Endpoint {
                        login: Login { fixed: login.fixed.set_db(0), ..login },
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

    /// What keeps the password current, if it can change.
    fn rotation(&self) -> Result<Option<Arc<Rotation>>, ConfigError> {
        let source = match (&self.password_env, &self.password_file, &self.credentials) {
            (_, None, None) => return Ok(None),
            (None, None, Some(hook)) => PasswordSource::Hook(hook.clone()),
            (None, Some(Secret(path)), None) => {
                let unusable = |error| {
                    ConfigError::new("password_file", format_args!("cannot be used: {error}"))
                };
                read_password(path).map_err(unusable)?;
                PasswordSource::File(path.clone())
            }
            (.., hook) => {
                let field = if hook.is_some() { "credentials" } else { "password_file" };
                let problem =
                    "give only one of `password_env`, `password_file` and a credentials hook";
                return Err(ConfigError::new(field, problem));
            }
        };
        Ok(Some(Rotation::new(source)))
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
            login: Login { fixed: info.redis_settings().clone(), rotation: None },
            role: Role::Seed,
            tls: tls.transpose()?,
        })
    }

    fn log_in(
        &self,
        endpoint: Endpoint,
        rotation: &Option<Arc<Rotation>>,
    ) -> Result<Endpoint, ConfigError> {
        let mut login = Login { rotation: rotation.clone(), ..endpoint.login };
        if let Some(name) = &self.password_env {
            login.fixed = login.fixed.set_password(variable("password_env", name)?);
        }
        if let Some(username) = &self.username {
            let problem = "needs a password; set `password_env` or `password_file`";
            require(login.has_password(), "username", problem)?;
            login.fixed = login.fixed.set_username(username);
        }
        Ok(Endpoint { login, ..endpoint })
    }
}

/// How to reach the masters that `seeds` announce, which is as for `first`.
fn master_of(seeds: &[Endpoint], first: Endpoint, role: Role) -> Endpoint {
    let hosts = seeds.iter().filter_map(|seed| match &seed.address {
        ConnectionAddr::Tcp(host, _) => Some(host.as_str()),
        _ => None,
    });
    Endpoint { role, tls: first.tls.map(|tls| tls.announced_by(hosts)), ..first }
}

/// Reads the environment variable `name`, less the line break that a secret from a file usually ends in.
/// The error shows `name` only if it looks like a variable's, as it may by mistake be the secret itself.
fn variable(field: &str, name: &Secret) -> Result<String, ConfigError> {
    let is_plain =
        name.0.contains('_') && name.0.bytes().all(|b| b.is_ascii_uppercase() || b == b'_');
    let shown = if is_plain { &name.0 } else { "that it names" };
    let value = env::var(&name.0).ok().filter(|value| !value.trim().is_empty());
    let unset =
        || ConfigError::new(field, format_args!("the environment variable {shown} is not set"));
    Ok(value.ok_or_else(unset)?.trim_end_matches(['\r', '\n']).to_owned())
}
