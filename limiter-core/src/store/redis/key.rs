//! The names of buckets in Redis. This is a stored format: see `docs/redis.md` before changing it.

use std::net::IpAddr;

use sha2::{Digest as _, Sha256};
use smallvec::SmallVec;

use super::client::Slot;
use crate::values::key::{Key, KeyWriter};

/// The format's version is in every key, so that a later layout can live beside this one.
pub(crate) const FORMAT: &str = "v1";

/// A key's parts, each with a tag and a length.
#[derive(Debug, Default, Clone)]
pub(crate) struct EncodedKey(SmallVec<[u8; 64]>);

impl EncodedKey {
    pub(crate) fn of(key: impl Key) -> Self {
        let mut encoded = Self::default();
        key.write(&mut encoded);
        encoded
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    fn part(&mut self, tag: u8, bytes: &[u8]) {
        self.0.push(tag);
        self.0.extend_from_slice(&(bytes.len() as u64).to_be_bytes());
        self.0.extend_from_slice(bytes);
    }
}

impl KeyWriter for EncodedKey {
    fn bytes(&mut self, bytes: &[u8]) {
        self.part(b'b', bytes);
    }

    fn integer(&mut self, integer: i128) {
        self.part(b'i', &integer.to_be_bytes());
    }

    fn address(&mut self, address: IpAddr) {
        match address {
            IpAddr::V4(address) => self.part(b'a', &address.octets()),
            IpAddr::V6(address) => self.part(b'a', &address.octets()),
        }
    }
}

/// `PREFIX:v1:KIND:NAME:{DIGEST}`. The digest is the hash tag, so the limits of one client share a
/// cluster slot, and no text of a user's can choose one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct StoredKey(SmallVec<[u8; 80]>);

impl StoredKey {
    /// `stem` is everything before the digest.
    pub(crate) fn new(stem: &str, key: &EncodedKey) -> Self {
        const HEX: &[u8; 16] = b"0123456789abcdef";
        let mut tag = [b'{'; 34];
        tag[33] = b'}';
        for (pair, byte) in tag[1..33].chunks_exact_mut(2).zip(Sha256::digest(&key.0)) {
            pair.copy_from_slice(&[HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]);
        }
        let mut name = SmallVec::from_slice(stem.as_bytes());
        name.extend_from_slice(&tag);
        Self(name)
    }

    /// Only the hash tag of `key`, to be put [under](Self::under) the stem in force when it is sent.
    pub(crate) fn without_stem(key: &EncodedKey) -> Self {
        Self::new("", key)
    }

    /// A key in `slot` that starts with `stem`.
    pub(crate) fn in_slot(stem: &str, slot: Slot) -> Self {
        Self([stem.as_bytes(), b"{", slot.tag(), b"}"].concat().into())
    }

    /// This key's hash tag, with `stem` in place of its own.
    pub(crate) fn under(&self, stem: &str) -> Self {
        let tag = self.0.iter().position(|byte| *byte == b'{').unwrap_or_default();
        let mut name = SmallVec::from_slice(stem.as_bytes());
        name.extend_from_slice(&self.0[tag..]);
        Self(name)
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_name_is_fixed() {
        let key = EncodedKey::of(("ann", 7, IpAddr::from([192, 0, 2, 1])));
        let name = StoredKey::new("shop:v1:bucket:api:", &key);
        assert_eq!(name.as_bytes(), b"shop:v1:bucket:api:{5843605d05e1ab76a06b98366a963210}");
    }

    #[test]
    fn a_key_can_be_put_in_every_slot() {
        for slot in (0..16_384).map(Slot) {
            assert_eq!(Slot::of(StoredKey::in_slot("shop:", slot).as_bytes()), slot);
        }
    }
}
