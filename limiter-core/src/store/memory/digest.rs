//! The 64 bits that stand for a key in memory.

use std::hash::{BuildHasher, Hasher};
use std::net::IpAddr;
use std::sync::LazyLock;

use crate::values::key::{Key, KeyWriter};

/// A key's hash under a secret of this process, so that strangers cannot aim for a collision.
/// Among a million live keys, the odds that any two share a bucket are 1 in 37 million.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Digest(pub(crate) u64);

/// Makes digests. Every copy in a process gives the same ones.
#[derive(Debug, Clone)]
pub(crate) struct Digester(ahash::RandomState);

impl Digester {
    pub(crate) fn new() -> Self {
        static SECRET: LazyLock<ahash::RandomState> = LazyLock::new(ahash::RandomState::new);
        Self(SECRET.clone())
    }

    #[inline(always)]
    pub(crate) fn digest(&self, key: impl Key) -> Digest {
        let mut writer = DigestWriter(self.0.build_hasher());
        key.write(&mut writer);
        Digest(writer.0.finish())
    }
}

struct DigestWriter(ahash::AHasher);

impl DigestWriter {
    // `write` starts with the length, which is never this large.
    const IPV4: u64 = 1 << 60;
    const IPV6: u64 = 2 << 60;
    const INTEGER: u64 = 3 << 60;
}

impl KeyWriter for DigestWriter {
    #[inline]
    fn bytes(&mut self, bytes: &[u8]) {
        self.0.write(bytes);
    }

    #[inline]
    fn integer(&mut self, integer: i128) {
        self.0.write_u64(Self::INTEGER);
        self.0.write_i128(integer);
    }

    #[inline(always)]
    fn address(&mut self, address: IpAddr) {
        match address {
            IpAddr::V4(address) => self.0.write_u64(Self::IPV4 | u64::from(address.to_bits())),
            IpAddr::V6(address) => {
                self.0.write_u64(Self::IPV6);
                self.0.write_u128(address.to_bits());
            }
        }
    }
}
