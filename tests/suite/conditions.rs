//! `when` and `unless`: no way of writing a request dodges a limit or wins an exemption.

use axum::http::Method;

use crate::harness::{Framework, Request, Rig, Server, Site, Socket, one_limit};

cases!(both_stores:
    all_tests_of_one_alternative_must_hold_and_unless_wins,
    a_skipped_limit_reads_no_key_and_charges_nothing,
);
cases!(memory:
    users_plans_and_addresses,
    methods,
    hosts,
    headers,
    query_fields,
    cookies,
    parameters,
    an_unknown_address_leaves_the_limit_in_force,
);

/// How a request stands to a condition.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Reading {
    Holds,
    Fails,
    /// The limit applies under both `when` and `unless`.
    Ambiguous,
}
use Reading::{Ambiguous, Fails, Holds};

/// One condition as a `when` and as an `unless`.
struct Probe([Server; 2]);

impl Probe {
    fn new(rig: &Rig, condition: &str) -> Self {
        Self(["when", "unless"].map(|field| {
            let limit = one_limit(&format!("rate = '999/day', {field} = {{ {condition} }}"));
            rig.serve_behind_proxy(&format!("{limit}routes.'/p/{{id}}/{{*rest}}' = {{}}"))
        }))
    }

    async fn read(&self, request: impl Fn(&Server) -> Request) -> Reading {
        match [is_limited(request(&self.0[0])).await, is_limited(request(&self.0[1])).await] {
            [true, false] => Holds,
            [false, true] => Fails,
            [true, true] => Ambiguous,
            [false, false] => panic!("it has dodged the `when` and won the `unless`"),
        }
    }

    async fn targets(&self, cases: &[(&str, Reading)]) {
        for (target, expected) in cases {
            assert_eq!(self.read(|server| server.get(target)).await, *expected, "{target}");
        }
    }

    async fn lines(&self, name: &str, cases: &[(&[&str], Reading)]) {
        for (lines, expected) in cases {
            let add = |request: Request, line| request.header(name, line);
            let request = |server: &Server| lines.iter().fold(server.get("/"), add);
            assert_eq!(self.read(request).await, *expected, "{lines:?}");
        }
    }
}

async fn is_limited(request: Request) -> bool {
    let response = request.await;
    assert_eq!(response.status, 200, "{response:?}");
    response.header("x-ratelimit-limit").is_some()
}

async fn all_tests_of_one_alternative_must_hold_and_unless_wins(rig: &Rig) {
    let server = rig.serve(&one_limit(
        "rate = '3/day', unless = { user = true }, \
         when = [{ method = 'GET', query.max_id = true }, { header.x-bulk = true }]",
    ));
    for spared in [server.get("/"), server.post("/?max_id=1"), server.get("/?max_id=1").user("a")] {
        assert_eq!(spared.times(4).await, [200; 4]);
    }
    assert_eq!(server.get("/?max_id=1").times(2).await, [200, 200]);
    assert_eq!(server.post("/").header("x-bulk", "1").times(2).await, [200, 429]);
    assert_eq!(server.get("/").status().await, 200);
}

async fn a_skipped_limit_reads_no_key_and_charges_nothing(rig: &Rig) {
    let server = rig.serve(
        "limits.posts = { rate = '1/day', key = 'query:id', when.method = 'POST' }
         limits.all.rate = '9/day'
         routes.'*'.limits = ['posts', 'all']",
    );
    assert_eq!(server.get("/?id=1&id=2").await.left_of(), (8, 9));
    server.post("/?id=1&id=2").await.assert_problem(400, "ambiguous_key");
    assert_eq!(server.post("/?id=1").times(2).await, [200, 429]);
}

async fn users_plans_and_addresses(rig: &Rig) {
    let anonymous = Probe::new(rig, "user = false");
    assert_eq!(anonymous.read(|server| server.get("/")).await, Holds);
    assert_eq!(anonymous.read(|server| server.get("/").user("ann")).await, Fails);
    let ann = Probe::new(rig, "user = 'ann', plan = ['Pro', 'staff']");
    for (user, plan, expected) in
        [("ann", "pRO", Holds), ("Ann", "pro", Fails), ("ann", "x", Fails)]
    {
        assert_eq!(ann.read(|server| server.get("/").user(user).plan(plan)).await, expected);
    }
    let cases: [(&[&str], _); 3] =
        [(&["::ffff:192.0.2.9"], Holds), (&["192.0.2.9, 192.0.3.9"], Fails), (&[], Fails)];
    Probe::new(rig, "ip = ['192.0.2.0/24']").lines("x-forwarded-for", &cases).await;
}

