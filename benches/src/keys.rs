//! Distinct keys of several shapes, the same on every run.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

pub(crate) type Keys<K> = Arc<[K]>;

/// Multiplying by an odd number permutes the integers: scattered, and no two alike.
fn scattered(count: u32) -> impl Iterator<Item = u32> {
    (1..=count).map(|index| index.wrapping_mul(0x9e37_79b1))
}

pub(crate) fn addresses(count: u32) -> Keys<IpAddr> {
    scattered(count).map(|bits| Ipv4Addr::from_bits(bits).into()).collect()
}

/// Each in a /64 of its own.
pub(crate) fn ipv6_addresses(count: u32) -> Keys<IpAddr> {
    scattered(count)
        .map(|bits| Ipv6Addr::from_bits((0x2001_0db8 << 96) | (u128::from(bits) << 64) | 1).into())
        .collect()
}

pub(crate) fn integers(count: u32) -> Keys<u64> {
    (0..count.into()).collect()
}

/// `bytes` is at least 8.
pub(crate) fn texts(count: u32, bytes: usize) -> Keys<String> {
    scattered(count).map(|bits| format!("{bits:k>bytes$x}")).collect()
}

/// A shuffled sequence that has the nth of `keys` about 1/n as often as the first, and the last once.
pub(crate) fn zipf<K: Clone>(keys: &[K]) -> Keys<K> {
    let repeated = |(key, rank): (&K, usize)| vec![key.clone(); (keys.len() + rank / 2) / rank];
    let mut all: Vec<_> = keys.iter().zip(1..).flat_map(repeated).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut all);
    all.into()
}

/// Goes round a set of keys for ever.
pub(crate) struct Cursor<K> {
    keys: Keys<K>,
    at: usize,
}

impl<K> Cursor<K> {
    pub(crate) fn new(keys: Keys<K>, at: usize) -> Self {
        Self { keys, at }
    }

    #[inline]
    pub(crate) fn advance(&mut self) -> &K {
        self.at += 1;
        if self.at >= self.keys.len() {
            self.at = 0;
        }
        &self.keys[self.at]
    }
}
