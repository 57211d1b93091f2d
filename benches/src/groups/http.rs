//! What the tower and actix groups share: the clients, our gate and the way requests are sent.

use std::net::{IpAddr, SocketAddr};

use limiter_core::Gate;
use tokio::runtime::Runtime;

use super::Load;
use crate::keys::{self, Cursor};
use crate::timing::{BATCH, Batch};

pub(super) const CLIENTS: u32 = 10_000;

/// Whether an admitted response carries the quota.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Headers {
    Quota,
    None,
}

/// A limit by address on every route.
pub(super) fn gate(load: Load, headers: Headers) -> Gate {
    let responses = match headers {
        Headers::Quota => "",
        Headers::None => "[responses]\nheaders = []",
    };
    let (seconds, burst) = (load.refill.as_secs(), load.burst);
    let file = format!(
        r#"
        {responses}
        [limits.per_ip]
        rate = "1/{seconds}s"
        burst = {burst}
        [routes."*"]
        limits = ["per_ip"]
        "#
    );
    Gate::from_toml(&file).expect("a valid file")
}

/// A service of either framework, called in process.
pub(super) trait Server: 'static {
    type Response;

    /// Builds a request from `peer` and awaits its response.
    async fn call(&mut self, peer: SocketAddr) -> Self::Response;
    fn status(response: &Self::Response) -> u16;
    fn has_header(response: &Self::Response, name: &str) -> bool;
}

/// Sends each client's first request, checking that the server does the work that the row names,
/// and returns the batch that sends more.
pub(super) fn requests<S: Server>(
    runtime: Runtime,
    mut server: S,
    load: Load,
    headers: Headers,
) -> impl Batch {
    let mut clients = Cursor::new(keys::addresses(CLIENTS), 0);
    let peer = |client: &IpAddr| SocketAddr::new(*client, 40_000);
    runtime.block_on(async {
        for _ in 0..CLIENTS {
            let response = server.call(peer(clients.advance())).await;
            assert_eq!(S::status(&response), 200, "a new client was refused");
            assert_eq!(
                S::has_header(&response, "x-ratelimit-remaining"),
                headers == Headers::Quota
            );
        }
    });
    let status = if load.admitted { 200 } else { 429 };
    move || {
        runtime.block_on(async {
            let mut expected = 0;
            for _ in 0..BATCH {
                let response = std::hint::black_box(server.call(peer(clients.advance())).await);
                expected += usize::from(S::status(&response) == status);
            }
            expected
        })
    }
}
