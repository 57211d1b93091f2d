//! The configuration in the file's form, for serde.
//!
//! Each struct is taken apart without `..`, so that a new setting does not compile until it is written.

use super::client::{ClientConfig, QuotaHeaders};
use super::condition::{Condition, Expected};
use super::fields::{Fields, Write, word};
use super::limit::{Allowance, BanConfig, Limit, Plan, Size, Statuses};
use super::model::Settings;
use super::reader::Result;
use super::route::{Route, Stale};
use super::tree::Value;
use super::words;
use crate::algorithms::breaker::BreakerConfig;
use crate::algorithms::retry::RetryConfig;
use crate::algorithms::slots::{Concurrency, Priority};
use crate::backend::BackendConfig;
use crate::values::error::require;
use crate::values::quota::Algorithm;
use crate::values::reply::Reply;

impl Write for Settings {
    fn write(&self) -> Result<Value> {
        let Self { store, client, headers, stale_max_bytes, shed, limits, backends, routes } = self;
        let responses =
            Fields::new().set("headers", headers).set("stale_max_bytes", stale_max_bytes);
        Fields::new()
            .set("store", store)
            .set("client", client)
            .put("responses", responses.unless_empty())
            .put("overload", Fields::new().set("shed", shed).unless_empty())
            .named("limits", limits)
            .named("backends", backends)
            .named("routes", routes)
            .finish()
    }
}

impl Write for ClientConfig {
    fn write(&self) -> Result<Value> {
        let Self { trusted_proxies, header, ipv6_prefix, credential_headers, deny, except } = self;
        let usual = Self::new();
        Fields::new()
            .changed("trusted_proxies", trusted_proxies, &usual.trusted_proxies)
            .set("header", header)
            .changed("ipv6_prefix", ipv6_prefix, &usual.ipv6_prefix)
            .changed("credential_headers", credential_headers, &usual.credential_headers)
            .changed("deny", deny, &usual.deny)
            .changed("except", except, &usual.except)
            .finish()
    }
}

impl Write for Limit {
    fn write(&self) -> Result<Value> {
        let Self {
            size,
            algorithm,
            key,
            has_own_key,
            max_keys,
            in_memory,
            except,
            plans,
            shadow,
            metered,
            lease,
            charge_on,
            on_outage,
            time_zone,
            ban,
            overrides,
            status,
            when,
            unless,
        } = self;
        let usual = Self::token_bucket("");
        with_size(Fields::new().changed("algorithm", algorithm, &usual.algorithm), size)
            .set("time_zone", time_zone)
            .set("key", &has_own_key.then_some(key))
            .changed("max_keys", max_keys, &usual.max_keys)
            .set("store", &in_memory.then_some("memory"))
            .set("on_outage", on_outage)
            .changed("except", except, &usual.except)
            .set("when", when)
            .set("unless", unless)
            .set("status", status)
            .set("ban", ban)
            .changed("shadow", shadow, &usual.shadow)
            .changed("lease", lease, &usual.lease)
            .changed("metered", metered, &usual.metered)
            .set("charge_on", charge_on)
            .named("plans", plans)
            .named("overrides", &overrides.0)
            .finish()
    }
}

fn with_size(table: Fields, size: &Size) -> Fields {
    let Size { rate, in_flight, burst, queue, max_wait } = size;
    table
        .set("rate", rate)
        .set("in_flight", in_flight)
        .set("burst", burst)
        .set("queue", queue)
        .set("max_wait", max_wait)
}

impl Write for Plan {
    fn write(&self) -> Result<Value> {
        match &self.0 {
            Allowance::Sized(size) => with_size(Fields::new(), size).finish(),
            Allowance::Unlimited => "unlimited".write(),
            Allowance::Blocked => "blocked".write(),
        }
    }
}

impl Write for BanConfig {
    fn write(&self) -> Result<Value> {
        let Self { duration, max } = self;
        Fields::new().set("for", duration).set("max", max).finish()
    }
}

impl Write for Statuses {
    fn write(&self) -> Result<Value> {
        match self {
            Self::One(status) => status.write(),
            Self::Class(class) => format!("{class}xx").write(),
        }
    }
}

impl Write for Condition {
    fn write(&self) -> Result<Value> {
        let Self { tests } = self;
        let mut table = Fields::new();
        for key in words::CONDITION {
            let mut named = Vec::new();
            for (attribute, expected) in tests.iter().filter(|(own, _)| own.key().0 == *key) {
                match attribute.key().1 {
                    Some(name) => named.push((name, expected)),
                    None => table = table.set(key, expected),
                }
            }
            table = table.named(key, &named);
        }
        table.finish()
    }
}

