//! What a configuration applies, and the most that it lets pass.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::compile::compile;
use crate::config::Config;
use crate::gate::routes::Matches;
use crate::gate::rules::Rules;
use crate::values::error::{ConfigError, require};
use crate::values::quota::{Algorithm, Quota};
use crate::values::rate::Span;
use crate::values::time::Clock;

/// A configuration that is valid. Its `Display` lists what applies to each route.
pub struct Inspection(Arc<Rules>);

/// The most that one key can pass under one quota.
#[derive(Debug, Serialize)]
pub struct LimitBound {
    /// The limit.
    pub limit: String,
    /// `None` for the base quota.
    pub plan: Option<String>,
    /// The quota, in words.
    pub quota: String,
    /// Tokens, which are requests at a cost of 1.
    pub most: u64,
    /// The time in which they pass, in words.
    pub within: String,
}

/// What applies to one request.
#[derive(Debug, Serialize)]
pub struct Explanation {
    /// The patterns that match, the most specific first.
    pub rules: Vec<String>,
    /// The limits that it is charged to.
    pub limits: Vec<Applied>,
    /// The backend whose slots and breaker it uses.
    pub backend: Option<String>,
    /// All that applies, with a line for each.
    pub text: String,
}

/// A limit that a request is charged to.
#[derive(Debug, Serialize)]
pub struct Applied {
    /// The limit.
    pub name: String,
    /// What the request costs it.
    pub cost: u64,
}

impl Inspection {
    /// Checks `config` as a gate would, but takes on trust that the app supplies each `custom:` key.
    ///
    /// # Errors
    ///
    /// For the first mistake found, with its place and its fix.
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        compile(config, Clock::system(), |_| {}).map(Self)
    }

    /// One for the base quota and for each plan of each limit.
    pub fn bounds(&self) -> Vec<LimitBound> {
        let mut bounds = Vec::new();
        for limit in &self.0.limits {
            let tiers = limit.plans.tiers();
            let plans =
                tiers.named.into_iter().filter_map(|(name, tier)| Some((Some(name), tier?)));
            bounds.extend([(None, tiers.base)].into_iter().chain(plans).map(|(plan, tier)| {
                let (most, within) = bound(&tier.quota);
                LimitBound {
                    limit: limit.name().to_string(),
                    plan,
                    quota: tier.quota.to_string(),
                    most,
                    within,
                }
            }));
        }
        bounds
    }

    /// `request` is a method and a path, such as `POST /login`. A path alone is a GET.
    ///
    /// # Errors
    ///
    /// If `request` is not of that form.
    pub fn explain(&self, request: &str) -> Result<Explanation, ConfigError> {
        let (method, target) =
            request.trim().split_once(char::is_whitespace).unwrap_or(("GET", request));
        let (method, path) = (
            method.to_ascii_uppercase(),
            target.trim().split(['?', '#']).next().unwrap_or_default(),
        );
        let form = r#"must be a method and a path, such as "POST /login""#;
        require(
            method.bytes().all(|byte| byte.is_ascii_uppercase()) && path.starts_with('/'),
            "request",
            form,
        )?;
        let (rules, mut matches, mut merged, mut text) =
            (&self.0, Matches::default(), None, String::new());
        rules.router.find(|| (&method, path), &mut matches);
        _ = rules.describe_matches(&matches, &mut text);
        let policy = rules.policy(&matches, &mut merged);
        let limits = policy.costs.iter().map(|cost| Applied {
            name: rules.limits[cost.limit as usize].name().to_string(),
            cost: cost.tokens,
        });
        Ok(Explanation {
            rules: matches.routes().map(|id| rules.router.pattern(id).text.clone()).collect(),
            limits: limits.collect(),
            backend: rules.backend(&policy.options).map(|backend| backend.state.name.to_string()),
            text,
        })
    }
}

fn bound(quota: &Quota) -> (u64, String) {
    let rate = quota.rate();
    let any = format!("in any {}", Span(rate.period));
    match quota.algorithm {
        // The last token of the refill comes just as the period ends.
        Algorithm::TokenBucket => (quota.burst() + rate.count - 1, any),
        Algorithm::Calendar => (rate.count, "in each period, so twice that around its end".into()),
        Algorithm::Concurrency => (quota.burst(), "at once".into()),
        _ => (rate.count, any),
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inspection").finish_non_exhaustive()
    }
}
