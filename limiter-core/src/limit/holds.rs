//! The tokens that this replica's requests hold until their real cost is known.
//!
//! A bucket cannot tell a hold from a final charge, so it would tell a request to wait for minutes
//! although the tokens are about to come back. The counts here let such a request wait for them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashTable;
use smallvec::SmallVec;
use tokio::sync::Notify;

use crate::store::memory::{Digest, YieldingLock};

const SHARDS: usize = 16;
/// Every waiter of a key tries again when one of its holds is settled, so they must be few.
const MAX_WAITERS_PER_KEY: u32 = 256;
const MAX_WAITERS: usize = 16_384;

/// The holds on one limit. A key is here only while a request for it is in progress.
#[derive(Debug, Default)]
pub(super) struct Holds {
    shards: [YieldingLock<HashTable<KeyHolds>>; SHARDS],
    waiters: AtomicUsize,
}

#[derive(Debug, Default)]
struct KeyHolds {
    digest: Digest,
    /// The requests that have made an attempt and are not yet dropped. The entry is removed at zero.
    requests: u32,
    waiters: u32,
    /// The number of the latest attempt.
    attempts: u64,
    /// The attempts whose verdict is not yet known here, in order. Redis may have taken their tokens.
    undecided: SmallVec<[u64; 2]>,
    /// Running totals of the tokens held and of those settled. The difference is held now.
    held: u128,
    settled: u128,
    changed: Option<Arc<Notify>>,
}

/// One request's part in the holds on one key. Dropping it says that the request has been settled,
/// so it must outlive the correction to the bucket.
#[derive(Debug)]
pub(crate) struct Hold {
    holds: Arc<Holds>,
    digest: Digest,
    tokens: u64,
    stage: Stage,
    is_waiter: bool,
    /// [`KeyHolds::settled`] when the latest attempt began.
    settled_before: u128,
}

#[derive(Debug, Clone, Copy)]
enum Stage {
    New,
    Attempting(u64),
    Held,
    /// The number is that of the key's latest attempt, by any request, when the refusal was heard.
    /// Attempts up to it may have taken their tokens first.
    Refused(u64),
}

impl Hold {
    pub(super) fn new(holds: Arc<Holds>, digest: Digest, tokens: u64) -> Self {
        Self { holds, digest, tokens, stage: Stage::New, is_waiter: false, settled_before: 0 }
    }

    /// Takes note that an attempt to charge the bucket begins. Each attempt must call this first.
    #[inline]
    pub(super) fn attempt(&mut self) {
        let is_new = matches!(self.stage, Stage::New);
        (self.stage, self.settled_before) = self.with_key(|key| {
            key.requests += u32::from(is_new);
            key.attempts += 1;
            key.undecided.push(key.attempts);
            (Stage::Attempting(key.attempts), key.settled)
        });
    }

    /// Takes note of the verdict on the attempt.
    #[inline]
    pub(super) fn decide(&mut self, taken: bool) {
        self.stage = self.change(|key| {
            key.held += u128::from(if taken { self.tokens } else { 0 });
            if taken { Stage::Held } else { Stage::Refused(key.attempts) }
        });
        if taken && std::mem::take(&mut self.is_waiter) {
            self.holds.waiters.fetch_sub(1, Relaxed);
            self.with_key(|key| key.waiters -= 1);
        }
    }

    /// Holds `tokens` more, if the attempt was taken.
    pub(super) fn add_tokens(&mut self, tokens: u64) {
        if matches!(self.stage, Stage::Held) {
            self.tokens += tokens;
            self.with_key(|key| key.held += u128::from(tokens));
        }
    }

    /// Whether other requests held at least `shortfall` tokens when this one was refused.
    pub(super) async fn is_kept_out_by_others(&self, shortfall: u64) -> bool {
        self.until(|key| self.verdict(key, shortfall)).await
    }

    /// Like [`Self::is_kept_out_by_others`], but true where that would have to wait.
    pub(super) fn may_be_kept_out_by_others(&self, shortfall: u64) -> bool {
        self.with_key(|key| self.verdict(key, shortfall)) != Some(false)
    }

