//! A limit's leases on this replica, and the task that renews them.
//!
//! The task runs in the background, so that a runtime which is busy with leased checks cannot delay it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::select;
use futures_util::stream::FuturesUnordered;
use hashbrown::HashTable;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::busy::{BUSY_REQUESTS, BusyKeys};
use super::outbox::Outbox;
use crate::algorithms::lease::{self, Lease, Leased, Renewal};
use crate::limit::state::LimitState;
use crate::store::memory::{Digest, KeyRef, Tier, YieldingLock};
use crate::store::redis::{EncodedKey, HolderId, LeaseCall, Redis, StoredKey};
use crate::values::quota::{Quota, Ticks};
use crate::values::time::Moment;

const SHARDS: usize = 32;
/// Past this many keys, busy ones ask Redis for every request.
const MAX_LEASES: usize = 16_384;
/// How often all leases are looked at, for those that are old or quiet.
const CHECK_EVERY: Duration = Duration::from_millis(20);
/// The pause between two rounds, in which the renewals for one call gather.
const GATHER_FOR: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Leases {
    shards: [YieldingLock<HashTable<Entry>>; SHARDS],
    /// The count lets the usual case, no leases, take no lock.
    count: AtomicUsize,
    busy: BusyKeys,
    queue: Mutex<Queue>,
    has_due: Notify,
    state: Arc<LimitState>,
    outbox: Arc<Outbox>,
}

#[derive(Debug, Default)]
struct Queue {
    /// The keys whose leases are running low. Each is here at most once for each renewal.
    due: Vec<Digest>,
    is_renewing: bool,
}

#[derive(Debug)]
struct Entry {
    digest: Digest,
    id: HolderId,
    lease: Lease,
    cold: Box<ColdFields>,
}

/// What only a renewal needs. It is boxed to keep the entries that requests read small.
#[derive(Debug)]
struct ColdFields {
    /// Without its stem, which a reload can change.
    key: StoredKey,
    tier: Tier,
}

/// A charge to a lease, which can be changed later.
#[derive(Debug, Clone, Copy)]
pub(super) struct LeaseCharge {
    pub(super) leased: Leased,
    id: HolderId,
}

impl Leases {
    pub(super) fn new(state: &Arc<LimitState>, outbox: &Arc<Outbox>) -> Arc<Self> {
        let (shards, count, busy, queue, has_due) = Default::default();
        Arc::new(Self {
            shards,
            count,
            busy,
            queue,
            has_due,
            state: state.clone(),
            outbox: outbox.clone(),
        })
    }

    #[inline]
    pub(super) fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// Spends `cost` of the key's lease, if it has one with that much.
    #[inline(always)]
    pub(super) fn take(&self, digest: Digest, quota: &Quota, cost: u64) -> Option<LeaseCharge> {
        if self.count() == 0 {
            return None;
        }
        let now = self.outbox.clock.now();
        self.change(digest, |own| {
            Some(LeaseCharge { leased: own.lease.take(quota, cost, now)?, id: own.id })
        })?
    }

    /// Puts back `tokens` of `charge`. False if Redis must be told instead.
    pub(super) fn give_back(&self, digest: Digest, charge: &LeaseCharge, tokens: u64) -> bool {
        self.change(digest, |own| {
            own.id == charge.id && own.lease.give_back(&charge.leased, tokens)
        }) == Some(true)
    }

    /// Spends `tokens` more as far as the key's lease has them, and returns the rest.
    pub(super) fn take_more(&self, digest: Digest, quota: &Quota, tokens: u64) -> u64 {
        let now = self.outbox.clock.now();
        self.change(digest, |own| own.lease.take_more(quota, tokens, now)).unwrap_or(tokens)
    }

