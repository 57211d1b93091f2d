//! Every kind of key.

use limiter_testkit::{Logs, redis};
use limiter_tower::{Identity, RequestView};

use crate::harness::{Framework, Request, Rig, in_turn, one_limit};

cases!(both_stores:
    a_global_key_is_one_bucket_for_everyone,
    a_user_is_one_key_from_any_address,
    a_route_key_is_the_most_specific_pattern,
    a_header_is_a_key,
    a_query_value_is_a_key_however_it_is_encoded,
    a_cookie_is_a_key_among_others,
    a_path_parameter_is_a_key_however_it_is_encoded,
    a_closure_makes_a_key_from_the_request_and_its_extensions,
    the_parts_of_a_list_do_not_run_together,
    a_missing_part_is_replaced_by_the_address,
    a_value_cannot_pose_as_an_address,
    a_narrower_rule_does_not_change_a_parameter,
    a_number_is_one_key_however_it_is_padded,
    an_ipv6_network_holds_no_ipv4_client,
    a_key_given_twice_with_different_values_is_a_400,
);
cases!(redis: raw_keys_reach_neither_redis_nor_the_log);

fn once_per(key: &str) -> String {
    one_limit(&format!("rate = '1/day', key = {key}"))
}

/// `same` share a bucket, and `other` has another.
async fn assert_keyed(same: impl IntoIterator<Item = Request>, other: Request) {
    let statuses = in_turn(same).await;
    assert!(statuses[0] == 200 && statuses[1..].iter().all(|s| *s == 429), "{statuses:?}");
    assert_eq!(other.status().await, 200);
}

async fn a_global_key_is_one_bucket_for_everyone(rig: &Rig) {
    let server = rig.serve_behind_proxy(&once_per("'global'"));
    assert_eq!(server.get("/a").client("192.0.2.1").user("ann").status().await, 200);
    assert_eq!(server.get("/b").client("192.0.2.2").user("bob").status().await, 429);
}

async fn a_user_is_one_key_from_any_address(rig: &Rig) {
    let server = rig.serve_behind_proxy(&once_per("'user'"));
    let from = |user, address| server.get("/").user(user).client(address);
    let ann = [from("ann", "192.0.2.1"), from("ann", "192.0.2.2")];
    assert_keyed(ann, from("bob", "192.0.2.1")).await;
}

async fn a_route_key_is_the_most_specific_pattern(rig: &Rig) {
    let rules = once_per("'route'") + "routes.'/users/{id}' = {}\nroutes.'/users/me' = {}";
    let server = rig.serve(&rules);
    assert_keyed([server.get("/users/1"), server.get("/users/2")], server.get("/users/me")).await;
    assert_eq!(in_turn([server.get("/a"), server.get("/b")]).await, [200, 429]);
}

async fn a_header_is_a_key(rig: &Rig) {
    let server = rig.serve(&once_per("'header:X-Api-Key'"));
    let with = |value: &[u8]| server.get("/").header("x-api-key", value);
    assert_keyed([with(b"one"), with(b"one")], with(b"two")).await;
    assert_keyed([with(b"\xff"), with(b"\xff")], with(b"\xfe")).await;
}

async fn a_query_value_is_a_key_however_it_is_encoded(rig: &Rig) {
    let server = rig.serve(&once_per("'query:q'"));
    let same = ["/?q=a%20b", "/?x=1&q=a+b", "/?%71=%61%20b"].map(|target| server.get(target));
    assert_keyed(same, server.get("/?q=ab")).await;
}

async fn a_cookie_is_a_key_among_others(rig: &Rig) {
    let server = rig.serve(&once_per("'cookie:sid'"));
    let with = |line| server.get("/").header("cookie", line);
    let same =
        [with("sid=1"), with("xsid=2; sid=1; b=3"), with("a=2").header("cookie", "sid=\"1\"")];
    assert_keyed(same, with("sid=2")).await;
}

async fn a_path_parameter_is_a_key_however_it_is_encoded(rig: &Rig) {
    let server = rig.serve(
        "limits.team = { rate = '1/day', key = 'param:team' }
         routes.'/teams/{team}/{*rest}'.limits = ['team']",
    );
    let same = ["/teams/red/a", "/teams/%72ed/b", "//teams//red/"].map(|path| server.get(path));
    assert_keyed(same, server.get("/teams/blue/a")).await;
}

async fn a_closure_makes_a_key_from_the_request_and_its_extensions(rig: &Rig) {
    let identity: fn(&dyn RequestView) -> Option<Identity> = match rig.framework {
        Framework::Axum => limiter_tower::extension,
        Framework::Actix => limiter_actix::extension,
    };
    let builder = rig.builder(&once_per("'custom:tenant'")).key_fn("tenant", move |request| {
        let of_user = || Some(identity(request)?.user().split_once('@')?.1.to_owned());
        of_user().or_else(|| request.header("x-tenant").map(str::to_owned))
    });
    let server = rig.serve_built(builder);
    let request = || server.get("/");
    let acme = [
        request().user("ann@acme"),
        request().user("bob@acme"),
        request().header("x-tenant", "acme"),
    ];
    assert_keyed(acme, request().user("ann@initech")).await;
    assert_eq!(request().times(2).await, [200, 429], "by address");
}

