//! Keys from the host and from the body.

use limiter_tower::{Config, Gate};
use serde_json::json;

use crate::harness::{Framework, Rig, SECOND, in_turn, one_limit, until_left};

cases!(both_stores:
    a_json_field_is_one_key_however_it_is_spelled_or_sent,
    a_refusal_by_the_body_leaves_the_other_limits_uncharged,
    limits_on_a_body_are_settled_by_the_answer,
    overrides_are_respelled_and_a_blocked_key_charges_nothing,
);
cases!(memory:
    the_host_has_one_spelling,
    another_port_is_the_same_host,
    a_form_field_is_one_key_however_it_is_spelled_or_sent,
    nested_fields_and_numbers_are_keys,
    a_request_without_the_field_counts_by_address,
    a_route_takes_both_formats_with_two_limits_or_with_one,
    the_handler_gets_the_whole_body,
    no_slot_is_held_and_no_body_read_while_it_would_be_useless,
    whatever_an_extractor_gives_the_handler_has_been_charged,
);

fn email(value: &str) -> String {
    json!({ "email": value }).to_string()
}

async fn the_host_has_one_spelling(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit("rate = '2/day', key = 'host'"));
    let to = |host| server.get("/").host(host);
    let requests = [to("a.test"), to("A.Test.:80").http2(), to("a.TEST"), to("b.test")];
    assert_eq!(in_turn(requests).await, [200, 200, 429, 200]);
    gate.limit("only").unwrap().reset("A.test:443").await.unwrap();
    assert_eq!(to("a.test").status().await, 200);
}

async fn another_port_is_the_same_host(rig: &Rig) {
    let rules = one_limit("rate = '2/day', key = 'host', overrides.'b.test' = 'blocked'");
    let server = rig.serve(&rules);
    let hosts = ["a.test:1", "a.test:2", "a.test.:x", "b.test:1", "[::1]:1", "[::1]", "[0::1]:2"];
    let statuses = in_turn(hosts.map(|host| server.get("/").host(host))).await;
    assert_eq!(statuses, [200, 200, 429, 403, 200, 200, 429]);
}

async fn a_json_field_is_one_key_however_it_is_spelled_or_sent(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit("rate = '9/day', key = 'json:email'"));
    let (post, plain) = (|| server.post("/"), email("strauß@x.org"));
    let requests = [
        post().json(&plain),
        post().json(email("\u{a0} STRAUSS@X.org\n")),
        post().json(r#" {"a":{"email":1},"em\u0061il":"\u017ftrauss@x.org"} "#),
        post().json(&plain).chunked(3),
        post().json(&plain).chunked(3).http2(),
        post().body(&plain),
        post().form(&plain),
        post().header("content-type", "application/ld+json; charset=\"UTF-8\"").body(&plain),
        server.get("/").json(&plain).header("content-encoding", "identity"),
    ];
    assert_eq!(in_turn(requests).await, [200; 9]);
    post().json(&plain).await.assert_limited_by("only");
    assert_eq!(post().json(email("bob@x.org")).await.left_of(), (8, 9));
    gate.limit("only").unwrap().reset(" Strauß@X.org").await.unwrap();
    assert_eq!(post().json(&plain).await.left_of(), (8, 9));
}

async fn a_form_field_is_one_key_however_it_is_spelled_or_sent(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '5/day', key = 'form:email'"));
    let latin = "application/x-www-form-urlencoded; charset=ISO-8859-1";
    let requests = [
        server.post("/?email=other").form("email=ann%40x.org"),
        server.post("/").form("a=1&em%61il=+ANN@x.org%0a").chunked(2),
        server.post("/").body("email=ann@x.org").http2(),
        server.post("/").header("content-type", latin).body("email=ann@x.org&password=%e5"),
        server.get("/?email=ann@x.org"),
        server.post("/").form("email=ann@x.org"),
        server.post("/").form("email=bob@x.org"),
    ];
    assert_eq!(in_turn(requests).await, [200, 200, 200, 200, 200, 429, 200]);
}

