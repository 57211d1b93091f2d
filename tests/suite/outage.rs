//! What requests get while Redis is unreachable.

use std::future::{Ready, ready};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Poll};

use actix_web::dev::{Service, Transform};
use actix_web::{App, HttpResponse, HttpServer, rt, web};
use limiter_actix::GateMiddleware;
use limiter_testkit::eventually_async;
use limiter_tower::{OnOutage, StoreConfig};

use crate::harness::{
    Client, Framework, Layer, PATIENCE, Rig, SECOND, Server, Site, Store, at_once, build, one_limit,
};

cases!(redis: what_an_outage_refused_is_not_charged_afterwards,
    local_enforces_this_replicas_share,
    allow_lets_everything_pass,
    refuse_is_a_503_that_cors_decorates,
    a_limit_may_choose_for_itself,
    a_refusal_for_the_outage_charges_no_limit_in_memory,
    a_fallback_stands_in_for_the_refusal,
    a_frozen_server_holds_no_request_beyond_the_timeout,
    a_gate_built_during_an_outage_uses_redis_once_it_is_back,
);

/// A server whose Redis worked, and then died.
async fn after_redis_died(rig: &Rig, rules: &str, store: StoreConfig) -> Server {
    let gate = build(rig.builder(rules).store(store));
    gate.ready().await.unwrap();
    rig.redis().kill();
    rig.serve_site(Site::default().layers([Layer::Cors, Layer::Gate(gate)]))
}

async fn local_enforces_this_replicas_share(rig: &Rig) {
    let rules = one_limit("rate = '8/day'");
    let others = [(); 3].map(|()| rig.gate(&rules));
    for other in &others {
        other.ready().await.unwrap();
    }
    let server = after_redis_died(rig, &rules, rig.store()).await;
    assert_eq!(server.get("/").times(3).await, [200, 200, 429]);
    rig.time.advance(12 * 3_600 * SECOND);
    assert_eq!(server.get("/").times(2).await, [200, 429]);
}

async fn allow_lets_everything_pass(rig: &Rig) {
    let store = rig.store().on_outage(OnOutage::Allow);
    let server = after_redis_died(rig, &one_limit("rate = '1/day'"), store).await;
    assert_eq!(server.get("/").times(5).await, [200; 5]);
}

async fn refuse_is_a_503_that_cors_decorates(rig: &Rig) {
    let store = rig.store().on_outage(OnOutage::Refuse);
    let server = after_redis_died(rig, &one_limit("rate = '9/day'"), store).await;
    let response = server.get("/").header("origin", "https://app.example").await;
    response.assert_problem(503, "store_unavailable");
    assert!(response.number("retry-after") >= 1);
    assert!(response.header("access-control-allow-origin").is_some());
    assert_eq!(server.handler.runs(), 0);
}

async fn a_limit_may_choose_for_itself(rig: &Rig) {
    let rules = "limits.open = { rate = '1/day', on_outage = 'allow' }
                 limits.local = { rate = '2/day', on_outage = 'local' }
                 limits.closed.rate = '1/day'
                 routes.'*'.limits = ['open']
                 routes.'/local'.limits = ['local']
                 routes.'/closed'.limits = ['closed']";
    let server = after_redis_died(rig, rules, rig.store().on_outage(OnOutage::Refuse)).await;
    assert_eq!(server.get("/").times(3).await, [200; 3]);
    assert_eq!(server.get("/local").times(3).await, [200, 200, 429]);
    assert_eq!(server.get("/closed").status().await, 503);
}

async fn a_refusal_for_the_outage_charges_no_limit_in_memory(rig: &Rig) {
    let rules = "limits.own = { rate = '5/day', store = 'memory' }
                 limits.fleet = { rate = '5/day', on_outage = 'refuse' }
                 routes.'*'.limits = ['own']
                 routes.'/fleet'.limits = ['fleet']";
    let server = after_redis_died(rig, rules, rig.store()).await;
    assert_eq!(server.get("/fleet").times(3).await, [503; 3]);
    assert_eq!(server.get("/").await.left_of(), (4, 5));
}

async fn a_fallback_stands_in_for_the_refusal(rig: &Rig) {
    let rules = one_limit("rate = '9/day', on_outage = 'refuse'")
        + "routes.'*'.fallback = { status = 200, body = 'later' }";
    let server = after_redis_died(rig, &rules, rig.store()).await;
    server.get("/").await.assert_degraded("store_unavailable", "later");
}

