//! Paced clients.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::http::request::Builder;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep_until, timeout};

use crate::Error;
use crate::flows::Bound;
use crate::service::{REPLICAS, USER_HEADER};

/// A request that takes longer is stuck, which fails the run.
const STUCK: Duration = Duration::from_secs(120);
/// How long a client that leaves stays.
const LEAVES_AFTER: Duration = Duration::from_millis(40);
/// The connections of each flow, which are spread evenly over the fleet.
pub(crate) const CONNECTIONS: usize = 3 * REPLICAS;
/// The part of the run in which the flooder is at work.
pub(crate) const FLOOD: Range<f64> = 0.4..0.5;
pub(crate) const ABUSER: &str = "abuser";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Client {
    /// One key, asking for more than its quota.
    Greedy(Bound),
    /// A new key for each request.
    Stranger,
    /// A new key for each request, only during the [`FLOOD`].
    Flooder,
    /// A new key for each request, and hangs up before the answer is complete.
    Leaver,
    /// One key, and hangs up before the answer is complete.
    Abuser,
}

/// Requests of one kind.
pub(crate) struct Flow {
    pub(crate) path: &'static str,
    pub(crate) client: Client,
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
        Self { path, client, per_second, tally: Mutex::default() }
    }

    /// Runs the `nth` of the flow's connections.
    pub(crate) async fn run(
        &self,
        nth: usize,
        server: SocketAddr,
        run: Range<Instant>,
    ) -> Result<(), Error> {
        let part = if self.client == Client::Flooder { FLOOD } else { 0.0..1.0 };
        let [start, end] =
            [part.start, part.end].map(|own| run.start + (run.end - run.start).mul_f64(own));
        sleep_until(start).await;
        let gap = Duration::from_secs(1) / self.per_second;
        let mut pace = interval_at(start + gap * nth as u32, gap * CONNECTIONS as u32);
        pace.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut connection = connect(server).await?;
        let leaves = matches!(self.client, Client::Leaver | Client::Abuser);
        while pace.tick().await < end {
            self.tally.lock().sent += 1;
            let request = Request::get(self.path).header(USER_HEADER, self.user());
            let answer = exchange(&mut connection, request, String::new());
            let answer = timeout(if leaves { LEAVES_AFTER } else { STUCK }, answer).await;
            match answer.ok().transpose()?.map(|(status, _)| status.as_u16()) {
                Some(200) => self.tally.lock().passed += 1,
                Some(429 | 503) => self.tally.lock().refused += 1,
                Some(403) if self.client == Client::Abuser => self.tally.lock().refused += 1,
                Some(status) => return Err(format!("{} answered {status}", self.path).into()),
                None if leaves => {
                    self.tally.lock().left += 1;
                    connection = connect(server).await?;
                }
                None => return Err(format!("{} did not answer", self.path).into()),
            }
        }
        Ok(())
    }

    fn user(&self) -> String {
        static STRANGERS: AtomicU64 = AtomicU64::new(0);
        match self.client {
            Client::Greedy(_) => "greedy".into(),
            Client::Abuser => ABUSER.into(),
            _ => STRANGERS.fetch_add(1, Relaxed).to_string(),
        }
    }
}

pub(crate) async fn exchange(
    connection: &mut SendRequest<String>,
    request: Builder,
    body: String,
) -> Result<(StatusCode, Bytes), Error> {
    connection.ready().await?;
    let response = connection.send_request(request.header("host", "soak.test").body(body)?).await?;
    Ok((response.status(), response.collect().await?.to_bytes()))
}

pub(crate) async fn connect(server: SocketAddr) -> Result<SendRequest<String>, Error> {
    let socket = TokioIo::new(TcpStream::connect(server).await?);
    let (sender, connection) = http1::handshake(socket).await?;
    tokio::spawn(connection);
    Ok(sender)
}
