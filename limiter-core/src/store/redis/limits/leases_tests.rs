//! The fleet's bound under leases: 16 simulated replicas, with the real [`Lease`] and the real scripts.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use limiter_testkit::RedisServer;

use super::action::{Action, Detail, HolderId, Op, Step};
use super::batch::{self, Batch};
use super::leases::{self, LeaseCall};
use super::support_tests::{MICROS, START, Store, key};
use crate::algorithms::counting;
use crate::algorithms::demand::{Correction, Demand, Reading};
use crate::algorithms::lease::{Lease, Renewed};
use crate::store::redis::client::Batchable;
use crate::values::quota::Quota;
use crate::values::time::Moment;

/// The script of version 0.1.0, which knows nothing of leases.
const RELEASED: &str = include_str!("../../../../tests/fixtures/buckets-0.1.0.lua");
const REPLICAS: usize = 16;
/// Times are in microseconds.
const TICK: u64 = 1_000;
const BURST: u64 = 2_000;

#[derive(Clone, Copy)]
struct Setup {
    per_second: u64,
    /// Whether replies are late or lost, replicas pause or die, and clocks drift.
    has_faults: bool,
    /// So many of the replicas run the released script.
    released: usize,
    /// Plants the mistake of letting Redis refill the tokens that replicas hold.
    prefetches: bool,
}

const HEALTHY: Setup =
    Setup { per_second: 2_000, has_faults: false, released: 0, prefetches: false };
const FAULTY: Setup = Setup { has_faults: true, ..HEALTHY };

#[derive(Default)]
struct Replica {
    lease: Option<(HolderId, Lease)>,
    /// Nanoseconds on its clock for each true microsecond.
    speed: u64,
    paused_until: u64,
}

enum Message {
    Call(LeaseCall),
    Reply(HolderId, Option<Renewed>),
}

struct Fleet {
    setup: Setup,
    quota: Quota,
    store: Store,
    rng: Rng,
    replicas: [Replica; REPLICAS],
    /// By the time of arrival, and the replica.
    messages: BTreeMap<u64, Vec<(usize, Message)>>,
    /// What an exact bucket would hold after the same admissions, in millionths of a token. Its peak is the
    /// most by which any interval has exceeded the refill.
    level: u64,
    peak: u64,
    passed: u64,
    leased: u64,
}

impl Fleet {
    fn new(server: &RedisServer, setup: Setup, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let quota = Quota::token_bucket(setup.per_second, Duration::from_secs(1)).unwrap();
        let speeds = if setup.has_faults { 800..1_200 } else { 1_000..1_001 };
        let replicas = [(); REPLICAS]
            .map(|()| Replica { speed: rng.u64(speeds.clone()), ..Replica::default() });
        let (quota, store) = (quota.with_burst(BURST).unwrap(), Store::emptied(server));
        Self {
            setup,
            quota,
            store,
            rng,
            replicas,
            messages: BTreeMap::new(),
            level: 0,
            peak: 0,
            passed: 0,
            leased: 0,
        }
    }

    fn clock(&self, replica: usize) -> Moment {
        Moment((self.store.now - START) * self.replicas[replica].speed)
    }

    fn is_running(&self, replica: usize) -> bool {
        self.replicas[replica].paused_until <= self.store.now
    }

    fn script(&self, source: &str) -> String {
        const ESCROW: &str = "math.min(held[k] * action.interval, action.room)";
        assert!(source.contains(ESCROW));
        source.replace(ESCROW, if self.setup.prefetches { "0" } else { ESCROW })
    }

    /// Makes one request, and returns whether it passed.
    fn request(&mut self, replica: usize, cost: u64) -> bool {
        let (now, quota) = (self.clock(replica), self.quota);
        let lease = self.replicas[replica].lease.as_mut();
        if lease.is_some_and(|(_, lease)| lease.take(&quota, cost, now).is_some()) {
            self.leased += cost;
        } else if !self.ask_redis(replica, cost) {
            return false;
        } else if let Some((_, lease)) = &mut self.replicas[replica].lease {
            lease.miss(&quota, cost);
        } else if replica >= self.setup.released {
            let id = HolderId(self.rng.u64(1..1 << 52));
            self.replicas[replica].lease = Some((id, Lease::new(quota, 8, cost, now)));
        }
        (self.passed, self.level) = (self.passed + cost, self.level + cost * MICROS);
        self.peak = self.peak.max(self.level);
        true
    }

