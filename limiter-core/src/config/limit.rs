//! A `[limits.NAME]` table.

use std::time::Duration;

use crate::store::memory::DEFAULT_MAX_KEYS;
use crate::store::redis::OnOutage;
use crate::values::error::{ConfigError, require};
use crate::values::key_part::KeyPart;
use crate::values::quota::{Algorithm, Quota};
use crate::values::rate::Rate;

/// A named limit: one bucket per key, however many routes use it.
#[derive(Debug, Clone)]
#[must_use]
pub struct Limit {
    pub(crate) size: Size,
    pub(crate) algorithm: Algorithm,
    pub(crate) key: Vec<KeyPart>,
    pub(crate) max_keys: u64,
    pub(crate) in_memory: bool,
    pub(crate) except: Vec<String>,
    pub(crate) plans: Vec<(String, Plan)>,
    pub(crate) shadow: bool,
    pub(crate) metered: bool,
    pub(crate) charge_on: Option<Vec<u64>>,
    pub(crate) on_outage: Option<OnOutage>,
}

/// The quota of the users on one plan. It has its limit's algorithm.
#[derive(Debug, Clone)]
#[must_use]
pub struct Plan(pub(crate) Option<Size>);

impl Plan {
    /// A plan with a `rate` such as `"1000/min"`.
    pub fn rate(rate: impl Into<String>) -> Self {
        Self(Some(Size { rate: rate.into(), ..Size::default() }))
    }

    /// A plan to which the limit does not apply.
    pub fn unlimited() -> Self {
        Self(None)
    }

    /// The burst, for a token bucket. Default: the count of the plan's rate.
    pub fn burst(self, burst: u64) -> Self {
        Self(self.0.map(|size| Size { burst: Some(burst), ..size }))
    }

    /// The queue, for a leaky bucket. Default: the limit's.
    pub fn queue(self, queue: u64) -> Self {
        Self(self.0.map(|size| Size { queue: Some(queue), ..size }))
    }

    /// The longest wait, for a leaky bucket. Default: the limit's.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self(self.0.map(|size| Size { max_wait: Some(max_wait), ..size }))
    }
}

/// The numbers of a quota, as given.
#[derive(Debug, Default, Clone)]
pub(crate) struct Size {
    pub(crate) rate: String,
    pub(crate) burst: Option<u64>,
    pub(crate) queue: Option<u64>,
    pub(crate) max_wait: Option<Duration>,
}

impl Size {
    pub(crate) fn quota(&self, algorithm: Algorithm) -> Result<(Rate, Quota), ConfigError> {
        let rate: Rate = self.rate.parse()?;
        let quota = if algorithm == Algorithm::LeakyBucket {
            let zero = "must be above zero; for no waiting, use a token bucket with burst = 1";
            require(self.queue != Some(0), "queue", zero)?;
            require(self.max_wait != Some(Duration::ZERO), "max_wait", zero)?;
            Quota::leaky(rate, self.queue, self.max_wait)?
        } else {
            let only_leaky = r#"a token bucket never waits; set algorithm = "leaky_bucket""#;
            require(self.queue.is_none(), "queue", only_leaky)?;
            require(self.max_wait.is_none(), "max_wait", only_leaky)?;
            Quota::token_bucket(rate.count, rate.period)?
        };
        Ok((rate, self.burst.map_or(Ok(quota), |burst| quota.with_burst(burst))?))
    }
}

impl Limit {
    /// Lets a burst through at once and refuses the rest. `rate` is like `"100/s"` or `"5/10min"`.
    pub fn token_bucket(rate: impl Into<String>) -> Self {
        Self {
            size: Size { rate: rate.into(), ..Size::default() },
            algorithm: Algorithm::TokenBucket,
            key: vec![KeyPart::Ip],
            max_keys: DEFAULT_MAX_KEYS,
            in_memory: false,
            except: Vec::new(),
            plans: Vec::new(),
            shadow: false,
            metered: false,
            charge_on: None,
            on_outage: None,
        }
    }

    /// Delays requests and releases them evenly. Needs [`queue`](Self::queue) or
    /// [`max_wait`](Self::max_wait).
    pub fn leaky_bucket(rate: impl Into<String>) -> Self {
        Self { algorithm: Algorithm::LeakyBucket, ..Self::token_bucket(rate) }
    }

    /// How many may pass a token bucket at once. Default: the rate's count.
    pub fn burst(mut self, burst: u64) -> Self {
        self.size.burst = Some(burst);
        self
    }

    /// How many may wait in a leaky bucket, besides the request that leaves now.
    pub fn queue(mut self, queue: u64) -> Self {
        self.size.queue = Some(queue);
        self
    }

    /// The longest that a request waits in a leaky bucket.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.size.max_wait = Some(max_wait);
        self
    }

    /// What a bucket is kept for. Default [`KeyPart::Ip`].
    pub fn key(self, parts: impl IntoIterator<Item = KeyPart>) -> Self {
        Self { key: parts.into_iter().collect(), ..self }
    }

    /// The cap on keys in memory, at which those that have spent least make room. Default 1,000,000.
    pub fn max_keys(self, max_keys: u64) -> Self {
        Self { max_keys, ..self }
    }

    /// Counts per replica, although the gate has a store.
    pub fn in_memory(self) -> Self {
        Self { in_memory: true, ..self }
    }

    /// Networks or addresses that this limit leaves alone.
    pub fn except(self, clients: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { except: clients.into_iter().map(Into::into).collect(), ..self }
    }

    /// Another quota for requests whose [`Identity`](crate::Identity) has the plan `name`.
    pub fn plan(mut self, name: impl Into<String>, plan: Plan) -> Self {
        self.plans.push((name.into(), plan));
        self
    }

    /// Counts and reports, but affects no response.
    pub fn shadow(self) -> Self {
        Self { shadow: true, ..self }
    }

    /// The route's cost is an estimate, and the handler reports the real one to its
    /// [`Usage`](crate::Usage).
    pub fn metered(self) -> Self {
        Self { metered: true, ..self }
    }

    /// Charges only answers with one of these statuses; any other gives the charge back.
    pub fn charge_on(self, statuses: impl IntoIterator<Item = u16>) -> Self {
        Self { charge_on: Some(statuses.into_iter().map(u64::from).collect()), ..self }
    }

    /// What this limit does while Redis is unreachable. Default: what the store says.
    #[cfg(feature = "redis")]
    pub fn on_outage(self, on_outage: OnOutage) -> Self {
        Self { on_outage: Some(on_outage), ..self }
    }
}
