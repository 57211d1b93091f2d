//! Tells overload from lag that passes by itself.
//!
//! A round serves what arrived during the one before. So rounds grow under overload, and shrink after a
//! burst. A *silence*, in which no request begins or ends, is a paused process or one slow handler: it
//! is not load, and excuses long rounds while what piled up in it is worked off.

use std::time::Duration;

use crate::values::time::Moment;

/// A round this short shows that the runtime had nothing to do.
pub(super) const ON_TIME: Duration = Duration::from_millis(3);
/// A burst of up to this much work is never shed.
const PERSISTS: Duration = Duration::from_millis(350);
/// A round is deep if it has this many requests, which chance seldom brings at 70% load.
const DEEP_REQUESTS: u32 = 22;
/// A shorter round than this is never deep.
const SHORTEST_DEEP: Duration = Duration::from_millis(100);
/// A round of this length is deep however few its requests are.
const ALWAYS_DEEP: Duration = Duration::from_secs(1);
/// Rounds of half that depth are overload once they have gone on for this long, as they do when a
/// fixed number of clients keeps the runtime full.
const STANDING: Duration = Duration::from_secs(1);
/// At 80% load, what piles up in a silence takes this many times as long to work off.
const RECOVERY: u32 = 4;

/// The length of a deep round, for requests of this `cost`.
pub(super) fn deep_round(cost: Duration) -> Duration {
    (cost * DEEP_REQUESTS).clamp(SHORTEST_DEEP, ALWAYS_DEEP)
}

/// A stretch of time in which every round has been late.
#[derive(Debug)]
pub(super) struct Backlog {
    since: Moment,
    requests: u32,
    longest_silence: Duration,
    /// The last round, less its silence.
    last_work: Duration,
    /// The latest beat that ended a round of under half the depth.
    shallow_at: Moment,
}

impl Backlog {
    pub(super) fn new(since: Moment, silence: Duration) -> Self {
        Self {
            since,
            requests: 0,
            longest_silence: silence,
            last_work: Duration::ZERO,
            shallow_at: since,
        }
    }

    fn work(&self, now: Moment) -> Duration {
        now.since(self.since).saturating_sub(self.longest_silence)
    }

    /// The runtime's time for each request.
    pub(super) fn cost(&self, now: Moment) -> Duration {
        self.work(now) / self.requests.max(1)
    }

    pub(super) fn end_round(&mut self, round: Duration, silence: Duration, now: Moment) {
        self.longest_silence = self.longest_silence.max(silence);
        self.last_work = round.saturating_sub(silence);
        if round < deep_round(self.cost(now)) / 2 {
            self.shallow_at = now;
        }
    }

    /// Counts a request that finds this `lag`, with `silence` in it.
    pub(super) fn is_overload(&mut self, lag: Duration, silence: Duration, now: Moment) -> bool {
        self.requests = self.requests.saturating_add(1);
        self.longest_silence = self.longest_silence.max(silence);
        let work = lag.saturating_sub(silence).max(self.last_work);
        let is_deep = work > deep_round(self.cost(now)) + self.longest_silence * RECOVERY;
        let has_stood =
            now.since(self.shallow_at) > STANDING + self.longest_silence * (1 + RECOVERY);
        (is_deep && self.work(now) >= PERSISTS) || has_stood
    }
}
