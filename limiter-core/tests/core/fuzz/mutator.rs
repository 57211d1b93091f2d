//! Seeded damage to good input.

use std::time::{Duration, Instant};
use std::{env, thread};

/// A round that takes this long has hung, however busy the machine is.
const HUNG: Duration = Duration::from_secs(30);
const PUNCTUATION: &[u8] = b"\"'\\,;:=/.*{}[]%?&#_-+ \t\r\n\0\xff09";
const WORDS: &str = "0 -1 1.5 255 65536 4294967296 9223372036854775807 18446744073709551615 \
    999999999999999999999999999999999999999 0.0000000000000000000000000000000000000001 1e308 nan \
    inf true [] {} %2f %00 %ff .. İ ß \u{a0} \u{202e} 💥 for= {*x} ns 100y";

pub(super) struct Fuzzer {
    pub(super) rng: fastrand::Rng,
    rounds: u64,
    end: End,
    round_began: Instant,
    slowest: Duration,
    /// Of this round, to be shown if it fails.
    inputs: Vec<Vec<u8>>,
}

enum End {
    After(u64),
    At(Instant),
}

impl Fuzzer {
    /// `rounds` is the length of the fixed run.
    pub(super) fn new(rounds: u64) -> Self {
        let setting = |name| env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
        let (now, seconds) = (Instant::now(), setting("LIMITER_FUZZ_SECONDS"));
        Self {
            rng: fastrand::Rng::with_seed(setting("LIMITER_FUZZ_SEED").unwrap_or(1)),
            rounds: 0,
            end: seconds.map_or(End::After(rounds), |s| End::At(now + Duration::from_secs(s))),
            round_began: now,
            slowest: Duration::ZERO,
            inputs: Vec::new(),
        }
    }

    /// Ends a round, and tells whether another follows.
    pub(super) fn goes_on(&mut self) -> bool {
        self.slowest = self.slowest.max(self.round_began.elapsed());
        assert!(self.slowest < HUNG, "one round took {:?}", self.slowest);
        self.inputs.clear();
        self.round_began = Instant::now();
        let goes_on = match self.end {
            End::After(rounds) => self.rounds < rounds,
            End::At(end) => self.round_began < end,
        };
        self.rounds += u64::from(goes_on);
        goes_on
    }

    /// One of `samples`, with up to three faults.
    pub(super) fn bytes(&mut self, samples: &[impl AsRef<[u8]>]) -> Vec<u8> {
        let rng = &mut self.rng;
        let mut bytes = rng.choice(samples).unwrap().as_ref().to_vec();
        let words: Vec<_> = WORDS.split(' ').collect();
        for _ in 0..rng.choice([0, 1, 1, 1, 1, 2, 2, 3]).unwrap() {
            let start = rng.usize(..=bytes.len());
            let mut end = (start + rng.usize(..4)).min(bytes.len());
            let patch = match rng.u8(..16) {
                0..2 => Vec::new(),
                2..5 => (start..end).map(|_| rng.u8(..)).collect(),
                5..8 => vec![*rng.choice(PUNCTUATION).unwrap()],
                8..13 => {
                    end = start + bytes[start..].iter().take_while(|b| b.is_ascii_digit()).count();
                    rng.choice(&words).unwrap().as_bytes().to_vec()
                }
                13 => rng.choice(samples).unwrap().as_ref().to_vec(),
                14 => bytes[start..end].repeat(1 << rng.u8(1..13)),
                _ => {
                    end = bytes.len();
                    Vec::new()
                }
            };
            bytes.splice(start..end, patch);
        }
        self.inputs.push(bytes.clone());
        bytes
    }

    pub(super) fn text(&mut self, samples: &[&str]) -> String {
        String::from_utf8_lossy(&self.bytes(samples)).into_owned()
    }
}

impl Drop for Fuzzer {
    fn drop(&mut self) {
        let (test, rounds, slowest) = (thread::current(), self.rounds, self.slowest);
        println!("{}: {rounds} rounds, the slowest {slowest:.1?}", test.name().unwrap_or("fuzz"));
        self.inputs.iter().for_each(|input| println!("input: {}", input.escape_ascii()));
    }
}
