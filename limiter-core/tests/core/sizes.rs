//! The manual's size limits, and input that is extreme within them.

use limiter_core::{Config, ConfigError, Gate, ManualClock};

use crate::request::Request;

const BASE: &str = "limits.a.rate = '9/s'\nroutes.'*'.limits = 'a'\n";

fn gate(toml: &str) -> Result<Gate, ConfigError> {
    Gate::builder().config(Config::from_toml(toml)?).clock(ManualClock::new().clock()).build()
}

fn each(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect()
}

/// `file` gives the file of a size.
#[track_caller]
fn assert_most(most: usize, hint: &str, file: impl Fn(usize) -> String) {
    gate(&file(most)).unwrap();
    let error = gate(&file(most + 1)).unwrap_err().to_string();
    assert!(error.contains(hint), "{error}");
}

#[test]
fn a_file_is_accepted_at_each_size_limit_and_refused_just_past_it() {
    let limits = |count| each(count, |n| format!("limits.l{n}.rate = '9/s'\n"));
    let with = |extra: String| format!("{BASE}{extra}");
    let route = |path: String| with(format!("routes.'{path}'.limits = 'a'"));
    assert_most(4 << 20, "4 MiB", |size| with("#".repeat(size - BASE.len())));
    assert_most(1_000, "at most 1,000", |count| with(limits(count - 1)));
    assert_most(1_000, "at most 1,000", |count| {
        with(each(count, |n| format!("[backends.b{n}]\n")))
    });
    assert_most(100, "at most 100", |count| {
        with(each(count, |n| format!("limits.a.plans.p{n} = 'unlimited'\n")))
    });
    assert_most(10_000, "at most 10,000", |count| {
        with(each(count - 1, |n| format!("routes.'/r{n}/{{id}}'.limits = 'a'\n")))
    });
    assert_most(1 << 10, "1 KiB", |size| route(format!("/{}", "a".repeat(size - 1))));
    assert_most(32, "32 segments", |count| route("/a".repeat(count)));
    assert_most(8, "8 parameters", |count| route(each(count, |n| format!("/{{p{n}}}"))));
    assert_most(64, "64 limits", |count| {
        let names = each(count - 1, |n| format!("'l{n}',"));
        with(format!("{}routes.'/a'.limits = [{names}]", limits(count - 1)))
    });
    assert_most(16, "16 parts", |count| {
        with(format!("limits.a.key = [{}]", each(count, |n| format!("'header:h{n}',"))))
    });
}

#[test]
fn a_rate_is_accepted_at_each_limit_and_refused_just_past_it() {
    let limit = |settings: String| format!("{BASE}limits.b = {{ {settings} }}");
    assert_most(1_000, "a second", |count| limit(format!("rate = '{count}/ns'")));
    assert_most(36_500, "100 years", |days| limit(format!("rate = '1/{days}d'")));
    assert_most(36_500, "100 years", |burst| limit(format!("rate = '1/d', burst = {burst}")));
}

#[test]
fn a_part_of_a_key_may_have_16_kib() {
    for part in ["header:id", "query:id", "cookie:id", "param:id"] {
        let file = format!("limits.a = {{ rate = '9/s', key = '{part}' }}\n");
        let gate = gate(&(file + "routes.'/{id}'.limits = 'a'")).unwrap();
        let status = |size| {
            let id = "x".repeat(size);
            let request = Request::get(&format!("/{id}?id={id}"));
            request.header("cookie", format!("id={id}")).header("id", id).send(&gate).status
        };
        assert_eq!((status(16 << 10), status((16 << 10) + 1)), (200, 400), "{part}");
    }
}

#[test]
fn deep_nesting_is_an_error_and_no_stack_overflow() {
    const DEPTH: usize = 100_000;
    let dotted = "a.".repeat(DEPTH);
    for nested in [
        format!("x = {}{}", "[".repeat(DEPTH), "]".repeat(DEPTH)),
        format!("x = {}1{}", "{a=".repeat(DEPTH), "}".repeat(DEPTH)),
        format!("x = {}", "[{a=".repeat(DEPTH)),
        format!("{dotted}a = 1"),
        format!("[{dotted}a]"),
        format!("x = {}1{}", format!("{{{}a=", "a.".repeat(70)).repeat(70), "}".repeat(70)),
    ] {
        assert!(gate(&format!("{BASE}{nested}")).is_err(), "{}", &nested[..20]);
    }
}
