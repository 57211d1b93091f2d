//! Calendar quotas against the dates that a clock on the wall shows.

use std::time::{Duration, SystemTime};

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use limiter_core::CalendarUnit::{self, Day, Hour, Minute, Month, Week, Year};
use limiter_core::{Limiter, ManualClock, Quota};
use limiter_testkit::proptest_config;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::*;

fn starting(at: Timestamp, count: u64, unit: CalendarUnit, zone: &str) -> (Limiter, ManualClock) {
    let time = ManualClock::starting_at(SystemTime::from(at));
    let quota = Quota::calendar(count, unit).unwrap().in_time_zone(zone).unwrap();
    (Limiter::builder(quota).clock(time.clock()).build().unwrap(), time)
}

#[test]
fn periods_have_their_true_length() {
    for (unit, zone, start, minutes) in [
        (Day, "Europe/Berlin", "2027-03-28T00:00+01:00", 23 * 60),
        (Day, "Europe/Berlin", "2027-10-31T00:00+02:00", 25 * 60),
        // The hour from two to three comes twice.
        (Hour, "Europe/Berlin", "2027-10-31T02:00+02:00", 60),
        (Hour, "Europe/Berlin", "2027-10-31T02:00+01:00", 60),
        (Hour, "Asia/Kathmandu", "2027-01-01T09:00+05:45", 60),
        // These clocks change by half an hour.
        (Hour, "Australia/Lord_Howe", "2027-10-03T02:30+11:00", 30),
        (Day, "Australia/Lord_Howe", "2027-04-04T00:00+11:00", 24 * 60 + 30),
        // This day has no midnight, and the next one's last hour comes twice.
        (Day, "America/Santiago", "2022-09-11T01:00-03:00", 23 * 60),
        (Day, "America/Santiago", "2022-04-02T00:00-03:00", 25 * 60),
        // A minute after midnight, these clocks went back to the day before.
        (Day, "America/St_Johns", "2006-10-29T00:00-02:30", 25 * 60),
        // The 30th was left out.
        (Day, "Pacific/Apia", "2011-12-29T00:00-10:00", 24 * 60),
        (Week, "Europe/Berlin", "2027-03-22T00:00+01:00", (7 * 24 - 1) * 60),
        (Month, "UTC", "2027-02-01T00:00Z", 28 * 24 * 60),
        (Month, "UTC", "2028-02-01T00:00Z", 29 * 24 * 60),
        (Month, "UTC", "2100-02-01T00:00Z", 28 * 24 * 60),
        (Month, "America/New_York", "2027-12-01T00:00-05:00", 31 * 24 * 60),
        (Year, "UTC", "2028-01-01T00:00Z", 366 * 24 * 60),
    ] {
        let before = start.parse::<Timestamp>().unwrap() - SignedDuration::from_nanos(1);
        let ((limiter, time), length) = (starting(before, 2, unit, zone), minutes * MINUTE);
        assert_eq!(
            (passes(&limiter, "ann", 3), limiter.peek("ann").retry_after()),
            (2, Some(NANO)),
            "{start}"
        );
        time.advance(NANO);
        assert_eq!(limiter.check("ann").reset_after(), length, "{start}");
        time.advance(10 * MINUTE);
        assert_eq!(limiter.check("bob").reset_after(), length - 10 * MINUTE, "{start}");
        time.advance(length - 10 * MINUTE - NANO);
        assert_eq!(passes(&limiter, "ann", 3), 1, "{start}");
        time.advance(NANO);
        assert_eq!(passes(&limiter, "ann", 3), 2, "{start}");
    }
}

/// What a clock and a calendar in `zone` show, down to `unit`.
fn shown(at: Timestamp, unit: CalendarUnit, zone: &TimeZone) -> String {
    let format = match unit {
        Minute => "%F %H:%M %z",
        Hour => "%F %H %z",
        Day => "%F",
        Week => "%G-%V",
        Month => "%Y-%m",
        Year => "%Y",
    };
    at.to_zoned(zone.clone()).strftime(format).to_string()
}

#[test]
fn a_quota_starts_again_exactly_when_the_calendar_shows_a_new_period() {
    let zones = select(&[
        "UTC",
        "Europe/Berlin",
        "America/Santiago",
        "Australia/Lord_Howe",
        "America/Nuuk",
        "Africa/Casablanca",
    ]);
    let units = select(&[Minute, Hour, Day, Week, Month, Year]);
    let pauses = (select(vec![NANO, SECOND, 10 * MINUTE, HOUR, DAY, 11 * DAY]), 0..4_u32);
    let start = (1_700_000_000..2_000_000_000_i64, any::<bool>());
    proptest!(proptest_config(400), |(name in zones, unit in units, (second, at_change) in start, steps in vec((pauses, 1..=2_u64), 1..40))| {
        let (zone, mut now) = (TimeZone::get(name).unwrap(), Timestamp::from_second(second).unwrap());
        if let Some(change) = zone.following(now).next().filter(|_| at_change) {
            now = change.timestamp() - 3 * HOUR;
        }
        let ((limiter, time), mut period, mut spent) = (starting(now, 3, unit, name), String::new(), 0);
        for ((pause, times), cost) in steps {
            time.advance(pause * times);
            now += pause * times;
            if std::mem::replace(&mut period, shown(now, unit, &zone)) != period {
                spent = 0;
            }
            let decision = limiter.check_cost("ann", cost);
            prop_assert_eq!(decision.is_allowed(), spent + cost <= 3);
            spent += if decision.is_allowed() { cost } else { 0 };
            let end = now + decision.reset_after();
            prop_assert_eq!((decision.remaining(), &shown(end - NANO, unit, &zone)), (3 - spent, &period));
            prop_assert_ne!(&shown(end, unit, &zone), &period);
            prop_assert!(decision.retry_after().is_none_or(|wait| wait == decision.reset_after()));
        }
    });
}

#[test]
fn on_real_time_a_year_ends_with_the_systems_year() {
    let limiter = Limiter::new(Quota::calendar(1, Year).unwrap());
    let end = Timestamp::now() + limiter.check(()).reset_after() + Duration::from_secs(30);
    assert_eq!(end.strftime("%m-%d %H:%M").to_string(), "01-01 00:00");
}

#[test]
fn an_unknown_zone_gets_the_nearest_name() {
    for (typed, hint) in [
        ("Berlin", "`Europe/Berlin`"),
        ("Europe/Berlni", "`Europe/Berlin`"),
        ("+02:00", "use a name"),
        ("../../etc/passwd", "use a name"),
    ] {
        let error = Quota::calendar(1, Day).unwrap().in_time_zone(typed).unwrap_err().to_string();
        assert!(error.contains(hint), "{error}");
    }
}
