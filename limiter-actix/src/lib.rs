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

mod body;
mod middleware;
mod request;
mod upload;

pub use limiter_core::{
    Answer, Audience, Backend, BackendConfig, BackendSnapshot, BreakerConfig, BreakerState,
    CalendarUnit, CallError, ClientConfig, Clock, Concurrency, Config, ConfigError, Decision,
    Decisions, Gate, GateBuilder, Identity, Key, KeyPart, KeyWriter, Limit, LimitSnapshot, Limiter,
    LimiterBuilder, Load, ManualClock, NamedLimit, Outcome, OverloadSnapshot, Peer, Permit, Plan,
    Priority, Quota, QuotaHeaders, Reason, Refusal, Reply, RequestHead, RequestView, Route,
    Snapshot, StoreError, StoreErrorKind, StoreSnapshot, Usage, parse_duration,
};
#[cfg(feature = "cache")]
pub use limiter_core::{Cache, CacheBuilder, CacheError, WarmUp};
#[cfg(feature = "filters")]
pub use limiter_core::{Filter, FilterError, FilterState};
#[cfg(feature = "redis")]
pub use limiter_core::{Lock, LockGuard, OnOutage, Redis, RedisLimiter, StoreConfig, TlsConfig};

pub use self::body::GateBody;
pub use self::middleware::{GateMiddleware, GateService, respond};
pub use self::request::extension;
