//! Many requests as one call of the script, and its reply as their readings.

use hashbrown::HashTable;
use redis::{Cmd, Value};
use smallvec::SmallVec;

use super::action::{Action, Detail, HolderId, Op, Step, numbers};
use crate::algorithms::demand::{Demand, Reading};
use crate::store::redis::client::{Batchable, Script};
use crate::store::redis::key::StoredKey;

pub(in crate::store::redis) const SOURCE: &str = concat!(
    include_str!("start.lua"),
    include_str!("buckets.lua"),
    // Making its functions takes as long as four charges, so a call without tallies does not run it.
    "local function load_tallies()\n",
    include_str!("tallies.lua"),
    "end\n",
    include_str!("run.lua"),
);
static SCRIPT: Script = Script::new(SOURCE);

/// One call has at most this many steps, which keeps it near 0.2 ms and its indexes within a byte.
const MAX_STEPS: usize = 128;

/// Steps on different keys, which take effect together or not at all.
pub(crate) type Steps = SmallVec<[Step; 1]>;
/// For each step, the key as it found it.
pub(crate) type Readings = SmallVec<[Reading; 1]>;

impl Batchable for Steps {
    type Batch = Batch;
    type Reply = Readings;

    const SHARES_CALLS: bool = true;
    const ERRORS_ARE_OUTAGES: bool = true;

    fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.iter().map(|step| step.key.as_bytes())
    }

    /// The keys may be on two nodes until the move ends, but each step can be sent alone.
    fn fails_while_moving(&self) -> bool {
        self.len() > 1
    }

    fn join(&self, batch: &mut Batch) -> bool {
        let has_room = batch.steps.len() + self.len() <= MAX_STEPS
            && batch.requests.len() < Batch::MAX_REQUESTS;
        (has_room || batch.requests.is_empty()).then(|| batch.push(self)).is_some()
    }

    fn command(&self, batch: &Batch, with_source: bool) -> Cmd {
        batch.command(SCRIPT.eval(with_source))
    }

    fn replies(batch: &Batch, value: Value) -> Option<impl Iterator<Item = Readings>> {
        batch.readings(&value)
    }
}

/// Equal requests in a row, sent once with a count.
#[derive(Debug)]
struct Run {
    times: u8,
    /// Where its steps lie in [`Batch::steps`].
    steps: std::ops::Range<usize>,
}

/// Indexes into [`Batch::keys`] and [`Batch::actions`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct StepRef {
    key: u8,
    action: u8,
}

#[derive(Debug, Default)]
pub(crate) struct Batch {
    keys: Vec<StoredKey>,
    key_index: HashTable<u8>,
    hasher: ahash::RandomState,
    /// By key: the last run that touches it.
    last_run: Vec<usize>,
    actions: Vec<Action>,
    steps: Vec<StepRef>,
    /// For each step on places in flight. They are apart from the actions, which are then few.
    places: Vec<HolderId>,
    runs: Vec<Run>,
    /// By request: its run.
    requests: Vec<usize>,
}

impl Batch {
    /// This bounds the script's loop over merged requests.
    const MAX_REQUESTS: usize = 1_024;

    /// A request is merged with an equal one only if nothing between them touched its keys, so
    /// merging changes no verdict.
    pub(super) fn push(&mut self, steps: &[Step]) {
        let (start, places) = (self.steps.len(), self.places.len());
        for step in steps {
            let mut action = step.action;
            if let Detail::Place(id) = action.detail {
                self.places.push(id);
                action.detail = Detail::None;
            }
            let step = StepRef { key: self.key(&step.key), action: self.action(&action) };
            self.steps.push(step);
        }
        let own = &self.steps[start..];
        let last_run = |step: &StepRef| self.last_run[usize::from(step.key)];
        let twin = own.first().map(last_run).filter(|&index| {
            self.places.len() == places
                && steps.iter().all(|step| matches!(step.action.op, Op::Take(_)))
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

    fn action(&mut self, action: &Action) -> u8 {
        self.actions.iter().position(|known| known == action).unwrap_or_else(|| {
            self.actions.push(*action);
            self.actions.len() - 1
        }) as u8
    }

    /// `eval` is the first two words of the call.
    pub(super) fn command(&self, eval: (&str, &str)) -> Cmd {
        let mut actions = Vec::new();
        self.actions.iter().for_each(|action| action.write(&mut actions));
        let mut requests = Vec::with_capacity(4 * self.steps.len());
        for run in &self.runs {
            requests.extend([run.times, run.steps.len() as u8]);
            requests.extend(
                self.steps[run.steps.clone()].iter().flat_map(|s| [s.key + 1, s.action + 1]),
            );
        }
        let mut command = Cmd::with_capacity(self.keys.len() + 6, 80 * self.keys.len() + 256);
        command.arg(eval).arg(self.keys.len());
        for key in &self.keys {
            command.arg(key.as_bytes());
        }
        let places = self.places.iter().flat_map(|id| (id.0 as f64).to_le_bytes());
        command.arg(actions).arg(requests).arg(Vec::from_iter(places));
        command
    }

    /// The readings of each request, in the order pushed. The script reports what each run found;
    /// those of a run's later requests follow from charging the earlier ones.
    pub(super) fn readings(
        &self,
        reply: &Value,
    ) -> Option<impl Iterator<Item = Readings> + use<'_>> {
        let mut found = self.decode(reply)?;
        Some(self.requests.iter().map(move |&run| {
            let range = self.runs[run].steps.clone();
            let readings = Readings::from_slice(&found[range.clone()]);
            let demands = self.steps[range.clone()].iter().map(|step| {
                match self.actions[usize::from(step.action)].op {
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
        let mut numbers = numbers(reply)?;
        let mut next = || numbers.next()?;
        let now = next()?;
        self.steps
            .iter()
            .map(|step| self.actions[usize::from(step.action)].read(now, &mut next))
            .collect()
    }
}
