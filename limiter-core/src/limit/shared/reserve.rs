//! A request's charges to Redis, all or none, and what becomes of them while it is away.

use std::time::Instant;

use futures_util::future::join_all;
use smallvec::SmallVec;

use super::charge::RemoteCharge;
use crate::limit::local;
use crate::store::redis::{OnOutage, Op, Redis, Step};
use crate::values::store_error::{StoreError, StoreErrorKind};
use crate::values::time::Moment;

/// A charge on its way to Redis.
struct Errand<'a> {
    charge: &'a mut RemoteCharge,
    step: Step,
    failure: Option<StoreError>,
}

/// Makes those of `charges` that go to Redis. If one is refused, the caller withdraws the others,
/// which a cluster may have made on another node.
///
/// # Errors
///
/// If Redis is away and a limit refuses then.
pub(in crate::limit) async fn reserve(charges: &mut [&mut RemoteCharge]) -> Result<(), StoreError> {
    let Some(asked) = charges.first().map(|charge| charge.limit.clock.now()) else { return Ok(()) };
    if charges.iter_mut().fold(false, |any, charge| any | charge.refuse_locally(asked)) {
        return Ok(());
    }
    let redis = &charges[0].location.redis.clone();
    let mut errands = SmallVec::<[Errand<'_>; 1]>::new();
    for charge in charges {
        if let Some(step) = charge.demand.map(|demand| charge.step(Op::Take(demand))) {
            charge.repay(&step.key, asked);
            errands.push(Errand { charge, step, failure: None });
        }
    }
    if errands.len() == 1 {
        send(redis, &mut errands, asked, None).await;
    } else {
        Box::pin(send_by_slot(redis, &mut errands, asked)).await;
    }
    fall_back(&mut errands)
}

/// One round trip, unless a cluster has the keys in several slots and one is a queue's: a place in
/// a queue cannot always be given back, so it is taken only when the rest have agreed.
async fn send_by_slot(redis: &Redis, errands: &mut [Errand<'_>], asked: Moment) {
    let began = Instant::now();
    let slot = |errand: &Errand<'_>| redis.slot(errand.step.key.as_bytes());
    errands.sort_by_key(slot);
    let has_queue = |group: &&mut [Errand<'_>]| group.iter().any(|e| e.step.rule.quota.is_leaky());
    let (queues, rest): (Vec<_>, Vec<_>) =
        errands.chunk_by_mut(|a, b| slot(a) == slot(b)).partition(has_queue);

    let mut since = None;
    for mut wave in [rest, queues].into_iter().filter(|wave| !wave.is_empty()) {
        join_all(wave.iter_mut().map(|group| async move {
            send(redis, group, asked, since).await;
            let moving = |error: &StoreError| error.kind() == StoreErrorKind::Redirected;
            if group.len() > 1 && group[0].failure.as_ref().is_some_and(moving) {
                join_all(group.chunks_mut(1).map(|one| send(redis, one, asked, Some(began)))).await;
            }
        }))
        .await;
        if wave.iter().flat_map(|group| group.iter()).any(|errand| errand.charge.shortfall() > 0) {
            return;
        }
        since = Some(began);
    }
}

/// `since` is when the request began, if this is not its first call.
async fn send(redis: &Redis, group: &mut [Errand<'_>], asked: Moment, since: Option<Instant>) {
    let call = redis.run(group.iter().map(|errand| errand.step.clone()).collect());
    let answer = match since {
        None => call.await,
        Some(began) => Box::pin(redis.by_deadline(began, call)).await,
    };
    group.iter_mut().for_each(|errand| errand.failure = answer.as_ref().err().cloned());
    let Ok(readings) = answer else { return };
    let taken = group.iter().zip(&readings).all(|(errand, found)| {
        errand.charge.demand.is_some_and(|demand| demand.fits(found.backlog))
    });
    for (errand, found) in group.iter_mut().zip(readings) {
        errand.charge.heard(found, taken, asked);
    }
}

/// Applies `on_outage` to the charges that Redis did not answer.
fn fall_back(errands: &mut [Errand<'_>]) -> Result<(), StoreError> {
    if errands.iter().all(|e| e.failure.is_none())
        || errands.iter().any(|e| e.charge.shortfall() > 0)
    {
        return Ok(());
    }
    let follows =
        |errand: &Errand<'_>, policy| errand.failure.is_some() && errand.charge.on_outage == policy;
    let local = errands.iter_mut().filter(|errand| follows(errand, OnOutage::Local));
    local::reserve(&mut local.map(|errand| errand.charge.fall_back()).collect::<Vec<_>>());
    for Errand { charge, failure, .. } in &mut *errands {
        if failure.is_some() {
            charge.limit.outage_decisions.increment(1);
        }
        if failure.as_ref().is_some_and(|error| !error.may_have_run()) {
            charge.owe();
        }
    }
    let refusing = errands.iter().find(|errand| follows(errand, OnOutage::Refuse));
    refusing.and_then(|errand| errand.failure.clone()).map_or(Ok(()), Err)
}
