//! What is cached when each disaster begins, and what is then asked for.

use std::time::Duration;

use serde::{Serialize, Serializer};

/// Requests a second, when they are paced.
const RATE: u32 = 20_000;
/// Queries a second that the protected fleet may make at full scale.
const BUDGET: u32 = 500;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scenario {
    /// A burst of requests for one key that has expired.
    Breakdown,
    /// Each request is for another id that does not exist.
    Penetration,
    /// Every key has just expired, and each is asked for once.
    Avalanche,
    /// Redis is killed under steady traffic for the popular keys, which then expire.
    RedisDown,
}

impl Scenario {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Breakdown => "breakdown",
            Self::Penetration => "penetration",
            Self::Avalanche => "avalanche",
            Self::RedisDown => "redis_down",
        }
    }
}

impl Serialize for Scenario {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// A scenario at one size.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Plan {
    pub(crate) scenario: Scenario,
    /// How many products exist.
    pub(crate) products: u32,
}

impl Plan {
    pub(crate) const FULL_SIZE: u32 = 100_000;

    pub(crate) fn requests(self) -> u32 {
        if self.scenario == Scenario::Breakdown { self.products / 10 } else { self.products }
    }

    /// The ids below this are in the cache beforehand.
    pub(crate) fn cached(self) -> u32 {
        match self.scenario {
            Scenario::Breakdown => 1,
            Scenario::Penetration => 0,
            Scenario::Avalanche => self.products,
            Scenario::RedisDown => self.products / 10,
        }
    }

    /// For how long those stay fresh.
    pub(crate) fn time_left(self) -> Duration {
        match self.scenario {
            Scenario::RedisDown => self.due(self.requests() / 2).max(Duration::from_secs(1)),
            _ => Duration::from_millis(1),
        }
    }

    /// The id that a request asks for.
    pub(crate) fn id(self, request: u32) -> u32 {
        if self.scenario == Scenario::Penetration {
            self.products + request
        } else {
            request % self.cached()
        }
    }

    /// How long after the start a request is to be sent.
    pub(crate) fn due(self, request: u32) -> Duration {
        if self.scenario == Scenario::Breakdown {
            Duration::ZERO
        } else {
            Duration::from_secs(1) * request / RATE
        }
    }

    pub(crate) fn kills_redis_at(self, request: u32) -> bool {
        self.scenario == Scenario::RedisDown && request == self.requests() / 4
    }

    /// Queries a second. The first two scenarios have none, so that it hides nothing that gets past
    /// the merging of loads or the filter.
    pub(crate) fn budget(self) -> Option<u32> {
        matches!(self.scenario, Scenario::Avalanche | Scenario::RedisDown)
            .then_some((BUDGET * self.products).div_ceil(Self::FULL_SIZE))
    }
}
