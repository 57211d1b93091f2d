//! The tables of shared filters. This is a stored format, which `filter.lua` reads and updates: see
//! `docs/filters.md` before changing it.

use std::f64::consts::LN_2;

use sha2::{Digest as _, Sha256};

/// Bytes in each half of an [`Id`], and in a fingerprint. Lua's doubles hold 48 bits exactly.
const HALF: usize = 6;
const SLOTS_PER_BUCKET: usize = 4;
const BUCKET: usize = HALF * SLOTS_PER_BUCKET;
/// Buckets of four begin to refuse at about 95%.
const CUCKOO_LOAD: f64 = 0.9;
/// Small tables fill unevenly, so every table gets these buckets extra.
const SPARE_BUCKETS: u64 = 16;
const MAX_KICKS: usize = 500;

/// The start of a key's SHA-256, which stands for the key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Id([u8; 2 * HALF]);

impl Id {
    pub(crate) fn of(encoded_key: &[u8]) -> Self {
        let digest = Sha256::digest(encoded_key);
        Self(std::array::from_fn(|index| digest[index]))
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    fn halves(self) -> (u64, u64) {
        (number(&self.0[..HALF]), number(&self.0[HALF..]))
    }
}

fn number(big_endian: &[u8]) -> u64 {
    big_endian.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// The kind and size of a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    Bloom { bits: u64, hashes: u64 },
    Cuckoo { buckets: u64 },
}

impl Shape {
    pub(crate) fn bloom(capacity: u64, error_rate: f64) -> Self {
        let hashes = (-error_rate.ln() / LN_2).round().max(1.0);
        // The size is solved for the rounded number of hashes, so that even a high rate holds.
        let bits = -hashes * capacity as f64 / (-error_rate.powf(hashes.recip())).ln_1p();
        Self::Bloom { bits: (bits / 64.0).ceil() as u64 * 64, hashes: hashes as u64 }
    }

    pub(crate) fn cuckoo(capacity: u64) -> Self {
        let buckets = capacity as f64 / CUCKOO_LOAD / SLOTS_PER_BUCKET as f64;
        Self::Cuckoo { buckets: buckets.ceil() as u64 + SPARE_BUCKETS }
    }

    pub(crate) fn bytes(self) -> u64 {
        match self {
            Self::Bloom { bits, .. } => bits / 8,
            Self::Cuckoo { buckets } => buckets * BUCKET as u64,
        }
    }

    /// The text `KIND:BYTES:HASHES`, which is stored beside the table.
    pub(crate) fn label(self) -> String {
        match self {
            Self::Bloom { hashes, .. } => format!("bloom:{}:{hashes}", self.bytes()),
            Self::Cuckoo { .. } => format!("cuckoo:{}:2", self.bytes()),
        }
    }
}

/// A table under construction, byte for byte as Redis will hold it.
pub(crate) struct Image {
    shape: Shape,
    bytes: Vec<u8>,
    /// Picks the slot to kick. Its seed is fixed, so equal input gives equal bytes.
    rng: fastrand::Rng,
}

impl Image {
    pub(crate) fn new(shape: Shape) -> Self {
        Self { shape, bytes: vec![0; shape.bytes() as usize], rng: fastrand::Rng::with_seed(0) }
    }

    pub(crate) fn shape(&self) -> Shape {
        self.shape
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns false if the table is full. It has then lost an id, and must be thrown away.
    pub(crate) fn insert(&mut self, id: Id) -> bool {
        let (a, b) = id.halves();
        match self.shape {
            Shape::Bloom { bits, hashes } => {
                let (mut bit, mut step) = (a % bits, b % bits);
                for round in 1..=hashes {
                    self.bytes[(bit / 8) as usize] |= 0x80 >> (bit % 8);
                    (bit, step) = ((bit + step) % bits, (step + round) % bits);
                }
                true
            }
            // Zero marks a free slot.
            Shape::Cuckoo { buckets } => self.insert_fingerprint(a % buckets, b.max(1), buckets),
        }
    }

    fn insert_fingerprint(&mut self, mut bucket: u64, mut print: u64, buckets: u64) -> bool {
        let other = |bucket, print| (print % buckets + buckets - bucket) % buckets;
        let both = [bucket, other(bucket, print)];
        if both.iter().any(|bucket| self.find(*bucket, print).is_some()) {
            return true;
        }
        let mut free = both.iter().find_map(|bucket| self.find(*bucket, 0));
        for _ in 0..MAX_KICKS {
            if let Some(offset) = free {
                self.replace(offset, print);
                return true;
            }
            let victim = bucket as usize * BUCKET + self.rng.usize(..SLOTS_PER_BUCKET) * HALF;
            print = self.replace(victim, print);
            bucket = other(bucket, print);
            free = self.find(bucket, 0);
        }
        false
    }

    /// The offset of the slot in `bucket` that holds `print`.
    fn find(&self, bucket: u64, print: u64) -> Option<usize> {
        let start = bucket as usize * BUCKET;
        (start..start + BUCKET).step_by(HALF).find(|at| number(&self.bytes[*at..][..HALF]) == print)
    }

    fn replace(&mut self, offset: usize, print: u64) -> u64 {
        let slot = &mut self.bytes[offset..][..HALF];
        let old = number(slot);
        slot.copy_from_slice(&print.to_be_bytes()[8 - HALF..]);
        old
    }
}
