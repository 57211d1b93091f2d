//! Where a cluster keeps a key.

use std::sync::LazyLock;

/// One of a cluster's 16,384 hash slots.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot(pub(crate) u16);

impl Slot {
    pub(super) const ALL: std::ops::RangeInclusive<Self> = Self(0)..=Self(16_383);

    /// Every key of this crate has exactly one hash tag.
    pub(crate) fn of(key: &[u8]) -> Self {
        let tag = key.split(|byte| b"{}".contains(byte)).nth(1).unwrap_or(key);
        Self(crc16::State::<crc16::XMODEM>::calculate(tag) % 16_384)
    }

    /// A hash tag that falls in this slot. Six octal digits are the fewest that reach every slot.
    pub(crate) fn tag(self) -> &'static [u8] {
        static TAGS: LazyLock<Vec<[u8; 6]>> = LazyLock::new(|| {
            let mut tags = vec![[0; 6]; 16_384];
            for number in 0..92_160_u32 {
                let tag = [15, 12, 9, 6, 3, 0].map(|shift| b'0' + (number >> shift & 7) as u8);
                tags[usize::from(Slot::of(&tag).0)] = tag;
            }
            tags
        });
        TAGS.get(usize::from(self.0)).map_or(b"0", |tag| tag)
    }
}
