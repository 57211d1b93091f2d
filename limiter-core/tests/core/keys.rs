//! Which keys share a bucket, how long buckets are kept, and what happens at `max_keys`.

use std::net::{IpAddr, Ipv4Addr};
use std::thread;

use limiter_core::Limiter;
use limiter_testkit::Logs;

use crate::support::*;

#[test]
fn equal_values_are_one_key_whatever_their_type() {
    let (limiter, _) = manual(token(1, DAY, 1));
    let v4 = Ipv4Addr::new(192, 0, 2, 1);
    assert_eq!(passes(&limiter, 7_u8, 1) + passes(&limiter, 7_i64, 1), 1);
    assert_eq!(passes(&limiter, "7", 1) + passes(&limiter, String::from("7"), 1), 1);
    assert_eq!(passes(&limiter, IpAddr::V4(v4), 1) + passes(&limiter, v4.to_ipv6_mapped(), 1), 1);
    assert_eq!(passes(&limiter, ("ab", "c"), 1) + passes(&limiter, ("a", "bc"), 1), 2);
}

#[test]
fn a_million_keys_never_exceed_the_cap_and_need_no_cleaning() {
    let (limiter, time) = capped(token(10, SECOND, 10), 10_000);
    for key in 0..1_000_000 {
        let _ = limiter.check(key);
        if key % 100 == 0 {
            assert!(limiter.keys() <= 10_000);
            time.advance(ms(5));
        }
    }
    for _ in 0..100 {
        time.advance(2 * SECOND);
        assert!(limiter.check("ann").is_allowed());
    }
    assert_eq!(limiter.keys(), 1);
}

#[test]
fn a_full_table_forgives_nobody_and_does_not_lock_newcomers_out() {
    let logs = Logs::this_thread();
    let (limiter, _) = capped(token(1, MINUTE, 1), 100);
    assert!(limiter.check("ann").is_allowed());
    let newcomers = (0..1_000).filter(|key| limiter.check(key).is_allowed()).count();
    assert!(!limiter.check("ann").is_allowed());
    assert!(newcomers > 500, "{newcomers}");
    assert_eq!((limiter.keys(), limiter.overflowed()), (100, newcomers as u64 - 99));
    assert_eq!(logs.count("max_keys"), 1);
}

#[test]
fn a_flood_of_new_keys_locks_no_newcomer_out_and_forgives_no_heavy_user() {
    for max_keys in [1, 100, 20_000] {
        let (limiter, time) = capped(token(5, 10 * MINUTE, 5), max_keys + 1);
        assert_eq!(passes(&limiter, "heavy", 3), 3);
        let flood = 0..3 * max_keys + 50_000;
        assert!(flood.into_iter().all(|key| limiter.check(key).is_allowed()));
        time.advance(SECOND);
        assert!((0..500).all(|key| limiter.check(("newcomer", key)).remaining() == 4));
        assert_eq!((passes(&limiter, "heavy", 9), limiter.overflowed()), (2, 0));
        assert!(limiter.keys() as u64 <= max_keys + 1);
    }
}

#[test]
fn room_is_made_by_the_keys_that_have_spent_least() {
    let (limiter, _) = capped(token(100, DAY, 100), 50);
    for key in 1..=50 {
        assert!(limiter.check_cost(key, key).is_allowed());
    }
    assert!((0..10).all(|key| limiter.check_cost(("newcomer", key), 60).is_allowed()));
    for key in 1..=50 {
        assert_eq!(limiter.peek(key).remaining(), if key <= 10 { 100 } else { 100 - key });
    }
}

#[test]
fn a_queue_with_a_waiter_does_not_make_room() {
    let (limiter, _) = capped(crate::support::leaky(1, SECOND, 100), 1);
    let mut turns = [(); 2].map(|()| crate::support::Started::new(limiter.wait("ann", 1, DAY)));
    assert!(turns[1].output().is_none());
    assert!(limiter.check("bob").is_allowed());
    assert_eq!((limiter.peek("ann").remaining(), limiter.overflowed()), (99, 1));
}

#[test]
fn leaving_an_overflow_bucket_grants_no_second_burst() {
    let (limiter, time) = capped(token(5, MINUTE, 5), 1);
    assert!(limiter.check_cost("resident", 3).is_allowed());
    assert_eq!((passes(&limiter, "ann", 9), limiter.overflowed()), (5, 5));
    time.advance(13 * SECOND);
    assert_eq!((passes(&limiter, "ann", 9), limiter.overflowed()), (1, 5));
}

#[test]
fn cleaning_drops_no_live_bucket_while_threads_hit_it() {
    let (limiter, time) = manual(token(4, DAY, 4));
    let hit_every_key = || {
        time.advance(2 * SECOND);
        std::array::from_fn::<_, 10, _>(|key| passes(&limiter, key, 1))
    };
    let rounds: Vec<_> = thread::scope(|scope| {
        let work = || Vec::from_iter((0..250).map(|_| hit_every_key()));
        [(); 4].map(|()| scope.spawn(work)).into_iter().flat_map(|t| t.join().unwrap()).collect()
    });
    for key in 0..10 {
        assert_eq!(rounds.iter().map(|round| round[key]).sum::<usize>(), 4);
    }
}

#[test]
fn clones_on_many_threads_share_one_burst_on_real_time() {
    let limiter = Limiter::new(token(1, DAY, 10_000));
    let threads = [(); 8].map(|()| {
        let limiter = limiter.clone();
        thread::spawn(move || passes(&limiter, "hot", 5_000))
    });
    assert_eq!(threads.into_iter().map(|thread| thread.join().unwrap()).sum::<usize>(), 10_000);
}
