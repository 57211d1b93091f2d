//! Shedding by a runtime's own lag.
//!
//! A ticker goes round the runtime's queue, and each time that it gets to run is a *beat*. The time
//! between two beats is a *round*, and the *lag* is the time since the last. `onset` decides when lag
//! means overload, and `shedder` then decides on each request.

mod onset;
#[cfg(test)]
mod onset_tests;
mod shedder;
#[cfg(test)]
mod shedding_tests;
#[cfg(test)]
mod tests;

use std::time::Duration;

use self::onset::{Backlog, ON_TIME};
pub(crate) use self::shedder::Shed;
use self::shedder::Shedder;
use super::fair::{CallerId, OfferedLoads, Weight};
use super::slots::Priority;
use crate::values::time::Moment;

/// The ticker's sleep between beats, which is the shortest that Tokio's timers have.
pub(crate) const TICK: Duration = Duration::from_millis(1);
/// Less lag than this needs no attention.
const LATE: Duration = Duration::from_millis(10);

/// The lag of one runtime.
#[derive(Debug, Default)]
pub(crate) struct Lag {
    beat: Moment,
    last_round: Duration,
    /// The latest beat that was on time.
    idle_at: Moment,
    /// The latest event, and the longest time without one in this round.
    last_event: Moment,
    longest_silence: Duration,
    state: State,
    loads: OfferedLoads,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Calm,
    Behind(Backlog),
    Shedding(Box<Shedder>),
}

impl Lag {
    /// Starts afresh, for a ticker that has not been running.
    pub(crate) fn restart(&mut self, now: Moment) {
        *self = Self { beat: now, idle_at: now, last_event: now, ..Self::default() };
    }

    /// Until this moment requests may pass without [`Self::admit`].
    pub(crate) fn calm_until(&self) -> Option<Moment> {
        matches!(self.state, State::Calm).then(|| self.beat + LATE)
    }

    pub(crate) fn is_shedding(&self) -> bool {
        matches!(self.state, State::Shedding(_))
    }

    /// Whether the ticker should only yield, and not sleep. A sleep would miss the runtime's next look for
    /// requests, and all that it finds would be shed, even if that leaves it nothing to do.
    pub(crate) fn is_beat_urgent(&self) -> bool {
        self.is_shedding() && self.last_round > ON_TIME
    }

    /// How long the runtime takes to get to a task, beyond what its timers always take.
    pub(crate) fn current(&self, now: Moment) -> Duration {
        self.last_round.max(now.since(self.beat)).saturating_sub(2 * TICK)
    }

    /// Takes note that a handler which had to wait has answered.
    pub(crate) fn see_answer(&mut self, now: Moment) {
        self.see_event(now);
        if let State::Shedding(shedder) = &mut self.state {
            shedder.count_waited(now);
        }
    }

    fn see_event(&mut self, now: Moment) {
        self.longest_silence = self.longest_silence.max(now.since(self.last_event));
        self.last_event = self.last_event.max(now);
    }

    /// Takes note that all that was waiting to run has run.
    pub(crate) fn beat(&mut self, now: Moment) {
        self.see_event(now);
        let (round, silence) = (now.since(self.beat), std::mem::take(&mut self.longest_silence));
        match &mut self.state {
            State::Shedding(shedder) => {
                if shedder.end_round(round, silence, now) {
                    self.state = State::Calm;
                }
            }
            _ if round < LATE => self.state = State::Calm,
            State::Behind(backlog) => backlog.end_round(round, silence, now),
            State::Calm => self.state = State::Behind(Backlog::new(self.beat, silence)),
        }
        if round <= ON_TIME {
            self.idle_at = now;
        }
        (self.beat, self.last_round) = (self.beat.max(now), round);
    }

    /// Decides on a request.
    pub(crate) fn admit(
        &mut self,
        priority: Priority,
        caller: CallerId,
        now: Moment,
    ) -> Result<(), Shed> {
        self.see_event(now);
        let (lag, silence) = (now.since(self.beat), self.longest_silence);
        if matches!(self.state, State::Calm) && lag >= LATE {
            self.state = State::Behind(Backlog::new(self.beat, silence));
        }
        if let State::Behind(backlog) = &mut self.state
            && backlog.is_overload(lag, silence, now)
        {
            self.state = State::Shedding(Box::new(Shedder::new(backlog.cost(now), now)));
        }
        match &mut self.state {
            State::Calm => Ok(()),
            State::Behind(backlog) => {
                self.loads.ask(caller, backlog.cost(now), now);
                Ok(())
            }
            State::Shedding(shedder) => {
                let is_heavy = self.loads.ask(caller, shedder.cost(), now) == Weight::Heavy;
                shedder.admit(priority, is_heavy, lag, now)
            }
        }
    }

    /// Takes note that a thread has been at work on a request of `caller` since it was `admitted`.
    /// That tells a caller with a few costly requests from one with many cheap ones.
    pub(crate) fn measure(&mut self, caller: CallerId, admitted: Moment, now: Moment) {
        self.loads.measure(caller, now.since(admitted.max(self.idle_at)));
    }
}