async fn a_frozen_server_holds_no_request_beyond_the_timeout(rig: &Rig) {
    let store = rig.store().timeout(SECOND / 10);
    let server = rig.serve_built(rig.builder(&one_limit("rate = '5/day'")).store(store));
    rig.redis().freeze();
    assert_eq!(at_once(vec![server.get("/"); 10]).await, [[200; 5], [429; 5]].concat());
}

async fn a_gate_built_during_an_outage_uses_redis_once_it_is_back(rig: &Rig) {
    rig.redis().kill();
    let rules = one_limit("rate = '3/day', on_outage = 'refuse'");
    let gate = rig.gate(&rules);
    let server = rig.serve_site(Site::behind(&gate));
    assert!(gate.ready().await.is_err());
    assert_eq!(server.get("/").status().await, 503);

    rig.redis().restart();
    eventually_async("it passes", PATIENCE, async || server.get("/").status().await == 200).await;
    assert_eq!(rig.serve(&rules).get("/").await.left_of(), (1, 3));
}

/// Once set, it ends the next worker that asks its app whether it is ready.
#[derive(Default, Clone)]
struct Doom(Arc<AtomicBool>);

struct Doomed<S>(S, Doom);

impl<S: Service<R>, R> Transform<S, R> for Doom {
    type Response = S::Response;
    type Error = S::Error;
    type Transform = Doomed<S>;
    type InitError = ();
    type Future = Ready<Result<Doomed<S>, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        ready(Ok(Doomed(service, self.clone())))
    }
}

impl<S: Service<R>, R> Service<R> for Doomed<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        if self.1.0.swap(false, Ordering::Relaxed) {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new("doomed"));
        }
        self.0.poll_ready(cx)
    }

    fn call(&self, request: R) -> S::Future {
        self.0.call(request)
    }
}

#[actix_web::test]
async fn redis_stays_in_use_when_actix_workers_are_lost() {
    const WORKERS: usize = 2;
    let rig = Rig::new(Framework::Actix, Store::Redis);
    let rules = one_limit("rate = '100/day', on_outage = 'refuse'");
    let gate = rig.gate(&(rules + "routes.'/knock'.exempt = true"));
    let (started, doom) = (Arc::new(AtomicUsize::new(0)), Doom::default());
    let shared = (started.clone(), doom.clone());
    let app = move || {
        shared.0.fetch_add(1, Ordering::Relaxed);
        let app = App::new().default_service(web::to(HttpResponse::Ok));
        app.wrap(GateMiddleware::new(&gate)).wrap(shared.1.clone())
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = Client::Tcp(listener.local_addr().unwrap());
    let server = HttpServer::new(app).workers(WORKERS).disable_signals();
    let server = server.listen(listener).unwrap().run();
    let handle = server.handle();
    rt::spawn(server);

    let mut left = 100;
    for lost in 0..=WORKERS {
        if lost > 0 {
            doom.0.store(true, Ordering::Relaxed);
            // Actix notices a dead worker when it hands it a connection, which may go unanswered.
            let replaced = async || {
                drop(client.get("/knock").try_send().await);
                started.load(Ordering::Relaxed) == WORKERS + lost
            };
            eventually_async("the worker is replaced", PATIENCE, replaced).await;
        }
        for _ in 0..2 * WORKERS {
            left -= 1;
            assert_eq!(client.get("/").await.left_of(), (left, 100));
        }
    }
    handle.stop(false).await;
}

async fn what_an_outage_refused_is_not_charged_afterwards(rig: &Rig) {
    let gate = rig.gate(
        "limits = { a.rate = '10/day', b = { rate = '100/day', on_outage = 'refuse' } }
         routes.'*'.limits = ['a', 'b']",
    );
    let server = rig.serve_site(crate::harness::Site::behind(&gate));
    let set_maxmemory = |bytes: u64| {
        let mut command = limiter_testkit::redis::cmd("CONFIG");
        command.arg("SET").arg("maxmemory").arg(bytes).exec(&mut rig.redis().connection()).unwrap();
    };
    assert_eq!(server.get("/").times(4).await, [200; 4]);
    set_maxmemory(1);
    assert_eq!(server.get("/").times(6).await, [503; 6]);
    set_maxmemory(0);
    gate.ready().await.unwrap();
    assert_eq!(server.get("/").await.left_of(), (5, 10));
}
