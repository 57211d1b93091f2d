//! The arithmetic of a `Limiter`, on a clock that the test moves.

use std::time::Duration;

use limiter_core::{ConfigError, Limiter, Quota, Reason};

use crate::support::*;

#[test]
fn a_rested_bucket_holds_no_more_than_a_new_one() {
    let (limiter, time) = manual(token(5, SECOND, 5));
    assert_eq!(passes(&limiter, "ann", 5), 5);
    time.advance(2 * SECOND);
    assert_eq!(passes(&limiter, "ann", 7), 5);
    assert_eq!(passes(&limiter, "new", 7), 5);
}

#[test]
fn remaining_is_what_will_pass() {
    let (limiter, time) = manual(token(5, MINUTE, 5));
    assert_eq!(passes(&limiter, "ann", 5), 5);
    time.advance(36 * SECOND);
    let decision = limiter.check("ann");
    assert!(decision.is_allowed());
    assert_eq!((decision.limit(), decision.remaining()), (5, 2));
    assert_eq!(decision.reset_after(), 36 * SECOND);
    assert_eq!(passes(&limiter, "ann", 5), 2);
}

#[test]
fn a_cost_above_the_burst_can_never_fit() {
    for quota in [token(5, SECOND, 5), leaky(5, SECOND, 4)] {
        let (limiter, _) = manual(quota);
        for cost in [6, u64::MAX] {
            let waited = *Started::new(limiter.wait("ann", cost, Duration::MAX)).output().unwrap();
            for decision in [limiter.check_cost("ann", cost), waited] {
                let refusal = decision.refusal().unwrap();
                assert_eq!((refusal.reason(), refusal.retry_after()), (Reason::CostTooHigh, None));
            }
        }
        assert!(limiter.check_cost("ann", 5).is_allowed());
    }
}

#[test]
fn a_refused_cost_is_not_charged() {
    let (limiter, _) = manual(token(1, SECOND, 10));
    assert_eq!(limiter.check_cost("ann", 7).remaining(), 3);
    let refusal = limiter.check_cost("ann", 5).refusal().unwrap();
    assert_eq!((refusal.reason(), refusal.retry_after()), (Reason::RateLimited, Some(2 * SECOND)));
    assert_eq!(limiter.check_cost("ann", 0).remaining(), 3);
    assert_eq!(passes(&limiter, "ann", 5), 3);
}

#[test]
fn waits_are_not_rounded_to_whole_tokens() {
    let (limiter, time) = manual(token(1, 10 * SECOND, 1));
    assert!(limiter.check("ann").is_allowed());
    time.advance(ms(5_100));
    assert_eq!(limiter.check("ann").retry_after(), Some(ms(4_900)));
    time.advance(ms(4_899));
    assert_eq!(limiter.check("ann").retry_after(), Some(ms(1)));
    time.advance(ms(1));
    assert!(limiter.check("ann").is_allowed());
}

#[test]
fn a_new_key_passes_at_any_uptime() {
    let (limiter, time) = manual(token(3, SECOND, 1));
    for key in 0..10_000 {
        time.advance(Duration::from_nanos(key * 100_000_000_003 + 1));
        assert!(limiter.check(key).is_allowed(), "{key}");
    }
}

#[test]
fn refills_are_exact_from_one_a_year_to_a_billion_a_second() {
    let slow = [(1, YEAR), (7, YEAR), (1_000, DAY)];
    let fast = [3, 1_500, 300_000, 999_999_937, 1_000_000_000].map(|count| (count, SECOND));
    for (count, period) in slow.into_iter().chain(fast) {
        let (limiter, time) = manual(token(count, period, 10 * count));
        time.advance(100 * YEAR);
        assert!(limiter.check_cost((), 10 * count).is_allowed());
        for _ in 0..10 {
            time.advance(period - NANO);
            assert_eq!(limiter.check_cost((), count).retry_after(), Some(NANO), "{count}");
            time.advance(NANO);
            assert!(limiter.check_cost((), count).is_allowed(), "{count}");
            assert!(!limiter.check(()).is_allowed(), "{count}");
        }
    }
}

