//! `Limiter::wait`: pacing, deadlines and waiters that leave.

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::future::join_all;
use limiter_core::{Clock, Decision, Limiter};
use tokio::time::Instant;

use crate::support::*;

fn join(limiter: &Limiter) -> Started<'_, Decision> {
    Started::new(limiter.wait((), 1, Duration::MAX))
}

#[test]
fn an_idle_leaky_bucket_earns_no_credit() {
    let (limiter, time) = manual(leaky(10, SECOND, 5));
    assert!(limiter.check(()).is_allowed());
    time.advance(HOUR);
    for turn in 0..6 {
        let mut waiter = join(&limiter);
        assert!(waiter.ends_after(&time, ms(100 * turn)), "{turn}");
        assert!(waiter.output().unwrap().is_allowed());
    }
    for _ in 0..4 {
        assert_eq!(join(&limiter).output().unwrap().retry_after(), Some(ms(100)));
    }
}

#[test]
fn a_saturated_leaky_bucket_releases_its_rate_above_a_thousand_a_second() {
    for (rate, millis) in [(1_500, 10_000), (5_000, 10_000), (300_000, 200)] {
        let queue = rate / 500;
        let (limiter, time) = manual(leaky(rate, SECOND, queue));
        let (mut waiters, mut released) = (VecDeque::new(), 0_u64);
        for _ in 0..millis {
            waiters.extend((waiters.len() as u64..queue).map(|_| join(&limiter)));
            time.advance(ms(1));
            while let Some(decision) = waiters.front_mut().and_then(Started::output) {
                assert!(decision.is_allowed());
                waiters.pop_front();
                released += 1;
            }
        }
        assert!(released.abs_diff(rate * millis / 1_000) <= 1, "{released} at {rate}/s");
    }
}

#[tokio::test(start_paused = true)]
async fn timers_that_tick_each_millisecond_do_not_cap_the_rate() {
    let limiter = Limiter::builder(leaky(5_000, SECOND, 50)).clock(Clock::tokio()).build().unwrap();
    let end = Instant::now() + 2 * SECOND;
    let client = async || {
        let mut released = 0;
        while limiter.wait((), 1, SECOND).await.is_allowed() && Instant::now() <= end {
            released += 1;
        }
        released
    };
    let released: u32 = join_all((0..25).map(|_| client())).await.into_iter().sum();
    assert!(released.abs_diff(10_000) <= 10, "{released}");
}

#[test]
fn a_check_does_not_jump_the_queue() {
    let (limiter, _) = manual(leaky(10, SECOND, 5));
    let _waiters = [join(&limiter), join(&limiter)];
    assert_eq!(limiter.check(()).retry_after(), Some(ms(200)));
}

#[test]
fn a_token_bucket_waits_only_for_what_is_missing() {
    let (limiter, time) = manual(token(1, SECOND, 5));
    assert!(Started::new(limiter.wait((), 4, MINUTE)).ends_after(&time, Duration::ZERO));
    assert!(Started::new(limiter.wait((), 3, MINUTE)).ends_after(&time, 2 * SECOND));
    assert!(join(&limiter).ends_after(&time, 3 * SECOND));
}

#[test]
fn a_turn_beyond_the_deadline_is_refused_at_once_and_uncharged() {
    for quota in [token(1, SECOND, 1), leaky(1, SECOND, 5)] {
        let (limiter, time) = manual(quota);
        assert!(limiter.check(()).is_allowed());
        assert!(!Started::new(limiter.wait((), 1, SECOND - NANO)).output().unwrap().is_allowed());
        assert!(Started::new(limiter.wait((), 1, SECOND)).ends_after(&time, SECOND));
    }
}

#[test]
fn waiters_cancelled_in_any_order_never_bring_a_release_too_early() {
    // A place is given back only while it is the last one.
    for (order, leaves_at) in [
        ([2, 1, 0], 1),
        ([2, 0, 1], 2),
        ([0, 2, 1], 2),
        ([1, 2, 0], 3),
        ([1, 0, 2], 3),
        ([0, 1, 2], 3),
    ] {
        let (limiter, time) = manual(leaky(1, SECOND, 3));
        assert!(limiter.check(()).is_allowed());
        let mut waiters = [(); 3].map(|()| Some(join(&limiter)));
        time.advance(ms(100));
        order.into_iter().for_each(|index| waiters[index] = None);
        assert!(join(&limiter).ends_after(&time, leaves_at * SECOND - ms(100)), "{order:?}");
    }
}

#[test]
fn a_waiter_that_leaves_the_middle_hands_its_turn_to_nobody() {
    let (limiter, time) = manual(leaky(1, SECOND, 5));
    let [_first, middle, mut last] = [(); 3].map(|()| join(&limiter));
    drop(middle);
    assert!(last.ends_after(&time, 2 * SECOND));
    assert!(join(&limiter).ends_after(&time, 3 * SECOND));
}

#[test]
fn a_cancelled_wait_on_a_token_bucket_costs_nothing() {
    let (limiter, _) = manual(token(1, SECOND, 5));
    assert!(limiter.check_cost((), 4).is_allowed());
    assert!(Started::new(limiter.wait((), 5, MINUTE)).output().is_none());
    assert_eq!(passes(&limiter, (), 5), 1);
}