async fn methods(rig: &Rig) {
    let probe = Probe::new(rig, "method = ['get', 'PUT']");
    for (method, expected) in
        [("GET", Holds), ("HEAD", Holds), ("PUT", Holds), ("POST", Fails), ("put", Ambiguous)]
    {
        let request = |server: &Server| server.request(method.parse::<Method>().unwrap(), "/");
        assert_eq!(probe.read(request).await, expected, "{method}");
    }
}

async fn hosts(rig: &Rig) {
    for condition in
        ["host = ['API.test.', '[2001:db8::1]']", "header.Host = ['api.test', '[2001:DB8::1]']"]
    {
        let probe = Probe::new(rig, condition);
        for (host, expected) in [
            ("api.test", Holds),
            ("Api.TEST.:8443", Holds),
            ("[2001:db8:0::1]:80", Holds),
            ("api.test.example", Fails),
        ] {
            assert_eq!(probe.read(|server| server.get("/").host(host)).await, expected, "{host}");
        }
    }
    let local = Probe::new(rig, "host = 'localhost'");
    assert_eq!(local.read(|server| server.get("/").http2()).await, Holds);
    assert_eq!(local.read(|server| server.get("/").http2().host("a.test")).await, Fails);
    // actix refuses these itself.
    if rig.framework == Framework::Axum {
        let get = |target, host| move |server: &Server| server.get(target).host(host);
        assert_eq!(local.read(get("/", "%6Cocalhost:")).await, Holds);
        assert_eq!(local.read(get("/", "localhost:1@a.test")).await, Ambiguous);
        assert_eq!(local.read(get("http://localhost/", "a.test")).await, Ambiguous);
    }
}

async fn headers(rig: &Rig) {
    let buried = ["1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "gold"];
    let cases: [(&[&str], _); 6] = [
        (&["gold", "silver"], Holds),
        (&["Gold"], Fails),
        (&[], Fails),
        (&["gold", "tin"], Ambiguous),
        (&["gold", ""], Ambiguous),
        (&buried, Ambiguous),
    ];
    Probe::new(rig, "header.X-Tier = ['silver', 'gold']").lines("x-tier", &cases).await;
    let cases: [(&[&str], _); 3] = [(&["a"], Fails), (&[], Holds), (&[""], Ambiguous)];
    Probe::new(rig, "header.x-tier = false").lines("x-tier", &cases).await;
    let cases: [(&[&str], _); 3] =
        [(&["Text/CSV"], Holds), (&["text/csv; charset=utf-8"], Ambiguous), (&["text/c"], Fails)];
    Probe::new(rig, "header.content-type = 'text/csv'").lines("content-type", &cases).await;
    let cases: [(&[&str], _); 2] = [(&["HTTPS://A.test:443"], Holds), (&["http://a.test"], Fails)];
    Probe::new(rig, "header.origin = 'https://a.test'").lines("origin", &cases).await;
}

async fn query_fields(rig: &Rig) {
    let uuid = "067e5502-10b1-426f-9247-bb680e5fe0c8";
    let cases = [
        ("/?a=1&id=7", Holds),
        ("/?%69d=%37", Holds),
        ("/?id=007&id=+7", Holds),
        ("/?id=a+b", Holds),
        (&format!("/?id={}", uuid.to_uppercase()), Holds),
        ("/?idx=7&i=7&id=8", Fails),
        ("/?id=8&id=7", Ambiguous),
    ];
    Probe::new(rig, &format!("query.id = [7, 'a b', '{uuid}']")).targets(&cases).await;
    let cases = [("/?id=0", Holds), ("/?x=id", Fails), ("/?id=", Ambiguous), ("/?id", Ambiguous)];
    Probe::new(rig, "query.id = true").targets(&cases).await;
}

async fn cookies(rig: &Rig) {
    let cases: [(&[&str], _); 4] = [
        (&["a=1; beta=on"], Holds),
        (&["a=1", "%62eta=\"%6Fn\""], Holds),
        (&["xbeta=on; beta=off"], Fails),
        (&["beta=on; beta=off"], Ambiguous),
    ];
    Probe::new(rig, "cookie.beta = 'on'").lines("cookie", &cases).await;
}

async fn parameters(rig: &Rig) {
    let cases = [
        ("/p/7/x", Holds),
        ("/p/%307/x", Holds),
        ("/p/8/x", Fails),
        ("/q", Fails),
        ("/p//7/x", Ambiguous),
    ];
    Probe::new(rig, "param.id = 7").targets(&cases).await;
}

async fn an_unknown_address_leaves_the_limit_in_force(rig: &Rig) {
    let probe = Probe(["when", "unless"].map(|field| {
        let limit = format!("rate = '9/day', key = 'global', {field}.ip = '192.0.2.1'");
        rig.serve_site(Site::behind(&rig.gate(&one_limit(&limit))).on(Socket::Unix))
    }));
    probe.targets(&[("/", Ambiguous)]).await;
}
