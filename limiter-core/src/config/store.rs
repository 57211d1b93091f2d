//! The TOML form of the `[store]` table.

use super::reader::{Item, Result};
use crate::store::redis::{Location, OnOutage, Secret, StoreConfig, TlsConfig};

pub(super) fn store(item: &Item<'_>) -> Result<StoreConfig> {
    let table = item.table(&[
        "url",
        "url_env",
        "cluster",
        "sentinel",
        "prefix",
        "username",
        "password_env",
        "tls",
        "replicas",
        "timeout",
        "on_outage",
    ])?;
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
    let table = item.table(&["master", "nodes"])?;
    let nodes = table.require("nodes", |item| item.list(secret))?;
    Ok(Location::Sentinel { master: table.require("master", Item::text)?, nodes })
}

fn tls(item: &Item<'_>) -> Result<TlsConfig> {
    let table = item.table(&["ca_file", "cert_file", "key_file"])?;
    let path = |key| table.get(key, |item| item.text().map(Into::into));
    Ok(TlsConfig {
        ca_file: path("ca_file")?,
        cert_file: path("cert_file")?,
        key_file: path("key_file")?,
    })
}

pub(super) fn on_outage(item: &Item<'_>) -> Result<OnOutage> {
    use OnOutage::{Allow, Local, Refuse};
    item.choice(&[("local", Local), ("allow", Allow), ("refuse", Refuse)])
}
