//! A change as an operator asks for it, and its checks.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use serde::Deserialize;

use super::changes::{Change, ChangeId};
use super::keys::LimitKeys;
use super::state::State;
use crate::gate::identity::Address;
use crate::gate::rules::Allowed;
use crate::gate::rules::steering::{
    Action, BreakerHold, Handle, KeyTarget, Overlay, Who, allowance,
};
use crate::values::error::{ConfigError, require};
use crate::values::rate::parse_duration;
use crate::values::time::millis;

const USUAL_LIFETIME: Duration = Duration::from_secs(3_600);
const MAX_LIFETIME: Duration = Duration::from_secs(30 * 86_400);
const MAX_TEXT: usize = 200;
/// A network whose prefix is at most this long is taken to hold everyone.
const WIDE_IPV4: u8 = 8;
const WIDE_IPV6: u8 = 16;

#[derive(Deserialize)]
pub(super) struct ChangeRequest {
    #[serde(flatten)]
    action: RequestedAction,
    #[serde(rename = "for")]
    lifetime: Option<String>,
    reason: Option<String>,
    /// Whether the operator has confirmed a change that hits everyone.
    #[serde(default)]
    pub(super) yes: bool,
}

/// An [`Action`] whose key is still as typed.
#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
enum RequestedAction {
    Block { who: String },
    Allow { who: String },
    Quota { limit: String, rate: String, burst: Option<u64>, key: Option<String> },
    Shadow { limit: String },
    Degrade { route: String },
    Breaker { backend: String, state: BreakerHold },
}

impl ChangeRequest {
    pub(super) fn change(&self, state: &State) -> Result<Change, ConfigError> {
        let (rules, tidy) = (state.rules(), |text: &String| text.trim().to_owned());
        let action = match &self.action {
            RequestedAction::Block { who } => Action::Block { who: who.parse()? },
            RequestedAction::Allow { who } => Action::Allow { who: who.parse()? },
            RequestedAction::Quota { limit, rate, burst, key } => {
                require(rate.len() <= MAX_TEXT, "rate", "is too long")?;
                let keys = LimitKeys::named(&rules, limit)?;
                let key = key.as_ref().map(|key| quota_target(&keys, key)).transpose()?.flatten();
                Action::Quota {
                    limit: keys.limit.name().to_string(),
                    rate: tidy(rate),
                    burst: *burst,
                    key,
                }
            }
            RequestedAction::Shadow { limit } => Action::Shadow { limit: tidy(limit) },
            RequestedAction::Degrade { route } => Action::Degrade { route: tidy(route) },
            RequestedAction::Breaker { backend, state } => {
                Action::Breaker { backend: tidy(backend), state: *state }
            }
        };
        Overlay::check(&action, &state.settings())?;
        let lifetime = self
            .lifetime
            .as_deref()
            .map(parse_duration)
            .transpose()
            .map_err(|error| error.within("for"))?;
        let lifetime = lifetime.unwrap_or(USUAL_LIFETIME);
        require(
            (Duration::from_secs(1)..=MAX_LIFETIME).contains(&lifetime),
            "for",
            "must be from 1s to 30 days",
        )?;
        let reason = self.reason.as_ref().map(tidy).unwrap_or_default();
        require(reason.chars().count() <= MAX_TEXT, "reason", "must have at most 200 characters")?;
        Ok(new_change(state, action, reason, lifetime))
    }
}

/// `None` for the one key of a global limit.
fn quota_target(keys: &LimitKeys<'_>, typed: &str) -> Result<Option<KeyTarget>, ConfigError> {
    if keys.is_global() {
        let fix = "this limit counts all requests together; leave the key out";
        return require(typed.parse::<Handle>().is_ok(), "key", fix).map(|()| None);
    }
    // Only the likeliest reading: else anyone could claim an address's quota by sending it as a value.
    let mut target = keys.target(typed)?;
    target.handles.truncate(1);
    Ok(Some(target))
}

pub(super) fn new_change(
    state: &State,
    action: Action,
    reason: String,
    lifetime: Duration,
) -> Change {
    // A later change wins, also in the same millisecond or beside a replica whose clock is ahead.
    let (now_ms, latest) = (state.now_ms(), state.changes().last().map_or(0, |own| own.made_ms));
    let (made_ms, expires_ms) = (now_ms.max(latest.saturating_add(1)), now_ms + millis(lifetime));
    Change { id: ChangeId::random(), action, reason, made_ms, expires_ms }
}

/// How `action` would hit everyone, if it would.
pub(super) fn hits_everyone(action: &Action, state: &State) -> Option<String> {
    let rules = state.rules();
    match action {
        Action::Block { who } | Action::Allow { who } => {
            let Who::Network(network) = who else { return None };
            is_wide(*network).then(|| format!("{who} holds a large part of all addresses"))
        }
        Action::Quota { limit, rate, burst, key } => {
            let (keys, settings) = (LimitKeys::named(&rules, limit).ok()?, state.settings());
            if key.is_some() && !keys.are_shared() {
                return None;
            }
            let in_file = Allowed::Quota(keys.limit.plans.base.tier.quota);
            let now = keys.limit.steering.as_ref().and_then(|own| own.base()).unwrap_or(in_file);
            let how = match (now, allowance(&settings, limit, rate, *burst).ok()?) {
                (_, Allowed::Unlimited) => format!("this lifts {limit}"),
                (_, Allowed::Blocked) => format!("this refuses what {limit} applies to"),
                (Allowed::Unlimited, _) => format!("this puts a quota on {limit}"),
                (Allowed::Quota(now), Allowed::Quota(new))
                    if new.burst() < now.burst() || new.per_second() < now.per_second() =>
                {
                    format!("this lowers the quota of {limit} from {now}")
                }
                _ => return None,
            };
            Some(how + ", for everyone")
        }
        Action::Degrade { route } if route == "*" => Some("this degrades every route".into()),
        _ => None,
    }
}

/// The gate reads mapped and NAT64 addresses as IPv4, so a network of those is measured as IPv4.
fn is_wide(network: IpNet) -> bool {
    let host_bits = network.max_prefix_len() - network.prefix_len();
    let is_ipv4 = host_bits <= 32 && IpAddr::from(Address::new(network.addr())).is_ipv4();
    host_bits >= if is_ipv4 { 32 - WIDE_IPV4 } else { 128 - WIDE_IPV6 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_is_as_wide_as_the_clients_that_it_matches() {
        for wide in ["10.0.0.0/8", "::ffff:0:0/96", "64:ff9b::/96", "2001::/16"] {
            assert!(is_wide(wide.parse().unwrap()), "{wide}");
        }
        for narrow in ["10.0.0.0/9", "64:ff9b::a00:0/112", "64:ff9b::/64", "2001:db8::/32"] {
            assert!(!is_wide(narrow.parse().unwrap()), "{narrow}");
        }
    }
}
