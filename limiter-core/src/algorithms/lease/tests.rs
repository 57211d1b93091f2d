use super::*;

/// A token a millisecond. Its lease is renewed after 100 ms, and ends after 300.
fn quota() -> Quota {
    Quota::token_bucket(10_000, Duration::from_secs(10)).unwrap()
}

fn other_quota() -> Quota {
    quota().with_burst(20_000).unwrap()
}

fn ticks(tokens: u64) -> Ticks {
    quota().ticks_of(tokens)
}

fn at(millis: u64) -> Moment {
    Moment(1_000_000_000 + millis * 1_000_000)
}

fn just_before(millis: u64) -> Moment {
    Moment(at(millis).0 - 1)
}

fn answer(tokens: u64, held_by_others: u64, backlog: u64) -> Option<Renewed> {
    Some(Renewed { tokens, held_by_others, bucket: Reading::of_bucket(ticks(backlog), 77) })
}

fn renewal(kept: u64, returned: u64, wanted: u64) -> Option<Renewal> {
    Some(Renewal { kept, returned, wanted })
}

/// A lease whose first call was made at time 0.
fn asked() -> Lease {
    let mut lease = Lease::new(quota(), 8, 2, at(0));
    assert_eq!(lease.renewal(at(0)), renewal(0, 0, 256));
    lease
}

/// A lease of 90 tokens. Others hold 50, and the bucket's backlog is 1,000.
fn held() -> Lease {
    let mut lease = asked();
    lease.renewed(&quota(), answer(90, 50, 1_000));
    lease
}

/// Makes `requests` of `cost` that must pass, and returns the last charge.
fn spend(lease: &mut Lease, requests: u64, cost: u64) -> Leased {
    (0..requests)
        .map(|_| lease.take(&quota(), cost, at(0)).unwrap())
        .reduce(|_, last| last)
        .unwrap()
}

/// A lease that has spent 30, kept 45 and given 15 back at 100 ms, and has no answer yet.
fn renewing() -> Lease {
    let mut lease = held();
    spend(&mut lease, 3, 10);
    assert_eq!(lease.renewal(at(100)), renewal(45, 15, 45));
    lease
}

#[test]
fn only_a_large_token_bucket_is_leased_and_for_at_most_half_its_refill() {
    let ms = Duration::from_millis;
    for (quota, expected) in [
        (Quota::token_bucket(999, ms(10_000)), None),
        (Quota::token_bucket(1_000, ms(10_000)), Some(ms(400))),
        (Quota::token_bucket(1_000, ms(600)), Some(ms(300))),
        (Quota::token_bucket(1_000, ms(160)), Some(ms(80))),
        (Quota::token_bucket(1_000, ms(159)), None),
        (Quota::leaky_bucket(1_000, ms(10_000), 5_000), None),
        (Quota::sliding_window(1_000_000_000, ms(10_000)), None),
    ] {
        assert_eq!(lifetime(quota.as_ref().unwrap()), expected, "{quota:?}");
    }
}

#[test]
fn a_lease_passes_what_it_has_under_its_quota_until_it_ends() {
    for (quota, cost, now, passes) in [
        (quota(), 90, just_before(300), true),
        (quota(), 91, at(0), false),
        (quota(), 1, at(300), false),
        (other_quota(), 1, at(0), false),
    ] {
        assert_eq!(held().take(&quota, cost, now).is_some(), passes, "{cost} at {now:?}");
    }
}

#[test]
fn an_empty_lease_passes_no_cost_of_zero() {
    let mut lease = held();
    spend(&mut lease, 1, 89);
    assert_eq!(
        [0, 1, 0].map(|cost| lease.take(&quota(), cost, at(0)).is_some()),
        [true, true, false]
    );
}

#[test]
fn a_charge_finds_the_bucket_between_two_estimates() {
    let mut lease = held();
    lease.miss(&quota(), 7);
    let charge = spend(&mut lease, 2, 10);
    assert_eq!(charge.found, Reading::of_bucket(ticks(1_000 + 50 + 7 - 80), 77));
    assert_eq!(charge.found_at_least(), Reading::of_bucket(ticks(1_000 - 90 - 50), 77));
}