    fn ask_redis(&mut self, replica: usize, cost: u64) -> bool {
        let demand = Demand::new(&self.quota, cost).unwrap();
        let is_released = replica < self.setup.released;
        let source = if is_released { RELEASED.to_owned() } else { self.script(batch::SOURCE) };
        demand.fits(self.run_op(Op::Take(demand), &source).backlog)
    }

    /// Queues for the whole burst, and returns the demand and what it found.
    fn queue_for_all(&mut self) -> (Demand, Reading) {
        let demand =
            Demand { tolerance: self.quota.room * 2, ..Demand::new(&self.quota, BURST).unwrap() };
        let found = self.run_op(Op::Take(demand), batch::SOURCE);
        assert!(demand.fits(found.backlog));
        (demand, found)
    }

    fn run_op(&mut self, op: Op, source: &str) -> Reading {
        let (action, mut batch) =
            (Action { quota: self.quota, op, detail: Detail::None }, Batch::default());
        batch.push(&[Step { key: key(0), action }]);
        let reply = self.store.eval(source, |eval| batch.command(eval));
        batch.readings(&reply).unwrap().next().unwrap()[0]
    }

    /// Whether a fault strikes that has this chance.
    fn strikes(&mut self, one_in: u64) -> bool {
        self.setup.has_faults && self.rng.u64(..one_in) == 0
    }

    fn send(&mut self, replica: usize, message: Message) {
        let delay = if self.strikes(12) { self.rng.u64(..600) * TICK } else { TICK };
        self.messages.entry(self.store.now + delay).or_default().push((replica, message));
    }

    fn deliver(&mut self, replica: usize, message: Message) {
        match message {
            Message::Call(call) => {
                let (id, calls, source) = (call.id, vec![call], self.script(leases::SOURCE));
                let reply = self.store.eval(&source, |eval| leases::command(&calls, eval));
                let answer = LeaseCall::replies(&calls, reply).unwrap().next();
                let answer = answer.filter(|_| !self.strikes(25));
                self.send(replica, Message::Reply(id, answer));
            }
            reply if !self.is_running(replica) => self.send(replica, reply),
            Message::Reply(id, answer) => {
                let own = self.replicas[replica].lease.iter_mut().filter(|(own, _)| *own == id);
                own.for_each(|(_, lease)| lease.renewed(&self.quota, answer));
            }
        }
    }

    fn renew(&mut self, replica: usize) {
        let (now, own) = (self.clock(replica), &mut self.replicas[replica].lease);
        own.take_if(|(_, lease)| lease.is_over(now));
        let Some((id, lease)) = own else { return };
        lease.becomes_due();
        let Some(renewal) = lease.renewal(now) else { return };
        let call = LeaseCall { bucket: key(0), list: key(1), id: *id, quota: self.quota, renewal };
        // The replica gives up on a call that may still arrive.
        if self.strikes(40) {
            self.send(replica, Message::Reply(call.id, None));
        }
        self.send(replica, Message::Call(call));
    }

    fn tick(&mut self) {
        self.store.now += TICK;
        self.level = self.level.saturating_sub(self.setup.per_second * TICK);
        while let Some(due) = self.messages.first_entry().filter(|due| *due.key() <= self.store.now)
        {
            due.remove().into_iter().for_each(|(replica, message)| self.deliver(replica, message));
        }
        for replica in 0..REPLICAS {
            if self.strikes(3_000) {
                self.replicas[replica].paused_until = self.store.now + self.rng.u64(..900) * TICK;
            } else if self.strikes(6_000) {
                self.replicas[replica].lease = None;
            } else if self.is_running(replica) {
                self.renew(replica);
            }
        }
    }

    /// Each tick sends a token's worth on average to one of `among` neighbours.
    fn trickle(&mut self, ticks: u64, among: usize) {
        let first = self.rng.usize(..REPLICAS);
        for _ in 0..ticks {
            self.tick();
            let replica = (first + self.rng.usize(..among)) % REPLICAS;
            if self.rng.bool() && self.is_running(replica) {
                let cost = self.rng.u64(1..4);
                self.request(replica, cost);
            }
        }
    }

    /// Every replica takes all that it can get, at one instant.
    fn storm(&mut self) {
        for replica in 0..REPLICAS {
            for cost in [200, 20, 1] {
                while self.is_running(replica) && self.request(replica, cost) {}
            }
        }
    }

    /// Traffic moves between replicas while the bucket fills, and a storm then empties it, several times over.
    fn run(mut self) -> Self {
        for _ in 0..3 {
            for _ in 0..5 {
                let (ticks, among) = (self.rng.u64(200..900), self.rng.usize(1..=REPLICAS));
                self.trickle(ticks, among);
            }
            self.storm();
        }
        self
    }
}

