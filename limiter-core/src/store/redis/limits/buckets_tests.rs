//! The script's buckets against the Rust arithmetic.

use std::time::Duration;

use limiter_testkit::{RedisServer, proptest_config};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use redis::Commands;

use super::action::{Action, Detail, Op, Step};
use super::batch::{Batch, Readings};
use super::support_tests::{MICROS, START, Store, key};
use crate::algorithms::bucket::{Bucket, Carried, carry_over};
use crate::algorithms::demand::{Correction, Demand, Reading};
use crate::values::quota::{Quota, Ticks};

const YEAR: u64 = 365 * 86_400;
const KEYS: usize = 3;

fn ticks(quota: &Quota, micros: u64) -> Ticks {
    quota.ticks_in(Duration::from_micros(micros))
}

fn action(quota: Quota, op: Op) -> Action {
    Action { quota, op, detail: Detail::None }
}

fn take(quota: Quota, cost: u64) -> Action {
    action(quota, Op::Take(Demand::new(&quota, cost).unwrap()))
}

fn per_second(count: u64) -> Quota {
    Quota::token_bucket(count, Duration::from_secs(1)).unwrap()
}

fn quotas() -> impl Strategy<Value = Quota> {
    let count = prop_oneof![select(&[1, 3, 7, 100_000, 999_983, 1_000_000]), 1..=1_000_000_u64];
    let seconds = select(&[1, 7, 60, 86_400, YEAR]);
    let size = prop_oneof![3 => 1..=10_u64, 1 => Just(99), 1 => 1..=1_000_000_u64];
    (count, seconds, size, any::<bool>()).prop_map(|(count, seconds, size, leaky)| {
        let (period, size) = (Duration::from_secs(seconds), size.min(count * 99 * YEAR / seconds));
        let token = || Quota::token_bucket(count, period)?.with_burst(size);
        if leaky { Quota::leaky_bucket(count, period, size) } else { token() }.unwrap()
    })
}

/// A time that is on the scale of whichever quota it is used with.
#[derive(Debug, Clone, Copy)]
struct Pause {
    quarter_tokens: u64,
    micros: u64,
}

impl Pause {
    fn micros(self, quota: &Quota) -> u64 {
        let token = quota.duration_of(quota.ticks_of(1)).as_micros() as u64;
        token * self.quarter_tokens / 4 + self.micros
    }
}

fn pauses() -> impl Strategy<Value = Pause> {
    let micros = prop_oneof![4 => 0..3_u64, 1 => 0..3 * MICROS];
    (prop_oneof![Just(0), 0..=8_u64], micros)
        .prop_map(|(quarter_tokens, micros)| Pause { quarter_tokens, micros })
}

#[derive(Debug, Clone, Copy)]
struct Ask {
    /// `None` for a cost of 1.
    cost: Option<Index>,
    patience: Duration,
}

impl Ask {
    fn demand(self, quota: &Quota) -> Demand {
        let cost = self.cost.map_or(1, |cost| cost.index(quota.burst() as usize + 1) as u64);
        Demand::new(quota, cost).unwrap().waiting(quota, self.patience)
    }
}

fn asks() -> impl Strategy<Value = Ask> {
    let patience = select(vec![Duration::ZERO, Duration::from_millis(1_500), Duration::MAX]);
    (any::<Option<Index>>(), patience).prop_map(|(cost, patience)| Ask { cost, patience })
}

#[derive(Debug, Clone)]
enum Request {
    Take { keys: Vec<usize>, ask: Ask, times: usize },
    Withdraw { charges_ago: usize, leave: bool },
    Debit { key: usize, ask: Ask, times: usize },
    Refund { key: usize, ask: Ask, times: usize },
    Plain { key: usize, op: Op },
}

