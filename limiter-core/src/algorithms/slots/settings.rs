//! What users say about slots.

use std::time::Duration;

/// How many calls a backend may have in flight.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Concurrency {
    /// A fixed number of calls.
    Fixed(u32),
    /// As many calls as it serves without a long queue, found from its latency.
    Auto,
}

/// Who is shed first when the process or a backend is overloaded.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Shed first.
    Low,
    /// Shed after low priority.
    #[default]
    Normal,
    /// Shed last.
    High,
}

/// The settings of a [`Pool`](super::Pool).
#[derive(Debug, Clone, Copy)]
pub(crate) struct PoolSettings {
    pub(crate) concurrency: Concurrency,
    pub(crate) max_hold: Duration,
    /// A queue in which every request may wait. It replaces the pool's own rules for waiting.
    pub(crate) queue: Option<QueueSize>,
    pub(crate) warm_up: Option<Duration>,
}

impl PoolSettings {
    pub(crate) const UNLIMITED: Self = Self {
        concurrency: Concurrency::Fixed(u32::MAX),
        max_hold: Duration::MAX,
        queue: None,
        warm_up: None,
    };
}

/// How many may wait, and for how long.
#[derive(Debug, Clone, Copy)]
pub(crate) struct QueueSize {
    pub(crate) places: usize,
    pub(crate) max_wait: Duration,
}