#[test]
fn two_a_second_is_not_one_every_two_seconds() {
    let (limiter, time) = manual(Quota::token_bucket(2, SECOND).unwrap());
    for _ in 0..20 {
        assert!(limiter.check("ann").is_allowed());
        time.advance(ms(500));
    }
}

#[test]
fn a_greedy_client_gets_the_burst_and_the_refill() {
    for (burst, expected) in [(60, 119), (1, 60)] {
        let (limiter, time) = manual(token(60, MINUTE, burst));
        let mut passed = 0;
        for _ in 0..600 {
            passed += passes(&limiter, "ann", 70);
            time.advance(ms(100));
        }
        assert_eq!(passed, expected);
    }
}

#[test]
fn zeros_and_the_largest_integers_are_errors_that_name_the_field() {
    let field = |quota: Result<Quota, ConfigError>| quota.unwrap_err().field().to_owned();
    let valid = token(1, SECOND, 1);
    for (count, period) in [(0, Duration::ZERO), (u64::MAX, Duration::MAX)] {
        assert_eq!(field(Quota::token_bucket(count, SECOND)), "rate");
        assert_eq!(field(Quota::token_bucket(1, period)), "rate");
        assert_eq!(field(Quota::leaky_bucket(count, SECOND, 1)), "rate");
        assert_eq!(field(Quota::leaky_bucket(1, period, 1)), "rate");
        assert_eq!(field(valid.with_burst(count)), "burst");
        assert_eq!(
            Limiter::builder(valid).max_keys(count).build().unwrap_err().field(),
            "max_keys"
        );
    }
    assert_eq!(field(Quota::leaky_bucket(1, SECOND, u64::MAX)), "queue");
}

#[test]
fn a_clock_that_steps_back_refuses_nothing_inside_the_burst() {
    let (limiter, time) = manual(token(1, SECOND, 10));
    assert!(limiter.check("ann").is_allowed());
    time.rewind(2 * SECOND);
    assert_eq!(passes(&limiter, "ann", 10), 9);
}

#[test]
fn a_call_with_an_old_time_creates_no_tokens() {
    let (limiter, time) = manual(token(1, SECOND, 10));
    assert_eq!(passes(&limiter, "ann", 10), 10);
    time.rewind(SECOND);
    assert!(!limiter.check("ann").is_allowed());
    time.advance(2 * SECOND);
    assert_eq!(passes(&limiter, "ann", 5), 1);
}

#[test]
fn clocks_a_second_apart_that_take_turns_refill_once() {
    let (limiter, time) = manual(token(150, SECOND, 150));
    let mut passed = passes(&limiter, "ann", 200);
    for _ in 0..100 {
        time.rewind(SECOND);
        passed += passes(&limiter, "ann", 20);
        time.advance(SECOND + ms(100));
        passed += passes(&limiter, "ann", 20);
    }
    assert_eq!(passed, 1_650);
}

#[test]
fn peeking_charges_and_stores_nothing() {
    let (limiter, _) = manual(token(2, MINUTE, 2));
    let fresh = limiter.peek("ann");
    assert_eq!((fresh.is_allowed(), fresh.remaining(), limiter.keys()), (true, 2, 0));
    assert_eq!(passes(&limiter, "ann", 3), 2);
    assert_eq!(limiter.peek("ann").retry_after(), Some(30 * SECOND));
}

#[test]
fn a_reset_refills_one_key() {
    let (limiter, _) = manual(token(2, MINUTE, 2));
    assert_eq!(passes(&limiter, "ann", 3) + passes(&limiter, "bob", 3), 4);
    limiter.reset("ann");
    assert_eq!((passes(&limiter, "ann", 3), passes(&limiter, "bob", 3)), (2, 0));
}