fn requests() -> impl Strategy<Value = Request> {
    let keys = subsequence(Vec::from_iter(0..KEYS), 1..=KEYS);
    let times = prop_oneof![30 => 1..4_usize, 1 => Just(260)];
    prop_oneof![
        5 => (keys, asks(), times).prop_map(|(keys, ask, times)| Request::Take { keys, ask, times }),
        3 => (0..4_usize, any::<bool>())
            .prop_map(|(charges_ago, leave)| Request::Withdraw { charges_ago, leave }),
        2 => (0..KEYS, asks(), 1..4_usize).prop_map(|(key, ask, times)| Request::Debit { key, ask, times }),
        2 => (0..KEYS, asks(), 1..4_usize).prop_map(|(key, ask, times)| Request::Refund { key, ask, times }),
        1 => (0..KEYS, select(&[Op::Peek(None), Op::Reset])).prop_map(|(key, op)| Request::Plain { key, op }),
    ]
}

/// The Rust side: one bucket per key, each under a quota of its own.
struct Model {
    quotas: [Quota; KEYS],
    buckets: [Bucket; KEYS],
    charges: Vec<Charge>,
}

#[derive(Clone, Copy)]
struct Charge {
    key: usize,
    amount: Ticks,
    end: Ticks,
}

type Job = Vec<(usize, Op)>;

impl Model {
    fn jobs(&self, request: Request) -> Vec<Job> {
        match request {
            Request::Take { keys, ask, times } => {
                let step = |key: usize| (key, Op::Take(ask.demand(&self.quotas[key])));
                vec![keys.into_iter().map(step).collect(); times]
            }
            Request::Withdraw { charges_ago, leave } => {
                let job = |&Charge { key, amount, end }| match leave {
                    true => vec![(key, Op::Correct(Correction::Leave { amount, end }))],
                    false => vec![(key, Op::Correct(Correction::Undo { amount, end }))],
                };
                self.charges.iter().rev().nth(charges_ago).map(job).into_iter().collect()
            }
            Request::Debit { key, ask, times } => {
                let amount = ask.demand(&self.quotas[key]).amount;
                vec![vec![(key, Op::Correct(Correction::Debit { amount }))]; times]
            }
            Request::Refund { key, ask, times } => {
                let amount = ask.demand(&self.quotas[key]).amount;
                vec![vec![(key, Op::Correct(Correction::Refund { amount }))]; times]
            }
            Request::Plain { key, op } => vec![vec![(key, op)]],
        }
    }

    fn run(&mut self, job: &Job, micros: u64) -> Readings {
        let read = |&(key, _): &(usize, Op)| {
            let now = ticks(&self.quotas[key], micros);
            Reading::of_bucket(self.buckets[key].backlog(now), now)
        };
        let found: Readings = job.iter().map(read).collect();
        let refused = job
            .iter()
            .zip(&found)
            .any(|((_, op), found)| matches!(op, Op::Take(demand) if !demand.fits(found.backlog)));
        for (&(key, op), &Reading { now, .. }) in job.iter().zip(&found).filter(|_| !refused) {
            let bucket = &mut self.buckets[key];
            match op {
                Op::Peek(_) => {}
                Op::Raise(_) | Op::Receipt(_) => unreachable!("they have tests of their own"),
                Op::Reset => *bucket = Bucket::default(),
                Op::Correct(correction) => {
                    bucket.correct(correction, now);
                    // A `Bucket` knows no quota; the script caps debt, in whole microseconds.
                    let quota = &self.quotas[key];
                    let most = quota.max_backlog() - quota.max_backlog() % ticks(quota, 1);
                    bucket.full_at = bucket.full_at.min(now + most);
                }
                Op::Take(Demand { amount, .. }) => {
                    bucket.take(amount, now);
                    self.charges.push(Charge { key, amount, end: bucket.full_at });
                }
            }
        }
        found
    }
}

