//! One check of one key, without HTTP.

use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;

use governor::RateLimiter;
use limiter_core::Limiter;

use super::Load;
use crate::keys::{self, Cursor, Keys};
use crate::row::{Mean, OURS, Row, Target, Unit};
use crate::timing::{self, BATCH, Contender};

pub(super) fn rows() -> Vec<Row> {
    let (twice, admit) = (Target::Ratio(2.0), Load::ADMIT);
    let mut rows = Vec::new();
    for (threads, large_texts) in [(1, Target::Ratio(1.5)), (2, twice)] {
        rows.extend([
            row("10,000 addresses", threads, twice, admit, || keys::addresses(10_000)),
            row("1,000,000 addresses", threads, twice, admit, || keys::addresses(1_000_000)),
            row("10,000 keys of 32 bytes", threads, twice, admit, || keys::texts(10_000, 32)),
            row("1,000,000 keys of 32 bytes", threads, large_texts, admit, || {
                keys::texts(1_000_000, 32)
            }),
        ]);
    }
    rows.push(row("one hot key", 2, twice, Load::ADMIT_ONE_KEY, || keys::addresses(1)));
    rows.iter_mut().for_each(|row| row.mean = Some(Mean("keyed rows with a target")));
    rows.extend([
        row("10,000 addresses, refused", 1, Target::None, Load::REFUSE, || keys::addresses(10_000)),
        row("one hot key, refused", 2, Target::None, Load::REFUSE, || keys::addresses(1)),
        row("70,000 IPv6 addresses", 1, Target::None, admit, || keys::ipv6_addresses(70_000)),
        row("250,000 integers", 1, Target::None, admit, || keys::integers(250_000)),
        row("300 keys of 150 bytes", 1, Target::None, admit, || keys::texts(300, 150)),
    ]);
    rows
}

fn row<K: Key>(
    work: &str,
    threads: usize,
    target: Target,
    load: Load,
    keys: fn() -> Keys<K>,
) -> Row {
    let name = if threads == 1 {
        format!("keyed: {work}")
    } else {
        format!("keyed: {work}, {threads} threads")
    };
    Row::new(name, Unit::Nanoseconds, target, move || {
        let work = Work { keys: keys(), threads, admitted: load.admitted };
        timing::whole(vec![
            work.contender(OURS, ours(load)),
            work.contender("governor", governor(load)),
            work.contender("governor with ahash", governor_with_ahash(load)),
        ])
    })
}

/// A key that both sides accept.
pub(super) trait Key: Clone + Eq + Hash + Send + Sync + 'static {
    fn is_allowed_by(&self, limiter: &Limiter) -> bool;
}

impl Key for IpAddr {
    #[inline]
    fn is_allowed_by(&self, limiter: &Limiter) -> bool {
        limiter.check(*self).is_allowed()
    }
}

impl Key for u64 {
    #[inline]
    fn is_allowed_by(&self, limiter: &Limiter) -> bool {
        limiter.check(*self).is_allowed()
    }
}

impl Key for String {
    #[inline]
    fn is_allowed_by(&self, limiter: &Limiter) -> bool {
        limiter.check(self.as_str()).is_allowed()
    }
}

/// A limiter, as the function that tells whether it admits a key.
pub(super) trait Check<K>: Fn(&K) -> bool + Send + Sync + 'static {}

impl<K, F: Fn(&K) -> bool + Send + Sync + 'static> Check<K> for F {}

pub(super) fn ours<K: Key>(load: Load) -> impl Check<K> {
    let limiter = Limiter::new(load.quota());
    move |key: &K| key.is_allowed_by(&limiter)
}

pub(super) fn governor<K: Key>(load: Load) -> impl Check<K> {
    let limiter = RateLimiter::keyed(load.governor_quota());
    move |key: &K| limiter.check_key(key).is_ok()
}

/// The hasher that we use, in place of governor's default SipHash.
pub(super) fn governor_with_ahash<K: Key>(load: Load) -> impl Check<K> {
    let limiter =
        RateLimiter::dashmap_with_hasher(load.governor_quota(), ahash::RandomState::new());
    move |key: &K| limiter.check_key(key).is_ok()
}

/// Checks each key once. The order is not that of the timed checks, or a limiter that copies its
/// keys would find the copies one after the other in memory.
pub(super) fn fill<K>(keys: &[K], check: &impl Check<K>) {
    let mut shuffled: Vec<_> = keys.iter().collect();
    fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
    assert!(shuffled.into_iter().all(check), "a new key was refused");
}

struct Work<K> {
    keys: Keys<K>,
    threads: usize,
    admitted: bool,
}

impl<K: Key> Work<K> {
    /// All threads go round all keys, from starts that are far apart.
    fn contender(&self, name: &'static str, check: impl Check<K>) -> Contender {
        fill(&self.keys, &check);
        let (check, admitted) = (Arc::new(check), self.admitted);
        let batch = |thread| {
            let mut keys = Cursor::new(self.keys.clone(), self.keys.len() * thread / self.threads);
            let check = check.clone();
            move || (0..BATCH).filter(|_| check(keys.advance()) == admitted).count()
        };
        Contender::on_threads(name, (0..self.threads).map(batch))
    }
}