/// Checks that no interval of any run exceeds the burst and the refill.
fn assert_bounded(setup: Setup, seeds: std::ops::Range<u64>) {
    let server = RedisServer::start();
    for seed in seeds {
        let Fleet { peak, passed, leased, .. } = Fleet::new(&server, setup, seed).run();
        println!("seed {seed}: a peak of {}, and {leased} of {passed} leased", peak / MICROS);
        assert!(peak <= BURST * MICROS, "seed {seed}: {peak}");
        assert!(peak > BURST * MICROS / 3 && leased > passed / 8, "seed {seed} showed little");
    }
}

#[test]
fn no_interval_exceeds_the_quota() {
    assert_bounded(HEALTHY, 0..2);
}

#[test]
fn no_interval_exceeds_it_through_delays_losses_pauses_kills_and_drift() {
    assert_bounded(FAULTY, 10..16);
}

#[test]
fn no_interval_exceeds_it_beside_released_replicas() {
    assert_bounded(Setup { released: 4, ..FAULTY }, 20..23);
}

#[test]
fn plain_prefetching_does_exceed_it() {
    let fleet = Fleet::new(&RedisServer::start(), Setup { prefetches: true, ..HEALTHY }, 0).run();
    assert!(fleet.peak > BURST * MICROS, "{}", fleet.peak);
}

#[test]
fn the_last_tokens_are_not_stranded() {
    let server = RedisServer::start();
    let mut fleet = Fleet::new(&server, Setup { per_second: 1, ..HEALTHY }, 30);
    fleet.trickle(700, REPLICAS);
    fleet.trickle(2_000, 1);
    assert!(fleet.leased > BURST / 4, "{}", fleet.leased);
    assert!((BURST * 99 / 100..=BURST + 3).contains(&fleet.passed), "{}", fleet.passed);
}

#[test]
fn an_empty_lease_passes_no_cost_of_zero() {
    let server = RedisServer::start();
    let mut fleet = Fleet::new(&server, Setup { per_second: 1, ..HEALTHY }, 40);
    fleet.storm();
    fleet.trickle(5, 1);
    let (quota, now) = (fleet.quota, fleet.clock(0));
    assert!(fleet.replicas[0].lease.as_mut().unwrap().1.take(&quota, 0, now).is_none());
}

#[test]
fn a_wait_for_the_whole_burst_lasts_until_no_lease_can_be_spent() {
    let server = RedisServer::start();
    let mut fleet = Fleet::new(&server, HEALTHY, 50);
    fleet.trickle(300, 2);
    let (quota, backlog) = (fleet.quota, fleet.queue_for_all().1.backlog);

    // The leases' holders go on asking, slowly enough to keep them.
    let holders = Vec::from_iter((0..REPLICAS).filter(|&own| fleet.replicas[own].lease.is_some()));
    let wait = quota.duration_of(backlog).as_micros() as u64;
    for tick in 0..wait / TICK + 500 {
        fleet.tick();
        if tick == wait.div_ceil(TICK) {
            fleet.level += BURST * MICROS;
            fleet.peak = fleet.peak.max(fleet.level);
            fleet.storm();
        } else if tick % 20 == 0 {
            holders.iter().for_each(|&own| _ = fleet.request(own, 1));
        }
    }
    assert!((BURST * MICROS..=BURST * MICROS + 2 * MICROS).contains(&fleet.peak), "{}", fleet.peak);
}

#[test]
fn a_wait_or_a_debt_that_is_taken_back_lets_no_leased_token_refill() {
    let server = RedisServer::start();
    for is_wait in [false, true] {
        let mut fleet = Fleet::new(&server, Setup { per_second: 200, ..HEALTHY }, 60);
        // One replica takes a lease, and pauses with it.
        assert!(fleet.request(0, 20));
        (0..3).for_each(|_| fleet.tick());
        fleet.replicas[0].paused_until = u64::MAX;
        let (quota, amount) = (fleet.quota, fleet.quota.room);
        let undo = if is_wait {
            let (demand, found) = fleet.queue_for_all();
            counting::settle(&quota, &demand, &found, 0).unwrap()
        } else {
            fleet.run_op(Op::Correct(Correction::Debit { amount }), batch::SOURCE);
            Correction::Refund { amount }
        };
        fleet.run_op(Op::Correct(undo), batch::SOURCE);
        (0..250).for_each(|_| fleet.tick());
        fleet.replicas[0].paused_until = 0;
        fleet.storm();
        assert!(
            fleet.leased > 20 && fleet.peak <= BURST * MICROS,
            "{} {}",
            fleet.leased,
            fleet.peak
        );
    }
}
