//! What an exporter sees. A process has one recorder for each version of the facade, so each version
//! has a test binary of its own, whose one test runs these cases in turn.

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::body::Body;
use axum::http::Request;
use axum::{Router, routing::get};
use futures_util::future::select_all;
use limiter_testkit::eventually_async;
use limiter_tower::{Config, Gate, GateLayer, Outcome};
use tower::ServiceExt;

pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

const RULES: &str = "client.trusted_proxies = '127.0.0.1'
    limits.a.rate = '2/day'
    backends.db.concurrency = 4
    routes.'*' = { limits = ['a'], backend = 'db' }";

async fn ask(gates: &[&Gate], forwarded: &str) -> u16 {
    let app = Router::new().route("/", get(async || ()));
    let app = gates.iter().fold(app, |app, gate| app.layer(GateLayer::new(gate)));
    let request = Request::get("/").header("x-forwarded-for", forwarded);
    let request = request.extension(SocketAddr::from(([127, 0, 0, 1], 1))).body(Body::empty());
    app.oneshot(request.unwrap()).await.unwrap().status().as_u16()
}

#[track_caller]
fn assert_shows(page: &str, lines: &[&str]) {
    for line in lines {
        assert!(page.lines().any(|own| own == *line), "no `{line}` in:\n{page}");
    }
}

/// `install` sets the recorder, and returns what renders its page.
pub(crate) async fn run<R: Fn() -> String>(install: impl FnOnce() -> R) {
    // The recorder comes after the gate, and after its first request.
    let gate = Gate::from_toml(RULES).unwrap();
    assert_eq!(ask(&[&gate], "192.0.2.1").await, 200);
    let render = install();
    for (client, status) in [("192.0.2.1", 200), ("192.0.2.1", 429), ("unknown", 200)] {
        assert_eq!(ask(&[&gate], client).await, status);
    }
    let page = render();
    assert_shows(
        &page,
        &[
            "# HELP limiter_admitted_total Requests that reached their handler.",
            r#"limiter_admitted_total{route="*"} 2"#,
            r#"limiter_refused_total{route="*",reason="rate_limited"} 1"#,
            r#"limiter_decisions_total{limit="a",route="*",outcome="refused"} 1"#,
            r#"limiter_slots_limit{backend="db"} 4"#,
            "limiter_unreadable_addresses_total 1",
        ],
    );
    assert_eq!(page.matches("# HELP").count(), page.matches("# TYPE").count());

    let named = |name| {
        Gate::builder().name(name).config(Config::from_toml(RULES).unwrap()).build().unwrap()
    };
    assert_eq!(ask(&[&named("inner"), &named("outer")], "192.0.2.1").await, 200);
    assert_shows(
        &render(),
        &[
            r#"limiter_admitted_total{gate="inner",route="*"} 1"#,
            r#"limiter_admitted_total{gate="outer",route="*"} 1"#,
        ],
    );

    // One caller fails while another is served.
    let rules = "client.trusted_proxies = '127.0.0.1'\noverload.shed = true
        backends.db.breaker.min_calls = 3\nroutes.'/'.backend = 'db'";
    let is_abuser = std::sync::Arc::new(AtomicBool::new(false));
    let fails = is_abuser.clone();
    let builder = Gate::builder().config(Config::from_toml(rules).unwrap());
    let fair = builder
        .failure_fn(move |_| fails.load(Relaxed).then_some(Outcome::Failure))
        .build()
        .unwrap();
    for (abuser, status) in [(true, 200), (false, 200), (true, 200), (true, 503)] {
        is_abuser.store(abuser, Relaxed);
        assert_eq!(ask(&[&fair], if abuser { "192.0.2.8" } else { "192.0.2.9" }).await, status);
    }
    assert_shows(
        &render(),
        &[
            r#"limiter_over_share_total{route="/"} 1"#,
            r#"limiter_breaker_cut_off{backend="db"} 1"#,
            "limiter_shedding 0",
        ],
    );
    assert!(render().contains("\nlimiter_lag_seconds "));

    let rules = "limits.q.rate = '99/day'
        backends.vendor = { limits = 'q', retry = { attempts = 2, backoff = '1ms' } }";
    let vendor = Gate::from_toml(rules).unwrap().backend("vendor").unwrap();
    assert!(vendor.retry(|| async { Err::<(), _>(()) }).await.is_err());
    vendor.pause(Duration::from_secs(60));
    let page = render();
    assert!(page.contains(r#"limiter_retries_total{backend="vendor",outcome="granted"}"#));
    assert!(
        page.contains(r#"limiter_decisions_total{limit="q",route="backend",outcome="allowed"}"#)
    );
    assert_shows(&page, &[r#"limiter_pauses_total{backend="vendor"} 1"#]);

    // A request that loses its turn in a leaky bucket counts once, as refused.
    let rules = "client.trusted_proxies = '127.0.0.1'\nroutes.'*'.limits = 'paced'
        limits.paced = { algorithm = 'leaky_bucket', rate = '1/h', queue = 3, key = 'global' }";
    let paced = Gate::builder().name("paced").config(Config::from_toml(rules).unwrap()).build();
    let paced = [&paced.unwrap()];
    assert_eq!(ask(&paced, "192.0.2.1").await, 200);
    let clients = ["192.0.2.1", "192.0.2.1", "192.0.2.1", "192.0.2.2"];
    let (displaced, _, waiting) =
        select_all(clients.map(|client| Box::pin(ask(&paced, client)))).await;
    assert_eq!(displaced, 429);
    let decisions = r#"limiter_decisions_total{gate="paced",limit="paced",route="*",outcome="#;
    let once = ["allowed", "refused"].map(|outcome| format!(r#"{decisions}"{outcome}"}} 1"#));
    assert_shows(&render(), &[&once[0], &once[1]]);
    drop(waiting);
    assert_shows(&render(), &[&format!(r#"{decisions}"allowed"}} 4"#), &once[1]]);

    // Routes and limits that no request uses leave nothing behind.
    for round in 0..4 {
        let route = |n| format!("routes.'/r{round}/{n}'.limits = ['r{round}']\n");
        let routes: String = (1..10_000).map(route).collect();
        let rules = format!("{RULES}\nlimits.r{round}.rate = '1/s'\n{routes}");
        gate.reload(Config::from_toml(&rules).unwrap()).unwrap();
        assert!(!render().contains(&format!("r{round}")));
    }

    let is_deleted = async || !render().contains("limiter_admitted_total");
    eventually_async("the idle series is deleted", 15 * IDLE_TIMEOUT, is_deleted).await;
    assert_eq!(ask(&[&gate], "192.0.2.2").await, 200);
    let is_deleted = async || !render().contains("limiter_admitted_total");
    eventually_async("it is deleted again", 15 * IDLE_TIMEOUT, is_deleted).await;
    assert_eq!(ask(&[&gate], "192.0.2.3").await, 200);
    assert_shows(&render(), &[r#"limiter_admitted_total{route="*"} 1"#]);
}
