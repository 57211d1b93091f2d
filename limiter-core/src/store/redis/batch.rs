//! Many requests as one call of `buckets.lua`, and its reply as their readings.

use std::sync::LazyLock;

use hashbrown::HashTable;
use redis::{Cmd, Script, Value};
use smallvec::SmallVec;

use super::error::StoreError;
use super::key::StoredKey;
use crate::algorithms::bucket::{Correction, Demand, Reading};
use crate::values::quota::{Quota, Ticks};

pub(super) const SOURCE: &str = include_str!("buckets.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// The most steps in one call. It keeps a call near 0.2 ms, and its indexes within a byte.
pub(super) const MOST_STEPS: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Op {
    Peek,
    Take(Demand),
    Correct(Correction),
    Reset,
    /// Makes the backlog at least this.
    Raise(Ticks),
    /// Lets the steps beside it run only if this serial number is higher than any that its key has
    /// seen, so that they can be sent again safely.
    Receipt(u64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Rule {
    pub(crate) quota: Quota,
    pub(crate) op: Op,
    /// A bucket found under another quota has been refilling at this one's rate since its last
    /// write. Right for a redeployed limit; wrong for a plan, which changes with this request.
    pub(crate) backdate: bool,
}

/// One operation on one bucket.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Step {
    pub(crate) key: StoredKey,
    pub(crate) rule: Rule,
}

/// Steps on different keys, which take effect together or not at all.
pub(crate) type Steps = SmallVec<[Step; 1]>;
/// For each step, the bucket before it.
pub(crate) type Readings = SmallVec<[Reading; 1]>;

/// Ticks in a microsecond, the script's unit.
fn per_micro(quota: &Quota) -> Ticks {
    Ticks::from(quota.per_nano) * 1_000
}

impl Rule {
    fn write(&self, out: &mut Vec<u8>) {
        let ticks = per_micro(&self.quota);
        let (op, amount, bound) = match self.op {
            Op::Peek => (0, 0, 0),
            Op::Take(demand) => (1, demand.amount, demand.tolerance),
            Op::Correct(Correction::Undo { amount, end }) => (2, amount, end),
            Op::Correct(Correction::Leave { amount, end }) => (3, amount, end),
            Op::Reset => (4, 0, 0),
            Op::Correct(Correction::Refund { amount }) => (6, amount, 0),
            Op::Correct(Correction::Debit { amount }) => (5, amount, 0),
            Op::Raise(backlog) => (7, backlog, 0),
            Op::Receipt(serial) => (8, Ticks::from(serial) * ticks, 0),
        };
        let micros = |span: Ticks| span as f64 / ticks as f64;
        let quota = [ticks as f64, micros(self.quota.ticks_of(1)), micros(self.quota.room)];
        let pairs = [amount / ticks, amount % ticks, bound / ticks, bound % ticks];
        out.extend([op, self.backdate.into()]);
        out.extend(quota.into_iter().chain(pairs.map(|n| n as f64)).flat_map(f64::to_le_bytes));
    }
}

/// Equal requests in a row, sent once with a count.
#[derive(Debug)]
struct Run {
    times: u8,
    /// Where its steps lie in [`Batch::steps`].
    steps: std::ops::Range<usize>,
}

/// Indexes into [`Batch::keys`] and [`Batch::rules`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct StepRef {
    key: u8,
    rule: u8,
}

#[derive(Debug, Default)]
pub(super) struct Batch {
    keys: Vec<StoredKey>,
    key_index: HashTable<u8>,
    hasher: ahash::RandomState,
    /// By key: the last run that touches it.
    last_run: Vec<usize>,
    rules: Vec<Rule>,
    steps: Vec<StepRef>,
    runs: Vec<Run>,
    /// By request: its run.
    requests: Vec<usize>,
}

impl Batch {
    /// Bounds the script's loop over merged requests.
    const MOST_REQUESTS: usize = 1_024;

    pub(super) fn has_room_for(&self, steps: &[Step]) -> bool {
        self.steps.len() + steps.len() <= MOST_STEPS && self.requests.len() < Self::MOST_REQUESTS
    }

    /// Needs [`Self::has_room_for`]. A request joins an equal one only if nothing between them
    /// touched its keys, so merging changes no verdict.
    pub(super) fn push(&mut self, steps: &[Step]) {
        let start = self.steps.len();
        for step in steps {
            let step = StepRef { key: self.key(&step.key), rule: self.rule(&step.rule) };
            self.steps.push(step);
        }
        let own = &self.steps[start..];
        let last_run = |step: &StepRef| self.last_run[usize::from(step.key)];
        let twin = own.first().map(last_run).filter(|&index| {
            steps.iter().all(|step| matches!(step.rule.op, Op::Take(_)))
                && own.iter().all(|step| last_run(step) == index)
                && self
                    .runs
                    .get(index)
                    .is_some_and(|run| run.times < u8::MAX && self.steps[run.steps.clone()] == *own)
        });
        if let Some(index) = twin {
            self.steps.truncate(start);
            self.runs[index].times += 1;
        } else {
            own.iter().for_each(|step| self.last_run[usize::from(step.key)] = self.runs.len());
            self.runs.push(Run { times: 1, steps: start..self.steps.len() });
        }
        self.requests.push(twin.unwrap_or(self.runs.len() - 1));
    }

    fn key(&mut self, key: &StoredKey) -> u8 {
        let Self { keys, key_index, hasher, last_run, .. } = self;
        let hash = |key: &StoredKey| hasher.hash_one(key.as_bytes());
        let known = |index: &u8| &keys[usize::from(*index)];
        let entry = key_index.entry(hash(key), |i| known(i) == key, |i| hash(known(i)));
        let index = *entry.or_insert(keys.len() as u8).get();
        if usize::from(index) == keys.len() {
            keys.push(key.clone());
            last_run.push(usize::MAX);
        }
        index
    }

    fn rule(&mut self, rule: &Rule) -> u8 {
        self.rules.iter().position(|known| known == rule).unwrap_or_else(|| {
            self.rules.push(*rule);
            self.rules.len() - 1
        }) as u8
    }

    /// With `source`, the call carries the script itself, for a server that does not have it.
    pub(super) fn command(&self, source: Option<&str>) -> Cmd {
        let mut rules = Vec::new();
        self.rules.iter().for_each(|rule| rule.write(&mut rules));
        let mut jobs = Vec::with_capacity(4 * self.steps.len());
        for run in &self.runs {
            jobs.extend([run.times, run.steps.len() as u8]);
            jobs.extend(self.steps[run.steps.clone()].iter().flat_map(|s| [s.key + 1, s.rule + 1]));
        }
        let mut command = Cmd::with_capacity(self.keys.len() + 5, 80 * self.keys.len() + 256);
        match source {
            Some(source) => command.arg("EVAL").arg(source),
            None => command.arg("EVALSHA").arg(SCRIPT.get_hash()),
        };
        command.arg(self.keys.len());
        for key in &self.keys {
            command.arg(key.as_bytes());
        }
        command.arg(rules).arg(jobs);
        command
    }

    /// The readings of each request, in the order pushed. The script reports what each run found;
    /// those of a run's later requests follow from charging the earlier ones.
    pub(super) fn readings(
        &self,
        reply: &Value,
    ) -> Result<impl Iterator<Item = Readings>, StoreError> {
        let mut found = self.decode(reply).ok_or_else(StoreError::misshapen)?;
        Ok(self.requests.iter().map(move |&run| {
            let range = self.runs[run].steps.clone();
            let readings = Readings::from_slice(&found[range.clone()]);
            let demands = self.steps[range.clone()].iter().map(|step| {
                match self.rules[usize::from(step.rule)].op {
                    Op::Take(demand) => Some(demand),
                    _ => None,
                }
            });
            let fits = |(demand, reading): (Option<Demand>, &Reading)| {
                demand.is_some_and(|demand| demand.fits(reading.backlog))
            };
            if self.runs[run].times > 1 && demands.clone().zip(&readings).all(fits) {
                for (demand, reading) in demands.flatten().zip(&mut found[range]) {
                    reading.backlog += demand.amount;
                }
            }
            readings
        }))
    }

    fn decode(&self, reply: &Value) -> Option<Vec<Reading>> {
        const EXACT: std::ops::Range<f64> = 0.0..(1_u64 << 53) as f64;
        let Value::BulkString(bytes) = reply else { return None };
        let (doubles, []) = bytes.as_chunks() else { return None };
        let mut numbers = doubles.iter().map(|double| f64::from_le_bytes(*double));
        let mut next = || numbers.next().filter(|n| EXACT.contains(n)).map(|n| n as u64);
        let now = Ticks::from(next()?);
        let reading = |step: &StepRef| {
            let Rule { quota, op, .. } = &self.rules[usize::from(step.rule)];
            let (ticks, whole) = (per_micro(quota), next()?);
            let backlog = Ticks::from(whole) * ticks + Ticks::from(next()?);
            // The reply to another call must never confirm a correction.
            let is_foreign = matches!(op, Op::Receipt(serial) if *serial != whole);
            (!is_foreign).then_some(Reading { backlog, now: now * ticks })
        };
        self.steps.iter().map(reading).collect()
    }
}
