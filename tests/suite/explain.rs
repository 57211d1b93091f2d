//! What a check of the rules prints agrees with what requests get.

use axum::http::Method;

use crate::harness::Rig;

cases!(memory: an_exemption_shows_what_it_drops_and_what_still_applies);

async fn an_exemption_shows_what_it_drops_and_what_still_applies(rig: &Rig) {
    let rules = "limits = { all.rate = '9/day', api.rate = '1/day', posts.rate = '9/day' }
        backends.db = {}
        routes.'*' = { limits = ['all'], backend = 'db' }
        routes.'/api/{*rest}'.limits = ['api']
        routes.'POST *'.limits = ['posts']
        routes.'OPTIONS *'.exempt = true
        routes.'/healthz'.exempt = true";
    let server = rig.serve(rules);
    assert_eq!(server.request(Method::OPTIONS, "/api/x").times(2).await, [200, 429]);

    let text = rig.builder(rules).check().unwrap();
    let section = |pattern: &str| {
        let lines = text.lines().skip_while(|line| !line.starts_with(pattern)).skip(1);
        Vec::from_iter(lines.map_while(|line| line.strip_prefix("  ")))
    };
    let drops = r#"drops from "*": limit all, backend db"#;
    assert_eq!(section("OPTIONS *"), [drops, r#"where "/api/{*rest}" matches too: limit api"#]);
    assert_eq!(section("/healthz"), ["no limits", drops, r#"drops from "POST *": limit posts"#]);
    assert_eq!(section("/api").last(), Some(&r#"where "POST *" matches too: limit posts"#));
}
