//! The numbers of a limit, a plan or an override, checked and turned into a quota.

use std::time::Duration;

use crate::algorithms::ban::BanRule;
use crate::config::{BanConfig, Limit, Size};
use crate::values::error::{ConfigError, require, require_span};
use crate::values::key_part::KeyPart;
use crate::values::quota::{Algorithm, Quota};
use crate::values::rate::WrittenRate;

/// The quota that `size` stands for under the algorithm of `limit`.
pub(super) fn quota(size: &Size, limit: &Limit) -> Result<Quota, ConfigError> {
    let algorithm = limit.algorithm;
    let (queue, max_wait) =
        (size.queue.or(limit.size.queue), size.max_wait.or(limit.size.max_wait));
    if algorithm != Algorithm::LeakyBucket {
        let own =
            if algorithm == Algorithm::TokenBucket { "a token bucket" } else { "this algorithm" };
        let only_leaky = format_args!(r#"{own} never waits; set algorithm = "leaky_bucket""#);
        require(queue.is_none(), "queue", only_leaky)?;
        require(max_wait.is_none(), "max_wait", only_leaky)?;
    }
    let rate = || {
        let only = r#"only counts requests in flight; remove it, or set algorithm = "concurrency""#;
        require(size.in_flight.is_none(), "in_flight", only)?;
        let text = size.rate.as_deref().unwrap_or_default();
        let in_words = "names more than a rate; in the file, `algorithm`, `burst` and the like are keys of their own";
        let written = text.parse::<WrittenRate>();
        require(written.is_ok() || text.parse::<Quota>().is_err(), "rate", in_words)?;
        let none = r#"the count must be at least 1; a plan or an override that passes nothing is "blocked""#;
        written.and_then(|own| require(own.rate.count > 0, "rate", none).map(|()| own))
    };
    let quota = match algorithm {
        Algorithm::Concurrency => {
            require(
                size.rate.is_none(),
                "rate",
                "concurrency has none; write a number, as in `in_flight = 5`",
            )?;
            let missing = || ConfigError::new("in_flight", "is required; add it");
            Quota::concurrency(size.in_flight.ok_or_else(missing)?)?
        }
        Algorithm::LeakyBucket => {
            let zero = "must be above zero; for no waiting, use a token bucket with burst = 1";
            require(queue != Some(0), "queue", zero)?;
            require(max_wait != Some(Duration::ZERO), "max_wait", zero)?;
            Quota::leaky(rate()?.rate, queue, max_wait)?
        }
        _ => Quota::written(algorithm, rate()?)?,
    };
    let quota = size.burst.map_or(Ok(quota), |burst| quota.with_burst(burst))?;
    limit.time_zone.as_ref().map_or(Ok(quota), |zone| quota.in_time_zone(zone))
}

/// Fails for settings that mean nothing under the limit's algorithm.
pub(super) fn check_pairings(limit: &Limit) -> Result<(), ConfigError> {
    let counts_rate = limit.algorithm != Algorithm::Concurrency;
    let freed = "a place in flight is always freed when its request ends; remove it";
    require(counts_rate || !limit.metered, "metered", freed)?;
    require(counts_rate || limit.charge_on.is_none(), "charge_on", freed)?;
    let only_held = "places in flight are only held, which is no reason for a ban; put it on a limit with a rate";
    require(counts_rate || limit.ban.is_none(), "ban", only_held)?;
    let everyone = r#"would ban everyone at once, as the key is "global"; use a key such as "ip""#;
    require(limit.ban.is_none() || limit.key != [KeyPart::Global], "ban", everyone)
}

pub(super) fn ban_rule(BanConfig { duration, max }: BanConfig) -> Result<BanRule, ConfigError> {
    let max = max.unwrap_or(duration);
    require_span(duration, "ban.for")?;
    require_span(max, "ban.max")?;
    require(max >= duration, "ban.max", "must be at least as long as `for`")?;
    Ok(BanRule { first: duration, max })
}
