//! The file's form of the configuration, read from TOML or from any serde format.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::client::ClientConfig;
use super::condition::{Attribute, Condition, Expected};
use super::limit::{Allowance, BanConfig, Limit, Plan, Size, Statuses};
use super::model::{Config, Origin, Settings};
use super::reader::{Document, Item, Result, Table};
use super::route::{Route, Stale};
use super::tree::Value;
use super::{store, words};
use crate::algorithms::breaker::BreakerConfig;
use crate::algorithms::retry::RetryConfig;
use crate::algorithms::slots::Concurrency;
use crate::backend::BackendConfig;
use crate::values::error::{ConfigError, require};
use crate::values::key_part::KeyPart;
use crate::values::quota::Algorithm;
use crate::values::reply::Reply;

const MAX_BYTES: usize = 4 << 20;

impl Config {
    /// Reads a TOML file.
    ///
    /// # Errors
    ///
    /// If it cannot be read, is over 4 MiB, or has an unknown key or a value of the wrong kind.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_text_of(path.as_ref(), &Self::read(path.as_ref())?)
    }

    pub(crate) fn read(path: &Path) -> Result<String> {
        let text = File::open(path).and_then(|f| io::read_to_string(f.take(MAX_BYTES as u64 + 1)));
        text.map_err(|error| {
            ConfigError::new("", format_args!("cannot read: {error}")).in_file(Some(path))
        })
    }

    pub(crate) fn from_text_of(path: &Path, text: &str) -> Result<Self> {
        let mut config = Self::from_toml(text).map_err(|error| error.in_file(Some(path)))?;
        config.origin.file = Some(path.to_owned());
        Ok(config)
    }

    /// Fails for a watched file that is empty, or has lost the routes that it `had_routes` before: it
    /// may have been cut short, even if routes from code would make it valid.
    pub(crate) fn require_content(self, had_routes: bool) -> Result<Self> {
        let none = r#"there are none, so nothing would be limited; add one, such as [routes."*"]"#;
        let checked = require(!had_routes || !self.file.routes.is_empty(), "routes", none)
            .and_then(|()| require(!self.origin.lines.is_empty(), "", "the file is empty"));
        checked.map_err(|error| self.locate(error)).map(|()| self)
    }

    /// Reads the text of a TOML file.
    ///
    /// # Errors
    ///
    /// If it is over 4 MiB, or has an unknown key or a value of the wrong kind.
    pub fn from_toml(text: &str) -> Result<Self> {
        require(text.len() <= MAX_BYTES, "", "the file must be at most 4 MiB")?;
        let document = Document::new(Value::from_toml(text)?);
        let file = settings(&document.root())?;
        let origin = Origin { file: None, text: Some(text.into()), lines: document.into_lines() };
        Ok(Self { file, code: Settings::default(), origin })
    }
}

pub(super) fn settings(item: &Item<'_>) -> Result<Settings> {
    let table = item.table(words::ROOT)?;
    let mut config = Settings::default();
    table.set("store", &mut config.store, store::store)?;
    table.set("client", &mut config.client, client)?;
    table.get("responses", |item| responses(item, &mut config))?;
    table.get("overload", |item| {
        item.table(words::OVERLOAD)?.set("shed", &mut config.shed, Item::flag)
    })?;
    table.set("limits", &mut config.limits, |item| item.named(limit))?;
    table.set("backends", &mut config.backends, |item| item.named(backend))?;
    table.set("routes", &mut config.routes, |item| item.named(route))?;
    Ok(config)
}

fn client(item: &Item<'_>) -> Result<ClientConfig> {
    let table = item.table(words::CLIENT)?;
    let mut client = ClientConfig::new();
    table.set("trusted_proxies", &mut client.trusted_proxies, Item::texts)?;
    table.set("header", &mut client.header, Item::text)?;
    table.set("ipv6_prefix", &mut client.ipv6_prefix, Item::count)?;
    table.set("credential_headers", &mut client.credential_headers, Item::texts)?;
    table.set("deny", &mut client.deny, Item::texts)?;
    table.set("except", &mut client.except, Item::texts)?;
    Ok(client)
}

fn responses(item: &Item<'_>, config: &mut Settings) -> Result<()> {
    let table = item.table(words::RESPONSES)?;
    table.set("stale_max_bytes", &mut config.stale_max_bytes, Item::count)?;
    table.set("headers", &mut config.headers, |item| {
        item.list(|item| item.choice(words::HEADER_FAMILIES))
    })
}

