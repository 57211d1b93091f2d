//! The requests of this process that wait for a leaky bucket's turns, in either store.

use std::collections::hash_map::Entry;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use futures_util::future::Either::{Left, Right};
use futures_util::future::select;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::charge::Charge;
use super::state::LimitState;
use crate::algorithms::fair::CallerId;
use crate::algorithms::turns::{Line, TurnClass, TurnPlace};
use crate::store::memory::Digest;
use crate::values::time::Moment;

/// The lines of one limit. A line exists only while a request waits in it.
#[derive(Debug, Default)]
pub(crate) struct Turns(Mutex<AHashMap<LineId, Line<Charge, Waiter>>>);

/// Turns can be exchanged only if they are for one key, and take the bucket equally long.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct LineId {
    key: Digest,
    cost: Duration,
    longest_wait: Duration,
}

impl LineId {
    /// `None` unless the charge is to a leaky bucket that it can fit, and its key is not banned.
    fn of(charge: &Charge) -> Option<Self> {
        let local = charge.local();
        let quota =
            Some(&local.tier.quota).filter(|quota| quota.is_leaky() && !charge.is_banned())?;
        let cost = quota.duration_of(local.demand?.amount);
        Some(Self { key: local.digest, cost, longest_wait: quota.duration_of(quota.room) })
    }
}

#[derive(Debug)]
struct Waiter {
    turn: oneshot::Sender<(Moment, Charge)>,
    /// Only the first waiter watches the time. This tells a waiter that it has become the first.
    is_first: Arc<Notify>,
}

/// What a line says to a request that its bucket has refused.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Appeal {
    /// The request may [join](Turns::join) without a turn of its own.
    Granted(TurnClass),
    Denied {
        is_over_share: bool,
    },
}

impl Turns {
    /// The number of requests that are waiting, for all keys.
    pub(crate) fn waiting(&self) -> usize {
        self.0.lock().values().map(Line::waiting).sum()
    }

    /// Asks whether a request whose charge was `refused` can have a spare turn, or that of a heavier caller.
    pub(crate) fn appeal(&self, refused: &Charge, caller: CallerId) -> Appeal {
        let denied = |is_over_share| Appeal::Denied { is_over_share };
        let Some(id) = LineId::of(refused) else { return denied(false) };
        let mut lines = self.0.lock();
        let Some(line) = lines.get_mut(&id) else { return denied(false) };
        let class = line.ask(caller, refused.local().state.clock.now());
        match line.has_turn_for(caller, class) {
            true => Appeal::Granted(class),
            false => denied(line.is_over_share(caller)),
        }
    }

    /// Joins the line with the turn that `charge` has been given or, if it was refused, with the class
    /// of its [`Appeal`]. `None` if the charge is not to a leaky bucket.
    pub(crate) fn join(
        &self,
        charge: Charge,
        caller: CallerId,
        appealed: Option<TurnClass>,
    ) -> Option<Waiting<'_>> {
        let (id, state) = (LineId::of(&charge)?, charge.local().state.clone());
        let (joined, is_first, (sender, turn)) =
            (state.clock.now(), Arc::<Notify>::default(), oneshot::channel());
        let waiter = Waiter { turn: sender, is_first: is_first.clone() };
        let own = charge.delay().map(|delay| (joined + delay, charge));
        let place = self.change(id, joined, |line| {
            let class = appealed.unwrap_or_else(|| line.ask(caller, joined));
            line.join(caller, class, own, waiter)
        });
        Some(Waiting { turns: self, id, place, state, joined, turn, is_first })
    }

    /// Makes a change to a line, and then hands out the turns that have come.
    fn change<R>(
        &self,
        id: LineId,
        now: Moment,
        change: impl FnOnce(&mut Line<Charge, Waiter>) -> R,
    ) -> R {
        let mut lines = self.0.lock();
        let mut entry = match lines.entry(id) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => entry.insert_entry(Line::new(id.cost)),
        };
        let line = entry.get_mut();
        let before = line.first().map(|(place, _, at)| (place, at));
        let result = change(line);
        while let Some((waiter, turn)) = line.serve_next(now) {
            drop(waiter.turn.send(turn));
        }
        match line.first() {
            Some((place, _, at)) if before == Some((place, at)) => {}
            Some((_, waiter, _)) => waiter.is_first.notify_one(),
            None => {
                // Dropping a charge gives it back.
                entry.remove().into_turns().for_each(drop);
                if lines.is_empty() && lines.capacity() > 64 {
                    lines.shrink_to_fit();
                }
            }
        }
        result
    }
}

/// A place in a line. Dropping it leaves a turn for the next request.
pub(crate) struct Waiting<'a> {
    turns: &'a Turns,
    id: LineId,
    place: TurnPlace,
    state: Arc<LimitState>,
    joined: Moment,
    turn: oneshot::Receiver<(Moment, Charge)>,
    is_first: Arc<Notify>,
}

impl Waiting<'_> {
    /// Waits for a turn, and returns the charge that paid for it. `None` if lighter callers have displaced
    /// this request from the line, or have kept it waiting past the bucket's longest wait.
    pub(crate) async fn turn(mut self) -> Option<Charge> {
        let (clock, deadline) = (&self.state.clock, self.joined + self.id.longest_wait);
        let mut now = self.joined;
        let (at, charge) = loop {
            let own_turn = self.turns.change(self.id, now, |line| {
                line.first().filter(|(first, ..)| *first == self.place).map(|(.., at)| at)
            });
            if now >= deadline {
                break self.turn.try_recv().ok()?;
            }
            let wake = own_turn.map_or(deadline, |at| at.min(deadline));
            let (timer, is_first) = (pin!(clock.timer(wake)), pin!(self.is_first.notified()));
            now = match select(&mut self.turn, select(timer, is_first)).await {
                Left((turn, _)) => break turn.ok()?,
                Right((Left(_), _)) => clock.now().max(wake),
                Right((Right(_), _)) => clock.now(),
            };
        };
        self.state.waits.record(at.since(self.joined));
        Some(charge)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.turns.change(self.id, self.state.clock.now(), |line| {
            // A waiter that is out of its line must not leave a later line of the same key.
            if matches!(self.turn.try_recv(), Err(oneshot::error::TryRecvError::Empty)) {
                line.leave(self.place);
            }
        });
    }
}
