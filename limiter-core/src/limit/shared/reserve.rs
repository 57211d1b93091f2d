//! A request's charges to Redis, all or none, and what becomes of those that it does not answer.

use std::time::Instant;

use futures_util::future::join_all;
use smallvec::SmallVec;

use super::charge::RemoteCharge;
use crate::algorithms::counting;
use crate::algorithms::demand::{Correction, Demand, Reading};
use crate::limit::local;
use crate::store::redis::{Failure, OnOutage, Op, Redis, Step, Steps};
use crate::values::store_error::{StoreError, StoreErrorKind};
use crate::values::time::Moment;

/// One try at making one charge in Redis.
struct Attempt<'a> {
    charge: &'a mut RemoteCharge,
    demand: Demand,
    step: Step,
    error: Option<StoreError>,
    /// On the first attempt of a call that failed: the failure, and how many attempts it was for.
    failed_call: Option<(Failure<Steps>, usize)>,
}

/// Makes those of `charges` that a lease covers, and refuses those that are known not to fit, without asking
/// Redis. If Redis must still be asked, it returns the time to give to [`reserve`].
#[inline]
pub(in crate::limit) fn screen(charges: &mut [&mut RemoteCharge]) -> Option<Moment> {
    if charges.iter_mut().fold(true, |all, charge| all & charge.take_leased()) {
        return None;
    }
    let now = charges.first()?.now();
    let mut refuse = |has_bans| {
        let own = charges
            .iter_mut()
            .filter(|charge| !charge.is_leased())
            .filter(|charge| (charge.has_bans && charge.demand.is_some()) == has_bans);
        own.fold(false, |any, charge| any | charge.refuse_locally(now))
    };
    if !refuse(false) {
        return Some(now);
    }
    // A refusal by a limit with bans starts a ban, and only Redis knows which is next. So such a limit refuses
    // here only once another has.
    refuse(true);
    None
}

