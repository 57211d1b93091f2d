//! Every metric, with its help text. `docs/operations.md` lists the labels.

use super::series::{
    CounterHandles as Counter, GaugeHandles as Gauge, HistogramHandles as Histogram, Metric,
};

macro_rules! catalog {
    ($($constant:ident: $kind:ident $name:literal $help:literal;)+) => {$(
        pub(crate) const $constant: Metric<$kind> = Metric::new(concat!("limiter_", $name), $help);
    )+};
}

catalog! {
    ADMITTED: Counter "admitted_total" "Requests that reached their handler.";
    REFUSED: Counter "refused_total" "Requests that got a refusal.";
    DEGRADED: Counter "degraded_total" "Requests that got a stale copy or a fallback.";
    OVER_SHARE: Counter "over_share_total" "Requests that were not served because their caller took more than its share, or kept failing.";
    LAG: Gauge "lag_seconds" "How far the slowest async runtime is behind with its work.";
    SHEDDING: Gauge "shedding" "Whether requests are being shed for lag: 1 or 0.";
    UNREADABLE_ADDRESSES: Counter "unreadable_addresses_total" "Requests whose trusted proxy sent an entry that is no address.";
    RELOADS: Counter "reloads_total" "Attempts to change the rules.";

    DECISIONS: Counter "decisions_total" "Decisions of each limit.";
    WAIT: Histogram "wait_seconds" "Delays imposed by a leaky bucket.";
    KEYS: Gauge "keys" "Keys that a limit holds in memory.";
    EVICTED: Counter "evicted_total" "Keys dropped at max_keys to make room for new ones.";
    OVERFLOW: Counter "overflow_total" "Charges to a shared overflow bucket at max_keys.";

    BREAKER_STATE: Gauge "breaker_state" "A circuit breaker: 0 closed, 1 probing, 2 open.";
    BREAKER_OPENED: Counter "breaker_opened_total" "Times that a circuit breaker opened.";
    BREAKER_CUT_OFF: Gauge "breaker_cut_off" "Callers that a breaker has cut off while it serves the others.";
    SLOTS_IN_FLIGHT: Gauge "slots_in_flight" "A backend's slots in use.";
    SLOTS_LIMIT: Gauge "slots_limit" "The slots that a backend has.";
    SLOTS_QUEUED: Gauge "slots_queued" "Calls that are waiting for a slot.";
    SLOTS_EXPIRED: Counter "slots_expired_total" "Slots taken back at max_hold.";
    RETRIES: Counter "retries_total" "Retries that a backend's budget granted or denied.";
    PAUSES: Counter "pauses_total" "Times that a backend was paused.";

    STORE_LATENCY: Histogram "store_latency_seconds" "Round trips to Redis.";
    STORE_UP: Gauge "store_up" "Whether a Redis server is in use: 1, or 0 during an outage.";
    STORE_OUTAGES: Counter "store_outages_total" "Times that a Redis server became unavailable.";
    STORE_ERRORS: Counter "store_errors_total" "Calls to Redis that failed.";
    OUTAGE_DECISIONS: Counter "outage_decisions_total" "Requests that followed on_outage.";
    CORRECTIONS_DROPPED: Counter "corrections_dropped_total" "Debts and refunds that never reached Redis.";

    CACHE_GETS: Counter "cache_gets_total" "Reads of a cache.";
    CACHE_LOADS: Counter "cache_loads_total" "Loads of a cache.";
    FILTER_STATE: Gauge "filter_state" "A filter: 0 ready, 1 rebuilding, 2 unbuilt, 3 unreachable.";
}
