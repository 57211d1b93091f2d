//! `check`, `explain`, `schema` and `completions`.

use serde_json::json;

use crate::support::*;

const RULES: &str = "limits.site = { rate = '100/min', plans.pro = { rate = '600/min', burst = 50 } }
                     limits.login = { algorithm = 'sliding_window', rate = '5/15min', key = 'custom:account' }
                     routes.'*'.limits = ['site']
                     routes.'POST /login'.limits = [{ name = 'login', cost = 2 }]
                     routes.'/healthz'.exempt = true";

#[test]
fn check_gives_the_most_that_each_quota_passes() {
    let file = File::new(RULES);
    let checked = run(&["check", file.path(), "--json"]).json();
    let bounds = checked["limits"]
        .as_array()
        .unwrap()
        .iter()
        .map(|own| json!([own["limit"], own["plan"], own["most"]]));
    assert_eq!(
        Vec::from_iter(bounds),
        [json!(["login", null, 5]), json!(["site", null, 199]), json!(["site", "pro", 649])]
    );
    assert!(run(&["check", file.path()]).text().contains("199  in any 1min"));
}

#[test]
fn a_mistake_fails_with_its_place_also_in_json() {
    let file = File::new("\nlimits.site.rat = '1/s'");
    run(&["check", file.path()]).assert_fails_with("did you mean `rate`");
    let exit = run(&["--json", "check", file.path()]);
    let printed: serde_json::Value = serde_json::from_str(&exit.stdout).unwrap();
    assert!(
        !exit.is_success && printed["error"].as_str().unwrap().contains("limits.site.rat"),
        "{printed}"
    );
    run(&["check", "no-such-file.toml"]).assert_fails_with("no-such-file.toml");
}

#[test]
fn explain_lists_what_applies_to_a_request() {
    let file = File::new(RULES);
    let limits =
        |request| run(&["explain", file.path(), request, "--json"]).json()["limits"].take();
    assert_eq!(
        limits(" post /login?next=/"),
        json!([{ "name": "login", "cost": 2 }, { "name": "site", "cost": 1 }])
    );
    assert_eq!(
        [limits("/login"), limits("GET /healthz")],
        [json!([{ "name": "site", "cost": 1 }]), json!([])]
    );
    assert!(run(&["explain", file.path(), "POST", "/login"]).text().contains("limit login"));
    run(&["explain", file.path(), "login"]).assert_fails_with("POST /login");
}

#[test]
fn the_schema_and_the_completions_are_printed() {
    assert!(run(&["schema"]).json()["properties"]["limits"].is_object());
    assert!(run(&["completions", "bash"]).text().contains("replay"));
}
