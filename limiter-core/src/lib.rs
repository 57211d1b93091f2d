//! Keeps web services up when traffic spikes or a backend slows down.
//!
//! This crate holds all of the logic and knows no web framework. To put a [`Gate`] in front of
//! handlers, depend on `limiter-tower` or `limiter-actix`, which re-export everything here. Without
//! HTTP, use a [`Limiter`] or a [`Backend`].
//!
//! ```
//! use std::time::Duration;
//! use limiter_core::{Limiter, Quota};
//!
//! // 60 at once, then one a second: a greedy client gets 119 in the first minute.
//! let limiter = Limiter::new(Quota::token_bucket(60, Duration::from_secs(60))?);
//! assert!(limiter.check("ann").is_allowed());
//! # Ok::<(), limiter_core::ConfigError>(())
//! ```
//!
//! | To | See | Cargo feature |
//! | --- | --- | --- |
//! | Limit by any key in one process | [`Limiter`], and [`Quota`] for the algorithms | |
//! | Share a limit between replicas | `RedisLimiter`, `StoreConfig` | `redis`, or `redis-tls` for `rediss://` |
//! | Put a breaker, slots and a timeout around a call | [`Backend::call`], [`BackendConfig`] | |
//! | Retry under a budget, or obey a `Retry-After` | [`Backend::retry`], [`Backend::pause`] | |
//! | Take limits and backends from a file | [`Gate::from_file`], [`Gate::limit`], [`Gate::backend`] | |
//! | Load each key once, and serve stale values meanwhile | `Cache` | `cache` |
//! | Rule out ids that do not exist | `Filter` | `filters` |
//! | Let one replica at a time do something | `Lock` | `redis` |
//! | See and steer a running fleet | `Console` | `console` |
//! | Test without sleeping | [`ManualClock`], [`Clock::tokio`] | |
//!
//! A refusal is a value, a [`Decision`] or a [`Refusal`], that tells how long to wait. An error means a mistake in the
//! configuration or a store that has failed.

// Smaller feature sets leave some of the shared code unused, and the compiler drops it.
#![cfg_attr(not(all(feature = "cache", feature = "console", feature = "redis")), allow(dead_code))]

// Each of these imports only from those before it.
mod values;

mod metrics;

mod algorithms;

mod store;

mod limit;

mod overload;

mod backend;
#[cfg(feature = "filters")]
mod filter;
#[cfg(feature = "redis")]
mod lock;

#[cfg(feature = "cache")]
mod cache;

mod config;

mod gate;

pub use algorithms::breaker::{BreakerConfig, BreakerState, Outcome};
pub use algorithms::retry::RetryConfig;
pub use algorithms::slots::{Concurrency, Priority};
pub use backend::{Backend, BackendConfig, CallError, Load, Retry};
#[cfg(feature = "cache")]
pub use cache::{Cache, CacheBuilder, CacheError, WarmUp};
pub use config::{
    Audience, ClientConfig, Condition, Config, Expected, Limit, Plan, QuotaHeaders, Route,
};
#[cfg(feature = "filters")]
pub use filter::{Filter, FilterError, FilterState};
#[cfg(feature = "console")]
pub use gate::Console;
#[cfg(feature = "offline")]
pub use gate::offline;
pub use gate::{
    Answer, BackendSnapshot, Decisions, Gate, GateBuilder, Identity, LimitSnapshot, NamedLimit,
    OverloadSnapshot, Peer, RequestHead, RequestView, Snapshot, StoreSnapshot, Usage, adapter,
};
pub use limit::limiter::{Limiter, LimiterBuilder};
pub use values::calendar::CalendarUnit;
pub use values::decision::Decision;
pub use values::error::ConfigError;
pub use values::key::{Key, KeyWriter};
pub use values::key_part::KeyPart;
pub use values::permit::Permit;
pub use values::problem::Problem;
pub use values::quota::Quota;
pub use values::rate::parse_duration;
pub use values::refusal::{Reason, Refusal};
pub use values::reply::Reply;
pub use values::store_error::{StoreError, StoreErrorKind};
pub use values::time::{Clock, ManualClock};
#[cfg(feature = "redis")]
pub use {
    limit::redis_limiter::RedisLimiter,
    lock::{Lock, LockGuard},
    store::redis::{Credentials, OnOutage, Redis, StoreConfig, TlsConfig},
};
