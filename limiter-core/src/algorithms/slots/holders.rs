//! What each caller holds of a pool and asks of it, and so who is below its share.

use std::time::Duration;

use super::settings::Priority;
use crate::algorithms::fair::{CallerId, Callers, RequestRate, is_light, moving_mean};
use crate::values::time::Moment;

/// A caller is heavy if it holds or asks for this part of the slots. So an abuser that
/// spreads its requests over this many addresses is still seen.
const HANDFUL: f32 = 8.0;
/// A heavy caller has stalled when none of its calls has ended for this long, and for four usual calls.
const STALL: Duration = Duration::from_millis(500);
/// A survey is made again after this long, or after one change for every 16 callers.
const SURVEY_LIFETIME: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub(super) struct Holders {
    /// A caller stays while it has calls in progress, each of which is a live request.
    callers: Callers<Holder>,
    /// The mean time that an answered call holds its slot.
    usual: Option<Duration>,
    last_served: Moment,
    survey: Survey,
    changes: usize,
}

#[derive(Debug, Default)]
struct Holder {
    /// Its calls in progress, including any that are past `max_hold`.
    held: u32,
    /// Its answered calls since it last stalled.
    served: u32,
    /// The mean time that its calls hold a slot, and that its answered calls do.
    mean_hold: Option<Duration>,
    mean_served: Option<Duration>,
    /// Counts only the requests that found the pool full.
    rate: RequestRate,
    /// The lowest at which it has taken its present slots.
    priority: Priority,
    last_taken: Moment,
    /// When one of its calls last ended without having stalled, or when it went from no slot to one.
    progress: Moment,
}

impl Holder {
    fn cost(&self, usual: Option<Duration>, now: Moment) -> Duration {
        let running = if self.held > 0 { now.since(self.progress) } else { Duration::ZERO };
        // A caller with no call behind it gets the benefit of the doubt: the usual call may be an abuser's.
        self.mean_hold.unwrap_or(usual.unwrap_or_default() / 8).max(running)
    }

    fn offered(&self, usual: Option<Duration>, now: Moment) -> f32 {
        self.rate.load(self.cost(usual, now), now)
    }

    /// The slots that it holds or asks for, whichever is more.
    fn weight(&self, usual: Option<Duration>, now: Moment) -> f32 {
        self.offered(usual, now).max(self.held as f32)
    }

    fn stalls_after(&self, usual: Option<Duration>) -> Duration {
        // A caller may be slower than others, but cannot buy unbounded time with one slow call.
        let usual = usual.unwrap_or_default();
        STALL.max(4 * self.mean_served.unwrap_or_default().clamp(usual, 4 * usual))
    }

    /// Before any call has been answered, a long one may be ordinary. The caller must then be asking
    /// for more as well.
    fn is_stalled(&self, usual: Option<Duration>, now: Moment) -> bool {
        self.held > 0
            && now.since(self.progress) >= self.stalls_after(usual)
            && (usual.is_some() || self.rate.at(now) >= 2.0)
    }
}

/// What all callers add up to.
#[derive(Debug, Default, Clone, Copy)]
struct Survey {
    made: Moment,
    /// The two heaviest, so that every caller has one that is not itself.
    heaviest: [Option<Rival>; 2],
    most_held: u32,
    /// The slots of heavy callers that have stalled.
    stalled: u32,
}

/// A heavy caller.
#[derive(Debug, Clone, Copy)]
pub(super) struct Rival {
    caller: CallerId,
    weight: f32,
    pub(super) cost: Duration,
    pub(super) priority: Priority,
}

/// How a caller stands among the others, while the pool is full.
#[derive(Debug, Clone, Copy)]
pub(super) struct Standing {
    /// Set if the caller is below its share.
    pub(super) rival: Option<Rival>,
    /// Whether it also asks for little, which puts it ahead of others that are below theirs.
    pub(super) is_light: bool,
    pub(super) is_over_share: bool,
    /// The slots by which its calls may exceed the limit, in place of those that have stalled.
    pub(super) may_borrow: u32,
    pub(super) held: u32,
    pub(super) cost: Duration,
}

fn heavy_from(limit: u32) -> f32 {
    (limit as f32 / HANDFUL).max(2.0)
}

impl Holders {
    #[inline]
    fn entry(&mut self, caller: CallerId, now: Moment) -> &mut Holder {
        self.changes += 1;
        let usual = self.usual;
        self.callers.entry(caller, |holder| match holder.held {
            0 => holder.offered(usual, now),
            _ => f32::INFINITY,
        })
    }

    /// Counts a request that found the pool full.
    pub(super) fn count_request(&mut self, caller: CallerId, now: Moment) {
        self.entry(caller, now).rate.count(now);
    }

    #[inline]
    pub(super) fn take(&mut self, caller: CallerId, priority: Priority, now: Moment) {
        let holder = self.entry(caller, now);
        if holder.held == 0 {
            (holder.progress, holder.priority) = (now, priority);
        }
        (holder.held, holder.priority, holder.last_taken) =
            (holder.held + 1, holder.priority.min(priority), now);
    }