#[test]
fn a_charge_never_finds_a_bucket_that_would_refuse_it() {
    let mut lease = asked();
    lease.renewed(&quota(), answer(90, 500, 9_900));
    assert_eq!(spend(&mut lease, 1, 10).found.backlog, ticks(9_990));
}

#[test]
fn misses_count_in_the_estimate_until_the_next_answer() {
    let mut lease = held();
    (0..3).for_each(|_| lease.miss(&quota(), 100));
    assert_eq!(lease.renewal(at(100)), renewal(90, 0, 450));
    assert_eq!(spend(&mut lease, 1, 0).found.backlog, ticks(1_050 + 300 - 90));
    lease.renewed(&quota(), answer(90, 0, 2_000));
    assert_eq!(spend(&mut lease, 1, 0).found.backlog, ticks(2_000 - 90));
}

#[test]
fn a_lease_is_due_once_when_under_a_third_is_left() {
    let mut lease = held();
    let is_due = [59, 1, 1, 1].map(|cost| {
        spend(&mut lease, 1, cost);
        lease.becomes_due()
    });
    assert_eq!(is_due, [false, false, true, false]);
    assert!(lease.renewal(at(1)).is_some());
}

#[test]
fn a_lease_that_lasts_is_renewed_after_a_quarter_of_its_lifetime() {
    assert_eq!([just_before(100), at(100)].map(|now| held().renewal(now).is_some()), [false, true]);
}

#[test]
fn a_renewal_asks_for_one_and_a_half_periods_and_more_if_demand_rises() {
    for (requests, cost, age, expected) in [
        (4, 20, 200, renewal(10, 0, 60)),
        (4, 20, 100, renewal(10, 0, 120)),
        (4, 20, 50, renewal(10, 0, 2 * 240)),
        (4, 20, 10, renewal(10, 0, 16 * 80)),
        (4, 20, 0, renewal(10, 0, 16 * 80)),
        (3, 2, 100, renewal(9, 75, 9)),
        (2, 40, 50, renewal(10, 0, 2 * 240)),
        (2, 40, 100, renewal(0, 10, 0)),
    ] {
        let mut lease = held();
        spend(&mut lease, requests, cost);
        lease.becomes_due();
        assert_eq!(lease.renewal(at(age)), expected, "{requests} of {cost} in {age} ms");
    }
}

#[test]
fn what_is_spent_during_a_renewal_comes_off_the_answer() {
    for (tokens, left, is_held) in [(60, 50, true), (45, 35, true), (44, 34, false), (9, 0, false)]
    {
        let mut lease = renewing();
        let charge = spend(&mut lease, 1, 10);
        lease.renewed(&quota(), answer(tokens, 0, 1_000));
        assert_eq!((lease.left, lease.give_back(&charge, 1)), (left, is_held), "{tokens}");
    }
}

#[test]
fn a_lease_ends_by_the_time_of_its_call() {
    let mut lease = renewing();
    assert!(lease.take(&quota(), 1, at(300)).is_none());
    lease.renewed(&quota(), answer(45, 0, 1_000));
    assert_eq!(
        [just_before(400), at(400)].map(|now| lease.take(&quota(), 1, now).is_some()),
        [true, false]
    );
}

#[test]
fn tokens_can_be_put_back_until_the_next_renewal() {
    let mut lease = held();
    let charge = spend(&mut lease, 3, 10);
    assert!(lease.give_back(&charge, 4));
    assert_eq!(lease.renewal(at(100)), renewal(39, 25, 39));
    assert_eq!((lease.give_back(&charge, 4), lease.left), (false, 39));
}

