//! A gate's state at one moment, for a status page.

use serde::Serialize;

use super::Gate;
use crate::algorithms::breaker::BreakerState;
use crate::backend::Load;

/// From [`Gate::snapshot`]. It holds no key, user or password.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// By name.
    pub limits: Vec<LimitSnapshot>,
    /// By name.
    pub backends: Vec<BackendSnapshot>,
    /// `None` if the gate counts in memory.
    pub store: Option<StoreSnapshot>,
    /// The reloads that took effect.
    pub reloads: u64,
    /// Why the latest reload did not, if it did not.
    pub reload_error: Option<String>,
}

/// One limit in a [`Snapshot`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct LimitSnapshot {
    /// Its name.
    pub name: String,
    /// Its base quota, in words.
    pub quota: String,
    /// Whether it only reports.
    pub shadow: bool,
    /// The requests that it has refused in this process or, as a shadow, would have.
    pub refused: u64,
    /// The keys held in memory.
    pub keys: usize,
    /// The charges that went to an overflow bucket.
    pub overflowed: u64,
    /// The fleet size, if it is counted in Redis.
    pub replicas: Option<u64>,
}

/// One backend in a [`Snapshot`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct BackendSnapshot {
    /// Its name.
    pub name: String,
    /// Its breaker.
    pub breaker: BreakerState,
    /// Its slots.
    #[serde(flatten)]
    pub load: Load,
}

/// Redis in a [`Snapshot`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct StoreSnapshot {
    /// Whether every master is in use.
    pub up: bool,
    /// Why one is not.
    pub error: Option<String>,
}

impl Gate {
    /// The state of every limit and backend, and of the store. It does not call Redis.
    pub fn snapshot(&self) -> Snapshot {
        let rules = self.0.rules.load();
        let limits = rules.limits.iter().map(|limit| LimitSnapshot {
            name: limit.meter.name.to_string(),
            quota: limit.levels[0].to_string(),
            shadow: limit.shadow,
            refused: limit.meter.refusals(),
            keys: limit.meter.table.keys(),
            overflowed: limit.meter.table.overflowed(),
            replicas: limit.meter.replicas(),
        });
        let backends = rules.backends.iter().map(|backend| BackendSnapshot {
            name: backend.name().to_owned(),
            breaker: backend.breaker_state(),
            load: backend.load(),
        });
        #[cfg(feature = "redis")]
        let store = rules.context.redis.as_ref().map(|redis| {
            let error = redis.outage().map(|error| error.to_string());
            StoreSnapshot { up: error.is_none(), error }
        });
        #[cfg(not(feature = "redis"))]
        let store = None;
        let reloads = self.0.reloads.lock();
        Snapshot {
            limits: limits.collect(),
            backends: backends.collect(),
            store,
            reloads: reloads.count,
            reload_error: reloads.error.as_ref().map(ToString::to_string),
        }
    }
}
