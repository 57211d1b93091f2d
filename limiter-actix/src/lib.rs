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
//! The last `wrap` runs first, so add the gate before whatever attaches an [`Identity`]. A handler can take the
//! [`Decisions`] and the [`ClientAddress`] as arguments.
//!
//! # Limits per route
//!
//! [`Gate::from_file`] reads a file like this one, and [`Gate::builder`] says the same in code. Every rule that
//! matches a request applies, and its limits are charged together or not at all.
//!
//! ```
//! let gate = limiter_actix::Gate::from_toml(r#"
//!     limits.per_ip = { rate = "100/s", burst = 200 }
//!     limits.login = { algorithm = "sliding_window", rate = "5/10min", key = "json:email" }
//!     backends.db = { timeout = "2s", concurrency = "auto" }   # with a circuit breaker
//!
//!     [routes]
//!     "*".limits = ["per_ip"]
//!     "POST /login".limits = ["login"]
//!     "GET /feed" = { backend = "db", fallback.body = "[]" }
//!     "/healthz".exempt = true
//! "#)?;
//! println!("{gate}"); // what applies to each route
//! # Ok::<(), limiter_actix::ConfigError>(())
//! ```
//!
//! | To | See |
//! | --- | --- |
//! | Choose an algorithm, a key, plans or bans | [`Limit`], [`KeyPart`], [`Plan`] |
//! | Count by user | Put an [`Identity`] in the request's extensions before the gate runs |
//! | Run behind a proxy | [`ClientConfig::trusted_proxies`]. Until then all its clients share one limit |
//! | Break the circuit, shed load or degrade | [`BackendConfig`], [`Config::shed`], [`Route`] |
//! | Charge what a request really cost | [`Limit::metered`], and [`Usage`] as a handler's argument |
//! | Check a limit in a handler | [`Gate::limit`]; return its refusal with `?` as a [`Rejection`] |
//! | Retry a vendor, and obey its `Retry-After` | [`Backend::retry`], [`Backend::pause`] |
//! | Change the rules while running | [`Gate::watch`], [`Gate::reload`] |
//! | Test without sleeping | [`ManualClock`] |
//!
//! # Cargo features
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `redis`, `redis-tls` | `[store]`, with which replicas share their limits, and `Lock` |
//! | `console` | `Console`: a page and an API that show who is flooding, and block or slow them |
//! | `reqwest` | `BackendMiddleware`, for calls that go out |
//! | `filters`, `cache` | `Filter` and `Cache`, against stampedes |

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
