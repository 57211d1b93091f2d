//! Rate limits, circuit breakers and fallbacks as actix-web middleware.
//!
//! ```no_run
//! use actix_web::{App, HttpServer, web};
//! use limiter_actix::{Gate, GateMiddleware};
//!
//! # #[actix_web::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // Outside the closure, which runs once per worker.
//! let gate = Gate::per_ip("100/min")?;
//! let app = move || App::new().wrap(GateMiddleware::new(&gate)).route("/", web::get().to(async || "hello"));
//! HttpServer::new(app).bind("127.0.0.1:3000")?.run().await?;
//! # Ok(()) }
//! ```
//!
//! A handler can take a [`Usage`], the [`Decisions`] and the [`ClientAddress`] as arguments, and return
//! a refusal with `?` as a [`Rejection`].

mod body;
#[cfg(feature = "console")]
mod console;
mod extract;
mod middleware;
mod request;
mod response;
mod upload;

pub use limiter_core::{
    Answer, Audience, Backend, BackendConfig, BackendSnapshot, BreakerConfig, BreakerState,
    CalendarUnit, CallError, ClientConfig, Clock, Concurrency, Config, ConfigError, Decision, Gate,
    GateBuilder, Identity, Key, KeyPart, KeyWriter, Limit, LimitSnapshot, Limiter, LimiterBuilder,
    Load, ManualClock, NamedLimit, Outcome, OverloadSnapshot, Peer, Permit, Plan, Priority,
    Problem, Quota, QuotaHeaders, Reason, Refusal, Reply, RequestHead, RequestView, Retry,
    RetryConfig, Route, Snapshot, StoreError, StoreErrorKind, StoreSnapshot, parse_duration,
};
#[cfg(feature = "cache")]
pub use limiter_core::{Cache, CacheBuilder, CacheError, WarmUp};
#[cfg(feature = "redis")]
pub use limiter_core::{
    Credentials, Lock, LockGuard, OnOutage, Redis, RedisLimiter, StoreConfig, TlsConfig,
};
#[cfg(feature = "filters")]
pub use limiter_core::{Filter, FilterError, FilterState};
#[cfg(feature = "reqwest")]
pub use limiter_tower::BackendMiddleware;

pub use self::body::GateBody;
pub use self::extract::{ClientAddress, Decisions, Rejection, Usage};
pub use self::middleware::{GateMiddleware, GateService};
pub use self::request::extension;
pub use self::response::respond;
#[cfg(feature = "console")]
pub use {self::console::console, limiter_core::Console};
