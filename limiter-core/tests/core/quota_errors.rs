//! Settings that have no meaning under a limit's algorithm.

use limiter_core::Gate;

#[test]
fn each_is_rejected_with_its_line_its_field_and_its_fix() {
    const WINDOW: &str = "algorithm = 'sliding_window'\nrate = '5/min'";
    const CALENDAR: &str = "algorithm = 'calendar'\nrate = '5/day'";
    const PLACES: &str = "algorithm = 'concurrency'\nin_flight = 5";
    const BY_USER: &str = "key = 'user'\nrate = '5/min'";
    for (base, mistake, field, fix) in [
        (WINDOW, "burst = 9", "burst", "only a token bucket"),
        (WINDOW, "queue = 9", "queue", "leaky_bucket"),
        (WINDOW, "time_zone = 'UTC'", "time_zone", "only a calendar"),
        (WINDOW, "in_flight = 2", "in_flight", "concurrency"),
        (WINDOW, "plans.pro = '0.5/s'", "plans.pro.rate", "whole count"),
        (WINDOW, "ban = { for = '0s' }", "ban.for", "between"),
        (WINDOW, "ban = { for = '1h', max = '1min' }", "ban.max", "at least as long"),
        (CALENDAR, "max_wait = '1s'", "max_wait", "leaky_bucket"),
        (CALENDAR, "time_zone = 'Europe/Berln'", "time_zone", "Europe/Berlin"),
        (CALENDAR, "plans.pro = '9/30days'", "plans.pro.rate", "sliding_window"),
        (CALENDAR, "plans.pro = '9/s'", "plans.pro.rate", "minute, hour"),
        (PLACES, "rate = '5/s'", "rate", "in_flight"),
        (PLACES, "metered = true", "metered", "remove it"),
        (PLACES, "charge_on = ['4xx']", "charge_on", "remove it"),
        (PLACES, "ban.for = '1h'", "ban", "a limit with a rate"),
        (PLACES, "plans.pro = 10001", "plans.pro.in_flight", "10,000"),
        ("key = 'global'\nrate = '5/s'", "ban.for = '1h'", "ban", "everyone"),
        (WINDOW, "ban = '1h'", "ban", "a table such as"),
        (WINDOW, "key = 'json:$.email'", "key", "json:user.email"),
        (WINDOW, "key = 'json:/email'", "key", "json:user.email"),
        (WINDOW, "plans.pro = '0/s'", "plans.pro.rate", "blocked"),
        (PLACES, "burst = 9", "burst", "only a token bucket"),
        (PLACES, "plans.pro = { in_flight = 10001 }", "plans.pro.in_flight", "10,000"),
        (PLACES, "plans.pro = '9/s'", "plans.pro.rate", "in_flight"),
        (WINDOW, "overrides.acme = 'blocked'", "overrides.acme", "one address"),
        (BY_USER, "overrides.acme = '10.000/day'", "overrides.acme.rate", "thousands"),
        (
            "key = 'global'\nrate = '5/s'",
            "overrides.acme = 'blocked'",
            "overrides.acme",
            "one part",
        ),
        (
            "key = 'query:n'\nrate = '5/s'",
            "overrides = { 7 = 'blocked', 07 = 'blocked' }",
            "overrides.07",
            "same key",
        ),
    ] {
        let file = format!("[limits.only]\n{base}\n{mistake}\n[routes.'*']\nlimits = ['only']");
        let error = Gate::from_toml(&file).unwrap_err();
        assert_eq!(
            (error.line(), error.field()),
            (Some(4), &*format!("limits.only.{field}")),
            "{error}"
        );
        assert!(error.to_string().contains(fix), "{error}");
    }
}
