//! Puts the requests of several logs in the order of time.
//!
//! A server logs a request when it ends, so its lines are a little out of order. Each log is therefore read
//! some way ahead of the request that is handed out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use limiter_core::offline::LoggedRequest;

use super::batch::Batch;
use super::source::{Message, open};

/// How far a log is read ahead: by this time, unless all logs together then hold more than these bytes.
const AHEAD: Duration = Duration::from_secs(120);
const MAX_AHEAD_BYTES: usize = 64 << 20;
const MAX_LOGS: usize = 512;

/// What the logs held that was not replayed.
#[derive(Default)]
pub(crate) struct Omissions {
    pub(crate) skipped: u64,
    pub(crate) first_skipped: Option<String>,
    /// The requests that came after a later one had been handed out. They are left out, as they would all count
    /// at one instant.
    pub(crate) late: u64,
}

/// The requests of one batch that are yet to be handed out.
struct Pending {
    batch: Batch,
    /// Their indexes, the earliest last.
    order: Vec<u32>,
    log: usize,
}

struct Log {
    /// `None` once the log has been read to its end.
    messages: Option<Receiver<Message>>,
    /// The median time of its last batch, which a few wild timestamps do not move.
    read_to: SystemTime,
    held_bytes: usize,
}

/// Calls `visit` with each request of the logs at `paths`.
pub(crate) fn read(
    paths: &[PathBuf],
    mut visit: impl FnMut(&LoggedRequest<'_>),
) -> Result<Omissions> {
    ensure!(
        paths.len() <= MAX_LOGS,
        "give at most {MAX_LOGS} logs; join the rest with cat, oldest first"
    );
    ensure!(
        paths.iter().filter(|path| path.as_os_str() == "-").count() <= 1,
        "standard input can be given only once"
    );
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let progress = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
    let log = |path: &PathBuf| {
        Ok(Log {
            messages: Some(open(path, &progress)?),
            read_to: SystemTime::UNIX_EPOCH,
            held_bytes: 0,
        })
    };
    let mut merge =
        Merge { logs: paths.iter().map(log).collect::<Result<_>>()?, ..Merge::default() };
    let mut latest = SystemTime::UNIX_EPOCH;
    loop {
        let Some(Reverse((time, number))) = merge.next_batch()? else { return Ok(merge.omissions) };
        let Some(Pending { batch, order, log }) = merge.pending.get_mut(&number) else { continue };
        // The batch goes on until another has the earliest request, or a second has passed.
        let next = merge.earliest.peek().map(|Reverse(next)| *next);
        let is_due = |index: &mut u32| {
            let own = batch.time(*index as usize);
            own <= time + Duration::from_secs(1) && next.is_none_or(|next| (own, number) < next)
        };
        while let Some(index) = order.pop_if(is_due) {
            let request = batch.get(index as usize);
            if request.time < latest {
                merge.omissions.late += 1;
            } else {
                latest = request.time;
                visit(&request);
            }
        }
        match order.last() {
            Some(index) => merge.earliest.push(Reverse((batch.time(*index as usize), number))),
            None => {
                merge.logs[*log].held_bytes -= batch.bytes();
                merge.pending.remove(&number);
            }
        }
    }
}

#[derive(Default)]
struct Merge {
    logs: Vec<Log>,
    /// By the order in which they were read, which also decides between equal times.
    pending: BTreeMap<u64, Pending>,
    batches: u64,
    /// For each pending batch, the time of its earliest request and its number.
    earliest: BinaryHeap<Reverse<(SystemTime, u64)>>,
    omissions: Omissions,
}

impl Merge {
    /// Reads on until no log is likely to have anything earlier, and takes the batch with the earliest request.
    fn next_batch(&mut self) -> Result<Option<Reverse<(SystemTime, u64)>>> {
        let share = MAX_AHEAD_BYTES / self.logs.len();
        loop {
            let first = self.earliest.peek().map(|Reverse((time, _))| *time);
            let is_behind = |log: &Log| {
                // A log that holds its share is read on all the same, if what it holds is not yet due.
                let ahead = if log.held_bytes < share { AHEAD } else { Duration::ZERO };
                log.messages.is_some()
                    && first.is_none_or(|first| log.read_to < first + ahead)
                    && log.held_bytes < 2 * share
            };
            match self.logs.iter().position(is_behind) {
                Some(log) => self.receive(log)?,
                None => return Ok(self.earliest.pop()),
            }
        }
    }

    fn receive(&mut self, index: usize) -> Result<()> {
        let log = &mut self.logs[index];
        match log.messages.as_ref().map(Receiver::recv).transpose()? {
            Some(Message::Requests(batch)) => {
                let mut order = Vec::from_iter(0..batch.len() as u32);
                order.sort_by_key(|index| batch.time(*index as usize));
                order.reverse();
                if let (Some(first), Some(median)) = (order.last(), order.get(order.len() / 2)) {
                    (log.read_to, log.held_bytes) =
                        (batch.time(*median as usize), log.held_bytes + batch.bytes());
                    self.batches += 1;
                    self.earliest.push(Reverse((batch.time(*first as usize), self.batches)));
                    self.pending.insert(self.batches, Pending { batch, order, log: index });
                }
            }
            Some(Message::End { skipped, first_skipped }) => {
                log.messages = None;
                self.omissions.skipped += skipped;
                self.omissions.first_skipped =
                    self.omissions.first_skipped.take().or(first_skipped);
            }
            Some(Message::Failed(error)) => return Err(error),
            None => {}
        }
        Ok(())
    }
}
