//! The breaker's transitions, to the nanosecond.

use std::time::Duration;

use super::BreakerState::{Closed, HalfOpen, Open};
use super::Outcome::{Failure, Ignore, Success};
use super::*;
use crate::algorithms::fair::CallerId;
use crate::values::refusal::Refusal;
use crate::values::time::Moment;

const NANO: Duration = Duration::from_nanos(1);
const SECOND: Duration = Duration::from_secs(1);
const OPEN_FOR: Duration = Duration::from_secs(4);

/// A breaker and the time.
struct Rig {
    breaker: Breaker,
    now: Moment,
}

fn config() -> BreakerConfig {
    BreakerConfig::new().min_calls(4).window(10 * SECOND).open_for(OPEN_FOR).probes(2)
}

impl Rig {
    fn new(config: BreakerConfig) -> Self {
        Self { breaker: Breaker::new(config, 7), now: Moment(0) + 100 * SECOND }
    }

    fn open() -> Self {
        let mut rig = Self::new(config());
        assert_eq!(rig.calls(&[Failure; 4]), Open);
        rig
    }

    fn ready_to_probe() -> Self {
        let mut rig = Self::open();
        rig.advance(OPEN_FOR);
        rig
    }

    fn advance(&mut self, by: Duration) {
        self.now = self.now + by;
    }

    fn admit(&mut self) -> Permit {
        self.breaker.admit(CallerId::UNNAMED, self.now).unwrap()
    }

    fn record(&mut self, permit: Permit, outcome: Outcome) -> BreakerState {
        self.breaker.record(permit, Report::Judged(outcome), self.now);
        self.breaker.state()
    }

    fn calls(&mut self, outcomes: &[Outcome]) -> BreakerState {
        for outcome in outcomes {
            let permit = self.admit();
            self.record(permit, *outcome);
        }
        self.breaker.state()
    }

    fn wait(&mut self) -> Option<Duration> {
        self.breaker.check(CallerId::UNNAMED, self.now).err()
    }
}

#[test]
fn it_opens_at_the_ratio_once_there_are_enough_calls() {
    let after = |outcomes: &[_]| Rig::new(config()).calls(outcomes);
    assert_eq!(after(&[Failure; 3]), Closed);
    assert_eq!(after(&[Failure, Failure, Failure, Ignore]), Closed);
    assert_eq!(after(&[Success, Success, Success, Failure, Failure]), Closed);
    assert_eq!(after(&[Success, Success, Success, Failure, Failure, Failure]), Open);
    assert_eq!(after(&[Failure, Failure, Success, Success]), Open);
    let mut touchy = Rig::new(config().failure_ratio(0.25));
    assert_eq!(touchy.calls(&[Success, Success, Success, Failure]), Open);
}

#[test]
fn a_failure_counts_for_one_window_however_that_slides() {
    for step in [300, 1_000, 2_500, 3_000, 9_000, 10_000].map(Duration::from_millis) {
        for (age, failures) in [(10 * SECOND - NANO, 1), (10 * SECOND, 0), (25 * SECOND, 0)] {
            let mut rig = Rig::new(config().min_calls(1_000));
            let end = rig.now + age;
            rig.calls(&[Failure]);
            while rig.now < end {
                rig.now = (rig.now + step).min(end);
                rig.calls(&[Success]);
            }
            assert_eq!(rig.breaker.window.total().failures, failures, "{step:?} {age:?}");
        }
    }
}

#[test]
fn it_refuses_for_open_for_and_then_probes() {
    let mut rig = Rig::open();
    assert_eq!(rig.wait(), Some(OPEN_FOR));
    rig.advance(OPEN_FOR - NANO);
    assert_eq!(rig.wait(), Some(NANO));
    rig.advance(NANO);
    assert_eq!((rig.wait(), rig.breaker.state()), (None, HalfOpen));
}

#[test]
fn running_and_passed_probes_both_hold_a_place() {
    let mut rig = Rig::ready_to_probe();
    let (first, second) = (rig.admit(), rig.admit());
    assert_eq!(rig.wait(), Some(Refusal::SOON));
    assert_eq!(rig.record(first, Success), HalfOpen);
    assert_eq!(rig.wait(), Some(Refusal::SOON));
    assert_eq!(rig.record(second, Success), Closed);
    assert!(first.probing && !rig.admit().probing);
    assert_eq!(rig.calls(&[Failure; 3]), Closed, "the earlier failures are forgotten");
}

#[test]
fn an_ignored_probe_frees_its_place_and_proves_nothing() {
    let mut rig = Rig::ready_to_probe();
    assert_eq!(rig.calls(&[Ignore, Ignore, Ignore, Success]), HalfOpen);
    assert_eq!(rig.calls(&[Failure]), Open);
}

