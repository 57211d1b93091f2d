//! The tables of shared filters. This is a stored format, which `filter.lua` updates: see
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

    /// The bits that stand for it in a Bloom filter of `bits`.
    pub(crate) fn bits(self, bits: u64, hashes: u64) -> impl Iterator<Item = u64> {
        let (a, b) = self.halves();
        let (mut next, mut step) = (a % bits, b % bits);
        (1..=hashes).map(move |round| {
            let bit = next;
            (next, step) = ((next + step) % bits, (step + round) % bits);
            bit
        })
    }

    /// What stands for it in a cuckoo filter of `buckets`.
    pub(crate) fn fingerprint(self, buckets: u64) -> Fingerprint {
        let (a, b) = self.halves();
        // Zero marks a free slot.
        let (print, first) = (b.max(1), a % buckets);
        Fingerprint { print, buckets: [first, other_bucket(first, print, buckets)] }
    }
}

/// An id's fingerprint, and the two buckets in which it may be.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Fingerprint {
    print: u64,
    buckets: [u64; 2],
}

impl Fingerprint {
    pub(crate) fn to_bytes(self) -> [u8; HALF] {
        slot_bytes(self.print)
    }

    /// The offsets of the first and the last byte of each bucket.
    pub(crate) fn ranges(self) -> [[u64; 2]; 2] {
        self.buckets.map(|bucket| [bucket * BUCKET as u64, (bucket + 1) * BUCKET as u64 - 1])
    }
}

fn number(big_endian: &[u8]) -> u64 {
    big_endian.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

fn other_bucket(bucket: u64, print: u64, buckets: u64) -> u64 {
    (print % buckets + buckets - bucket) % buckets
}

fn slot_bytes(print: u64) -> [u8; HALF] {
    let [_, _, bytes @ ..] = print.to_be_bytes();
    bytes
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

    /// The shape of a stored table of `bytes`, which is a Bloom filter if it has `hashes`. `None` if it is too small to be one.
    pub(crate) fn stored(bytes: u32, hashes: Option<u8>) -> Option<Self> {
        let shape = match hashes {
            Some(hashes) => Self::Bloom { bits: u64::from(bytes) * 8, hashes: hashes.into() },
            None => Self::Cuckoo { buckets: u64::from(bytes) / BUCKET as u64 },
        };
        (shape.bytes() > 0).then_some(shape)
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
        match self.shape {
            Shape::Bloom { bits, hashes } => {
                for bit in id.bits(bits, hashes) {
                    self.bytes[(bit / 8) as usize] |= 0x80 >> (bit % 8);
                }
                true
            }
            Shape::Cuckoo { buckets } => self.insert_fingerprint(id.fingerprint(buckets), buckets),
        }
    }

    fn insert_fingerprint(&mut self, fingerprint: Fingerprint, buckets: u64) -> bool {
        let Fingerprint { mut print, buckets: both @ [mut bucket, _] } = fingerprint;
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
            bucket = other_bucket(bucket, print, buckets);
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
        slot.copy_from_slice(&slot_bytes(print));
        old
    }
}
