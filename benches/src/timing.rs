//! Contenders take turns, so that a change in the machine's speed reaches all of them, and the
//! median turn counts.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime::{self, Runtime};

use crate::row::Score;

/// Odd, so that one turn is the median.
const ROUNDS: usize = 21;
const TURN: Duration = Duration::from_millis(20);

/// Operations between two looks at the clock.
pub(crate) const BATCH: usize = 500;

/// Does [`BATCH`] operations and returns how many of them had the expected verdict.
pub(crate) trait Batch: FnMut() -> usize {}

impl<F: FnMut() -> usize> Batch for F {}

/// One crate in one set-up, ready to work.
pub(crate) struct Contender {
    name: &'static str,
    /// Returns the nanoseconds per operation.
    turn: Box<dyn FnMut() -> f64>,
}

impl Contender {
    pub(crate) fn new(name: &'static str, mut batch: impl Batch + 'static) -> Self {
        Self { name, turn: Box::new(move || take_turn(name, &mut batch)) }
    }

    /// Runs each of `batches` on a thread of its own, all at once. The result is the time that one
    /// thread waits for one operation.
    pub(crate) fn on_threads(
        name: &'static str,
        batches: impl Iterator<Item = impl Batch + Send + 'static>,
    ) -> Self {
        let mut batches: Vec<_> = batches.collect();
        Self { name, turn: Box::new(move || take_turn_together(name, &mut batches)) }
    }

    /// Like [`Self::on_threads`], for operations that tell whether their verdict was right.
    pub(crate) fn awaiting(
        name: &'static str,
        calls: impl Iterator<Item = impl AsyncFnMut() -> bool + Send + 'static>,
    ) -> Self {
        let batches = calls.map(|mut call| {
            let runtime = runtime();
            move || {
                runtime.block_on(async {
                    let mut right = 0;
                    for _ in 0..BATCH {
                        right += usize::from(call().await);
                    }
                    right
                })
            }
        });
        Self::on_threads(name, batches)
    }

    /// The nanoseconds per operation in one turn.
    pub(crate) fn turn(&mut self) -> f64 {
        (self.turn)()
    }

    fn score(&self, turns: Vec<f64>) -> Score {
        Score::new(self.name, median(turns))
    }
}

/// The time of one operation of each contender.
pub(crate) fn whole(mut contenders: Vec<Contender>) -> Vec<Score> {
    let turns = alternate(&mut contenders, Contender::turn);
    contenders.iter().zip(turns).map(|(contender, turns)| contender.score(turns)).collect()
}

/// The time that each contender takes beyond what `bare` took in the same round.
pub(crate) fn added(bare: Contender, mut contenders: Vec<Contender>) -> Vec<Score> {
    contenders.push(bare);
    let mut turns = alternate(&mut contenders, Contender::turn);
    let bare = turns.pop().expect("pushed above");
    let beyond_bare =
        |turns: Vec<f64>| turns.iter().zip(&bare).map(|(turn, bare)| turn - bare).collect();
    contenders
        .iter()
        .zip(turns)
        .map(|(contender, turns)| contender.score(beyond_bare(turns)))
        .collect()
}

/// A runtime for the calling thread. Entering it once per batch adds next to nothing to an
/// operation.
pub(crate) fn runtime() -> Runtime {
    runtime::Builder::new_current_thread().enable_time().build().expect("a runtime")
}

/// The results of each contender's turns.
pub(crate) fn alternate<C, T>(contenders: &mut [C], turn: impl Fn(&mut C) -> T) -> Vec<Vec<T>> {
    alternate_for(ROUNDS, contenders, turn)
}

/// Like [`alternate`], for long turns. `rounds` is odd.
pub(crate) fn alternate_for<C, T>(
    rounds: usize,
    contenders: &mut [C],
    turn: impl Fn(&mut C) -> T,
) -> Vec<Vec<T>> {
    let mut turns: Vec<_> = contenders.iter().map(|_| Vec::new()).collect();
    for round in 0..rounds {
        for place in 0..contenders.len() {
            let index = (round + place) % contenders.len();
            turns[index].push(turn(&mut contenders[index]));
        }
    }
    turns
}

pub(crate) fn median(mut turns: Vec<f64>) -> f64 {
    turns.sort_by(f64::total_cmp);
    turns[turns.len() / 2]
}

fn take_turn(name: &str, batch: &mut impl Batch) -> f64 {
    let start = Instant::now();
    let mut operations = 0;
    while start.elapsed() < TURN {
        assert_eq!(batch(), BATCH, "{name} gave wrong verdicts");
        operations += BATCH;
    }
    start.elapsed().as_nanos() as f64 / operations as f64
}

fn take_turn_together(name: &str, batches: &mut [impl Batch + Send]) -> f64 {
    if let [only] = batches {
        return take_turn(name, only);
    }
    let count = batches.len();
    let absent = AtomicUsize::new(count);
    let run = |batch: &mut _| {
        // A sleeping barrier wakes its threads one by one, and the first would work without
        // contention.
        absent.fetch_sub(1, Ordering::Relaxed);
        while absent.load(Ordering::Relaxed) > 0 {
            std::hint::spin_loop();
        }
        take_turn(name, batch)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = batches.iter_mut().map(|batch| scope.spawn(|| run(batch))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a contender failed")).sum::<f64>()
            / count as f64
    })
}
