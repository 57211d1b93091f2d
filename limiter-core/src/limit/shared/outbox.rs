//! Takes a limit's corrections to Redis, again and again until it confirms them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::ledger::{Delivery, Ledger, LedgerEntry, MAX_ENTRIES, Receipt, Sender};
use super::readings::ReadingCache;
use crate::limit::state::LimitState;
use crate::metrics::{self, Counter};
use crate::store::memory::Digest;
use crate::store::redis::{Action, Op, Redis, Step, Steps, StoredKey, WeakRedis, random};
use crate::values::time::{Clock, Moment};

/// How often a ledger that is not empty is looked at.
const FLUSH_EVERY: Duration = Duration::from_millis(50);
/// How long after an outage the replicas are given to report what they granted.
const CATCH_UP_TIME: Duration = Duration::from_secs(10);
const WARN_EVERY: Duration = Duration::from_secs(60);

/// A ledger and its delivery. It outlasts its limit for as long as it has corrections and the store is in use.
#[derive(Debug)]
pub(super) struct Outbox {
    pub(super) name: Arc<str>,
    /// What its keys in Redis hold, such as `bucket`.
    pub(super) kind: &'static str,
    /// A random number that keeps its receipts and places apart from those of other replicas.
    pub(super) id: u64,
    destination: ArcSwap<Destination>,
    ledger: Mutex<Ledger>,
    /// Whether the background task runs. It changes only under the ledger's lock.
    is_flushing: AtomicBool,
    /// The cache is here because each confirmed correction outdates a reading.
    pub(super) readings: ReadingCache,
    /// Real time, as Redis's buckets do not follow a test's clock.
    pub(super) clock: Clock,
    catching_up_until: AtomicU64,
    dropped: Counter,
    next_warning: AtomicU64,
}

#[derive(Debug)]
struct Destination {
    redis: WeakRedis,
    keys: String,
    receipts: String,
}

impl Destination {
    fn new(redis: &Redis, kind: &str, name: &str, id: u64) -> Arc<Self> {
        let receipts = format!("{}{id:016x}:", redis.stem("receipt", name));
        Arc::new(Self { redis: redis.downgrade(), keys: redis.stem(kind, name), receipts })
    }
}

impl Outbox {
    pub(super) fn new(redis: &Redis, state: &LimitState) -> Arc<Self> {
        let id = random() as u64;
        Arc::new(Self {
            name: state.name.clone(),
            kind: state.kind,
            id,
            destination: ArcSwap::new(Destination::new(redis, state.kind, &state.name, id)),
            ledger: Mutex::default(),
            is_flushing: false.into(),
            readings: ReadingCache::new(),
            clock: Clock::system(),
            catching_up_until: 0.into(),
            dropped: metrics::CORRECTIONS_DROPPED.with(&state.labels),
            next_warning: 0.into(),
        })
    }

    pub(super) fn move_to(&self, redis: &Redis) {
        self.destination.store(Destination::new(redis, self.kind, &self.name, self.id));
    }

    /// Whether a correction has had to wait within [`CATCH_UP_TIME`]. Redis may then still lack corrections of
    /// this replica or of others, so its counts may be too low.
    pub(super) fn is_catching_up(&self, now: Moment) -> bool {
        now.0 < self.catching_up_until.load(Relaxed)
    }

    /// Enters a correction, and queues it at once if its server is reachable.
    pub(super) fn add(self: &Arc<Self>, digest: Digest, entry: LedgerEntry, now: Moment) {
        let Some(redis) = self.redis() else { return self.count_dropped(1, now) };
        if entry.outdates_readings() {
            self.readings.outdate(digest, now);
        }
        let mut ledger = self.ledger.lock();
        let dropped = ledger.add(digest, entry, now);
        let was_flushing = self.is_flushing.swap(true, Relaxed);
        drop(ledger);
        if !was_flushing {
            redis.background().spawn(self.clone().flush_until_empty());
        }
        self.count_dropped(dropped, now);
        self.send_now(&redis, digest, now);
    }

    /// Queues the key's corrections on the caller's connection, so that its next call sees them.
    pub(super) fn send_now(self: &Arc<Self>, redis: &Redis, digest: Digest, now: Moment) {
        for call in self.send(redis, Some(digest), Sender::Request, now) {
            redis.runtime().spawn(call);
        }
    }

    /// Forgets the corrections and readings of a bucket that was reset.
    pub(super) fn forget(&self, digest: Digest) {
        self.readings.outdate(digest, self.clock.now());
        self.ledger.lock().remove_key(digest);
    }

