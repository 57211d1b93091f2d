//! The JSON of the answers that show something.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::changes::Change;
use super::keys::LimitKeys;
use super::report::{Report, merged_top};
use super::state::{HISTORY, State};
use crate::gate::rules::Allowed;
use crate::gate::rules::steering::{Action, Overlay, Totals, allowance, find_limit};

const TOP_KEYS: usize = 20;
/// The latest seconds are left out of the charts, as not every replica has reported them.
const UNREPORTED_SECONDS: u64 = 2;

pub(super) fn status(state: &State, reports: &[Report]) -> Value {
    let rules = state.rules();
    let routes = Vec::from_iter(rules.router.ids().map(|id| &rules.router.pattern(id).text));
    let mut replicas = Vec::from_iter(reports.iter().map(|report| &report.replica));
    replicas.sort_by_key(|replica| &replica.name);
    json!({
        "now_ms": state.now_ms(),
        "replica": reports.first().map(|own| &own.replica.name),
        "gate": state.gate.snapshot(),
        "routes": routes,
        "replicas": replicas,
        "traffic": traffic(state, reports),
        "limits": top(state, reports),
        "changes": changes(state),
    })
}

/// The fleet's requests in each of the last seconds.
fn traffic(state: &State, reports: &[Report]) -> Vec<Value> {
    let last = (state.now_ms() / 1_000).saturating_sub(if reports.len() > 1 {
        UNREPORTED_SECONDS + 1
    } else {
        UNREPORTED_SECONDS
    });
    let first = last.saturating_sub(HISTORY as u64 - UNREPORTED_SECONDS - 2);
    let mut seconds = BTreeMap::from_iter((first..=last).map(|second| (second, Totals::default())));
    for (second, own) in reports.iter().flat_map(|report| &report.traffic) {
        if let Some(sum) = seconds.get_mut(second) {
            *sum += *own;
        }
    }
    let point = |(second, Totals { admitted, refused, degraded })| json!({ "second": second, "admitted": admitted, "refused": refused, "degraded": degraded });
    seconds.into_iter().map(point).collect()
}

pub(super) fn top(state: &State, reports: &[Report]) -> Vec<Value> {
    let rules = state.rules();
    let of_limit = |keys: LimitKeys<'_>| {
        let (limit, mut top) = (keys.limit, merged_top(reports, keys.limit.name()));
        top.truncate(TOP_KEYS);
        let quota = limit.plans.base.tier.quota.to_string();
        json!({ "name": &**limit.name(), "quota": quota, "key": keys.parts(), "shadow": limit.shadow, "top": top })
    };
    rules.limits.iter().map(|limit| of_limit(LimitKeys::of(&rules, limit))).collect()
}

pub(super) fn changes(state: &State) -> Vec<Value> {
    state.changes().iter().map(|own| change(state, own)).collect()
}

/// `problem` says why a change has no effect under this replica's rules.
pub(super) fn change(state: &State, change: &Change) -> Value {
    let mut view = json!(change);
    view["text"] = change.action.describe().into();
    view["seconds_left"] = change.expires_ms.saturating_sub(state.now_ms()).div_ceil(1_000).into();
    view["problem"] =
        Overlay::check(&change.action, &state.settings()).err().map(|own| own.to_string()).into();
    view
}

/// Why what is shown of a key of `limit` may not hold for it: only a request tells its plan.
pub(super) fn plan_caveat(state: &State, limit: &str, plan: Option<&str>) -> Option<String> {
    let settings = state.settings();
    let plans = &find_limit(&settings, limit).ok()?.1.plans;
    let names = Vec::from_iter(plans.iter().map(|(name, _)| name.as_str())).join(", ");
    match plan.map(str::trim) {
        Some(plan) if plans.iter().any(|(name, _)| name.eq_ignore_ascii_case(plan)) => None,
        Some(plan) => Some(format!("{limit} has no plan `{plan}`, so this is by the base quota")),
        None if plans.is_empty() => None,
        None => {
            Some(format!("this is by the base quota, and is wrong for a key on a plan ({names})"))
        }
    }
}

pub(super) fn preview_caveat(state: &State, action: &Action) -> Option<&'static str> {
    let Action::Quota { limit, key: None, .. } = action else { return None };
    let settings = state.settings();
    let (_, own) = find_limit(&settings, limit).ok()?;
    let caveat = "a key with a plan or an override keeps that, even if it is listed";
    (!own.plans.is_empty() || !own.overrides.0.is_empty()).then_some(caveat)
}

/// The top keys that a new quota would refuse while it lasts, if they kept the pace of the last minute. Each
/// request is taken to cost 1.
pub(super) fn would_refuse(state: &State, change: &Change, reports: &[Report]) -> Vec<Value> {
    let Action::Quota { limit, rate, burst, key: target } = &change.action else {
        return Vec::new();
    };
    let Ok(allowed) = allowance(&state.settings(), limit, rate, *burst) else { return Vec::new() };
    let lifetime = change.expires_ms.saturating_sub(change.made_ms) as f64 / 1_000.0;
    let counted_for = reports.iter().map(|own| own.counted_for).max().unwrap_or(1).max(1) as f64;
    let keys = merged_top(reports, limit).into_iter().take(TOP_KEYS);
    let refused = keys
        .filter(|key| target.as_ref().is_none_or(|own| own.handles.contains(&key.handle)))
        .filter_map(|key| {
            let pace = key.counts.total() as f64 / counted_for;
            let after = match allowed {
                Allowed::Blocked => 0.0,
                Allowed::Quota(own) if own.is_concurrency() || pace <= own.per_second() => {
                    return None;
                }
                // Only a bucket refills while it is being spent.
                Allowed::Quota(own) => {
                    own.burst() as f64
                        / (pace - if own.is_bucket() { own.per_second() } else { 0.0 })
                }
                Allowed::Unlimited => return None,
            };
            let mut view = json!(key);
            view["after_seconds"] = (after as u64).into();
            (after <= lifetime).then_some(view)
        });
    refused.collect()
}
