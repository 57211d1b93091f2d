//! A `[limits.NAME]` table.

use std::time::Duration;

use super::condition::Condition;
use crate::store::memory::DEFAULT_MAX_KEYS;
use crate::store::redis::OnOutage;

use crate::values::key_part::KeyPart;
use crate::values::quota::Algorithm;

/// A named limit: one bucket per key, however many routes use it.
#[derive(Debug, Clone)]
#[must_use]
pub struct Limit {
    pub(crate) size: Size,
    pub(crate) algorithm: Algorithm,
    pub(crate) key: Vec<KeyPart>,
    /// False while `key` is only the default.
    pub(crate) has_own_key: bool,
    pub(crate) max_keys: u64,
    pub(crate) in_memory: bool,
    pub(crate) except: Vec<String>,
    pub(crate) plans: Vec<(String, Plan)>,
    pub(crate) shadow: bool,
    pub(crate) metered: bool,
    pub(crate) lease: bool,
    pub(crate) charge_on: Option<Vec<Statuses>>,
    pub(crate) on_outage: Option<OnOutage>,
    pub(crate) time_zone: Option<String>,
    pub(crate) ban: Option<BanConfig>,
    pub(crate) overrides: Overrides,
    pub(crate) status: Option<u64>,
    /// Alternatives, of which one must hold.
    pub(crate) when: Option<Vec<Condition>>,
    /// Alternatives, of which none may hold.
    pub(crate) unless: Option<Vec<Condition>>,
}

/// The plans of single keys, by the value of the key.
#[derive(Default, Clone)]
pub(crate) struct Overrides(pub(crate) Vec<(String, Plan)>);

/// Leaves out the keys, which may be credentials.
impl std::fmt::Debug for Overrides {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(_, plan)| plan)).finish()
    }
}

/// A limit's `ban` setting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct BanConfig {
    /// The length of a first ban.
    pub(crate) duration: Duration,
    /// The length at which bans stop doubling.
    pub(crate) max: Option<Duration>,
}

/// One entry of `charge_on`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Statuses {
    One(u64),
    /// All statuses with this first digit.
    Class(u8),
}

/// The quota of the users on one plan, or of one key. It has its limit's algorithm.
#[derive(Debug, Clone)]
#[must_use]
pub struct Plan(pub(crate) Allowance);

/// What a plan or an override allows.
#[derive(Debug, Clone)]
pub(crate) enum Allowance {
    Sized(Size),
    Unlimited,
    Blocked,
}

impl Plan {
    /// A plan with a `rate` such as `"1000/min"`.
    pub fn rate(rate: impl Into<String>) -> Self {
        Self(Allowance::Sized(Size { rate: Some(rate.into()), ..Size::default() }))
    }

    /// A plan with at most `in_flight` requests at once, for a [`Limit::concurrency`].
    pub fn in_flight(in_flight: u64) -> Self {
        Self(Allowance::Sized(Size { in_flight: Some(in_flight), ..Size::default() }))
    }

    /// A plan to which the limit does not apply.
    pub fn unlimited() -> Self {
        Self(Allowance::Unlimited)
    }

    /// A plan whose requests are all refused, with a 403.
    pub fn blocked() -> Self {
        Self(Allowance::Blocked)
    }

    /// The burst, for a token bucket. Default: the count of the plan's rate.
    pub fn burst(self, burst: u64) -> Self {
        self.resized(|size| size.burst = Some(burst))
    }

    /// The queue, for a leaky bucket. Default: the limit's.
    pub fn queue(self, queue: u64) -> Self {
        self.resized(|size| size.queue = Some(queue))
    }

    /// The longest wait, for a leaky bucket. Default: the limit's.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        self.resized(|size| size.max_wait = Some(max_wait))
    }

    pub(crate) fn size(&self) -> Option<&Size> {
        if let Allowance::Sized(size) = &self.0 { Some(size) } else { None }
    }

    fn resized(mut self, change: impl FnOnce(&mut Size)) -> Self {
        if let Allowance::Sized(size) = &mut self.0 {
            change(size);
        }
        self
    }
}

/// The numbers of a quota, as given.
#[derive(Debug, Default, Clone)]
pub(crate) struct Size {
    pub(crate) rate: Option<String>,
    pub(crate) in_flight: Option<u64>,
    pub(crate) burst: Option<u64>,
    pub(crate) queue: Option<u64>,
    pub(crate) max_wait: Option<Duration>,
}

impl Limit {
    /// The settings that `Debug` leaves out, for a digest that must cover them.
    #[cfg(feature = "console")]
    pub(crate) fn secrets(&self) -> impl std::fmt::Debug {
        let conditions = self.when.iter().chain(&self.unless).flatten();
        (&self.overrides.0, Vec::from_iter(conditions.map(|condition| &condition.tests)))
    }

