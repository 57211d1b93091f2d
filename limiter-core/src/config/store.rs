//! Reads and writes the `[store]` table.

use std::path::PathBuf;

use super::fields::{Fields, Write, word};
use super::reader::{Item, Result};
use super::tree::Value;
use super::words::{self, Choices};
use crate::store::redis::{Location, OnOutage, Secret, StoreConfig, TlsConfig};
use crate::values::error::require;

pub(super) const OUTAGE_POLICIES: Choices<OnOutage> =
    &[("local", OnOutage::Local), ("allow", OnOutage::Allow), ("refuse", OnOutage::Refuse)];

pub(super) fn store(item: &Item<'_>) -> Result<StoreConfig> {
    let table = item.table(words::STORE)?;
    let locations = [
        table.get("url", secret)?.map(Location::Url),
        table.get("url_env", secret)?.map(Location::UrlEnv),
        table.get("cluster", |item| item.list(secret))?.map(Location::Cluster),
        table.get("sentinel", sentinel)?,
    ];
    let mut locations = locations.into_iter().flatten();
    let (Some(location), None) = (locations.next(), locations.next()) else {
        return Err(item.error("needs exactly one of `url`, `url_env`, `cluster` and `sentinel`"));
    };
    let mut store = StoreConfig::at(location, table.require("prefix", Item::text)?);
    table.set("username", &mut store.username, Item::text)?;
    table.set("password_env", &mut store.password_env, secret)?;
    table.set("password_file", &mut store.password_file, |item| {
        item.text().map(|path| Secret(path.into()))
    })?;
    table.set("tls", &mut store.tls, tls)?;
    table.set("replicas", &mut store.replicas, Item::count)?;
    table.set("timeout", &mut store.timeout, Item::duration)?;
    table.set("on_outage", &mut store.on_outage, on_outage)?;
    Ok(store)
}

fn secret(item: &Item<'_>) -> Result<Secret> {
    item.text().map(Secret)
}

fn sentinel(item: &Item<'_>) -> Result<Location> {
    let table = item.table(words::SENTINEL)?;
    let nodes = table.require("nodes", |item| item.list(secret))?;
    Ok(Location::Sentinel { master: table.require("master", Item::text)?, nodes })
}

fn tls(item: &Item<'_>) -> Result<TlsConfig> {
    let table = item.table(words::TLS)?;
    let path = |key| table.get(key, |item| item.text().map(Into::into));
    Ok(TlsConfig {
        ca_file: path("ca_file")?,
        cert_file: path("cert_file")?,
        key_file: path("key_file")?,
        server_name: table.get("server_name", Item::text)?,
    })
}

pub(super) fn on_outage(item: &Item<'_>) -> Result<OnOutage> {
    item.choice(OUTAGE_POLICIES)
}

impl Write for StoreConfig {
    fn write(&self) -> Result<Value> {
        let Self {
            location,
            prefix,
            replicas,
            timeout,
            on_outage,
            username,
            password_env,
            password_file,
            credentials,
            tls,
        } = self;
        require(
            credentials.is_none(),
            "credentials",
            "a file cannot hold a hook; set this store in code",
        )?;
        let usual = Self::url("", "");
        let table = match location {
            Location::Url(url) => Fields::new().set("url", url),
            Location::UrlEnv(name) => Fields::new().set("url_env", name),
            Location::Cluster(nodes) => Fields::new().set("cluster", nodes),
            Location::Sentinel { master, nodes } => {
                let sentinel = Fields::new().set("master", master).set("nodes", nodes);
                Fields::new().put("sentinel", sentinel.finish())
            }
        };
        table
            .set("prefix", prefix)
            .set("username", username)
            .set("password_env", password_env)
            .set("password_file", password_file)
            .set("tls", tls)
            .changed("replicas", replicas, &usual.replicas)
            .changed("timeout", timeout, &usual.timeout)
            .changed("on_outage", on_outage, &usual.on_outage)
            .finish()
    }
}

impl Write for TlsConfig {
    fn write(&self) -> Result<Value> {
        let Self { ca_file, cert_file, key_file, server_name } = self;
        let table = Fields::new().set("ca_file", ca_file);
        table
            .set("cert_file", cert_file)
            .set("key_file", key_file)
            .set("server_name", server_name)
            .finish()
    }
}

impl Write for PathBuf {
    fn write(&self) -> Result<Value> {
        self.as_os_str().as_encoded_bytes().write()
    }
}

impl<T: Write> Write for Secret<T> {
    fn write(&self) -> Result<Value> {
        self.0.write()
    }
}

impl Write for OnOutage {
    fn write(&self) -> Result<Value> {
        word(OUTAGE_POLICIES, self)
    }
}
