//! A charge to one key, in whichever store counts it.

use super::holds::Hold;
use super::local::LocalCharge;
use super::shared::RemoteCharge;
use crate::algorithms::ban::BanRule;
use crate::algorithms::demand::Reading;
use crate::values::decision::Decision;
use crate::values::store_error::StoreError;

/// One part of a [`Charge`](super::Charge): that to the limit itself, or the check of its bans.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "the large one is the one that must be fast")]
pub(super) enum Part {
    Memory(LocalCharge),
    Redis(Box<RemoteCharge>),
}

impl Part {
    /// The charge itself if it is in memory. For a charge to Redis, it is the charge to this replica's
    /// share of the quota, which stands in during an outage.
    #[inline]
    pub(super) fn local(&self) -> &LocalCharge {
        match self {
            Self::Memory(local) => local,
            Self::Redis(remote) => remote.share(),
        }
    }

    /// `None` if no store has answered.
    pub(super) fn found(&self) -> Option<Reading> {
        match self {
            Self::Memory(local) => local.found,
            Self::Redis(remote) => remote.found(),
        }
    }

    /// `None` if no store has answered.
    #[inline]
    pub(super) fn decision(&self) -> Option<Decision> {
        match self {
            Self::Memory(local) => local.decision(),
            Self::Redis(remote) => remote.decision(),
        }
    }

    /// The tokens that the key lacked for this charge; zero unless it was refused.
    #[inline]
    pub(super) fn shortfall(&self) -> u64 {
        match self {
            Self::Memory(local) => local.shortfall(),
            Self::Redis(remote) => remote.shortfall(),
        }
    }

    /// Reads the key without charging it.
    pub(super) async fn peek(&mut self) -> Result<(), StoreError> {
        match self {
            Self::Memory(local) => local.peek(),
            Self::Redis(remote) => remote.peek().await?,
        }
        Ok(())
    }

    /// Forgives all that the key has spent.
    pub(super) async fn reset(&self) -> Result<(), StoreError> {
        self.local().reset();
        match self {
            Self::Memory(_) => Ok(()),
            Self::Redis(remote) => remote.reset().await,
        }
    }

    /// Changes what was taken to `cost`, and drops `hold` once the store has done so.
    #[inline]
    pub(super) fn settle(&mut self, cost: u64, hold: Option<Hold>) {
        match self {
            Self::Memory(local) => local.settle(cost),
            Self::Redis(remote) => remote.settle(cost, hold),
        }
    }

    /// For the check of a key's bans: starts the next one, and returns its length in nanoseconds.
    /// `None` if no store has said which ban is next.
    pub(super) fn start_ban(&self, rule: &BanRule) -> Option<u64> {
        let ban = rule.next(&self.found()?);
        match self {
            Self::Memory(local) => local.ban(ban),
            Self::Redis(remote) => remote.ban(ban),
        }
        Some(ban.length)
    }
}