#[test]
fn a_higher_cost_takes_what_the_lease_has_and_counts_as_demand() {
    for (own, tokens, now, rest, expected) in [
        (quota(), 20, just_before(300), 0, renewal(30, 40, 30)),
        (quota(), 100, at(0), 10, renewal(0, 0, 150)),
        (quota(), 20, at(300), 20, renewal(30, 60, 30)),
        (quota(), 20, at(301), 20, renewal(30, 60, 30)),
        (other_quota(), 20, at(0), 20, renewal(30, 60, 30)),
    ] {
        let mut lease = held();
        spend(&mut lease, 3, 0);
        assert_eq!((lease.take_more(&own, tokens, now), lease.renewal(at(100))), (rest, expected));
    }
}

#[test]
fn huge_costs_do_not_overflow_the_demand() {
    let mut lease = held();
    lease.miss(&quota(), u64::MAX);
    spend(&mut lease, 1, 1);
    assert_eq!(lease.take_more(&quota(), u64::MAX, at(300)), u64::MAX);
    spend(&mut lease, 1, 1);
    assert_eq!(lease.renewal(at(100)), renewal(88, 0, (3 << 59) + 1));
}

#[test]
fn tokens_of_an_earlier_quota_are_given_back_and_never_spent() {
    let mut lease = held();
    let charge = spend(&mut lease, 1, 10);
    lease.miss(&other_quota(), 10);
    assert_eq!(*lease.quota(), other_quota());
    assert!(lease.take(&other_quota(), 1, at(0)).is_none() && !lease.give_back(&charge, 1));
    lease.miss(&quota(), 10);
    assert_eq!(lease.renewal(at(100)), renewal(0, 80, 45));
}

#[test]
fn an_answer_under_an_earlier_quota_is_given_back() {
    let mut lease = renewing();
    spend(&mut lease, 1, 10);
    lease.miss(&other_quota(), 1);
    lease.renewed(&quota(), answer(45, 0, 1_000));
    assert!(lease.take(&other_quota(), 1, at(100)).is_none());
    assert_eq!(lease.closing(at(100)), renewal(0, 35, 0));
}

#[test]
fn one_call_is_under_way_at_most() {
    let mut lease = renewing();
    spend(&mut lease, 1, 45);
    assert!(!lease.becomes_due() && lease.may_call_again() && !lease.is_over(at(900)));
    assert_eq!((lease.renewal(at(900)), lease.closing(at(900))), (None, None));
}

#[test]
fn a_closed_lease_is_over_at_once() {
    let mut lease = held();
    assert_eq!(lease.closing(at(1)), renewal(0, 90, 0));
    assert!(lease.take(&quota(), 1, at(1)).is_none());
    lease.renewed(&quota(), answer(0, 0, 910));
    assert!(lease.is_over(at(1)) && !lease.may_call_again());
}

#[test]
fn after_a_failed_call_a_lease_serves_what_it_kept_and_calls_no_more() {
    let mut lease = renewing();
    lease.renewed(&quota(), None);
    assert!(lease.take(&quota(), 45, just_before(300)).is_some() && !lease.may_call_again());
    assert_eq!((lease.renewal(at(900)), lease.closing(at(900))), (None, None));
    assert_eq!([just_before(500), at(500)].map(|now| lease.is_over(now)), [false, true]);
}

#[test]
fn a_lease_is_in_the_way_of_a_cost_that_the_bucket_has_no_room_for() {
    let changed = |mut lease: Lease, change: fn(&mut Lease)| {
        change(&mut lease);
        lease
    };
    let empty = || changed(held(), |own| _ = spend(own, 3, 30));
    for (name, lease, smallest) in [
        ("not asked for", Lease::new(quota(), 8, 1, at(0)), None),
        ("not answered", asked(), Some(5_001)),
        ("held", held(), Some(8_951)),
        ("missed", changed(held(), |own| own.miss(&quota(), 50)), Some(8_901)),
        ("being returned", changed(held(), |own| _ = own.closing(at(1))), Some(8_951)),
        ("empty", empty(), None),
        ("empty and renewing", changed(empty(), |own| _ = own.renewal(at(100))), None),
        ("abandoned", changed(renewing(), |own| own.renewed(&quota(), None)), None),
    ] {
        assert_eq!(
            (0..=20_000).find(|cost| lease.is_in_the_way(&quota(), *cost)),
            smallest,
            "{name}"
        );
    }
}
