//! The sliding window against a list of every request.

use std::time::Duration;

use limiter_core::Quota;
use limiter_testkit::proptest_config;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::*;

fn window(count: u64, length: Duration) -> Quota {
    Quota::sliding_window(count, length).unwrap()
}

/// The requests that have passed, each with its time and its cost.
#[derive(Default)]
struct Log(Vec<(Duration, u64)>);

impl Log {
    /// What was spent in the minute up to `now`.
    fn spent(&self, now: Duration) -> u64 {
        self.0.iter().rev().take_while(|(at, _)| *at + MINUTE > now).map(|(_, cost)| cost).sum()
    }

    /// The first time from `now` on when at most `spent` is.
    fn time_until(&self, spent: u64, now: Duration) -> Duration {
        let mut times = [now].into_iter().chain(self.0.iter().map(|(at, _)| *at + MINUTE));
        times.find(|at| *at >= now && self.spent(*at) <= spent).unwrap() - now
    }
}

/// Pauses that often add up to the window exactly, or miss it by a nanosecond.
fn pauses() -> impl Strategy<Value = Duration> {
    prop_oneof![
        4 => Just(Duration::ZERO),
        3 => select(vec![NANO, 10 * SECOND, 10 * SECOND - NANO, 30 * SECOND, MINUTE]),
        1 => (0..70_000_u64).prop_map(ms),
    ]
}

#[test]
fn a_small_window_is_exact_in_its_verdicts_and_its_waits() {
    let count = prop_oneof![1..=8_u64, select(&[100, 128])];
    proptest!(proptest_config(300), |(count in count, steps in vec((pauses(), 0..=10_u64), 1..200))| {
        let ((limiter, time), mut log, mut now) = (manual(window(count, MINUTE)), Log::default(), Duration::ZERO);
        for (pause, cost) in steps {
            time.advance(pause);
            now += pause;
            let (decision, fits) = (limiter.check_cost("ann", cost), log.spent(now) + cost <= count);
            log.0.extend(fits.then_some((now, cost)));
            let wait = (!fits && cost <= count).then(|| log.time_until(count - cost, now));
            prop_assert_eq!((decision.is_allowed(), decision.retry_after()), (fits, wait));
            prop_assert_eq!(decision.remaining(), count - log.spent(now));
            prop_assert_eq!(decision.reset_after(), log.time_until(0, now));
        }
    });
}

#[test]
fn a_large_window_never_passes_more_and_hardly_less_than_an_exact_one() {
    // Bursts that repeat once a window are the worst case for a count that is kept in slices of time.
    let gaps = select(vec![Duration::ZERO, NANO, ms(1), ms(17), ms(200)]);
    let shapes = (select(&[129_u64, 257, 1_000, 2_500]), 1..=6_u64, gaps, select(&[1, 2, 3, 7]));
    proptest!(proptest_config(40), |((count, halves, gap, bursts_per_window) in shapes)| {
        let (limiter, time) = manual(window(count, MINUTE));
        let (mut ours, mut exact, mut now) = (Log::default(), Log::default(), Duration::ZERO);
        let has_room = |log: &Log, now| log.0.iter().rev().nth(count as usize - 1).is_none_or(|(at, _)| *at + MINUTE <= now);
        for burst in 0..12 * bursts_per_window {
            let start = MINUTE * burst / bursts_per_window;
            for request in 0..(count * halves / 2) as u32 / bursts_per_window {
                let at = now.max(start + gap * request);
                time.advance(at - now);
                now = at;
                if limiter.check("ann").is_allowed() {
                    prop_assert!(has_room(&ours, now));
                    ours.0.push((now, 1));
                }
                if has_room(&exact, now) {
                    exact.0.push((now, 1));
                }
            }
        }
        prop_assert!(100 * ours.0.len() >= 97 * exact.0.len(), "{} of {}", ours.0.len(), exact.0.len());
    });
}

#[test]
fn the_wait_of_a_large_window_is_true() {
    let (limiter, time) = manual(window(1_000, MINUTE));
    for _ in 0..5_000 {
        if let Some(wait) = limiter.check_cost("ann", 3).retry_after() {
            time.advance(wait - NANO);
            assert!(!limiter.check_cost("ann", 3).is_allowed());
            time.advance(NANO);
            assert!(limiter.check_cost("ann", 3).is_allowed());
        }
        time.advance(ms(7));
    }
}

#[test]
fn a_waiter_passes_when_the_window_has_room_unless_that_is_too_late() {
    let (limiter, time) = manual(window(1, MINUTE));
    assert!(limiter.check("ann").is_allowed());
    let mut hasty = Started::new(limiter.wait("ann", 1, MINUTE - NANO));
    assert_eq!(hasty.output().unwrap().retry_after(), Some(MINUTE));
    let mut patient = Started::new(limiter.wait("ann", 1, MINUTE));
    assert!(patient.ends_after(&time, MINUTE));
    assert!(patient.output().unwrap().is_allowed());
}

#[test]
fn keys_are_dropped_once_their_window_is_empty_and_a_flood_forgives_nobody() {
    let (limiter, time) = capped(window(4, MINUTE), 100);
    assert_eq!(passes(&limiter, "ann", 9), 4);
    (0..10_000).for_each(|key| _ = limiter.check(key));
    assert!(limiter.keys() <= 100 && !limiter.check("ann").is_allowed());
    time.advance(MINUTE);
    (0..1_000).for_each(|key| _ = limiter.peek(key));
    assert_eq!(limiter.keys(), 0);
}