#[test]
fn lua_and_rust_agree_exactly_and_keys_expire_once_full() {
    let server = RedisServer::start();
    let calls = vec((pauses(), 0..KEYS, vec(requests(), 0..4)), 1..16);
    proptest!(proptest_config(300), |(quotas in [quotas(), quotas(), quotas()], calls in calls)| {
        let mut store = Store::emptied(&server);
        let mut model = Model { quotas, buckets: Default::default(), charges: Vec::new() };
        for (pause, scale, requests) in calls {
            store.now += pause.micros(&quotas[scale]);
            let (mut batch, mut expected) = (Batch::default(), Vec::new());
            let peeks = (0..KEYS).map(|key| Request::Plain { key, op: Op::Peek(None) });
            for request in requests.into_iter().chain(peeks) {
                for job in model.jobs(request) {
                    let step = |&(k, op): &(usize, Op)| Step { key: key(k), action: action(quotas[k], op) };
                    batch.push(&Vec::from_iter(job.iter().map(step)));
                    expected.push(model.run(&job, store.now));
                }
            }
            prop_assert_eq!(store.run(&batch), expected);
            for (key, (quota, bucket)) in quotas.iter().zip(model.buckets).enumerate() {
                let lives = store.expiry(key).unwrap_or(store.now) - store.now;
                let backlog = bucket.backlog(ticks(quota, store.now));
                let grain = (quota.room / 8).max(ticks(quota, MICROS));
                let soon_after = backlog..=backlog + grain + ticks(quota, MICROS + 2_000);
                prop_assert!(soon_after.contains(&ticks(quota, lives)), "lives {lives} µs");
            }
        }
    });
}

/// Two microseconds, and the tokens that the backlog's last digit is worth at its pace: a tick in
/// Rust, the precision of a double in Lua.
fn rounding(Carried { backlog, pace }: Carried<'_, Quota>, from: &Quota, to: &Quota) -> Ticks {
    let nanos = backlog as f64 / f64::from(from.per_nano);
    let pace_ticks = 1.0 + 4.0 * f64::EPSILON * nanos * f64::from(pace.per_nano);
    ticks(to, 2) + (pace_ticks * to.interval as f64 / pace.interval as f64) as Ticks
}

/// Each move starts from what the script found, so that one move's rounding is judged alone.
#[test]
fn lua_and_rust_carry_a_backlog_over_to_another_quota_alike() {
    let server = RedisServer::start();
    let moves = vec((pauses(), 0..3_usize, asks(), any::<bool>()), 2..10);
    proptest!(proptest_config(500), |(quotas in [quotas(), quotas(), quotas()], moves in moves)| {
        let mut store = Store::emptied(&server);
        let mut from = &quotas[0];
        let (mut stored, mut written) = (Carried { backlog: 0, pace: from }, store.now);
        for (pause, to, ask, backdate) in moves {
            store.now += pause.micros(from);
            let (to, elapsed, mut state) = (&quotas[to], store.now - written, stored);
            let drain = |backlog: Ticks, quota| backlog.saturating_sub(ticks(quota, elapsed));
            // A bucket that was full again before the move has nothing to carry over.
            if !backdate || drain(state.backlog, from) == 0 {
                state.backlog = drain(state.backlog, from);
            }
            if from != to {
                state = carry_over(state, from, to);
            }
            if backdate {
                state.backlog = drain(state.backlog, to);
            }

            let demand = ask.demand(to);
            let detail = if backdate { Detail::Backdate } else { Detail::None };
            let found = store.apply(Action { quota: *to, op: Op::Take(demand), detail });
            let rounding = rounding(stored, from, to);
            prop_assert!(found.abs_diff(state.backlog) <= rounding, "{found} for {state:?}");

            if demand.fits(found) || from != to {
                let pace = if found > to.room { state.pace } else { to };
                let backlog = found + if demand.fits(found) { demand.amount } else { 0 };
                (stored, written, from) = (Carried { backlog, pace }, store.now, to);
            }
        }
    });
}

#[test]
fn a_move_to_another_quota_keeps_the_tokens_spent() {
    let server = RedisServer::start();
    proptest!(proptest_config(300), |(from in quotas(), to in quotas(), spent: Index)| {
        let mut store = Store::emptied(&server);
        let spent = 1 + spent.index(from.burst().min(to.burst()) as usize) as u64;
        store.apply(take(from, spent));
        let found = store.apply(action(to, Op::Peek(None)));
        prop_assert!(found.abs_diff(to.ticks_of(spent)) <= ticks(&to, 1), "{found} for {spent}");
    });
}

