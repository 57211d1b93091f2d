//! The rows of the table, one module per group.

mod actix;
mod api;
mod breaker;
mod cache;
mod console;
mod flood;
mod gate;
mod http;
mod keyed;
pub(crate) mod memory;
mod outgoing;
pub(crate) mod overload;
mod policy;
mod redis;
pub(crate) mod staying_up;
mod tower;
pub(crate) mod wrk;

use std::path::Path;
use std::time::Duration;

use crate::row::Row;

pub(crate) fn all(heap: &Path) -> impl IntoIterator<Item = Row> {
    [
        keyed::rows(),
        flood::rows(),
        memory::rows(heap),
        tower::rows(),
        actix::rows(),
        gate::rows(),
        api::rows(),
        policy::rows(),
        wrk::rows(),
        breaker::rows(),
        redis::rows(),
        cache::rows(),
        console::rows(),
        outgoing::rows(),
    ]
    .into_iter()
    .flatten()
}

/// A quota, and the verdict that it gives every timed check once each key has been checked once.
#[derive(Clone, Copy)]
struct Load {
    /// One token comes back in this time.
    refill: Duration,
    burst: u32,
    admitted: bool,
}

impl Load {
    /// No key runs out, and none refills and leaves the table, while a row is measured.
    const ADMIT: Self = Self { refill: Duration::from_secs(60), burst: 1_000_000, admitted: true };
    /// A burst of a usual size, which is enough while many clients share the requests.
    const EVERYDAY: Self = Self { burst: 10_000, ..Self::ADMIT };
    /// One key takes every check, so it needs a deeper bucket.
    const ADMIT_ONE_KEY: Self =
        Self { refill: Duration::from_secs(1), burst: 100_000_000, admitted: true };
    const REFUSE: Self = Self { refill: Duration::from_secs(3600), burst: 1, admitted: false };

    fn quota(self) -> limiter_core::Quota {
        limiter_core::Quota::token_bucket(1, self.refill)
            .and_then(|quota| quota.with_burst(self.burst.into()))
            .expect("a valid quota")
    }

    fn rate_tier_quota(self) -> tower_rate_tier::Quota {
        tower_rate_tier::Quota::with_window(self.burst, self.refill * self.burst)
    }

    fn governor_quota(self) -> governor::Quota {
        let burst = self.burst.try_into().expect("a burst above zero");
        governor::Quota::with_period(self.refill).expect("a period above zero").allow_burst(burst)
    }
}