    /// Whether other requests held at least `shortfall` tokens at this one's refusal; `None` while that depends
    /// on attempts that are undecided.
    fn verdict(&self, key: &KeyHolds, shortfall: u64) -> Option<bool> {
        let Stage::Refused(latest) = self.stage else { return Some(false) };
        let enough = key.held - self.settled_before >= shortfall.into();
        let known = key.undecided.first().is_none_or(|attempt| *attempt > latest);
        (enough || known).then_some(enough)
    }

    /// Makes this request a waiter. False if there are too many.
    pub(super) fn join_waiters(&mut self) -> bool {
        let one_more = |all| (all < MAX_WAITERS).then_some(all + 1);
        self.is_waiter = self.is_waiter
            || self.with_key(|key| {
                let joins = key.waiters < MAX_WAITERS_PER_KEY
                    && self.holds.waiters.fetch_update(Relaxed, Relaxed, one_more).is_ok();
                key.waiters += u32::from(joins);
                joins
            });
        self.is_waiter
    }

    /// Resolves once a hold has been settled since the latest attempt began.
    pub(super) async fn another_is_settled(&self) {
        self.until(|key| (key.settled > self.settled_before).then_some(())).await;
    }

    /// Resolves once as many tokens have been settled as are held now.
    ///
    /// A request for a place in flight tries only once more, so it cannot go at the first settlement: that may be
    /// of a place which Redis had already freed when it refused the request.
    pub(super) async fn all_are_settled(&self) {
        let held = self.with_key(|key| key.held);
        self.until(|key| (key.settled >= held).then_some(())).await;
    }

    /// Resolves with the first result of `check`, which is run again after each change to the key's holds.
    async fn until<T>(&self, check: impl Fn(&mut KeyHolds) -> Option<T>) -> T {
        loop {
            let result = self.with_key(|key| {
                let changed = |key: &mut KeyHolds| key.changed.get_or_insert_default().clone();
                check(key).ok_or_else(|| changed(key).notified_owned())
            });
            match result {
                Ok(result) => return result,
                Err(changed) => changed.await,
            }
        }
    }

    /// Ends the attempt, if one is open, makes `change`, and wakes the key's waiters.
    #[inline]
    fn change<R>(&self, change: impl FnOnce(&mut KeyHolds) -> R) -> R {
        let (result, changed) = self.with_key(|key| {
            if let Stage::Attempting(own) = self.stage {
                key.undecided.retain(|attempt| *attempt != own);
            }
            (change(key), key.changed.take())
        });
        changed.inspect(|changed| changed.notify_waiters());
        result
    }

    #[inline]
    fn with_key<R>(&self, visit: impl FnOnce(&mut KeyHolds) -> R) -> R {
        let digest = self.digest;
        let mut keys = self.holds.shards[(digest.0 >> 32) as usize % SHARDS].lock();
        let entry = keys.entry(digest.0, |key| key.digest == digest, |key| key.digest.0);
        let mut entry = entry.or_insert_with(|| KeyHolds { digest, ..KeyHolds::default() });
        let result = visit(entry.get_mut());
        if entry.get().requests == 0 {
            entry.remove();
            if keys.is_empty() && keys.capacity() > 64 {
                *keys = HashTable::new();
            }
        }
        result
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        if self.is_waiter {
            self.holds.waiters.fetch_sub(1, Relaxed);
        }
        if !matches!(self.stage, Stage::New) {
            self.change(|key| {
                key.requests -= 1;
                key.waiters -= u32::from(self.is_waiter);
                key.settled +=
                    u128::from(if matches!(self.stage, Stage::Held) { self.tokens } else { 0 });
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_wait_for_all_outlasts_the_late_settlement_of_an_earlier_hold() {
        let holds = Arc::<Holds>::default();
        let [earlier, latest, refused] = [true, true, false].map(|is_taken| {
            let mut hold = Hold::new(holds.clone(), Digest(7), 1);
            hold.attempt();
            hold.decide(is_taken);
            hold
        });
        let mut all = Box::pin(refused.all_are_settled());
        assert!(all.as_mut().now_or_never().is_none());
        drop(earlier);
        assert!(refused.another_is_settled().now_or_never().is_some());
        assert!(all.as_mut().now_or_never().is_none());
        drop(latest);
        assert!(all.now_or_never().is_some());
    }
}
