//! A gate's state at one moment, for a status page.

use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use super::handle::Gate;
use crate::algorithms::breaker::BreakerState;
use crate::backend::{Backend, Load};
use crate::overload;
use crate::values::time::seconds_up;

/// A gate's state at one moment, from [`Gate::snapshot`]. It holds no key, user or password.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The limits, sorted by name.
    pub limits: Vec<LimitSnapshot>,
    /// The backends, sorted by name.
    pub backends: Vec<BackendSnapshot>,
    /// The lag, and what was refused for it or for fairness.
    pub overload: OverloadSnapshot,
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
    /// The requests that are waiting for a leaky bucket's turns in this process.
    pub waiting: usize,
    /// The keys held in memory.
    pub keys: usize,
    /// The charges that went to an overflow bucket.
    pub overflowed: u64,
    /// The number of replicas that share the limit; `None` unless it is in Redis.
    pub replicas: Option<u64>,
    /// The busy keys that this replica has leases for.
    pub leases: usize,
}

/// One backend in a [`Snapshot`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct BackendSnapshot {
    /// The name in the configuration.
    pub name: String,
    /// The state of the backend's breaker.
    pub breaker: BreakerState,
    /// The callers that the breaker has cut off while it serves the others.
    pub cut_off: usize,
    /// [`Backend::paused_for`] in seconds, rounded up; 0 without a pause.
    pub paused_seconds: u64,
    /// The use of the backend's slots.
    #[serde(flatten)]
    pub load: Load,
}

/// Overload in a [`Snapshot`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct OverloadSnapshot {
    /// How far the slowest runtime of the process is behind. It is measured only while requests come
    /// that could be shed.
    pub lag_seconds: f64,
    /// Whether any runtime is shedding.
    pub shedding: bool,
    /// The requests that this gate has shed for lag.
    pub shed: u64,
    /// The requests that it has not served because their caller was
    /// [over its share](crate::Refusal::is_over_share).
    pub over_share: u64,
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
            quota: limit.plans.base.tier.quota.to_string(),
            shadow: limit.shadow,
            refused: limit.store.keys.state.refusals(),
            waiting: limit.turns.waiting(),
            keys: limit.store.keys.state.keys(),
            overflowed: limit.store.keys.state.overflowed(),
            leases: limit.store.keys.shared.as_ref().map_or(0, |shared| shared.leases()),
            replicas: limit.store.keys.shared.as_ref().map(|shared| shared.replicas()),
        });
        let backends =
            rules.backends.iter().map(|rule| Backend::of(rule.state.clone())).map(|backend| {
                BackendSnapshot {
                    name: backend.name().to_owned(),
                    breaker: backend.breaker_state(),
                    cut_off: backend.cut_off(),
                    paused_seconds: backend.paused_for().map_or(0, seconds_up),
                    load: backend.load(),
                }
            });
        let store = rules.redis.as_ref().map(|redis| {
            let error = redis.outage().map(|error| error.to_string());
            StoreSnapshot { up: error.is_none(), error }
        });

        let ((lag, shedding), counts) = (overload::worst(), &rules.context.overload);
        Snapshot {
            overload: OverloadSnapshot {
                lag_seconds: lag.as_secs_f64(),
                shedding,
                shed: counts.shed.load(Relaxed),
                over_share: counts.over_share.load(Relaxed),
            },
            limits: limits.collect(),
            backends: backends.collect(),
            store,
            reloads: rules.version,
            reload_error: self.0.sources.lock().error.as_ref().map(ToString::to_string),
        }
    }
}
