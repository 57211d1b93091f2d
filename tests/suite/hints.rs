//! Set-up mistakes are logged once, with the fix. The log is the whole process's, so each test looks
//! for a name of its own.

use std::net::{SocketAddr, TcpListener};

use actix_web::{App, HttpResponse, HttpServer, web};
use axum::body::Body;
use limiter_actix::GateMiddleware;
use limiter_testkit::Logs;
use limiter_tower::{ClientConfig, Gate, GateLayer};
use tower::{Layer, ServiceExt};

use crate::harness::{Client, Rig, at_once, one_limit};

cases!(memory: a_forwarding_header_without_a_trusted_proxy_is_logged_once);
cases!(both_stores: a_user_limit_that_sees_no_identity_is_logged_once);

#[track_caller]
fn assert_logged_once(logs: &Logs, name: &str, fix: &str) {
    let text = logs.text();
    let lines: Vec<_> = text.lines().filter(|l| l.contains("WARN") && l.contains(name)).collect();
    assert!(matches!(lines[..], [line] if line.contains(fix)), "{lines:?}");
}

async fn a_forwarding_header_without_a_trusted_proxy_is_logged_once(rig: &Rig) {
    let logs = Logs::all_threads();
    let (ignored, believed) = (rig.unique("x-ignored"), rig.unique("x-believed"));
    for (header, proxies) in [(&ignored, &[][..]), (&believed, &["127.0.0.1"])] {
        let client = ClientConfig::new().header(header).trusted_proxies(proxies.iter().copied());
        let server = rig.serve_built(rig.builder(&one_limit("rate = '5/day'")).client(client));
        at_once(vec![server.get("/").header(header, "192.0.2.1"); 12]).await;
    }
    assert_logged_once(&logs, &ignored, "trusted_proxies");
    assert!(!logs.contains(&believed));
}

/// In process, where the log of one thread can be told from that of other tests.
#[tokio::test]
async fn the_default_forwarding_header_is_noticed_too() {
    let logs = Logs::this_thread();
    let service = GateLayer::new(&Gate::per_ip("1/day").unwrap()).layer(axum::Router::new());
    for _ in 0..3 {
        let request = axum::http::Request::builder()
            .header("x-forwarded-for", "192.0.2.1")
            .extension(SocketAddr::from(([127, 0, 0, 1], 1)));
        service.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
    }
    assert_logged_once(&logs, "x-forwarded-for", "trusted_proxies");
}

async fn a_user_limit_that_sees_no_identity_is_logged_once(rig: &Rig) {
    let logs = Logs::all_threads();
    let (blind, seeing) = (rig.unique("blind"), rig.unique("seeing"));
    let server = rig.serve(&format!(
        "limits.{blind} = {{ rate = '99/day', key = 'user' }}
         limits.{seeing} = {{ rate = '99/day', key = 'user' }}
         routes = {{ '/blind'.limits = ['{blind}'], '/seeing'.limits = ['{seeing}'] }}"
    ));
    assert_eq!(server.get("/seeing").user("ann").status().await, 200);
    for path in ["/blind", "/seeing"] {
        assert_eq!(at_once(vec![server.get(path); 45]).await, [200; 45]);
    }
    assert_logged_once(&logs, &blind, "Identity");
    assert!(!logs.contains(&seeing));
}

/// Serves on four workers until each has built its app.
async fn run_workers(gate: impl Fn() -> Gate + Clone + Send + 'static) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = Client::Tcp(listener.local_addr().unwrap());
    let app = move || {
        App::new().wrap(GateMiddleware::new(&gate())).default_service(web::to(HttpResponse::Ok))
    };
    let server = HttpServer::new(app).workers(4).disable_signals().listen(listener).unwrap().run();
    let handle = server.handle();
    actix_web::rt::spawn(server);
    assert_eq!(client.get("/").times(4).await, [200; 4]);
    handle.stop(false).await;
}

#[actix_web::test]
async fn a_gate_built_per_actix_worker_is_logged_once() {
    let logs = Logs::all_threads();
    let shared = Gate::per_ip("77/day").unwrap();
    run_workers(move || shared.clone()).await;
    assert!(!logs.contains("once per worker"));

    run_workers(|| Gate::per_ip("77/day").unwrap()).await;
    assert_logged_once(&logs, "once per worker", "before HttpServer::new");
}
