//! Ids that are unique among processes.

use std::hash::{BuildHasher, RandomState};

/// A number that no other process has. `RandomState` is seeded by the operating system.
pub(crate) fn random() -> u128 {
    let state = RandomState::new();
    u128::from(state.hash_one(0)) << 64 | u128::from(state.hash_one(1))
}

/// A [`random`] number as 32 hexadecimal digits.
pub(crate) fn random_hex() -> String {
    format!("{:032x}", random())
}
