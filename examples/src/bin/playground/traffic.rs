//! A made-up crowd with a few abusers, which calls the gated handler in this process.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};
use std::{io, thread};

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use axum::http::request::Builder;
use fastrand::Rng;
use tower::ServiceExt;

const TICK: Duration = Duration::from_millis(20);
const USERS: [&str; 8] = ["ann", "bo", "chen", "dara", "eli", "farah", "gus", "hana"];

/// One kind of client.
struct Sender {
    /// Requests a second, given the seconds since the start.
    pace: fn(f64) -> f64,
    request: fn(&mut Rng) -> Builder,
}

const CROWD: [Sender; 8] = [
    // Visitors, who come in waves.
    Sender {
        pace: |time| 70.0 + 20.0 * (time / 9.0).sin(),
        request: |rng| visitor(rng, "/catalog"),
    },
    Sender { pace: |_| 25.0, request: |rng| visitor(rng, "/products/7") },
    // Customers of the API.
    Sender {
        pace: |_| 4.0,
        request: |rng| {
            visitor(rng, "/api/items").header("x-demo-user", USERS[rng.usize(..USERS.len())])
        },
    },
    // Recommendations, which fail now and then and get their fallback.
    Sender {
        pace: |_| 20.0,
        request: |rng| {
            let status = if rng.u8(..3) == 0 { "500" } else { "200" };
            visitor(rng, "/recommendations/7").header("x-demo-status", status)
        },
    },
    // A scraper, which rests between its runs.
    Sender {
        pace: |time| if time % 50.0 < 32.0 { 190.0 } else { 15.0 },
        request: |_| from([203, 0, 113, 66], "/catalog"),
    },
    // Someone who guesses passwords.
    Sender {
        pace: |_| 3.0,
        request: |_| from([203, 0, 113, 9], "/login").method("POST").header("x-demo-status", "401"),
    },
    // A customer's script in a loop.
    Sender {
        pace: |_| 9.0,
        request: |_| from([198, 51, 100, 240], "/api/items").header("x-demo-user", "batch-job"),
    },
    // A leaked key.
    Sender {
        pace: |_| 2.0,
        request: |rng| visitor(rng, "/search").header("x-api-key", "made-up-key"),
    },
];

fn from(address: [u8; 4], path: &str) -> Builder {
    Request::get(path).extension(SocketAddr::from((Ipv4Addr::from(address), 50_000)))
}

/// The addresses are among those that are reserved for examples. A few are much busier than the rest.
fn visitor(rng: &mut Rng, path: &str) -> Builder {
    from([198, 51, 100, 200_f64.powf(rng.f64()) as u8], path)
}

/// Calls `app` from a thread of its own, until the process ends.
pub(crate) fn start(app: Router) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    thread::Builder::new()
        .name("traffic".into())
        .spawn(move || runtime.block_on(send(app)))
        .map(drop)
}

async fn send(app: Router) {
    let (began, mut rng) = (Instant::now(), Rng::new());
    loop {
        tokio::time::sleep(TICK).await;
        for Sender { pace, request } in CROWD {
            // Rounding at random keeps the pace.
            for _ in
                0..(pace(began.elapsed().as_secs_f64()) * TICK.as_secs_f64() + rng.f64()) as usize
            {
                let request =
                    request(&mut rng).body(Body::empty()).expect("the crowd's requests are valid");
                let response = app.clone().oneshot(request);
                tokio::spawn(async move {
                    let Ok(response) = response.await;
                    drop(axum::body::to_bytes(response.into_body(), usize::MAX).await);
                });
            }
        }
    }
}