fn limit(item: &Item<'_>) -> Result<Limit> {
    let table = item.table(words::LIMIT)?;
    let algorithm = table.get("algorithm", |item| item.choice(words::ALGORITHMS))?;
    let algorithm = algorithm.unwrap_or(Algorithm::TokenBucket);
    let mut limit = Limit { size: size(&table, algorithm)?, algorithm, ..Limit::token_bucket("") };
    if let Some(parts) = table.get("key", key)? {
        limit = limit.key(parts);
    }
    table.set("max_keys", &mut limit.max_keys, Item::count)?;
    table.set("store", &mut limit.in_memory, |item| item.choice(&[("memory", true)]))?;
    table.set("except", &mut limit.except, Item::texts)?;
    table.set("on_outage", &mut limit.on_outage, store::on_outage)?;
    table.set("plans", &mut limit.plans, |item| item.named(|item| plan(item, algorithm)))?;
    table.set("overrides", &mut limit.overrides.0, |item| {
        item.named(|item| plan(item, algorithm))
    })?;
    table.set("shadow", &mut limit.shadow, Item::flag)?;
    table.set("lease", &mut limit.lease, Item::flag)?;
    table.set("metered", &mut limit.metered, Item::flag)?;
    table.set("charge_on", &mut limit.charge_on, |item| item.list(statuses))?;
    table.set("time_zone", &mut limit.time_zone, Item::text)?;
    table.set("ban", &mut limit.ban, ban)?;
    table.set("status", &mut limit.status, Item::count)?;
    table.set("when", &mut limit.when, |item| item.list(condition))?;
    table.set("unless", &mut limit.unless, |item| item.list(condition))?;
    Ok(limit)
}

