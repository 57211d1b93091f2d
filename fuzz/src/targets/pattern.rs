//! A pattern is refused by name, or else matched against any path.

use limiter_tower::{Config, KeyPart, Limit, Route};

use crate::support::{Target, app, gate, get, lines, status};

pub(super) const TARGET: Target = Target {
    name: "pattern",
    seeds: &[
        "GET /a/{id}\n/a/7",
        "/a/{*id}\n//a/%2e%2e/b/",
        "get /{id}/b%20c/\n/x/b%20c/",
        "/{a}/{b}/{id}/{*rest}\n/1/2/3/4",
        "/v{a}/{name}.{format}\n/v1/a.b.json",
        "/a/é\n/a/%C3%A9?id=+07&id=7",
    ],
    check,
};

fn check(input: &[u8]) {
    let [pattern, target] = lines(input);
    let by = |part| Limit::token_bucket("9/day").key([part]);
    let config = Config::new()
        .limit("by_id", by(KeyPart::Param("id".into())))
        .limit("by_route", by(KeyPart::Route))
        .route("/{id}/{*rest}", Route::new().limit("by_id"))
        .route(String::from_utf8_lossy(pattern), Route::new().limit("by_route"));
    match gate(config) {
        Ok(gate) => {
            assert!(gate.to_string().contains("by_route"));
            assert!(matches!(status(&app(&gate), get(target)), None | Some(200 | 400)));
        }
        Err(error) => assert!(error.field().starts_with("routes"), "{error}"),
    }
}