async fn nested_fields_and_numbers_are_keys(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit("rate = '4/day', key = 'json:user.id'"));
    let with = |id| server.post("/").json(format!(r#"{{"id":1,"user":{{"id":{id}}}}}"#));
    let requests = ["7", "7.0", "70e-1", "\"07\"", "7", "8", "true"].map(with);
    assert_eq!(in_turn(requests).await, [200, 200, 200, 200, 429, 200, 200]);
    assert_eq!(gate.limit("only").unwrap().peek(8).await.unwrap().remaining(), 3);
}

async fn a_request_without_the_field_counts_by_address(rig: &Rig) {
    let server = rig.serve_behind_proxy(&one_limit("rate = '5/day', key = 'json:email'"));
    let from = |client, body| server.post("/").client(client).json(body);
    let bodies = ["", "{}", r#"{"email":null}"#, r#"{"email":" "}"#, "null", r#"{"a":[1]}"#];
    let statuses = in_turn(bodies.map(|body| from("192.0.2.1", body))).await;
    assert_eq!(statuses, [200, 200, 200, 200, 200, 429]);
    assert_eq!(from("192.0.2.2", "{}").status().await, 200);
    assert_eq!(from("192.0.2.1", r#"{"email":"192.0.2.1"}"#).status().await, 200);
}

async fn a_route_takes_both_formats_with_two_limits_or_with_one(rig: &Rig) {
    let (server, gate) = rig.serve_gate(
        "limits.json = { rate = '1/day', key = 'json:email' }
         limits.form = { rate = '1/day', key = 'form:email' }
         limits.only = { rate = '2/day', key = ['json:email', 'form:email', 'ip'] }
         routes.'/two'.limits = ['json', 'form']
         routes.'/one'.limits = ['only']",
    );
    let json = |path, name| server.post(path).json(email(name));
    let form = |path, name| server.post(path).form(format!("email={name}"));
    let (two, one) = ("/two", "/one");
    let firsts = [json(two, "a"), json(two, "b"), form(two, "a"), form(two, "b")];
    assert_eq!(in_turn(firsts).await, [200; 4]);
    json(two, "a").await.assert_limited_by("json");
    form(two, "a").await.assert_limited_by("form");
    assert_eq!(in_turn([json(one, "a"), form(one, "a"), form(one, "a")]).await, [200, 200, 429]);
    gate.limit("only").unwrap().reset(("A", "127.0.0.1")).await.unwrap();
    assert_eq!(form(one, "a").status().await, 200);
    for path in [one, two] {
        let both = r#"{"email":"c","x":"&email=d&"}"#;
        server.post(path).form(both).await.assert_problem(400, "ambiguous_key");
    }
}

async fn the_handler_gets_the_whole_body(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '9/day', key = 'json:email'"));
    let mut body = email(" Ann ");
    body += &" ".repeat((64 << 10) - body.len());
    let request = server.post("/extract/bytes").json(&body);
    for request in [request.clone(), request.chunked(999)] {
        assert_eq!(request.clone().await.body, body);
        assert_eq!(request.http2().await.body, body);
    }
}

async fn a_refusal_by_the_body_leaves_the_other_limits_uncharged(rig: &Rig) {
    let (server, gate) = rig.serve_gate(
        "limits.only = { rate = '5/day', key = 'user' }
         limits.account = { rate = '1/day', key = 'json:email' }
         routes.'*' = { limits = ['only', 'account'], expose = true }",
    );
    let request = server.post("/").user("u").json(email("ann"));
    let first = request.clone().await;
    assert_eq!((first.number("x-left-only"), first.number("x-left-account")), (4, 0));
    for _ in 0..3 {
        request.clone().await.assert_limited_by("account");
        until_left(&gate, "u", 4).await;
    }
}

async fn overrides_are_respelled_and_a_blocked_key_charges_nothing(rig: &Rig) {
    let (server, gate) = rig.serve_gate(
        "limits.only = { rate = '9/day', key = 'user' }
         routes.'*'.limits = ['only', 'account']
         [limits.account]
         algorithm = 'sliding_window'
         rate = '1/day'
         key = 'json:email'
         overrides = { 'Ann@X.org' = { rate = '2/day' }, 'EVE' = 'blocked' }",
    );
    let post = || server.post("/").user("u");
    let ann = post().json(email("ANN@x.org"));
    let requests = [ann.clone(), post().json(email(" ann@x.org")), ann, post().json(email("eve"))];
    assert_eq!(in_turn(requests).await, [200, 200, 429, 403]);
    until_left(&gate, "u", 7).await;
}

async fn limits_on_a_body_are_settled_by_the_answer(rig: &Rig) {
    let rules = one_limit("rate = '2/day', key = 'form:email', charge_on = [401]");
    let (server, gate) = rig.serve_gate(&rules);
    let request = server.post("/").form("email=ann");
    assert_eq!(request.clone().times(3).await, [200; 3]);
    until_left(&gate, "ann", 2).await;
    assert_eq!(request.answer(401).times(3).await, [401, 401, 429]);
}

async fn no_slot_is_held_and_no_body_read_while_it_would_be_useless(rig: &Rig) {
    let server = rig.serve(
        "limits.address.rate = '1/day'
         limits.account = { rate = '9/day', key = 'json:email' }
         limits.excepted = { rate = '9/day', key = 'json:email', except = ['127.0.0.1'] }
         backends.db.concurrency = 1
         routes.'/db' = { limits = ['account'], backend = 'db' }
         routes.'/limited'.limits = ['address', 'account']
         routes.'/off' = { limits = ['account'], degraded = true }
         routes.'POST /fallback' = { limits = ['account'], degraded = true, fallback.body = 'later' }
         routes.'/excepted'.limits = ['excepted']",
    );
    let post = |path| server.post(path).json(email("ann"));
    let (slow, stall) = post("/db").chunked(4).slow_upload();
    let slow = server.begin(slow).await;
    rig.time.advance(9 * SECOND);
    assert_eq!(in_turn([post("/db"), post("/limited")]).await, [200, 200]);
    drop(stall);
    assert_eq!(slow.response().await.status, 200);
    // The clock stands still, so reading one of these bodies would never end.
    for (path, status) in [("/limited", 429), ("/off", 503), ("/fallback", 200)] {
        let (request, _stall) = post(path).slow_upload();
        assert_eq!(request.open().await.unwrap().status(), status, "{path}");
    }
    assert_eq!(server.post("/excepted").json("{").status().await, 200);
}

/// Bodies are put together from pieces that parsers are known to disagree on.
async fn whatever_an_extractor_gives_the_handler_has_been_charged(rig: &Rig) {
    let (server, gate) = rig.serve_gate(
        "limits.json = { rate = '1/day', key = 'json:email' }
         limits.form = { rate = '1/day', key = 'form:email' }
         routes.'/extract/json'.limits = ['json']
         routes.'/extract/form'.limits = ['form']
         routes.'/extract/bytes'.limits = ['json', 'form']",
    );
    let mut random = fastrand::Rng::with_seed(if rig.framework == Framework::Axum { 1 } else { 2 });
    let mut pick = |all: &[&'static str]| all[random.usize(..all.len())];
    let mut served = [0; 3];
    for round in 0..900 {
        let (reader, format) = [("json", "json"), ("form", "form"), ("bytes", "json")][round % 3];
        let mut members = Vec::new();
        for at in 0..pick(&["1", "1", "2"]).parse().unwrap() {
            members.push(if format == "json" {
                let name = pick(&["email", "email", r"\u0065mail", "Email", "x"]);
                let text = pick(&["a", " A", r"\u00c5", "ẞ", r"\ud800", "&email=b"]);
                format!(r#""{name}":"{text}{round}.{at}""#)
            } else {
                let name = pick(&["email", "email", "%65mail", "email+", "x"]);
                format!("{name}={}{round}.{at}", pick(&["a", "+A", "%e5", "%c3%a5", "å", "%", "="]))
            });
        }
        let body = match format {
            "json" => pick(&[
                "{#}",
                "{#}",
                "{#}",
                " {#}\n",
                "{#}{}",
                "\u{feff}{#}",
                "{\"x\":{#}}",
                "[\"a\"]",
                r#"{"$serde_json::private::RawValue":"{\"email\":\"a\"}"}"#,
            ])
            .replace('#', &members.join(",")),
            _ => members.join(pick(&["&", "&&", ";"])),
        };
        let media_type = match format {
            "json" => pick(&["application/json", "application/a+json", "text/json", "text/plain"]),
            _ => pick(&["application/x-www-form-urlencoded", "application/x-www-form-urlencodedx"]),
        };
        let charset = pick(&["", "", "", ";charset=utf-8", ";charset=iso-8859-1", ";charset=gbk"]);
        let (method, query) = (pick(&["POST", "POST", "GET"]), pick(&["", "", "?email=q"]));
        let target = format!("/extract/{reader}{}", query.replace('q', &format!("q{round}")));
        let request = server.request(method.parse().unwrap(), &target);
        let request = request.header("content-type", format!("{media_type}{charset}")).body(&body);
        let response = request.clone().await;
        let given = match reader {
            _ if response.status != 200 => None,
            // This stands for a handler that parses the first value in the bytes itself.
            "bytes" => serde_json::Deserializer::from_str(&response.body)
                .into_iter::<serde_json::Value>()
                .next()
                .and_then(|value| Some(value.ok()?["email"].as_str()?.to_owned())),
            _ => Some(response.body),
        };
        let limit = gate.limit(format).unwrap();
        if let Some(given) = given {
            assert!(!limit.peek(&given).await.unwrap().is_allowed(), "{given:?} by {request:?}");
            served[round % 3] += 1;
        }
        for name in ["json", "form"] {
            gate.limit(name).unwrap().reset("127.0.0.1").await.unwrap();
        }
    }
    assert!(served.iter().all(|count| *count >= 15), "{served:?}");
}

#[test]
fn a_key_that_cannot_work_is_a_mistake_in_the_file() {
    for (file, place, fix) in [
        (
            "backends.db.share_by = 'json:email'\nroutes.'*'.backend = 'db'",
            "share_by",
            "in the body",
        ),
        (&one_limit("rate = '1/s', key = 'json:user.'"), "limits.only.key", "json:user.email"),
        (&one_limit("rate = '1/s', key = 'form'"), "limits.only.key", "form:NAME"),
    ] {
        let built = Config::from_toml(file).and_then(|all| Gate::builder().config(all).build());
        let error = built.unwrap_err().to_string();
        assert!(error.contains(place) && error.contains(fix), "{error}");
    }
}