#[test]
fn a_probe_that_is_released_frees_one_place_and_still_counts() {
    let mut rig = Rig::ready_to_probe();
    let (mut slow, _) = (rig.admit(), rig.admit());
    rig.breaker.release_probe(&mut slow);
    rig.admit();
    rig.breaker.release_probe(&mut slow);
    assert_eq!(rig.wait(), Some(Refusal::SOON));
    assert_eq!(rig.record(slow, Failure), Open);
}

#[test]
fn a_permit_from_before_a_change_of_state_is_void() {
    let mut rig = Rig::ready_to_probe();
    let mut old = rig.admit();
    assert_eq!(old.generation, rig.breaker.generation());
    rig.calls(&[Failure]);
    rig.advance(OPEN_FOR);
    let _running = (rig.admit(), rig.admit());
    assert_eq!(rig.record(old, Failure), HalfOpen);
    rig.breaker.release_probe(&mut old);
    assert_eq!(rig.wait(), Some(Refusal::SOON));
}

#[test]
fn the_wait_doubles_from_the_second_failed_probe_until_it_closes() {
    let (mut rig, mut jitter) = (Rig::open(), fastrand::Rng::with_seed(7));
    for times in [1, 1, 2, 4, 8, 16, 16] {
        let cut = if times == 1 { 0.0 } else { jitter.f64() * 0.25 };
        assert_eq!(rig.wait(), Some((OPEN_FOR * times).mul_f64(1.0 - cut)));
        rig.advance(OPEN_FOR * times);
        rig.calls(&[Failure]);
    }
    rig.advance(16 * OPEN_FOR);
    assert_eq!(rig.calls(&[Success; 2]), Closed);
    rig.calls(&[Failure; 4]);
    assert_eq!(rig.wait(), Some(OPEN_FOR));
}

#[test]
fn a_forced_breaker_stays_put_until_it_is_released() {
    let mut rig = Rig::open();
    rig.breaker.force(None);
    assert_eq!(rig.breaker.state(), Open, "it was not forced");
    rig.breaker.force(Some(false));
    assert_eq!(rig.calls(&[Failure; 9]), Closed);
    rig.breaker.force(Some(true));
    rig.breaker.configure(None, Moment::default());
    rig.advance(100 * OPEN_FOR);
    assert_eq!((rig.wait(), rig.breaker.state()), (Some(OPEN_FOR), Open));
    rig.breaker.force(None);
    assert_eq!(rig.calls(&[Failure; 3]), Closed);
    assert_eq!(rig.calls(&[Failure]), Open);
}

#[test]
fn new_settings_keep_the_state_and_turning_it_off_closes_it() {
    let mut rig = Rig::open();
    rig.breaker.configure(Some(config().min_calls(1)), Moment::default());
    assert_eq!(rig.breaker.state(), Open);
    rig.breaker.configure(None, Moment::default());
    assert_eq!(rig.breaker.state(), Closed);
    assert_eq!(rig.calls(&[Failure]), Open);
}

#[test]
fn successes_are_summed_elsewhere_only_while_none_can_open_it() {
    let mut rig = Rig::new(config());
    rig.calls(&[Failure]);
    assert_eq!(rig.breaker.successes_are_harmless_until(), Some(rig.now + SECOND));
    rig.advance(SECOND);
    rig.calls(&[Failure]);
    assert_eq!(rig.breaker.window.slice_end, rig.now + SECOND);
    assert_eq!(rig.breaker.successes_are_harmless_until(), None);
    rig.breaker.add_successes(6, [CallerId::UNNAMED].into_iter());
    assert_eq!(rig.calls(&[Failure; 3]), Closed);
    assert_eq!(rig.calls(&[Failure]), Open);
    assert_eq!(rig.breaker.successes_are_harmless_until(), None);
}

#[test]
fn settings_are_accepted_up_to_their_bounds() {
    let (milli, year) = (Duration::from_millis(1), Duration::from_secs(31_536_000));
    let edge = config().failure_ratio(1.0).min_calls(1).probes(1).window(milli).open_for(year);
    assert_eq!(edge.validate(), Ok(()));
    for (wrong, field) in [
        (edge.failure_ratio(0.0), "failure_ratio"),
        (edge.failure_ratio(1.01), "failure_ratio"),
        (edge.failure_ratio(f64::NAN), "failure_ratio"),
        (edge.min_calls(0), "min_calls"),
        (edge.probes(0), "probes"),
        (edge.consecutive_failures(0), "consecutive_failures"),
        (edge.window(milli - NANO), "window"),
        (edge.open_for(year + NANO), "open_for"),
        (edge.slow_call(Duration::ZERO), "slow_call"),
    ] {
        assert_eq!(wrong.validate().unwrap_err().field(), field);
    }
}