    /// Sends all that can be delivered now, as the process may be about to end.
    pub(super) fn flush_at_exit(self: &Arc<Self>, redis: &Redis) {
        if self.ledger.lock().len() > 0 {
            let (outbox, own) = (self.clone(), redis.detached());
            redis.finish_before_exit(async move { outbox.flush(&own, Sender::Exit).await });
        }
    }

    /// Queues `action` on the key, which lacks its stem, without the ledger. The result is whether
    /// Redis has confirmed it.
    pub(super) fn send_once(
        &self,
        redis: &Redis,
        key: StoredKey,
        action: Action,
    ) -> impl Future<Output = bool> + use<> {
        redis
            .send(Steps::from([Step { key: key.under(&self.destination.load().keys), action }]))
            .map(|reply| reply.is_ok())
    }

    pub(super) fn redis(&self) -> Option<Redis> {
        self.destination.load().redis.upgrade()
    }

    async fn flush_until_empty(self: Arc<Self>) {
        loop {
            tokio::time::sleep(FLUSH_EVERY).await;
            if let Some(redis) = self.redis().map(|redis| redis.detached()) {
                self.flush(&redis, Sender::Background).await;
            } else {
                let now = self.clock.now();
                let dropped = self.ledger.lock().clear(now);
                self.count_dropped(dropped, now);
            }
            let ledger = self.ledger.lock();
            if ledger.len() == 0 {
                return self.is_flushing.store(false, Relaxed);
            }
        }
    }

    /// Sends one round of corrections after another, for as long as Redis confirms some.
    async fn flush(self: &Arc<Self>, redis: &Redis, sender: Sender) {
        // A round that began in the middle of the ledger may have been empty only for that reason.
        let mut goes_on = self.ledger.lock().is_mid_search();
        loop {
            let confirmed = join_all(self.send(redis, None, sender, self.clock.now())).await;
            if !std::mem::take(&mut goes_on) && !confirmed.contains(&true) {
                return;
            }
        }
    }

    /// Queues what is due. Each future takes in one reply, and says whether it was a confirmation.
    fn send(
        self: &Arc<Self>,
        redis: &Redis,
        only: Option<Digest>,
        sender: Sender,
        now: Moment,
    ) -> Vec<impl Future<Output = bool> + use<>> {
        let slot_of =
            |key: &StoredKey| redis.is_up(key.as_bytes()).then(|| redis.slot(key.as_bytes()));
        let due = self.ledger.lock().due(only, sender, now, slot_of);
        if due.is_delayed {
            self.note_delay(now);
        }
        let destination = self.destination.load();
        let send = |Delivery { id, key, action, receipt: Receipt { slot, number, serial } }| {
            // Freeing a place twice does no harm, so that needs no receipt.
            let receipt = (!action.quota.is_concurrency()).then(|| Step {
                key: StoredKey::in_slot(&format!("{}{number}:", destination.receipts), slot),
                action: Action { op: Op::Receipt(serial), ..action },
            });
            let outdates_readings = receipt.is_some();
            let (correction, outbox) =
                (Step { key: key.under(&destination.keys), action }, self.clone());
            redis.send(receipt.into_iter().chain([correction]).collect::<Steps>()).map(
                move |reply| {
                    let now = outbox.clock.now();
                    if reply.is_ok() {
                        // This comes first, because removing the entry wakes those who wait for its hold.
                        if outdates_readings {
                            outbox.readings.outdate(id.digest(), now);
                        }
                        outbox.ledger.lock().remove(id);
                    } else {
                        outbox.note_delay(now);
                        outbox.ledger.lock().failed(id);
                    }
                    reply.is_ok()
                },
            )
        };
        due.deliveries.into_iter().map(send).collect()
    }

    fn note_delay(&self, now: Moment) {
        self.catching_up_until.store((now + CATCH_UP_TIME).0, Relaxed);
    }

    fn count_dropped(&self, count: usize, now: Moment) {
        if count == 0 {
            return;
        }
        self.dropped.increment(count as u64);
        let if_due = |due| (now.0 >= due).then_some((now + WARN_EVERY).0);
        if self.next_warning.fetch_update(Relaxed, Relaxed, if_due).is_ok() {
            tracing::warn!(
                limit = %self.name,
                count,
                "debts and refunds were dropped: Redis was unreachable until its store was closed, \
                 or until over {MAX_ENTRIES} were waiting"
            );
        }
    }
}
