//! Places in flight, without HTTP.

use limiter_core::{Permit, Quota};
use limiter_testkit::proptest_config;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::*;

fn places(in_flight: u64) -> Quota {
    Quota::concurrency(in_flight).unwrap()
}

#[test]
fn places_agree_with_a_count_of_the_permits_that_are_held() {
    let steps = vec((0..3_usize, any::<Option<Index>>(), any::<bool>()), 1..100);
    proptest!(proptest_config(200), |(in_flight in 1..5_usize, steps in steps)| {
        let (limiter, time) = manual(places(in_flight as u64));
        let mut held: [Vec<Permit>; 3] = Default::default();
        for (key, freed, waits) in steps {
            time.advance(if waits { YEAR } else { NANO });
            let own = &mut held[key];
            if let Some(freed) = freed.filter(|_| !own.is_empty()) {
                drop(own.swap_remove(freed.index(own.len())));
            } else {
                let permit = limiter.acquire(key);
                prop_assert_eq!(permit.is_ok(), own.len() < in_flight);
                own.extend(permit);
            }
            let checked = limiter.check(key);
            prop_assert_eq!(checked.remaining() as usize, in_flight - own.len());
            prop_assert_eq!(checked.retry_after(), (own.len() == in_flight).then_some(SECOND));
        }
    });
}

#[test]
fn past_max_keys_no_place_is_forgiven_and_none_is_left_behind() {
    let (limiter, time) = capped(places(3), 20);
    let acquire_all = || {
        (0..5_000)
            .flat_map(|key| [key; 4])
            .filter_map(|key| Some((key, limiter.acquire(key).ok()?)))
    };
    let mut held: Vec<_> = acquire_all().collect();
    // This makes room in the table for keys that still hold places in its overflow.
    held.drain(..61);
    time.advance(2 * SECOND);
    held.extend(acquire_all());
    assert!((0..5_000).all(|key| held.iter().filter(|(own, _)| *own == key).count() <= 3));
    assert!(limiter.overflowed() > 0);
    drop(held);
    assert!((0..5_000).all(|key| limiter.peek(key).remaining() == 3));
}

#[test]
fn a_permit_of_another_algorithm_gives_nothing_back() {
    let (limiter, _) = manual(token(2, DAY, 2));
    assert_eq!(limiter.acquire("ann").unwrap().decision().remaining(), 1);
    assert_eq!(passes(&limiter, "ann", 3), 1);
}
