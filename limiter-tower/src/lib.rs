//! Rate limits, circuit breakers and fallbacks as a tower layer, for axum and any other HTTP service.
//!
//! ```no_run
//! use std::net::SocketAddr;
//! use axum::{Router, routing::get};
//! use limiter_tower::{Gate, GateLayer};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let gate = Gate::per_ip("100/min")?;
//! let app = Router::new().route("/", get(|| async { "hello" })).layer(GateLayer::new(&gate));
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//! axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
//! # Ok(()) }
//! ```
//!
//! A handler can take a [`Usage`], the [`Decisions`] and the [`ClientAddress`] as arguments, and return
//! a refusal with `?` as a [`Rejection`].
//!
//! The client's address comes from axum's `ConnectInfo` or, with the cargo feature `tonic`, from
//! tonic's. Under another server, put the peer's
//! `SocketAddr` or a [`Peer`] in each request's extensions.

mod body;
mod client;
#[cfg(feature = "console")]
mod console;
mod extract;
mod replay;
mod request;
mod response;
mod servers;
mod service;
mod upload;
mod watched;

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

pub use self::body::GateBody;
#[cfg(feature = "reqwest")]
pub use self::client::BackendMiddleware;
pub use self::client::{BackendLayer, BackendService};
pub use self::extract::{ClientAddress, Decisions, Rejection, Usage};
pub use self::request::extension;
pub use self::response::respond;
pub use self::service::{GateLayer, GateService, ResponseFuture};
#[cfg(feature = "console")]
pub use {self::console::console, limiter_core::Console};