fn statuses(item: &Item<'_>) -> Result<Statuses> {
    match item.scalar().unwrap_or_default().to_ascii_lowercase().as_bytes() {
        [class @ b'0'..=b'9', b'x', b'x'] => Ok(Statuses::Class(class - b'0')),
        _ => item
            .count()
            .map(Statuses::One)
            .map_err(|_| item.error(r#"expected a status such as 401, or a class such as "4xx""#)),
    }
}

fn ban(item: &Item<'_>) -> Result<BanConfig> {
    item.require_table(r#"{ for = "1min", max = "1day" }"#)?;
    let table = item.table(words::BAN)?;
    let duration = table.require("for", Item::duration)?;
    Ok(BanConfig { duration, max: table.get("max", Item::duration)? })
}

fn condition(item: &Item<'_>) -> Result<Condition> {
    use Attribute::{Cookie, Header, Host, Ip, Method, Param, Plan, Query, User};
    item.require_table("{ user = true }")?;
    let table = item.table(words::CONDITION)?;
    let mut tests = Vec::new();
    for attribute in [User, Plan, Method, Host, Ip] {
        tests.extend(table.get(attribute.key().0, expected)?.map(|value| (attribute, value)));
    }
    for named in [Header, Query, Cookie, Param] {
        let key = named(String::new()).key().0;
        let entries = table.get(key, |item| {
            let entries = if item.is_table() { item.named(expected)? } else { Vec::new() };
            let unnamed = || item.error(format_args!("needs a name, as in {key}.NAME = true"));
            Some(entries).filter(|entries| !entries.is_empty()).ok_or_else(unnamed)
        })?;
        tests.extend(entries.into_iter().flatten().map(|(name, value)| (named(name), value)));
    }
    Ok(Condition { tests })
}

fn expected(item: &Item<'_>) -> Result<Expected> {
    let values = || item.list(Item::scalar).map(Expected::OneOf);
    item.as_bool().map_or_else(values, |is_present| Ok(is_present.into()))
}

fn key(item: &Item<'_>) -> Result<Vec<KeyPart>> {
    item.list(|item| item.text()?.parse().map_err(|error| item.place(error)))
}

fn plan(item: &Item<'_>, algorithm: Algorithm) -> Result<Plan> {
    if item.is_table() {
        let table = item.table(words::PLAN)?;
        return Ok(Plan(Allowance::Sized(size(&table, algorithm)?)));
    }
    if let (Algorithm::Concurrency, Ok(in_flight)) = (algorithm, item.count()) {
        return Ok(Plan::in_flight(in_flight));
    }
    match item.scalar()? {
        rate if rate.starts_with(|c: char| c.is_ascii_digit() || c == '.') => Ok(Plan::rate(rate)),
        _ => {
            let is_blocked = item.choice(&[("unlimited", false), ("blocked", true)])?;
            Ok(if is_blocked { Plan::blocked() } else { Plan::unlimited() })
        }
    }
}

fn size(table: &Table<'_>, algorithm: Algorithm) -> Result<Size> {
    let in_flight = table.get("in_flight", Item::count)?;
    let rate = match in_flight.is_some() || algorithm == Algorithm::Concurrency {
        true => table.get("rate", Item::scalar)?,
        false => Some(table.require("rate", Item::scalar)?),
    };
    Ok(Size {
        rate,
        in_flight,
        burst: table.get("burst", Item::count)?,
        queue: table.get("queue", Item::count)?,
        max_wait: table.get("max_wait", Item::duration)?,
    })
}

fn backend(item: &Item<'_>) -> Result<BackendConfig> {
    let table = item.table(words::BACKEND)?;
    let mut backend = BackendConfig::new();
    table.set("timeout", &mut backend.timeout, Item::duration)?;
    table.set("breaker", &mut backend.breaker, breaker)?;
    table.set("concurrency", &mut backend.concurrency, concurrency)?;
    table.set("max_hold", &mut backend.max_hold, Item::duration)?;
    table.set("share_by", &mut backend.share_by, key)?;
    table.set("queue", &mut backend.queue, Item::count)?;
    table.set("max_wait", &mut backend.max_wait, Item::duration)?;
    table.set("warm_up", &mut backend.warm_up, Item::duration)?;
    table.set("limits", &mut backend.limits, Item::texts)?;
    table.set("retry", &mut backend.retry, retry)?;
    table.set("max_pause", &mut backend.max_pause, Item::duration)?;
    Ok(backend)
}

fn retry(item: &Item<'_>) -> Result<RetryConfig> {
    let mut retry = RetryConfig::new();
    if let Ok(is_on) = item.flag() {
        return Ok(if is_on { retry } else { retry.attempts(1) });
    }
    item.require_table("{ attempts = 3 }, or false")?;
    let table = item.table(words::RETRY)?;
    table.set("attempts", &mut retry.attempts, Item::count)?;
    table.set("budget", &mut retry.budget, Item::ratio)?;
    table.set("backoff", &mut retry.backoff, Item::duration)?;
    Ok(retry)
}

fn concurrency(item: &Item<'_>) -> Result<Concurrency> {
    let fixed = item.count().map(|slots| Concurrency::Fixed(slots.try_into().unwrap_or(u32::MAX)));
    let concurrency = fixed.or_else(|_| item.choice(&[("auto", Concurrency::Auto)]));
    concurrency.map_err(|_| item.error(r#"expected a whole number above zero, or "auto""#))
}

fn breaker(item: &Item<'_>) -> Result<Option<BreakerConfig>> {
    let mut breaker = BreakerConfig::new();
    if !item.is_table() {
        return Ok(item.flag()?.then_some(breaker));
    }
    let table = item.table(words::BREAKER)?;
    table.set("failure_ratio", &mut breaker.failure_ratio, Item::ratio)?;
    table.set("min_calls", &mut breaker.min_calls, Item::count)?;
    table.set("window", &mut breaker.window, Item::duration)?;
    table.set("open_for", &mut breaker.open_for, Item::duration)?;
    table.set("probes", &mut breaker.probes, Item::count)?;
    table.set("slow_call", &mut breaker.slow_call, Item::duration)?;
    table.set("consecutive_failures", &mut breaker.consecutive_failures, Item::count)?;
    Ok(Some(breaker))
}

fn route(item: &Item<'_>) -> Result<Route> {
    let table = item.table(words::ROUTE)?;
    let mut route = Route::new();
    table.set("limits", &mut route.limits, |item| item.list(charge))?;
    table.set("backend", &mut route.backend, Item::text)?;
    table.set("fallback", &mut route.fallback, fallback)?;
    table.set("exempt", &mut route.exempt, Item::flag)?;
    table.set("stale", &mut route.stale, stale)?;
    table.set("priority", &mut route.priority, |item| item.choice(words::PRIORITIES))?;
    table.set("degraded", &mut route.degraded, Item::flag)?;
    table.set("expose", &mut route.expose, Item::flag)?;
    Ok(route)
}

fn stale(item: &Item<'_>) -> Result<Stale> {
    let table = item.table(words::STALE)?;
    let audience =
        table.get("audience", |item| item.choice(words::AUDIENCES))?.ok_or_else(|| {
            let fix =
                r#"is required, as a copy skips the handler's checks; set "public" or "user""#;
            item.place(ConfigError::new("audience", fix))
        })?;
    Ok(Stale { max_age: table.require("max_age", Item::duration)?, audience })
}

fn charge(item: &Item<'_>) -> Result<(String, u64)> {
    if !item.is_table() {
        return Ok((item.text()?, 1));
    }
    let table = item.table(words::CHARGE)?;
    Ok((table.require("name", Item::text)?, table.get("cost", Item::count)?.unwrap_or(1)))
}

fn fallback(item: &Item<'_>) -> Result<Reply> {
    let table = item.table(words::FALLBACK)?;
    let status = table.get("status", Item::count)?.map_or(200, |n| n.try_into().unwrap_or(0));
    let content_type = table.get("content_type", Item::text)?;
    let body = table.get("body", Item::verbatim)?.unwrap_or_default().to_owned();
    let content_type = content_type.unwrap_or_else(|| "text/plain; charset=utf-8".to_owned());
    Ok(Reply::new(status).with_body(content_type, body))
}