    /// Takes note of a request that has asked Redis and passed, and leases its key if that is busy.
    pub(super) fn miss(
        self: &Arc<Self>,
        digest: Digest,
        key: &EncodedKey,
        tier: &Tier,
        cost: u64,
        redis: &Redis,
        now: Moment,
    ) {
        let missed = |own: &mut Entry| {
            own.lease.miss(&tier.quota, cost);
            own.cold.tier = *tier;
        };
        let is_known = self.count() > 0 && self.change(digest, missed).is_some();
        if is_known
            || lease::lifetime(&tier.quota).is_none()
            || !self.busy.count(digest, now)
            || self.count() >= MAX_LEASES
        {
            return;
        }
        let entry = Entry {
            digest,
            id: HolderId::new(self.outbox.id),
            lease: Lease::new(tier.quota, BUSY_REQUESTS.into(), cost, now),
            cold: Box::new(ColdFields { key: StoredKey::without_stem(key), tier: *tier }),
        };
        self.shard(digest)
            .lock()
            .entry(digest.0, |own| own.digest == digest, |own| own.digest.0)
            .or_insert_with(|| {
                self.count.fetch_add(1, Relaxed);
                entry
            });
        self.enqueue(digest);
        if !std::mem::replace(&mut self.queue.lock().is_renewing, true) {
            redis.background().spawn(self.clone().renew_until_none());
        }
    }

    /// Whether the key's lease should be [given up](Self::give_up) before Redis is asked for `cost`.
    #[inline]
    pub(super) fn is_in_the_way(&self, digest: Digest, quota: &Quota, cost: u64) -> bool {
        self.change(digest, |own| own.lease.is_in_the_way(quota, cost)) == Some(true)
    }

    /// Gives the key's lease back, after any call that is under way. Each call ends within the store's timeout.
    pub(super) async fn give_up(self: &Arc<Self>, digest: Digest, redis: &Redis) {
        let id = self.change(digest, |own| own.id);
        let is_open = |own: &mut Entry| Some(own.id) == id && own.lease.may_call_again();
        while let Some(Some(call)) =
            self.change(digest, |own| is_open(own).then(|| self.call(own, Lease::closing)))
        {
            match call {
                // As a task, it takes in the answer even if this request is dropped.
                Some(call) => {
                    drop(redis.background().spawn(self.send(&redis.detached(), vec![call])).await)
                }
                None => sleep(GATHER_FOR).await,
            }
        }
    }

    /// Drops the lease of a bucket that is being reset.
    pub(super) fn forget(&self, digest: Digest) {
        if let Ok(entry) =
            self.shard(digest).lock().find_entry(digest.0, |own| own.digest == digest)
        {
            entry.remove();
            self.count.fetch_sub(1, Relaxed);
        }
    }

    /// Gives all leases back, as the process may be about to end.
    pub(super) fn close_at_exit(self: &Arc<Self>, redis: &Redis) {
        if self.count() == 0 {
            return;
        }
        let (leases, own) = (self.clone(), redis.detached());
        redis.finish_before_exit(async move {
            // A lease whose renewal is under way can be given back only once that has been answered.
            while leases.is_any(Lease::may_call_again) {
                leases.send(&own, leases.survey(Lease::closing)).await;
                sleep(GATHER_FOR).await;
            }
        });
    }

    /// The hash table uses a digest's lowest and highest bits, so the middle picks the shard.
    #[inline(always)]
    fn shard(&self, digest: Digest) -> &YieldingLock<HashTable<Entry>> {
        &self.shards[(digest.0 >> 32) as usize % SHARDS]
    }

    /// Changes the key's lease, and has it renewed if it then runs low.
    #[inline(always)]
    fn change<R>(&self, digest: Digest, change: impl FnOnce(&mut Entry) -> R) -> Option<R> {
        let mut shard = self.shard(digest).lock();
        let entry = shard.find_mut(digest.0, |own| own.digest == digest)?;
        let (result, is_due) = (change(entry), entry.lease.becomes_due());
        drop(shard);
        if is_due {
            self.enqueue(digest);
        }
        Some(result)
    }

    #[cold]
    fn enqueue(&self, digest: Digest) {
        self.queue.lock().due.push(digest);
        self.has_due.notify_one();
    }

    fn is_any(&self, holds: impl Fn(&Lease) -> bool) -> bool {
        self.shards.iter().any(|shard| shard.lock().iter().any(|own| holds(&own.lease)))
    }

