//! Kills and freezes Redis by turns.

use std::thread::sleep;
use std::time::{Duration, Instant};

use limiter_testkit::RedisServer;
use parking_lot::Mutex;

/// How long Redis stays healthy, dead or frozen. Longer than the 2 s that a gate may take to return.
const PHASE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Default)]
pub(crate) struct Faults {
    pub(crate) kills: u64,
    pub(crate) restarts: u64,
    pub(crate) freezes: u64,
}

/// Blocks for as many rounds as fit before `end`, and leaves the server healthy.
pub(crate) fn inflict(redis: &RedisServer, faults: &Mutex<Faults>, end: Instant) {
    while Instant::now() + PHASE * 4 < end {
        sleep(PHASE);
        faults.lock().kills += 1;
        redis.kill();
        sleep(PHASE);
        redis.restart();
        faults.lock().restarts += 1;
        sleep(PHASE);
        faults.lock().freezes += 1;
        redis.freeze();
        sleep(PHASE);
        redis.thaw();
    }
}
