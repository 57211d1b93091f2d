//! No header of a vendor's pauses a backend for longer than its cap.

use std::convert::Infallible;
use std::time::Duration;

use axum::http::{Request, Response};
use limiter_tower::{Backend, BackendConfig, BackendLayer, ManualClock};
use tower::{Layer, ServiceExt, service_fn};

use crate::support::{Target, block_on, lines};

pub(super) const TARGET: Target = Target {
    name: "vendor",
    seeds: &[
        "120\n\n\n",
        "Sun, 06 Nov 2033 08:49:41 GMT\nSunday, 06-Nov-33 08:49:37 GMT\n\n",
        "\n\n\"a\";r=0;t=5, remaining=0, reset=2014879867\n6m0.5s",
    ],
    check,
};

fn check(input: &[u8]) {
    let headers = ["retry-after", "date", "ratelimit", "x-ratelimit-reset"]
        .into_iter()
        .zip(lines::<4>(input));
    let head = Response::builder().status(429).header("x-ratelimit-remaining", 0);
    let head = headers.fold(head, |head, (name, value)| head.header(name, value));
    let Ok(answer) = head.body(String::new()) else { return };
    let vendor =
        Backend::with_clock("vendor", BackendConfig::new(), ManualClock::new().clock()).unwrap();
    let client = service_fn(move |_| std::future::ready(Ok::<_, Infallible>(answer.clone())));
    let request = Request::post("/").body(String::new()).unwrap();
    block_on(BackendLayer::new(&vendor).layer(client).oneshot(request)).unwrap();
    assert!(vendor.paused_for() <= Some(Duration::from_secs(310)));
}