impl Write for Expected {
    fn write(&self) -> Result<Value> {
        match self {
            Self::Present => true.write(),
            Self::Absent => false.write(),
            Self::OneOf(values) => values.write(),
        }
    }
}

impl Write for BackendConfig {
    fn write(&self) -> Result<Value> {
        let Self {
            timeout,
            breaker,
            concurrency,
            max_hold,
            queue,
            max_wait,
            warm_up,
            share_by,
            limits,
            retry,
            max_pause,
        } = self;
        let usual = Self::new();
        let breaker = match breaker {
            None => false.write(),
            Some(breaker) => breaker_fields(breaker).unless_empty(),
        };
        Fields::new()
            .set("timeout", timeout)
            .set("concurrency", concurrency)
            .changed("max_hold", max_hold, &usual.max_hold)
            .changed("share_by", share_by, &usual.share_by)
            .set("queue", queue)
            .set("max_wait", max_wait)
            .set("warm_up", warm_up)
            .put("breaker", breaker)
            .changed("limits", limits, &usual.limits)
            .set("retry", retry)
            .set("max_pause", max_pause)
            .finish()
    }
}

impl Write for RetryConfig {
    fn write(&self) -> Result<Value> {
        let Self { attempts, budget, backoff } = self;
        Fields::new()
            .set("attempts", attempts)
            .set("budget", budget)
            .set("backoff", backoff)
            .finish()
    }
}

fn breaker_fields(breaker: &BreakerConfig) -> Fields {
    let BreakerConfig {
        failure_ratio,
        min_calls,
        window,
        open_for,
        probes,
        slow_call,
        consecutive_failures,
    } = breaker;
    let usual = BreakerConfig::new();
    Fields::new()
        .changed("failure_ratio", failure_ratio, &usual.failure_ratio)
        .changed("min_calls", min_calls, &usual.min_calls)
        .changed("window", window, &usual.window)
        .changed("open_for", open_for, &usual.open_for)
        .changed("probes", probes, &usual.probes)
        .changed("slow_call", slow_call, &usual.slow_call)
        .set("consecutive_failures", consecutive_failures)
}

impl Write for Concurrency {
    fn write(&self) -> Result<Value> {
        match self {
            Self::Fixed(slots) => u64::from(*slots).write(),
            Self::Auto => "auto".write(),
        }
    }
}

impl Write for Route {
    fn write(&self) -> Result<Value> {
        let Self { limits, backend, fallback, stale, priority, degraded, expose, exempt } = self;
        Fields::new()
            .changed("limits", limits, &Vec::new())
            .set("backend", backend)
            .set("priority", priority)
            .set("stale", stale)
            .set("fallback", fallback)
            .set("degraded", degraded)
            .set("expose", expose)
            .changed("exempt", exempt, &false)
            .finish()
    }
}

/// One of a route's limits, and its cost.
impl Write for (String, u64) {
    fn write(&self) -> Result<Value> {
        match self {
            (name, 1) => name.write(),
            (name, cost) => Fields::new().set("name", name).set("cost", cost).finish(),
        }
    }
}

impl Write for Stale {
    fn write(&self) -> Result<Value> {
        let Self { max_age, audience } = self;
        let audience = word(words::AUDIENCES, audience);
        Fields::new().set("max_age", max_age).put("audience", audience).finish()
    }
}

impl Write for Reply {
    fn write(&self) -> Result<Value> {
        let has_headers = !self.headers.is_empty() || self.retry_after.is_some();
        require(
            !has_headers,
            "",
            "a file cannot give it headers; remove them, or use fallback_fn",
        )?;
        Fields::new()
            .set("status", &u64::from(self.status))
            .set("content_type", &self.content_type.as_deref())
            .set("body", &*self.body)
            .finish()
    }
}

impl Write for Algorithm {
    fn write(&self) -> Result<Value> {
        word(words::ALGORITHMS, self)
    }
}

impl Write for Priority {
    fn write(&self) -> Result<Value> {
        word(words::PRIORITIES, self)
    }
}

impl Write for QuotaHeaders {
    fn write(&self) -> Result<Value> {
        word(words::HEADER_FAMILIES, self)
    }
}
