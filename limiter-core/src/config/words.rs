//! The keys of each table and the words that a setting can be. The reader, the writer and the test of
//! the schema all take them from here.

use super::client::QuotaHeaders;
use super::route::Audience;
use crate::algorithms::slots::Priority;
use crate::values::quota::Algorithm;

type Keys = &'static [&'static str];
pub(super) type Choices<T> = &'static [(&'static str, T)];

pub(super) const ROOT: Keys =
    &["store", "client", "responses", "overload", "limits", "backends", "routes"];
pub(super) const STORE: Keys = &[
    "url",
    "url_env",
    "cluster",
    "sentinel",
    "prefix",
    "username",
    "password_env",
    "password_file",
    "tls",
    "replicas",
    "timeout",
    "on_outage",
];
pub(super) const SENTINEL: Keys = &["master", "nodes"];
pub(super) const TLS: Keys = &["ca_file", "cert_file", "key_file", "server_name"];
pub(super) const CLIENT: Keys =
    &["trusted_proxies", "header", "ipv6_prefix", "credential_headers", "deny", "except"];
pub(super) const RESPONSES: Keys = &["headers", "stale_max_bytes"];
pub(super) const OVERLOAD: Keys = &["shed"];
pub(super) const LIMIT: Keys = &[
    "algorithm",
    "rate",
    "burst",
    "queue",
    "max_wait",
    "key",
    "max_keys",
    "store",
    "except",
    "on_outage",
    "plans",
    "shadow",
    "metered",
    "lease",
    "charge_on",
    "in_flight",
    "time_zone",
    "ban",
    "overrides",
    "status",
    "when",
    "unless",
];
pub(super) const PLAN: Keys = &["rate", "in_flight", "burst", "queue", "max_wait"];
pub(super) const BAN: Keys = &["for", "max"];
pub(super) const CONDITION: Keys =
    &["user", "plan", "method", "host", "ip", "header", "query", "cookie", "param"];
pub(super) const BACKEND: Keys = &[
    "timeout",
    "concurrency",
    "max_hold",
    "share_by",
    "queue",
    "max_wait",
    "warm_up",
    "breaker",
    "limits",
    "retry",
    "max_pause",
];
pub(super) const RETRY: Keys = &["attempts", "budget", "backoff"];
pub(super) const BREAKER: Keys = &[
    "failure_ratio",
    "min_calls",
    "window",
    "open_for",
    "probes",
    "slow_call",
    "consecutive_failures",
];
pub(super) const ROUTE: Keys =
    &["limits", "backend", "fallback", "stale", "priority", "degraded", "expose", "exempt"];
pub(super) const CHARGE: Keys = &["name", "cost"];
pub(super) const FALLBACK: Keys = &["status", "content_type", "body"];
pub(super) const STALE: Keys = &["max_age", "audience"];

pub(super) const ALGORITHMS: Choices<Algorithm> = &[
    ("token_bucket", Algorithm::TokenBucket),
    ("leaky_bucket", Algorithm::LeakyBucket),
    ("sliding_window", Algorithm::SlidingWindow),
    ("calendar", Algorithm::Calendar),
    ("concurrency", Algorithm::Concurrency),
];
pub(super) const HEADER_FAMILIES: Choices<QuotaHeaders> =
    &[("x-ratelimit", QuotaHeaders::XRateLimit), ("ietf-draft-12", QuotaHeaders::IetfDraft12)];
pub(super) const PRIORITIES: Choices<Priority> =
    &[("low", Priority::Low), ("normal", Priority::Normal), ("high", Priority::High)];
pub(super) const AUDIENCES: Choices<Audience> =
    &[("public", Audience::Public), ("user", Audience::User)];
