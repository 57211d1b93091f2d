//! Any schedule of requests, against models that count tokens instead of time.

use std::time::Duration;

use limiter_testkit::proptest_config;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::support::*;

/// In the models a token is `period` in nanoseconds, and a nanosecond refills `count`.
#[derive(Debug, Clone)]
struct Schedule {
    count: u64,
    period: Duration,
    /// The burst, or the queue plus 1.
    size: u64,
    requests: Vec<Request>,
}

#[derive(Debug, Clone, Copy)]
struct Request {
    pause: Duration,
    cost: u64,
}

impl Schedule {
    fn tokens(&self, tokens: u64) -> u128 {
        u128::from(tokens) * self.period.as_nanos()
    }

    fn refill(&self, span: Duration) -> u128 {
        u128::from(self.count) * span.as_nanos()
    }

    fn time_to_refill(&self, amount: u128) -> Duration {
        Duration::from_nanos(amount.div_ceil(self.count.into()) as u64)
    }

    /// Whether no stretch of `passed` holds more than the burst and what refilled meanwhile.
    fn bounds(&self, passed: &[Passed], burst: u64) -> bool {
        (0..passed.len()).all(|first| {
            let mut total = 0;
            passed[first..].iter().all(|last| {
                total += last.cost;
                self.tokens(total) <= self.tokens(burst) + self.refill(last.at - passed[first].at)
            })
        })
    }
}

struct Passed {
    at: Duration,
    cost: u64,
}

fn schedules() -> impl Strategy<Value = Schedule> {
    let count = prop_oneof![1..10_u64, 1..=1_000_000_000_u64, Just(1_000_000_000)];
    let period = select(vec![SECOND, ms(2_500), MINUTE, DAY, YEAR]);
    let request = (prop_oneof![Just(0), 0..=8_u32], 0..2_u32, any::<Option<Index>>());
    (count, period, 1..20_u64, vec(request, 1..60)).prop_map(|(count, period, size, requests)| {
        let request = |(quarters, nanos, cost): (u32, u32, Option<Index>)| Request {
            pause: period * quarters / 4 / count as u32 + nanos * NANO,
            cost: cost.map_or(1, |cost| cost.index(size as usize + 2) as u64),
        };
        Schedule { count, period, size, requests: requests.into_iter().map(request).collect() }
    })
}

proptest! {
    #![proptest_config(proptest_config(400))]

    #[test]
    fn a_token_bucket_admits_just_what_the_model_does(schedule in schedules()) {
        let (limiter, time) = manual(token(schedule.count, schedule.period, schedule.size));
        let full = schedule.tokens(schedule.size);
        let (mut level, mut at, mut passed) = (full, Duration::ZERO, Vec::new());
        for &Request { pause, cost } in &schedule.requests {
            time.advance(pause);
            at += pause;
            level = full.min(level + schedule.refill(pause));
            let decision = limiter.check_cost((), cost);
            prop_assert_eq!(decision.is_allowed(), schedule.tokens(cost) <= level);
            if decision.is_allowed() {
                level -= schedule.tokens(cost);
                passed.push(Passed { at, cost });
            }
            prop_assert_eq!(u128::from(decision.remaining()), level / schedule.tokens(1));
            prop_assert_eq!(decision.reset_after(), schedule.time_to_refill(full - level));
        }
        prop_assert!(schedule.bounds(&passed, schedule.size));
    }

    #[test]
    fn a_leaky_bucket_releases_just_when_the_model_does(schedule in schedules()) {
        let queue = schedule.size - 1;
        let (limiter, time) = manual(leaky(schedule.count, schedule.period, queue));
        let (mut queued, mut at, mut passed) = (0_u128, Duration::ZERO, Vec::new());
        for &Request { pause, cost } in &schedule.requests {
            time.advance(pause);
            at += pause;
            queued = queued.saturating_sub(schedule.refill(pause));
            let admitted = cost <= schedule.size && queued <= schedule.tokens(queue);
            let delay = schedule.time_to_refill(if admitted { queued } else { 0 });
            let mut waiter = Started::new(limiter.wait((), cost, Duration::MAX));
            prop_assert!(waiter.ends_after(&time, delay));
            prop_assert_eq!(waiter.output().unwrap().is_allowed(), admitted);
            if admitted {
                queued += schedule.tokens(cost);
                passed.push(Passed { at: at + delay, cost });
            }
        }
        // One request leaves as a whole, and its time is rounded up by less than a token's.
        let largest = passed.iter().map(|passed| passed.cost).max().unwrap_or(0);
        prop_assert!(schedule.bounds(&passed, largest + 1));
    }

    #[test]
    fn whoever_obeys_retry_after_passes_and_no_sooner(schedule in schedules(), is_leaky: bool) {
        let Schedule { count, period, size, requests } = schedule;
        let quota = if is_leaky { leaky(count, period, size) } else { token(count, period, size) };
        let (limiter, time) = manual(quota);
        // Few enough that a token a year stays within the clock's range.
        for Request { pause, cost } in requests.into_iter().take(10) {
            time.advance(pause);
            if let Some(wait) = limiter.check_cost((), cost).retry_after() {
                time.advance(wait - NANO);
                prop_assert!(!limiter.check_cost((), cost).is_allowed());
                time.advance(NANO);
                prop_assert!(limiter.check_cost((), cost).is_allowed());
            }
        }
    }

    #[test]
    fn no_key_that_is_over_half_spent_is_forgiven_at_max_keys(schedule in schedules(), max_keys in 1..3_u64) {
        let quota = token(schedule.count, schedule.period, schedule.size);
        let (limiter, time) = capped(quota, max_keys);
        let left = || [0, 1, 2, 3].map(|key| limiter.peek(key).remaining());
        for (index, &Request { pause, cost }) in schedule.requests.iter().enumerate() {
            time.advance(pause);
            let before = left();
            let _ = limiter.check_cost((index / 3 + cost as usize) % before.len(), cost);
            for (before, after) in before.into_iter().zip(left()) {
                // `remaining` is rounded down, so up to one token more may be left.
                prop_assert!(after <= before || 2 * (before + 1) > schedule.size);
            }
            prop_assert!(limiter.keys() as u64 <= max_keys);
        }
    }
}
