//! A gate's state at one moment, for a status page.

use serde::Serialize;

use super::handle::Gate;
use crate::algorithms::breaker::BreakerState;
use crate::backend::{Backend, Load};

/// A gate's state at one moment, from [`Gate::snapshot`]. It holds no key, user or password.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The limits, sorted by name.
    pub limits: Vec<LimitSnapshot>,
    /// The backends, sorted by name.
    pub backends: Vec<BackendSnapshot>,
    /// The store; `None` if the gate counts in memory.
    pub store: Option<StoreSnapshot>,
    /// The reloads that took effect.
    pub reloads: u64,
    /// Why the latest reload was rejected, if it was.
    pub reload_error: Option<String>,
}

/// One limit in a [`Snapshot`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct LimitSnapshot {
    /// The name in the configuration.
    pub name: String,
    /// The limit's base quota, in words.
    pub quota: String,
    /// Whether the limit has `shadow = true`, and so refuses nothing.
    pub shadow: bool,
    /// The requests that it has refused in this process or, as a shadow, would have.
    pub refused: u64,
    /// The keys held in memory.
    pub keys: usize,
    /// The charges that went to an overflow bucket.
    pub overflowed: u64,
    /// The number of replicas that share the limit; `None` unless it is in Redis.
    pub replicas: Option<u64>,
}

/// One backend in a [`Snapshot`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct BackendSnapshot {
    /// The name in the configuration.
    pub name: String,
    /// The state of the backend's breaker.
    pub breaker: BreakerState,
    /// The use of the backend's slots.
    #[serde(flatten)]
    pub load: Load,
}

/// Redis in a [`Snapshot`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct StoreSnapshot {
    /// Whether every master is healthy.
    pub up: bool,
    /// Why a master is unhealthy, if one is.
    pub error: Option<String>,
}

impl Gate {
    /// The state of every limit and backend, and of the store. It does not call Redis.
    pub fn snapshot(&self) -> Snapshot {
        let rules = self.0.rules.load();
        let limits = rules.limits.iter().map(|limit| LimitSnapshot {
            name: limit.name().to_string(),
            quota: limit.base.to_string(),
            shadow: limit.shadow,
            refused: limit.store.state.refusals(),
            keys: limit.store.state.keys(),
            overflowed: limit.store.state.overflowed(),
            replicas: limit.store.shared.as_ref().map(|shared| shared.replicas()),
        });
        let backends =
            rules.backends.iter().map(|rule| Backend(rule.state.clone())).map(|backend| {
                BackendSnapshot {
                    name: backend.name().to_owned(),
                    breaker: backend.breaker_state(),
                    load: backend.load(),
                }
            });
        let store = rules.redis.as_ref().map(|redis| {
            let error = redis.outage().map(|error| error.to_string());
            StoreSnapshot { up: error.is_none(), error }
        });

        Snapshot {
            limits: limits.collect(),
            backends: backends.collect(),
            store,
            reloads: rules.version,
            reload_error: self.0.sources.lock().error.as_ref().map(ToString::to_string),
        }
    }
}