#[test]
fn a_correction_runs_only_with_a_serial_number_that_its_receipt_has_not_passed() {
    let (server, quota) = (RedisServer::start(), per_second(10));
    let mut store = Store::emptied(&server);
    let debit = action(quota, Op::Correct(Correction::Debit { amount: quota.ticks_of(1) }));
    let large = 1 << 50;
    for (serials, applied) in [([1, 1], 1), ([1, 2], 2), ([large, 3], 3), ([large, large + 1], 4)] {
        let mut batch = Batch::default();
        for serial in serials {
            let receipt = Step { key: key(1), action: action(quota, Op::Receipt(serial)) };
            batch.push(&[receipt, Step { key: key(0), action: debit }]);
        }
        store.run(&batch);
        assert_eq!(store.apply(action(quota, Op::Peek(None))), quota.ticks_of(applied));
        assert_eq!(store.expiry(1), Some(START + 3_600 * MICROS));
    }
}

#[test]
fn raising_a_backlog_never_lowers_it() {
    let (server, quota) = (RedisServer::start(), per_second(10));
    let mut store = Store::emptied(&server);
    for (tokens, expected) in [(3, 3), (2, 3), (12, 12)] {
        store.apply(action(quota, Op::Raise(quota.ticks_of(tokens))));
        assert_eq!(store.apply(action(quota, Op::Peek(None))), quota.ticks_of(expected));
    }
}

#[test]
fn a_bucket_written_in_the_future_refills_from_now() {
    let (server, quota) = (RedisServer::start(), per_second(10));
    let mut store = Store::emptied(&server);
    store.now = START + 3_600 * MICROS;
    store.apply(take(quota, 10));

    store.now = START;
    assert_eq!(store.apply(take(quota, 1)), quota.ticks_of(10));
    assert!(store.expiry(0).unwrap() <= START + 3 * MICROS);
    store.now += MICROS / 10;
    assert_eq!(store.apply(take(quota, 1)), quota.ticks_of(9));
}

#[test]
fn a_full_bucket_that_meets_two_quotas_in_one_call_expires_by_the_last() {
    let server = RedisServer::start();
    let (mut store, fast) = (Store::emptied(&server), per_second(100));
    let slow = Quota::token_bucket(1_000, Duration::from_secs(86_400)).unwrap();
    store.apply(take(fast, 1));
    store.now += 30_000;
    let mut batch = Batch::default();
    for action in [action(fast, Op::Peek(None)), take(slow, 1)] {
        batch.push(&[Step { key: key(0), action }]);
    }
    store.run(&batch);
    assert!(store.expiry(0).unwrap() > store.now + 86 * MICROS);
}

#[test]
fn junk_and_values_of_another_type_count_as_a_full_bucket() {
    let (server, quota, key) = (RedisServer::start(), per_second(10), key(0));
    let strings = [&b""[..], b"7", &[0; 38], &[0xff; 38], &[b'x'; 46], &[1; 4_096]];
    let others = ["RPUSH", "SADD"].map(|command| (command, &b"junk"[..]));
    for (command, junk) in strings.map(|junk| ("SET", junk)).into_iter().chain(others) {
        let mut store = Store::emptied(&server);
        redis::cmd(command).arg(key.as_bytes()).arg(junk).exec(&mut store.connection).unwrap();
        assert_eq!(store.apply(take(quota, 3)), 0, "{command} {junk:?}");
        assert_eq!(store.apply(action(quota, Op::Peek(None))), quota.ticks_of(3));
        assert!(store.expiry(0).is_some());
    }
}

#[test]
fn no_value_of_the_right_size_fails_the_script() {
    let (server, quota) = (RedisServer::start(), per_second(7));
    let number = select(&[0.0, 0.5, -1.0, 1e6, 5e-324, f64::MAX, f64::INFINITY, f64::NAN]);
    let whole = select(&[0, 1, MICROS, START, u64::MAX]);
    let fraction = select(&[0.0, 0.5, 1.0, f64::NAN]);
    proptest!(proptest_config(500), |(whole in whole, fraction in fraction, rest in vec(number, 2..=3))| {
        let mut store = Store::emptied(&server);
        let mut value = [&START.to_le_bytes()[..7], &whole.to_le_bytes()[..7]].concat();
        value.extend([fraction].into_iter().chain(rest).flat_map(f64::to_le_bytes));
        let () = store.connection.set(key(0).as_bytes(), value).unwrap();
        prop_assert!(store.apply(take(quota, 1)) <= quota.max_backlog());
        prop_assert!(store.expiry(0).is_some());
    });
}