    async fn renew_until_none(self: Arc<Self>) {
        let mut next_check = Moment::default();
        loop {
            let (now, due) = (self.outbox.clock.now(), std::mem::take(&mut self.queue.lock().due));
            let calls = if now >= next_check {
                next_check = now + CHECK_EVERY;
                self.survey(Lease::renewal)
            } else {
                let call = |digest| self.change(digest, |own| self.call(own, Lease::renewal))?;
                due.into_iter().filter_map(call).collect()
            };
            match self.outbox.redis() {
                _ if calls.is_empty() => {}
                Some(redis) => drop(tokio::spawn(self.send(&redis.detached(), calls))),
                None => calls.iter().for_each(|(digest, _)| self.forget(*digest)),
            }
            if self.ends_renewing() {
                return;
            }
            sleep(GATHER_FOR).await;
            select(
                pin!(self.has_due.notified()),
                pin!(sleep(next_check.since(self.outbox.clock.now()))),
            )
            .await;
        }
    }

    /// Whether the task must end, as no lease is left. The next lease then starts another.
    fn ends_renewing(&self) -> bool {
        let mut queue = self.queue.lock();
        queue.is_renewing = self.count() > 0;
        !queue.is_renewing
    }

    /// Drops the leases that are over, and returns the calls that `renewal` asks for of the rest.
    fn survey(
        &self,
        renewal: fn(&mut Lease, Moment) -> Option<Renewal>,
    ) -> Vec<(Digest, LeaseCall)> {
        let (mut calls, now) = (Vec::new(), self.outbox.clock.now());
        for shard in &self.shards {
            let mut shard = shard.lock();
            self.count.fetch_sub(shard.extract_if(|own| own.lease.is_over(now)).count(), Relaxed);
            calls.extend(shard.iter_mut().filter_map(|own| self.call(own, renewal)));
            if shard.is_empty() {
                *shard = HashTable::new();
            }
        }
        calls
    }

    /// The call that `renewal` asks for of `entry`, if any. Its keys get their stems in [`Self::send`].
    fn call(
        &self,
        entry: &mut Entry,
        renewal: fn(&mut Lease, Moment) -> Option<Renewal>,
    ) -> Option<(Digest, LeaseCall)> {
        let renewal = renewal(&mut entry.lease, self.outbox.clock.now())?;
        let (key, quota) = (&entry.cold.key, *entry.lease.quota());
        Some((
            entry.digest,
            LeaseCall { bucket: key.clone(), list: key.clone(), id: entry.id, quota, renewal },
        ))
    }

    /// Queues `calls`. The future takes in their answers.
    fn send(
        self: &Arc<Self>,
        redis: &Redis,
        calls: Vec<(Digest, LeaseCall)>,
    ) -> impl Future<Output = ()> + use<> {
        let [buckets, lists] = ["bucket", "leases"].map(|kind| redis.stem(kind, &self.state.name));
        let send = |(digest, call): (Digest, LeaseCall)| {
            let (leases, id, quota) = (self.clone(), call.id, call.quota);
            let is_closing = call.renewal.wanted == 0 && call.renewal.returned > 0;
            let answer = redis.send(LeaseCall {
                bucket: call.bucket.under(&buckets),
                list: call.list.under(&lists),
                ..call
            });
            async move {
                let answer = answer.await.ok();
                if is_closing {
                    leases.outbox.readings.outdate(digest, leases.outbox.clock.now());
                }
                let tier = leases.change(digest, |own| {
                    (own.id == id).then(|| own.lease.renewed(&quota, answer))?;
                    Some(own.cold.tier).filter(|tier| tier.quota == quota)
                });
                if let (Some(tier), Some(answer)) = (tier.flatten(), answer) {
                    leases.mirror(digest, &tier, answer.bucket.backlog);
                }
            }
        };
        let answers = FuturesUnordered::from_iter(calls.into_iter().map(send));
        answers.collect::<()>()
    }

    /// Lets the share follow the bucket, as each answer to a request does.
    fn mirror(&self, digest: Digest, tier: &Tier, backlog: Ticks) {
        let is_catching_up = self.outbox.is_catching_up(self.outbox.clock.now());
        let share = KeyRef { table: &self.state.table, tier, digest };
        share.set_backlog(self.state.clock.now(), |own| {
            if is_catching_up { backlog.max(own) } else { backlog }
        });
    }
}

#[cfg(test)]
#[path = "leases_tests.rs"]
mod tests;
