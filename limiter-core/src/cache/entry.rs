//! A value in memory, and how long it is good for.

use std::sync::Arc;
use std::time::Duration;

use crate::values::time::Moment;

/// How long a value stays fresh, and how long it is kept at all. Both count from now.
#[derive(Debug, Clone, Copy)]
pub(super) struct Lifetimes {
    pub(super) fresh: Duration,
    pub(super) kept: Duration,
}

/// What this replica had heard of changes to a key when it read the key from Redis. The
/// change log defines the fields.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Version {
    pub(super) stripe: u16,
    pub(super) epoch: u16,
    pub(super) changes: u32,
}

#[derive(Debug, Clone)]
pub(super) struct CacheEntry<V> {
    /// The value is `None` for "not found".
    pub(super) value: Option<V>,
    pub(super) fresh_until: Moment,
    pub(super) kept_until: Moment,
    /// No reload starts before this.
    pub(super) reload_at: Moment,
    /// From this moment the entry has to be read from Redis again.
    pub(super) recheck_at: Moment,
    /// No change before this moment is missing from the value.
    pub(super) verified_at: Moment,
    pub(super) version: Version,
}

/// Gives the time until every key must expire.
pub(super) type ExpireIn = Arc<dyn Fn() -> Duration + Send + Sync>;

/// The builder's settings that concern time.
#[derive(Clone)]
pub(super) struct Timing {
    pub(super) fresh_for: Duration,
    pub(super) stale_for: Duration,
    pub(super) not_found_for: Duration,
    pub(super) jitter: f64,
    pub(super) expire_in: Option<ExpireIn>,
    pub(super) spread: Duration,
    pub(super) retry_after: Duration,
    pub(super) deadline: Duration,
    /// Without Redis this is `Duration::MAX`.
    pub(super) recheck_after: Duration,
}

impl Timing {
    /// The lifetimes of a new value, or of "not found". Jitter only shortens, so that no value is
    /// older than configured.
    pub(super) fn lifetimes(&self, found: bool) -> Lifetimes {
        let cut = self.jitter * fastrand::f64();
        let jittered = |span: Duration| {
            span.saturating_sub(span.min(Duration::from_secs(u32::MAX.into())).mul_f64(cut))
        };
        let (fresh, stale) = match found {
            true => (self.fresh_for, self.stale_for),
            false => (self.not_found_for.min(self.fresh_for), Duration::ZERO),
        };
        let fresh =
            jittered(fresh).min(self.expire_in.as_ref().map_or(Duration::MAX, |until| until()));
        Lifetimes { fresh, kept: fresh.saturating_add(jittered(stale)) }
    }

    /// An entry whose lifetimes start `now`, for a value that was asked for at `asked`.
    pub(super) fn entry<V>(
        &self,
        value: Option<V>,
        life: Lifetimes,
        version: Version,
        asked: Moment,
        now: Moment,
    ) -> CacheEntry<V> {
        let fresh_until = now + life.fresh;
        CacheEntry {
            value,
            fresh_until,
            kept_until: now + life.kept,
            reload_at: fresh_until + self.spread.mul_f64(fastrand::f64()),
            recheck_at: asked + self.recheck_after,
            verified_at: asked,
            version,
        }
    }
}
