//! Which of a limit's quotas applies to a request.

use std::net::IpAddr;
use std::sync::OnceLock;
use std::{fmt, iter};

use ahash::AHashMap;
use bytes::Bytes;

use super::quota::quota;
use crate::config::{Allowance, Limit, Plan};
use crate::gate::identity::{Clients, HandlerKey, KeySource, is_field_in_both_formats};
use crate::gate::respond::ietf_policy;
use crate::limit::{Digest, LimitStore, Plans, Tier};
use crate::values::error::{ConfigError, field, require};
use crate::values::key::{Key, KeyWriter};
use crate::values::key_part::KeyPart;
use crate::values::quota::Quota;

const MAX_PLANS: usize = 100;
const MAX_OVERRIDES: usize = 1_000_000;

/// A limit's base quota, or that of a plan, an override or an identity.
#[derive(Debug)]
pub(crate) struct PlanRule {
    pub(crate) tier: Tier,
    pub(crate) salt: Salt,
    ietf_policy: OnceLock<Bytes>,
}

/// A further part of every key under one quota, which is then counted apart from the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Salt(u64);

impl Salt {
    pub(crate) const NONE: Self = Self(0);

    pub(super) fn new(id: u64) -> Self {
        Self(id.max(1))
    }
}

/// A salt cannot collide with a request's value, as no other part of a gate's key is an integer.
impl Key for Salt {
    #[inline(always)]
    fn write(&self, out: &mut impl KeyWriter) {
        if *self != Self::NONE {
            out.integer(self.0.into());
        }
    }
}

impl PlanRule {
    pub(super) fn new(tier: Tier) -> Self {
        Self { tier, salt: Salt::NONE, ietf_policy: OnceLock::new() }
    }

    pub(super) fn salted(self, salt: Salt) -> Self {
        Self { salt, ..self }
    }

    /// The value of `RateLimit-Policy`, given the name of its limit.
    pub(crate) fn ietf_policy(&self, limit: &str) -> Bytes {
        self.ietf_policy.get_or_init(|| ietf_policy(limit, &self.tier.quota)).clone()
    }
}

/// What a plan or an override says.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Allowed<Q> {
    Quota(Q),
    Unlimited,
    Blocked,
}

impl<Q> Allowed<Q> {
    #[inline]
    pub(super) fn map<'a, R>(&'a self, change: impl FnOnce(&'a Q) -> R) -> Allowed<R> {
        match self {
            Self::Quota(quota) => Allowed::Quota(change(quota)),
            Self::Unlimited => Allowed::Unlimited,
            Self::Blocked => Allowed::Blocked,
        }
    }

    fn quota(&self) -> Option<&Q> {
        if let Self::Quota(quota) = self { Some(quota) } else { None }
    }
}

/// All quotas that a limit's settings name.
pub(crate) struct PlanRules {
    pub(crate) base: PlanRule,
    named: Vec<(String, Allowed<PlanRule>)>,
    /// By key. Each has an index into `overriding`, so that the map stays small enough for a cache.
    overrides: AHashMap<Digest, Allowed<u32>>,
    overriding: Vec<PlanRule>,
    /// The smallest burst of all these quotas, which bounds a route's cost.
    pub(super) smallest_burst: u64,
}