/// Makes `charges`, which have passed [`screen`]. If one is refused, the caller withdraws the others,
/// which a cluster may have made on another node.
///
/// # Errors
///
/// If Redis is unreachable and a limit refuses then.
pub(in crate::limit) async fn reserve(
    charges: &mut [&mut RemoteCharge],
    asked: Moment,
) -> Result<(), StoreError> {
    let Some(redis) = &charges.first().map(|own| own.binding.redis.clone()) else { return Ok(()) };
    let mut attempts = SmallVec::<[Attempt<'_>; 1]>::new();
    for charge in charges {
        if let Some(given_up) = charge.give_up_lease_if_needed() {
            given_up.await;
        }
        if let Some(demand) = charge.demand.filter(|_| !charge.is_leased()) {
            let step = charge.begin_attempt(demand, asked);
            attempts.push(Attempt { charge, demand, step, error: None, failed_call: None });
        }
    }
    if attempts.len() == 1 {
        send(redis, &mut attempts, asked, None).await;
    } else {
        Box::pin(send_by_slot(redis, &mut attempts, asked)).await;
    }
    if attempts.iter().all(|attempt| attempt.error.is_none()) {
        return Ok(());
    }
    let result = apply_on_outage(&mut attempts);
    attempts.iter().filter(|own| own.error.is_some()).for_each(|own| own.charge.record_outage());
    for first in 0..attempts.len() {
        if let Some((failure, count)) = attempts[first].failed_call.take() {
            reconcile(redis, &attempts[first..first + count], failure);
        }
    }
    result
}

/// One round trip, unless a cluster has the keys in several slots and one is a queue's: a place in
/// a queue cannot always be given back, so it is taken only when the rest have agreed.
async fn send_by_slot(redis: &Redis, attempts: &mut [Attempt<'_>], asked: Moment) {
    let began = Instant::now();
    let slot = |attempt: &Attempt<'_>| redis.slot(attempt.step.key.as_bytes());
    attempts.sort_by_key(slot);
    let has_queue = |group: &&mut [Attempt<'_>]| group.iter().any(|a| a.charge.quota().is_leaky());
    let (queues, rest): (Vec<_>, Vec<_>) =
        attempts.chunk_by_mut(|a, b| slot(a) == slot(b)).partition(has_queue);

    let mut since = None;
    for mut wave in [rest, queues].into_iter().filter(|wave| !wave.is_empty()) {
        join_all(wave.iter_mut().map(|group| async move {
            send(redis, group, asked, since).await;
            let moving = |error: &StoreError| error.kind() == StoreErrorKind::Redirected;
            if group.len() > 1 && group[0].error.as_ref().is_some_and(moving) {
                join_all(group.chunks_mut(1).map(|one| send(redis, one, asked, Some(began)))).await;
            }
        }))
        .await;
        if wave.iter().any(|group| is_refused(group)) {
            return;
        }
        since = Some(began);
    }
}

/// Sends `group` as one call, and records its answer or its failure. `since` is when the request began, if
/// this is not its first call.
async fn send(redis: &Redis, group: &mut [Attempt<'_>], asked: Moment, since: Option<Instant>) {
    let call = redis.send(Steps::from_iter(group.iter().map(|attempt| attempt.step.clone())));
    let reply = match since {
        None => call.await,
        Some(began) => Box::pin(redis.by_deadline(began, call)).await,
    };
    let error = reply.as_ref().err().map(|failure| &failure.error);
    group.iter_mut().for_each(|own| (own.error, own.failed_call) = (error.cloned(), None));
    match reply {
        Ok(readings) => {
            let taken = all_fit(group.iter().map(|attempt| &attempt.demand), &readings);
            for (attempt, found) in group.iter_mut().zip(readings) {
                attempt.charge.record_answer(found, taken, asked);
            }
        }
        Err(failure) => {
            let may_hold_place = may_have_charged(&failure.error);
            group.iter_mut().for_each(|own| own.charge.may_hold_place = may_hold_place);
            group[0].failed_call = Some((failure, group.len()));
        }
    }
}

fn all_fit<'a>(demands: impl Iterator<Item = &'a Demand>, readings: &[Reading]) -> bool {
    demands.zip(readings).all(|(demand, found)| demand.fits(found.backlog))
}

fn is_refused(attempts: &[Attempt<'_>]) -> bool {
    attempts.iter().any(|attempt| attempt.charge.shortfall() > 0)
}

/// Applies `on_outage` to the charges that Redis did not answer.
fn apply_on_outage(attempts: &mut [Attempt<'_>]) -> Result<(), StoreError> {
    if is_refused(attempts) {
        return Ok(());
    }
    let (mut shares, mut result) = (Vec::new(), Ok(()));
    for Attempt { charge, error, .. } in attempts {
        let Some(error) = error else { continue };
        if charge.share.state.is_own {
            charge.limit.outage_decisions.increment(1);
        }
        match charge.on_outage {
            OnOutage::Local => shares.push(charge.use_share()),
            OnOutage::Refuse => result = result.and(Err(error.clone())),
            OnOutage::Allow => {}
        }
    }
    local::reserve(&mut shares);
    result
}

/// Whether a call that ended in `error` may have charged. An error from Redis itself says that the
/// script wrote nothing.
fn may_have_charged(error: &StoreError) -> bool {
    use StoreErrorKind::{Disconnected, Protocol, Timeout};
    error.may_have_run() && matches!(error.kind(), Timeout | Disconnected | Protocol)
}

/// Brings Redis into line with what became of the charges of a call that failed: it is told of what
/// a share granted and it did not take, and gives back what it took and the request did not get.
///
/// If no reply ever comes, the call counts as having done what the share did, because nothing may
/// be charged twice.
fn reconcile(redis: &Redis, group: &[Attempt<'_>], failure: Failure<Steps>) {
    let debit = |demand: &Demand| Op::Correct(Correction::Debit { amount: demand.amount });
    if !may_have_charged(&failure.error) {
        for Attempt { charge, demand, .. } in
            group.iter().filter(|own| own.charge.share.taken && own.charge.is_lasting())
        {
            let backlog = charge.share.found.unwrap_or_default().backlog;
            charge.ledger_key().add(debit(demand), backlog, None);
        }
        return;
    }
    let demands = Vec::from_iter(group.iter().map(|attempt| attempt.demand));
    let charges = Vec::from_iter(group.iter().map(|Attempt { charge, .. }| {
        (charge.on_outage != OnOutage::Allow && charge.is_lasting())
            .then(|| (charge.ledger_key(), charge.share.taken))
    }));
    redis.runtime().spawn(async move {
        let taken = match failure.late_reply().await {
            Ok(readings) => all_fit(demands.iter(), &readings).then_some(readings),
            Err(error) if may_have_charged(&error) => return,
            Err(_) => None,
        };
        for (index, (charge, demand)) in charges.into_iter().zip(&demands).enumerate() {
            let Some((ledger_key, granted)) = charge else { continue };
            let (quota, found) = (ledger_key.quota, taken.as_ref().and_then(|all| all.get(index)));
            let op = match found {
                None if granted => Some(debit(demand)),
                Some(found) if !granted => {
                    counting::settle(&quota, demand, found, 0).map(Op::Correct)
                }
                _ => None,
            };
            if let Some(op) = op {
                ledger_key.add(op, quota.room, None);
            }
        }
    });
}
