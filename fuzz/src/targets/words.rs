//! A duration or a quota is read or refused, whatever the space around it. A rate that is read admits a first
//! request, and one that is refused is named.

use limiter_tower::{Gate, Quota, parse_duration};

use crate::support::{Target, app, get, status};

pub(super) const TARGET: Target = Target {
    name: "words",
    seeds: &[
        "1h 30min",
        "0.000_1µs",
        "5 / 10 MIN",
        "0.17/s",
        "1,000 requests per day",
        "1 every 2.5 µs",
        "4294967295r/99y",
        "10000/month",
    ],
    check,
};

fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let spaced = format!(" {text}\t");
    assert_eq!(parse_duration(text).ok(), parse_duration(&spaced).ok());
    assert_eq!(text.parse::<Quota>().ok(), spaced.parse().ok());
    if let Ok(quota) = text.parse::<Quota>() {
        assert_eq!(quota.to_string().parse().ok(), Some(quota), "{quota}");
    }
    match Gate::per_ip(text) {
        Ok(gate) => assert_eq!(status(&app(&gate), get(b"/")), Some(200)),
        Err(error) => assert!(error.field().ends_with("rate"), "{error}"),
    }
}
