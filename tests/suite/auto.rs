//! `concurrency = "auto"` over sockets. Its decisions are tested in the core's simulations.

use limiter_testkit::allow_open_files;

use crate::harness::{Rig, one_backend};

cases!(memory: a_thousand_visitors_at_an_idle_backend_all_run_at_once);

/// The clock stands still, so the visitors come at one instant.
async fn a_thousand_visitors_at_an_idle_backend_all_run_at_once(rig: &Rig) {
    // Both ends of each connection are in this process, which other tests share.
    allow_open_files(8_192);
    let server = rig.serve(&one_backend("concurrency = 'auto'"));
    let mut visitors = Vec::new();
    for number in 0..1_000 {
        visitors.push(server.begin(server.get("/").user(&format!("{number}")).hold("all")).await);
    }
    server.handler.until("all are running", |seen| seen.running == 1_000).await;
    server.handler.release("all");
    for visitor in visitors {
        assert_eq!(visitor.response().await.status, 200);
    }
}
