//! Whose state a limit is, and how the limits of one request add up.

use limiter_tower::Gate;

use crate::harness::{Endpoint, Rig, SECOND, Site, at_once, in_turn, one_limit};

cases!(both_stores:
    workers_routes_and_connections_share_one_bucket,
    layers_on_single_routes_share_their_gate,
    two_limits_on_one_key_do_not_share_a_count,
    a_refusal_by_one_limit_charges_no_other,
    a_route_is_charged_its_cost,
    a_limit_named_twice_is_charged_once_at_the_larger_cost,
    except_frees_a_client_from_that_limit_only,
);
cases!(memory:
    the_smallest_gate_limits_by_address,
    a_bucket_refills_at_its_rate_and_up_to_its_burst,
);
cases!(redis:
    replicas_share_a_limit_unless_its_store_is_memory,
    limits_in_memory_and_in_redis_are_charged_all_or_none,
    a_changed_quota_applies_to_buckets_already_in_redis,
);

async fn the_smallest_gate_limits_by_address(rig: &Rig) {
    let server = rig.serve_site(Site::behind(&Gate::per_ip("2/day").unwrap()));
    assert_eq!(server.get("/").times(3).await, [200, 200, 429]);
}

async fn workers_routes_and_connections_share_one_bucket(rig: &Rig) {
    let paths = ["/a", "/b", "/c"];
    let gate = rig.gate(&one_limit("rate = '10/day'"));
    let server = rig.serve_site(Site::behind(&gate).routes(paths));
    let statuses = at_once(paths.iter().cycle().take(60).map(|path| server.get(path))).await;
    assert_eq!(statuses, [&[200; 10][..], &[429; 50]].concat());
    assert_eq!(server.handler.runs(), 10);
}

async fn layers_on_single_routes_share_their_gate(rig: &Rig) {
    let gate = rig.gate(&one_limit("rate = '2/day'"));
    let gated = |pattern| Endpoint::new(pattern).layers([(&gate).into()]);
    let site = Site::default().endpoint(gated("GET /a")).endpoint(gated("/b")).routes(["/free"]);
    let server = rig.serve_site(site);
    let paths = ["/free", "/a", "/b", "/a", "/b", "/free"];
    assert_eq!(in_turn(paths.map(|path| server.get(path))).await, [200, 200, 200, 429, 429, 200]);
}

async fn a_bucket_refills_at_its_rate_and_up_to_its_burst(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '5/min', burst = 4"));
    assert_eq!(server.get("/").times(5).await, [200, 200, 200, 200, 429]);
    rig.time.advance(36 * SECOND);
    assert_eq!(server.get("/").await.left_of(), (2, 4));
    assert_eq!(server.get("/").times(3).await, [200, 200, 429]);
    rig.time.advance(3_600 * SECOND);
    assert_eq!(server.get("/").times(5).await, [200, 200, 200, 200, 429]);
}

async fn two_limits_on_one_key_do_not_share_a_count(rig: &Rig) {
    let server = rig.serve(
        "limits.monthly = { rate = '10/30days', key = 'user' }
         limits.hourly = { rate = '5/h', key = 'user' }
         routes.'/a'.limits = ['monthly']
         routes.'/b'.limits = ['hourly']",
    );
    assert_eq!(server.get("/a").user("ann").times(5).await, [200; 5]);
    assert_eq!(server.get("/b").user("ann").times(5).await, [200; 5]);
    server.get("/b").user("ann").await.assert_limited_by("hourly");
    assert_eq!(server.get("/a").user("ann").await.left_of(), (4, 10));
}

async fn a_refusal_by_one_limit_charges_no_other(rig: &Rig) {
    let server = rig.serve(
        "limits.site = { rate = '10/day', key = 'global' }
         limits.user = { rate = '2/day', key = 'user' }
         routes.'*'.limits = ['site']
         routes.'/api'.limits = ['user']",
    );
    let statuses = at_once(vec![server.get("/api").user("ann"); 20]).await;
    assert_eq!(statuses, [&[200; 2][..], &[429; 18]].concat());
    assert_eq!(server.get("/api").user("bob").times(2).await, [200, 200]);
    assert_eq!(server.get("/").await.left_of(), (5, 10));
}

async fn a_route_is_charged_its_cost(rig: &Rig) {
    let server = rig.serve(
        "limits.api.rate = '10/day'
         routes.'/big'.limits = [{ name = 'api', cost = 4 }]
         routes.'/small'.limits = ['api']",
    );
    assert_eq!(server.get("/big").times(3).await, [200, 200, 429]);
    assert_eq!(server.get("/small").times(3).await, [200, 200, 429]);
}

async fn a_limit_named_twice_is_charged_once_at_the_larger_cost(rig: &Rig) {
    let server = rig.serve(
        "limits.api.rate = '20/day'
         routes.'*'.limits = [{ name = 'api', cost = 3 }]
         routes.'/more'.limits = [{ name = 'api', cost = 5 }]
         routes.'/less'.limits = ['api']",
    );
    assert_eq!(server.get("/more").await.left_of(), (15, 20));
    assert_eq!(server.get("/less").await.left_of(), (12, 20));
}

async fn except_frees_a_client_from_that_limit_only(rig: &Rig) {
    let server = rig.serve_behind_proxy(
        "limits.tight = { rate = '1/day', except = ['192.0.2.0/24'] }
         limits.loose.rate = '3/day'
         routes.'*'.limits = ['tight', 'loose']",
    );
    assert_eq!(server.get("/").client("192.0.2.9").times(3).await, [200; 3]);
    server.get("/").client("::ffff:192.0.2.9").await.assert_limited_by("loose");
    assert_eq!(server.get("/").client("198.51.100.9").times(2).await, [200, 429]);
}

async fn replicas_share_a_limit_unless_its_store_is_memory(rig: &Rig) {
    let rules = "limits.fleet.rate = '2/day'
                 limits.own = { rate = '2/day', store = 'memory' }
                 routes.'/fleet'.limits = ['fleet']
                 routes.'/own'.limits = ['own']";
    let replicas = [rig.serve(rules), rig.serve(rules)];
    let in_rotation = |path| in_turn(replicas.iter().cycle().take(5).map(move |to| to.get(path)));
    assert_eq!(in_rotation("/fleet").await, [200, 200, 429, 429, 429]);
    assert_eq!(in_rotation("/own").await, [200, 200, 200, 200, 429]);
}

async fn limits_in_memory_and_in_redis_are_charged_all_or_none(rig: &Rig) {
    for (tight, loose) in [("store = 'memory',", ""), ("", "store = 'memory',")] {
        let server = rig.serve(&format!(
            "limits.tight = {{ {tight} rate = '1/day' }}
             limits.loose = {{ {loose} rate = '10/day' }}
             routes.'*'.limits = ['loose']
             routes.'/both'.limits = ['tight']"
        ));
        assert_eq!(server.get("/both").times(4).await, [200, 429, 429, 429]);
        assert_eq!(server.get("/").await.left_of(), (8, 10), "tight: {tight}");
    }
}

async fn a_changed_quota_applies_to_buckets_already_in_redis(rig: &Rig) {
    let old = rig.serve(&one_limit("rate = '1/h', burst = 2"));
    assert_eq!(old.get("/").times(3).await, [200, 200, 429]);
    let new = rig.serve(&one_limit("rate = '5/day'"));
    assert_eq!(new.get("/").times(4).await, [200, 200, 200, 429], "two stay spent");
}
