//! Shedding by the runtime's own lag. Lag is real time, so these gates run on the system's clock.

use futures_util::future::join_all;
use limiter_testkit::eventually_async;
use limiter_tower::{Gate, GateLayer};
use tokio::runtime::Handle;
use tower::ServiceExt;

use crate::harness::{PATIENCE, Request, Rig, Site, build};

cases!(memory:
    an_overloaded_runtime_sheds_all_but_exempt_routes_and_recovers,
    auto_implies_shedding_for_its_own_routes,
    a_handler_that_blocks_once_sheds_nothing,
);

/// Keeps 100 copies of `load` in flight, and sends `other` beside them, until `gate` has shed 500.
/// Returns the statuses of `other`.
async fn overload(gate: &Gate, load: Request, other: Request) -> Vec<u16> {
    let repeat = async |request: Request| {
        let mut statuses = Vec::new();
        while statuses.is_empty() || gate.snapshot().overload.shed < 500 {
            statuses.push(request.clone().status().await);
        }
        statuses
    };
    let clients = join_all(vec![load.blocks(20); 100].into_iter().map(repeat));
    let both = tokio::time::timeout(PATIENCE, async { tokio::join!(clients, repeat(other)) });
    let (flood, others) = both.await.expect("requests are shed");
    let flood = flood.concat();
    assert!(flood.contains(&200) && flood.iter().all(|status| [200, 503].contains(status)));
    let refused = flood.iter().chain(&others).filter(|status| **status == 503).count();
    assert!(refused as u64 >= gate.snapshot().overload.shed);
    others
}

async fn an_overloaded_runtime_sheds_all_but_exempt_routes_and_recovers(rig: &Rig) {
    let rules = "overload.shed = true\nroutes.'/healthz'.exempt = true";
    let gate = build(Gate::builder().config(rig.config(rules)));
    let server = rig.serve_site(Site::behind(&gate));
    let probes = overload(&gate, server.get("/"), server.get("/healthz")).await;
    assert!(probes.iter().all(|status| *status == 200));
    let is_served = async || server.get("/").times(20).await == [200; 20];
    eventually_async("it recovers", PATIENCE, is_served).await;
}

async fn auto_implies_shedding_for_its_own_routes(rig: &Rig) {
    let rules = "backends.db.concurrency = 'auto'\nroutes.'/db'.backend = 'db'";
    let gate = build(Gate::builder().config(rig.config(rules)));
    let server = rig.serve_site(Site::behind(&gate));
    let others = overload(&gate, server.get("/db"), server.get("/other")).await;
    assert!(others.iter().all(|status| *status == 200));
}

async fn a_handler_that_blocks_once_sheds_nothing(rig: &Rig) {
    let server = rig.serve_built(Gate::builder().shed(true));
    let (slow, others) =
        tokio::join!(server.get("/").blocks(700).status(), server.get("/").times(300));
    assert_eq!((slow, others), (200, vec![200; 300]));
}

#[tokio::test]
async fn an_idle_runtime_has_no_ticker() {
    let gate = Gate::builder().shed(true).build().unwrap();
    let app = axum::Router::new().fallback(async || ()).layer(GateLayer::new(&gate));
    let tasks = || Handle::current().metrics().num_alive_tasks();
    for _ in 0..2 {
        assert_eq!(tasks(), 0);
        let Ok(response) = app.clone().oneshot(axum::extract::Request::new(String::new())).await;
        assert_eq!((response.status().as_u16(), tasks()), (200, 1));
        eventually_async("the ticker stops", PATIENCE, async || tasks() == 0).await;
    }
}

#[tokio::test]
async fn a_loop_that_never_yields_is_not_shed() {
    let gate = Gate::builder().shed(true).build().unwrap();
    let handler = async || std::thread::sleep(std::time::Duration::from_millis(2));
    let app = axum::Router::new().fallback(handler).layer(GateLayer::new(&gate));
    for _ in 0..700 {
        let Ok(response) = app.clone().oneshot(axum::extract::Request::new(String::new())).await;
        assert_eq!(response.status(), 200);
    }
}