    /// Returns whether the call says something about the backend. It does not if it went unanswered
    /// for a heavy caller that gets no answers, while another was served.
    #[inline]
    pub(super) fn release(
        &mut self,
        caller: CallerId,
        started: Moment,
        is_served: bool,
        limit: u32,
        now: Moment,
    ) -> bool {
        let (held_for, usual, others_are_served) =
            (now.since(started), self.usual, self.last_served > started);
        if is_served {
            // One slow call must not move the usual time far, or a caller could put off being found stalled.
            let sample = usual.map_or(held_for, |usual| held_for.min(4 * usual + STALL));
            self.usual = Some(moving_mean(usual, sample, 32));
            self.last_served = now;
        }
        let holder = self.entry(caller, now);
        // A caller that has never found the pool full is not worth remembering.
        if is_served && holder.held <= 1 && holder.rate.is_zero() {
            self.callers.remove(caller);
            return true;
        }
        if is_served || held_for < holder.stalls_after(usual) {
            (holder.progress, holder.served) =
                (now, holder.served.saturating_add(is_served.into()));
        } else if holder.is_stalled(usual, now) {
            holder.served = 0;
        }
        let is_own_fault = holder.served == 0
            && others_are_served
            && holder.weight(usual, now) >= heavy_from(limit).min(HANDFUL);
        holder.held = holder.held.saturating_sub(1);
        holder.mean_hold = Some(moving_mean(holder.mean_hold, held_for, 8));
        if is_served {
            holder.mean_served = Some(moving_mean(holder.mean_served, held_for, 8));
        }
        !is_own_fault
    }

    /// Brings what [`Self::standing`] goes by up to date, if that is due.
    pub(super) fn survey(&mut self, limit: u32, max_hold: Duration, now: Moment) {
        if self.changes * 16 < self.callers.len() && now.since(self.survey.made) < SURVEY_LIFETIME {
            return;
        }
        let mut survey = Survey { made: now, ..Survey::default() };
        for (caller, holder) in self.callers.iter() {
            let (cost, since_taken) = (holder.cost(self.usual, now), now.since(holder.last_taken));
            // A caller that gets no slots keeps nobody from theirs.
            let is_present = since_taken < if holder.held > 0 { max_hold } else { 2 * cost };
            let offered = if is_present { holder.offered(self.usual, now) } else { 0.0 };
            // Holding one slot is ordinary, but asking for one all the time is not.
            let asks_for_much = offered >= (limit as f32 / HANDFUL).max(1.0);
            let holds_much = is_present && holder.held as f32 >= heavy_from(limit);
            if !asks_for_much && !holds_much {
                continue;
            }
            let weight = offered.max(holder.held as f32);
            survey.most_held = survey.most_held.max(holder.held);
            survey.stalled += if holder.is_stalled(self.usual, now) { holder.held } else { 0 };
            let mut rival = Some(Rival { caller, weight, cost, priority: holder.priority });
            for known in &mut survey.heaviest {
                if known.map(|own| own.weight) < rival.map(|own| own.weight) {
                    std::mem::swap(known, &mut rival);
                }
            }
        }
        (self.survey, self.changes) = (survey, 0);
    }

    pub(super) fn have_stalled(&self) -> bool {
        self.survey.stalled > 0
    }

    /// `waiting` is the number of the caller's requests in the queue.
    pub(super) fn standing(
        &self,
        caller: CallerId,
        waiting: u32,
        limit: u32,
        now: Moment,
    ) -> Standing {
        let (newcomer, Survey { heaviest, most_held, stalled, .. }) =
            (Holder::default(), self.survey);
        let holder = self.callers.get(caller).unwrap_or(&newcomer);
        let (held, offered) = (holder.held, holder.offered(self.usual, now));
        let heaviest = heaviest.into_iter().flatten().find(|rival| rival.caller != caller);
        let is_light = heaviest.is_some_and(|rival| {
            // Quick calls hold many slots for a moment when several come free together.
            let is_brief = 4 * holder.cost(self.usual, now) <= rival.cost;
            (is_brief || held <= limit / 2 || 4.0 * held as f32 <= rival.weight)
                && is_light(offered, rival.weight, limit as f32)
        });
        let is_below_share = is_light || held + waiting + 1 < most_held;
        // A newcomer borrows one slot, and one more for each call that is answered. So no one
        // address can take all that there is to borrow.
        let is_trusted =
            held <= holder.served.min(limit / 2) && !holder.is_stalled(self.usual, now);
        Standing {
            rival: heaviest.filter(|_| is_below_share),
            is_light,
            is_over_share: !is_below_share
                && self.callers.len() > 1
                && offered.max(held as f32) >= heavy_from(limit),
            may_borrow: if is_light && is_trusted { stalled.min(limit) } else { 0 },
            held,
            cost: holder.cost(self.usual, now),
        }
    }
}

#[cfg(test)]
mod tests;