async fn the_parts_of_a_list_do_not_run_together(rig: &Rig) {
    let server = rig.serve(&once_per("['user', 'query:q']"));
    let with = |user, value| server.get(&format!("/?q={value}")).user(user);
    let distinct = [with("ab", "c"), with("a", "bc"), with("ab", "bc"), with("c", "ab")];
    assert_eq!(in_turn(distinct.clone()).await, [200; 4]);
    assert_eq!(in_turn(distinct).await, [429; 4]);
}

async fn a_missing_part_is_replaced_by_the_address(rig: &Rig) {
    let keys = ["'user'", "'header:k'", "'query:k'", "'cookie:k'", "['route', 'user']"];
    for (network, key) in keys.into_iter().enumerate() {
        let server = rig.serve_behind_proxy(&once_per(key));
        let from = |target, host| server.get(target).client(format!("2001:db8:{network}:{host}::"));
        let empty = from("/?k=", 1).header("k", "").header("cookie", "k=");
        assert_keyed([from("/", 1), from("/", 1), empty], from("/", 2)).await;
    }
}

async fn a_value_cannot_pose_as_an_address(rig: &Rig) {
    let server = rig.serve_behind_proxy(&once_per("'header:k'"));
    for value in [&b"192.168.100.101"[..], &[192, 168, 100, 101]] {
        assert_eq!(server.get("/").header("k", value).status().await, 200);
    }
    assert_eq!(server.get("/").client("192.168.100.101").status().await, 200);
}

async fn a_key_given_twice_with_different_values_is_a_400(rig: &Rig) {
    let server = rig.serve(
        "limits.all.rate = '10/day'
         limits.keyed = { rate = '20/day', key = ['header:k', 'query:k', 'cookie:k'] }
         routes.'*'.limits = ['all', 'keyed']",
    );
    let twice = |second: &str| {
        [
            server.get("/").header("k", "1").header("k", second),
            server.get(&format!("/?k=1&%6B={second}")),
        ]
    };
    for request in twice("2") {
        request.await.assert_problem(400, "ambiguous_key");
    }
    assert_eq!(server.handler.runs(), 0);
    assert_eq!(in_turn(twice("1")).await, [200; 2]);
    assert_eq!(server.get("/").await.left_of(), (7, 10), "a 400 is not charged");
}

async fn raw_keys_reach_neither_redis_nor_the_log(rig: &Rig) {
    let logs = Logs::all_threads();
    let server = rig.serve(&once_per("'header:x-api-key'"));
    let request = server.get("/").header("x-api-key", "opensesame".repeat(410));
    assert_eq!(request.times(2).await, [200, 429]);

    let mut connection = rig.redis().connection();
    let keys: Vec<Vec<u8>> =
        redis::cmd("KEYS").arg("*:bucket:only:*").query(&mut connection).unwrap();
    let [key] = &keys[..] else { panic!("one bucket, not {keys:?}") };
    let name = String::from_utf8_lossy(key);
    assert!(key.len() < 100 && name.starts_with("suite") && !name.contains("sesame"), "{name}");
    assert!(redis::cmd("PTTL").arg(key).query::<i64>(&mut connection).unwrap() > 0);
    assert!(!logs.contains("sesame"));
}

async fn a_narrower_rule_does_not_change_a_parameter(rig: &Rig) {
    let server = rig.serve(
        "limits.org = { rate = '1/day', key = 'param:id' }
         routes = { '/orgs/{id}/{*rest}'.limits = ['org'], '/orgs/{org}/docs/{id}' = {} }",
    );
    let same = ["/orgs/1/docs/5", "/orgs/1/docs/6", "/orgs/1/x"].map(|path| server.get(path));
    assert_keyed(same, server.get("/orgs/2/docs/5")).await;
}

async fn a_number_is_one_key_however_it_is_padded(rig: &Rig) {
    let server = rig.serve(&once_per("'query:id'"));
    let same = ["/?id=7", "/?id=007", "/?id=%2B7", "/?id=+7"].map(|target| server.get(target));
    assert_keyed(same, server.get("/?id=70")).await;
}

async fn an_ipv6_network_holds_no_ipv4_client(rig: &Rig) {
    let server = rig.serve_behind_proxy(&one_limit("rate = '1/day', except = ['::/0']"));
    assert_eq!(server.get("/").client("2001:db8::1").times(2).await, [200, 200]);
    assert_eq!(server.get("/").client("192.0.2.1").times(2).await, [200, 429]);
}
