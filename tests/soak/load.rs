//! Paced clients.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

use crate::Error;
use crate::service::USER_HEADER;

/// A request that takes longer is stuck, which fails the run.
const STUCK: Duration = Duration::from_secs(120);
/// How long a client that leaves stays.
const PATIENCE: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Client {
    /// One key, asking for more than its quota.
    Greedy,
    /// A new key for each request.
    Stranger,
    /// A new key for each request, and hangs up before the answer is complete.
    Leaver,
}

/// Requests of one kind.
pub(crate) struct Flow {
    pub(crate) path: &'static str,
    pub(crate) client: Client,
    pub(crate) connections: u32,
    per_second: u32,
    pub(crate) tally: Mutex<Tally>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub(crate) sent: u64,
    pub(crate) passed: u64,
    pub(crate) refused: u64,
    pub(crate) left: u64,
}

impl Flow {
    pub(crate) fn new(path: &'static str, client: Client, per_second: u32) -> Self {
        Self { path, client, connections: 8, per_second, tally: Mutex::default() }
    }

    /// Runs the `nth` of the flow's connections.
    pub(crate) async fn run(
        &self,
        nth: u32,
        server: SocketAddr,
        end: Instant,
    ) -> Result<(), Error> {
        let gap = Duration::from_secs(1) / self.per_second;
        let mut pace = interval_at(Instant::now() + gap * nth, gap * self.connections);
        pace.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut connection = connect(server).await?;
        let patience = if self.client == Client::Leaver { PATIENCE } else { STUCK };
        while pace.tick().await < end {
            self.tally.lock().sent += 1;
            match timeout(patience, self.ask(&mut connection)).await.ok().transpose()? {
                Some(StatusCode::OK) => self.tally.lock().passed += 1,
                Some(StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) => {
                    self.tally.lock().refused += 1;
                }
                Some(status) => return Err(format!("{} answered {status}", self.path).into()),
                None if self.client == Client::Leaver => {
                    self.tally.lock().left += 1;
                    connection = connect(server).await?;
                }
                None => return Err(format!("{} did not answer", self.path).into()),
            }
        }
        Ok(())
    }

    async fn ask(&self, connection: &mut SendRequest<Empty<Bytes>>) -> Result<StatusCode, Error> {
        static STRANGERS: AtomicU64 = AtomicU64::new(1);
        let user = if self.client == Client::Greedy { 0 } else { STRANGERS.fetch_add(1, Relaxed) };
        let request = Request::get(self.path).header(USER_HEADER, user).body(Empty::new())?;
        connection.ready().await?;
        let (head, body) = connection.send_request(request).await?.into_parts();
        body.collect().await?;
        Ok(head.status)
    }
}

async fn connect(server: SocketAddr) -> Result<SendRequest<Empty<Bytes>>, Error> {
    let socket = TokioIo::new(TcpStream::connect(server).await?);
    let (sender, connection) = http1::handshake(socket).await?;
    tokio::spawn(connection);
    Ok(sender)
}
