//! One named backend, ready for requests.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use super::context::Context;
use super::counters::LimitCounters;
use super::key::key_sources;
use super::limit::LimitRule;
use super::registry::Draft;
use crate::backend::{BackendConfig, BackendState};
use crate::config::{Limit, Route, Settings};
use crate::gate::identity::KeySource;
use crate::values::error::{ConfigError, require};
use crate::values::key_part::KeyPart;

/// The most limits that one request, or one call to a backend, is charged to.
pub(super) const MAX_LIMITS: usize = 64;

pub(crate) struct BackendRule {
    pub(crate) state: Arc<BackendState>,
    pub(crate) config: BackendConfig,
    pub(crate) share_by: Vec<KeySource>,
    pub(crate) limits: Arc<BackendLimits>,
}

/// The limits to which each of a backend's calls is charged.
pub(crate) struct BackendLimits(pub(crate) Vec<BackendLimit>);

/// One of [`BackendLimits`], with the counters of its decisions on those calls.
pub(crate) struct BackendLimit {
    pub(crate) rule: Arc<LimitRule>,
    pub(crate) counters: LimitCounters,
}

impl BackendLimit {
    /// `limit` is what `rule` was made from.
    pub(super) fn new(rule: &Arc<LimitRule>, limit: &Limit) -> Result<Self, ConfigError> {
        let name = rule.name();
        let together = format_args!(
            r#"a backend's calls are counted together; give `{name}` the key "global""#
        );
        require(limit.key == [KeyPart::Global], "limits", together)?;
        let about_requests = [
            ("metered", limit.metered),
            ("charge_on", limit.charge_on.is_some()),
            ("plans", !limit.plans.is_empty()),
            ("except", !limit.except.is_empty()),
            ("when", limit.when.is_some()),
            ("unless", limit.unless.is_some()),
        ];
        for (key, is_set) in about_requests {
            let no_request = format_args!(
                "`{name}` has `{key}`, which needs a client's request; remove it, or use another limit"
            );
            require(!is_set, "limits", no_request)?;
        }
        let counters = LimitCounters::new(&rule.store.keys.state.labels, "backend", rule.shadow);
        Ok(Self { rule: rule.clone(), counters })
    }
}

/// A limit that backends name and no route does has no client to count by, so its default key is "global".
pub(super) fn apply_default_keys(settings: &mut Cow<'_, Settings>) {
    let tidy = |name: &String| name.trim().to_ascii_lowercase();
    let named = settings.backends.iter().flat_map(|(_, backend)| &backend.limits);
    let mut named: HashSet<_> = named.map(tidy).collect();
    if named.is_empty() {
        return;
    }
    for (name, _) in settings.routes.iter().flat_map(|(_, route)| &route.limits) {
        named.remove(&tidy(name));
    }
    for (name, limit) in &mut settings.to_mut().limits {
        if !limit.has_own_key && named.contains(&tidy(name)) {
            limit.key = vec![KeyPart::Global];
        }
    }
}

impl BackendRule {
    pub(super) fn new(
        name: &str,
        config: &BackendConfig,
        limits: Vec<BackendLimit>,
        routes: &[(String, Route)],
        context: &Context,
        registry: &mut Draft<'_>,
    ) -> Result<Self, ConfigError> {
        config.validate()?;
        let names: HashSet<_> = limits.iter().map(|limit| limit.rule.name()).collect();
        require(names.len() == limits.len(), "limits", "names a limit twice; remove one")?;
        require(limits.len() <= MAX_LIMITS, "limits", "must have at most 64 entries")?;
        let names_it =
            |route: &Route| route.backend.iter().any(|own| own.trim().eq_ignore_ascii_case(name));
        let share_by = key_sources("share_by", &config.share_by, routes, names_it, context)?;
        Ok(Self {
            state: registry.backend(name),
            config: config.clone(),
            share_by,
            limits: Arc::new(BackendLimits(limits)),
        })
    }
}