impl PlanRules {
    pub(super) fn new(
        limit: &Limit,
        store: &LimitStore,
        key: &[KeySource],
        clients: &Clients,
    ) -> Result<Self, ConfigError> {
        let allowed = |Plan(allowance): &Plan| match allowance {
            Allowance::Sized(size) => quota(size, limit).map(Allowed::Quota),
            Allowance::Unlimited => Ok(Allowed::Unlimited),
            Allowance::Blocked => Ok(Allowed::Blocked),
        };
        let numbered = |quota: &Quota| PlanRule::new(store.keys.state.tier(*quota));
        let (base, mut named) = (numbered(&quota(&limit.size, limit)?), Vec::<(String, _)>::new());
        require(limit.plans.len() <= MAX_PLANS, "plans", "must have at most 100 entries")?;
        for (name, plan) in &limit.plans {
            let is_new = named.iter().all(|(known, _)| !known.eq_ignore_ascii_case(name));
            let own = require(is_new, "", "is defined twice; letter case makes no difference")
                .and_then(|()| allowed(plan))
                .map_err(|error| error.within(field("plans", name)))?;
            named.push((name.clone(), own.map(numbered)));
        }

        let (mut overrides, mut overriding, mut indexes) =
            (AHashMap::new(), Vec::new(), AHashMap::new());
        require(
            limit.overrides.0.len() <= MAX_OVERRIDES,
            "overrides",
            "must have at most 1,000,000 entries",
        )?;
        for (value, plan) in &limit.overrides.0 {
            let added = check_override(value, &limit.key).and_then(|()| {
                let own = allowed(plan)?.map(|quota| {
                    *indexes.entry(*quota).or_insert_with(|| {
                        overriding.push(PlanRule::new(Tier::unnumbered(*quota)));
                        overriding.len() as u32 - 1
                    })
                });
                let key = HandlerKey { key: value, sources: key, clients, as_addresses: false };
                let is_new = overrides.insert(store.digest(key), own).is_none();
                require(is_new, "", "is the same key as another override; remove one")
            });
            added.map_err(|error| error.within(field("overrides", value)))?;
        }
        let all = named.iter().filter_map(|(_, own)| own.quota()).chain(&overriding);
        let smallest_burst =
            all.map(|own| own.tier.quota.burst()).fold(base.tier.quota.burst(), u64::min);
        Ok(Self { base, named, overrides, overriding, smallest_burst })
    }

    /// The tiers that a reload moves buckets between.
    pub(crate) fn tiers(&self) -> Plans {
        let named =
            self.named.iter().map(|(name, own)| (name.clone(), own.quota().map(|own| own.tier)));
        Plans { base: self.base.tier, named: named.collect() }
    }

    #[inline]
    pub(crate) fn has_plans(&self) -> bool {
        !self.named.is_empty()
    }

    #[inline]
    pub(crate) fn has_overrides(&self) -> bool {
        !self.overrides.is_empty()
    }

    /// `None` if the limit has no such plan.
    pub(super) fn named(&self, plan: &str) -> Option<Allowed<&PlanRule>> {
        let (_, own) = self.named.iter().find(|(name, _)| name.eq_ignore_ascii_case(plan))?;
        Some(own.map(|own| own))
    }

    /// The override for the key with this `digest`, if it has one.
    #[inline(always)]
    pub(super) fn overriding(&self, digest: impl FnOnce() -> Digest) -> Option<Allowed<&PlanRule>> {
        if !self.has_overrides() {
            return None;
        }
        Some(self.overrides.get(&digest())?.map(|index| &self.overriding[*index as usize]))
    }
}

fn check_override(value: &str, key: &[KeyPart]) -> Result<(), ConfigError> {
    let one_part = r#"needs a limit whose key has one part, such as "user"; use a plan instead"#;
    let is_one_value = match key {
        [part] => *part != KeyPart::Global,
        _ => is_field_in_both_formats(key),
    };
    require(is_one_value, "", one_part)?;
    require(!value.is_empty(), "", "is empty; write the value of the key")?;
    let address =
        "must be one address, as the key is \"ip\"; for a network, use `except` or `when`";
    require(key != [KeyPart::Ip] || value.trim().parse::<IpAddr>().is_ok(), "", address)
}

/// The plans, and the number of overrides, whose keys may be secret. Each starts with a semicolon.
impl fmt::Display for PlanRules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (plan, own) in &self.named {
            match own {
                Allowed::Quota(own) => write!(f, "; {plan}: {}", own.tier.quota)?,
                Allowed::Unlimited => write!(f, "; {plan}: unlimited")?,
                Allowed::Blocked => write!(f, "; {plan}: blocked")?,
            }
        }
        match self.overrides.len() {
            0 => Ok(()),
            1 => f.write_str("; 1 override"),
            count => write!(f, "; {count} overrides"),
        }
    }
}

/// Owns the quotas of one request's [`Identity`](crate::Identity), each under its limit's algorithm, so that
/// claims can borrow them as they do the rules' quotas. It is a linked list because that can grow while borrowed.
#[derive(Default)]
pub(crate) struct IdentityPlans(OnceLock<Box<(PlanRule, Self)>>);

impl IdentityPlans {
    pub(super) fn keep(&self, quota: Quota) -> &PlanRule {
        let links = iter::successors(Some(self), |own| own.0.get().map(|next| &next.1));
        let new = || Box::new((PlanRule::new(Tier::unnumbered(quota)), Self::default()));
        &links.last().unwrap_or(self).0.get_or_init(new).0
    }
}
