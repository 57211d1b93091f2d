//! The places in flight that this replica holds in Redis, which forgets them unless they are renewed.

use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::ledger::LedgerEntry;
use super::outbox::Outbox;
use crate::algorithms::demand::Correction;
use crate::limit::holds::Hold;
use crate::store::memory::Digest;
use crate::store::redis::{
    Action, Detail, EncodedKey, HolderId, Op, PLACE_LIFETIME, Redis, StoredKey,
};
use crate::values::quota::{Quota, Ticks};
use crate::values::time::Moment;

/// The age at which a place is renewed. It is a quarter of [`PLACE_LIFETIME`], so several renewals may fail.
const RENEW_AFTER: Duration = Duration::from_secs(2);
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// The places of one limit. There is one for each request in flight.
#[derive(Debug, Default)]
pub(super) struct Places(Mutex<Held>);

#[derive(Debug, Default)]
struct Held {
    places: AHashMap<HolderId, HeldPlace>,
    is_renewing: bool,
}

#[derive(Debug)]
struct HeldPlace {
    place: Place,
    /// When Redis last confirmed it, or was first told of it; `None` for a place that only a share knows of.
    told: Option<Moment>,
}

/// One request's place.
#[derive(Debug, Clone)]
pub(super) struct Place {
    pub(super) id: HolderId,
    pub(super) key: EncodedKey,
    pub(super) digest: Digest,
    pub(super) quota: Quota,
    pub(super) amount: Ticks,
}

impl Place {
    fn action(&self, correction: Correction) -> Action {
        Action { quota: self.quota, op: Op::Correct(correction), detail: Detail::Place(self.id) }
    }

    /// Has Redis free the place. Until it has, `hold` lets other requests wait for that.
    pub(super) fn free(&self, outbox: &Arc<Outbox>, mut hold: Option<Hold>) {
        let (action, now) =
            (self.action(Correction::Undo { amount: self.amount, end: 0 }), outbox.clock.now());
        hold.iter_mut().for_each(|hold| hold.add_tokens(self.amount as u64));
        let entry =
            LedgerEntry::until(StoredKey::without_stem(&self.key), action, now + PLACE_LIFETIME);
        outbox.add(self.digest, entry.holding(hold), now);
    }
}

impl Places {
    /// Renews `place` until it is removed. `told` is when Redis was asked for it, if it was.
    pub(super) fn insert(
        self: &Arc<Self>,
        place: Place,
        told: Option<Moment>,
        outbox: &Arc<Outbox>,
        redis: &Redis,
    ) {
        let mut held = self.0.lock();
        held.places.insert(place.id, HeldPlace { place, told });
        if !std::mem::replace(&mut held.is_renewing, true) {
            redis.background().spawn(self.clone().renew_until_empty(outbox.clone()));
        }
    }

    /// Stops renewing a place, and returns whether Redis has been told of it.
    pub(super) fn remove(&self, id: HolderId) -> bool {
        self.0.lock().places.remove(&id).is_some_and(|held| held.told.is_some())
    }

    async fn renew_until_empty(self: Arc<Self>, outbox: Arc<Outbox>) {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let now = outbox.clock.now();
            let Some(due) = self.take_due(now) else { return };
            let Some(redis) = outbox.redis().map(|redis| redis.detached()) else { continue };
            let renew = async |place: Place| {
                let action = place.action(Correction::Debit { amount: place.amount });
                let is_confirmed =
                    outbox.send_once(&redis, StoredKey::without_stem(&place.key), action).await;
                let confirm = |own: &mut HeldPlace| {
                    own.told = Some(now).filter(|_| is_confirmed).or(own.told)
                };
                let is_held = self.0.lock().places.get_mut(&place.id).map(confirm).is_some();
                // The renewal may have overtaken the call that freed the place.
                if !is_held {
                    place.free(&outbox, None);
                }
            };
            join_all(due.into_iter().map(renew)).await;
        }
    }

    /// The places to renew now. `None` if there are no places, and so the task must end.
    fn take_due(&self, now: Moment) -> Option<Vec<Place>> {
        let mut held = self.0.lock();
        if held.places.is_empty() {
            *held = Held::default();
            return None;
        }

        let is_due = |own: &&mut HeldPlace| own.told.is_none_or(|told| now >= told + RENEW_AFTER);
        let due = held.places.values_mut().filter(is_due).map(|own| {
            own.told = own.told.or(Some(now));
            own.place.clone()
        });
        Some(due.collect())
    }
}
