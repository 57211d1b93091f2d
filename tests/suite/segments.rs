//! Parameters that are part of a segment.

use limiter_tower::Gate;

use crate::harness::{Framework, Rig, Site, in_turn};

cases!(both_stores: each_parameter_of_a_segment_is_a_key);
cases!(memory:
    whatever_the_router_sends_to_the_handler_was_charged,
    other_paths_are_left_alone,
    an_exemption_holds_for_its_exact_spelling_only,
    the_rule_with_more_text_is_more_specific,
);

fn rules(pattern: &str, limit: &str) -> String {
    format!("limits.only = {{ {limit} }}\nroutes.'{pattern}'.limits = 'only'")
}

async fn whatever_the_router_sends_to_the_handler_was_charged(rig: &Rig) {
    // axum allows no text after a parameter.
    let for_actix = ["/{a}.v", "/{a}.{b}/x", "/{a}+{b}", "/{a}f", "/{a}2{b}"];
    let for_actix = for_actix.into_iter().filter(|_| rig.framework == Framework::Actix);
    let pieces = ["", "v", "%76", ".", "%2E", "+", "%2f", "%25", "%ff"];
    let pairs = || pieces.iter().flat_map(|a| pieces.map(|b| format!("{a}{b}")));
    for pattern in ["/v{a}", "/v{a}/x", "/v.{a}/"].into_iter().chain(for_actix) {
        let gate = rig.gate(&rules(pattern, "rate = '9999/day'"));
        let (server, mut handled) = (rig.serve_site(Site::behind(&gate).routes([pattern])), 0);
        let end = pattern[1..].find('/').map_or("", |at| &pattern[at + 1..]);
        for path in pairs().flat_map(|pair| [format!("/v{pair}{end}"), format!("/{pair}v{end}")]) {
            let response = server.get(&path).await;
            if response.header("x-endpoint").is_some() {
                handled += 1;
                assert!(response.header("x-ratelimit-limit").is_some(), "{path} ran {pattern}");
            }
        }
        assert!(handled > 0, "{pattern}");
    }
}

async fn other_paths_are_left_alone(rig: &Rig) {
    let server = rig.serve(&rules("POST /auth/sign_in.{format}", "rate = '1/day'"));
    let post = |paths: &[&str]| in_turn(Vec::from_iter(paths.iter().map(|p| server.post(p))));
    let same = ["/auth/sign_in.json", "//auth/sign_in%2Exml/", "/auth/%73ign_in.a.b"];
    assert_eq!(post(&same).await, [200, 429, 429]);
    let others = ["/auth/sign_in", "/auth/sign_in.", "/auth/xsign_in.a", "/auth/sign_in.a/b"];
    assert_eq!(post(&others).await, [200; 4]);
}

async fn each_parameter_of_a_segment_is_a_key(rig: &Rig) {
    for (pattern, key, paths) in [
        ("/@{user}", "user", ["/@ann", "/%40%61nn", "/@bob"]),
        ("/v{n}/x", "n", ["/v7/x", "//v007/x", "/v8/x"]),
        ("/{name}.{ext}", "name", ["/a.b.json", "/a%2Eb.xml", "/a.json"]),
        ("/{name}.{ext}", "ext", ["/a.b.json", "/c.json", "/a.b.xml"]),
        // actix does not split at an encoded plus sign.
        ("/{a}+{b}", "a", ["/x+y", "/x+y%2Bz", "/x+y+z"]),
    ] {
        let limit = format!("rate = '1/day', key = 'param:{key}'");
        let server = rig.serve(&rules(pattern, &limit));
        assert_eq!(in_turn(paths.map(|path| server.get(path))).await, [200, 429, 200], "{pattern}");
    }
}

async fn an_exemption_holds_for_its_exact_spelling_only(rig: &Rig) {
    let exemptions = "routes.'/{name}.css'.exempt = true
        routes.'/v{n}/ping'.exempt = true
        routes.'/admin{rest}.css'.limits = 'only'";
    let server = rig.serve(&format!("{}\n{exemptions}", rules("/{*all}", "rate = '1/day'")));
    let get = |paths: &[&str]| in_turn(Vec::from_iter(paths.iter().map(|p| server.get(p))));
    assert_eq!(get(&["/", "/a.css", "/a%20b.min.css", "/v1/ping"]).await, [200; 4]);
    let limited = ["/a%2Ecss", "/.css", "/a.css/", "/login;.css", "/v/ping", "/admin1.css"];
    assert_eq!(get(&limited).await, [429; 6]);
}

async fn the_rule_with_more_text_is_more_specific(rig: &Rig) {
    let patterns = ["/{a}", "/{a}.{b}", "/{a}.json", "/{a}.min.json", "/x.json"];
    let rule = |own| format!("routes.'{own}' = {{ degraded = true, fallback.body = '{own}' }}\n");
    let server = rig.serve(&patterns.map(rule).concat());
    for (path, pattern) in ["/x", "/x.y", "/y.json", "/y.min.json", "/x.json"].iter().zip(patterns)
    {
        server.get(path).await.assert_degraded("switched_off", pattern);
    }
}

#[test]
fn the_summary_shows_what_a_rule_inherits_and_what_it_overlaps() {
    let text = Gate::from_toml(
        "limits = { a.rate = '1/s', b.rate = '1/s', c.rate = '1/s' }
         routes.'/{x}.json'.limits = 'a'
         routes.'/v{n}'.limits = 'b'
         routes.'/{x}.xml'.limits = 'c'
         routes.'/index.{x}.json' = {}",
    );
    let text = text.unwrap().to_string();
    let section = |pattern: &str| {
        let lines = text.lines().skip_while(|line| *line != pattern).skip(1);
        Vec::from_iter(lines.map_while(|line| line.strip_prefix("  ")))
    };
    let limit = "limit a: 1/s, burst 1, by ip, in memory";
    assert_eq!(section("/index.{x}.json"), [limit]);
    assert_eq!(section("/{x}.json"), [limit, r#"where "/v{n}" matches too: limit b"#]);
}

#[test]
fn only_templates_that_overlap_count_towards_the_limits_of_one_request() {
    let with = |pattern: fn(usize) -> String| {
        let rule =
            |n| format!("limits.l{n}.rate = '1/s'\nroutes.'{}'.limits = 'l{n}'\n", pattern(n));
        Gate::from_toml(&String::from_iter((0..65).map(rule)))
    };
    assert!(with(|n| format!("/r{n}.{{format}}")).is_ok());
    assert!(with(|n| format!("/{{a}}-{n}-{{b}}")).unwrap_err().to_string().contains("64 limits"));
}

#[test]
fn a_segment_that_cannot_be_matched_is_told_with_its_fix() {
    for (pattern, hint) in [
        ("/{a}{b}", "text between them"),
        ("/x{*rest}", "`{name}.json`"),
        ("/x{a", "`{name}.json`"),
        ("/{a}.}", "`{name}.json`"),
        ("/x{}", "`{name}.json`"),
        ("/{a}.{a}", "twice"),
        ("/100%{a}", "`%`"),
        ("/{a}.{b}.{c}.{d}.{e}/{f}/{g}.{h}.{i}", "8 parameters"),
        ("/%76{m}", "the same requests"),
    ] {
        let file = format!("routes.'/v{{n}}' = {{}}\nroutes.'{pattern}' = {{}}");
        let error = Gate::from_toml(&file).unwrap_err();
        assert!(error.line() == Some(2) && error.to_string().contains(hint), "{error}");
    }
}
