//! `deny` and `except` of `[client]`. The addresses are only header text.

use crate::harness::{Rig, Site, Socket, in_turn, one_limit};

cases!(both_stores:
    a_denied_client_is_blocked_on_every_path_and_charged_nothing,
    no_limit_applies_to_an_excepted_client_but_its_backend_does,
);
cases!(memory:
    deny_needs_no_routes_and_follows_a_reload,
    an_unknown_address_passes_no_deny_and_wins_no_exception,
);

const PROXY: &str = "client.trusted_proxies = ['127.0.0.1']";

async fn a_denied_client_is_blocked_on_every_path_and_charged_nothing(rig: &Rig) {
    let server = rig.serve(&format!(
        "{PROXY}
         client.deny = ['203.0.113.0/24', '2001:db8::/32']
         client.except = ['203.0.113.7']
         limits.all = {{ rate = '2/day', key = 'global' }}
         backends.db = {{}}
         routes.'/short'.limits = ['all']
         routes.'/guarded' = {{ limits = ['all'], backend = 'db', fallback.body = 'later' }}
         routes.'/healthz'.exempt = true"
    ));
    for path in ["/short", "/guarded", "/healthz", "/unrouted"] {
        for client in ["203.0.113.7", "::ffff:203.0.113.255", "2001:DB8::1"] {
            let response = server.get(path).client(client).await;
            response.assert_problem(403, "blocked");
            assert_eq!(response.header("retry-after"), None);
        }
    }
    let others =
        ["/short", "/guarded", "/short"].map(|path| server.get(path).client("203.0.114.0"));
    assert_eq!(in_turn(others).await, [200, 200, 429]);
}

async fn no_limit_applies_to_an_excepted_client_but_its_backend_does(rig: &Rig) {
    let server = rig.serve(&format!(
        "{PROXY}
         client.except = ['192.0.2.0/24']
         limits.all = {{ rate = '1/day', key = 'global' }}
         backends.db.breaker = {{ min_calls = 4 }}
         routes.'*'.limits = ['all']
         routes.'/db'.backend = 'db'"
    ));
    let own = |path| server.get(path).client("192.0.2.9");
    assert_eq!(own("/").times(3).await, [200; 3]);
    assert_eq!(own("/").await.header("x-ratelimit-limit"), None);
    assert_eq!(server.get("/").client("192.0.3.9").times(2).await, [200, 429]);
    assert_eq!(own("/db").answer(500).times(5).await, [500, 500, 500, 500, 503]);
}

async fn deny_needs_no_routes_and_follows_a_reload(rig: &Rig) {
    let rules = |denied| format!("{PROXY}\nclient.deny = '{denied}'");
    let (server, gate) = rig.serve_gate(&rules("192.0.2.1"));
    let both = || in_turn(["192.0.2.1", "192.0.2.2"].map(|own| server.get("/").client(own)));
    assert_eq!(both().await, [403, 200]);
    gate.reload(rig.config(&rules("192.0.2.2"))).unwrap();
    assert_eq!(both().await, [200, 403]);
}

async fn an_unknown_address_passes_no_deny_and_wins_no_exception(rig: &Rig) {
    let serve = |list: &str| {
        let limit = one_limit("rate = '1/day', key = 'global'");
        let gate = rig.gate(&format!("client.{list} = ['0.0.0.0/0', '::/0']\n{limit}"));
        rig.serve_site(Site::behind(&gate).on(Socket::Unix))
    };
    serve("deny").get("/").await.assert_problem(500, "no_client_address");
    assert_eq!(serve("except").get("/").times(2).await, [200, 429]);
}