    /// Lets a burst through at once and refuses the rest. `rate` is like `"100/s"` or `"5/10min"`.
    pub fn token_bucket(rate: impl Into<String>) -> Self {
        Self {
            size: Size { rate: Some(rate.into()), ..Size::default() },
            algorithm: Algorithm::TokenBucket,
            key: vec![KeyPart::Ip],
            has_own_key: false,
            max_keys: DEFAULT_MAX_KEYS,
            in_memory: false,
            except: Vec::new(),
            plans: Vec::new(),
            shadow: false,
            metered: false,
            lease: true,
            charge_on: None,
            on_outage: None,
            time_zone: None,
            ban: None,
            overrides: Overrides::default(),
            status: None,
            when: None,
            unless: None,
        }
    }

    /// Delays requests and releases them evenly. Needs [`queue`](Self::queue) or
    /// [`max_wait`](Self::max_wait).
    pub fn leaky_bucket(rate: impl Into<String>) -> Self {
        Self { algorithm: Algorithm::LeakyBucket, ..Self::token_bucket(rate) }
    }

    /// Never passes more than the count of `rate` in any stretch of its period.
    pub fn sliding_window(rate: impl Into<String>) -> Self {
        Self { algorithm: Algorithm::SlidingWindow, ..Self::token_bucket(rate) }
    }

    /// Starts again with each minute, hour, day, week, month or year. `rate` is like `"10000/month"`.
    pub fn calendar(rate: impl Into<String>) -> Self {
        Self { algorithm: Algorithm::Calendar, ..Self::token_bucket(rate) }
    }

    /// Lets each key have at most `in_flight` requests at once.
    pub fn concurrency(in_flight: u64) -> Self {
        let size = Size { in_flight: Some(in_flight), ..Size::default() };
        Self { algorithm: Algorithm::Concurrency, size, ..Self::token_bucket("") }
    }

    /// The zone of a calendar's periods, such as `"Europe/Berlin"`. Default `"UTC"`.
    pub fn time_zone(self, name: impl Into<String>) -> Self {
        Self { time_zone: Some(name.into()), ..self }
    }

    /// A refusal bans its key for `duration`, and each further one soon after doubles that, up to `max`.
    pub fn ban(self, duration: Duration, max: Duration) -> Self {
        Self { ban: Some(BanConfig { duration, max: Some(max) }), ..self }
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
        Self { key: parts.into_iter().collect(), has_own_key: true, ..self }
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

    /// Another quota for the key with this value. The limit's key must have one part.
    pub fn override_for(mut self, key_value: impl Into<String>, plan: Plan) -> Self {
        self.overrides.0.push((key_value.into(), plan));
        self
    }

    /// Applies the limit only where `condition` holds. Calling it again adds an alternative.
    pub fn when(mut self, condition: Condition) -> Self {
        self.when.get_or_insert_default().push(condition);
        self
    }

    /// Skips the limit where `condition` holds. Calling it again adds an alternative.
    pub fn unless(mut self, condition: Condition) -> Self {
        self.unless.get_or_insert_default().push(condition);
        self
    }

    /// The status of its refusals, from 400 to 599. Default 429.
    pub fn status(self, status: u16) -> Self {
        Self { status: Some(status.into()), ..self }
    }

    /// Whether a busy key of a large token bucket in Redis is served from tokens that the replica has taken
    /// ahead of time. Default true.
    pub fn lease(self, lease: bool) -> Self {
        Self { lease, ..self }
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
        self.charging_on(statuses.into_iter().map(|status| Statuses::One(status.into())), |kept| {
            matches!(kept, Statuses::Class(_))
        })
    }

    /// Like [`charge_on`](Self::charge_on), and beside it, for whole classes: `[4]` is `["4xx"]`.
    pub fn charge_on_classes(self, classes: impl IntoIterator<Item = u8>) -> Self {
        self.charging_on(classes.into_iter().map(Statuses::Class), |kept| {
            matches!(kept, Statuses::One(_))
        })
    }

    fn charging_on(
        mut self,
        statuses: impl Iterator<Item = Statuses>,
        keep: fn(&Statuses) -> bool,
    ) -> Self {
        let all = self.charge_on.get_or_insert_default();
        all.retain(keep);
        all.extend(statuses);
        self
    }

    /// What this limit does while Redis is unreachable. Default: what the store says.
    #[cfg(feature = "redis")]
    pub fn on_outage(self, on_outage: OnOutage) -> Self {
        Self { on_outage: Some(on_outage), ..self }
    }
}
