//! The one handler, and what a test can see of its work. Both frameworks only translate.

use std::collections::HashSet;
use std::io;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{maybe_done, poll_immediate, ready};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use limiter_core::{Decisions, Gate, Identity, Reply, Usage};
use tokio::sync::watch;

use super::PATIENCE;

/// The request headers that steer the handler. [`Request`](super::Request) explains each.
pub(super) mod steer {
    pub(crate) const USER: &str = "x-test-user";
    pub(crate) const PLAN: &str = "x-test-plan";
    pub(crate) const QUOTA: &str = "x-test-quota";
    pub(crate) const USED: &str = "x-test-used";
    pub(crate) const USED_LATER: &str = "x-test-used-later";
    pub(crate) const CHECK: &str = "x-test-check";
    pub(crate) const REPLY: &str = "x-test-reply";
    pub(crate) const STATUS: &str = "x-test-status";
    pub(crate) const PANIC: &str = "x-test-panic";
    pub(crate) const HOLD: &str = "x-test-hold";
    pub(crate) const STREAM: &str = "x-test-stream";
    pub(crate) const ENDING: &str = "x-test-ending";
    pub(crate) const HEADER: &str = "x-test-header";
    pub(crate) const BLOCKS: &str = "x-test-blocks";
    pub(crate) const SIZE: &str = "x-test-size";
}

#[derive(Debug, Default)]
pub(crate) struct Activity {
    /// Requests that the middleware has taken as far as it can without waiting.
    pub(crate) arrived: usize,
    /// Requests that got a response head, or were dropped without one.
    pub(crate) departed: usize,
    /// The path of each run of the handler, in order.
    pub(crate) runs: Vec<String>,
    /// Runs that have neither returned nor been dropped.
    pub(crate) running: usize,
    /// Runs that have read their request's body, if it had one.
    pub(crate) uploads_read: usize,
    released: HashSet<String>,
    checked: Option<Gate>,
}

/// What a streamed body does once it is released.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Ending {
    /// Sends `, end`.
    Clean,
    Error,
    Panic,
    /// Sends as much as the client takes.
    Never,
}

impl Ending {
    const ALL: [Self; 4] = [Self::Clean, Self::Error, Self::Panic, Self::Never];

    fn chunks(self) -> BoxStream<'static, io::Result<Bytes>> {
        match self {
            Self::Clean => stream::iter([Ok(", end".into())]).boxed(),
            Self::Error => stream::iter([Err(io::Error::other("told to fail"))]).boxed(),
            Self::Panic => panic_quietly(),
            Self::Never => stream::repeat(Bytes::from_static(&[b' '; 1 << 16])).map(Ok).boxed(),
        }
    }
}

/// Unlike `panic!`, this prints nothing.
fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("told to panic"))
}

/// What the handler was asked.
pub(super) struct Order {
    path: String,
    status: u16,
    panic: bool,
    hold: Option<String>,
    stream: Option<String>,
    ending: Ending,
    header: Option<(String, String)>,
    size: usize,
    blocks: usize,
    used: Option<u64>,
    used_later: Option<u64>,
    check: Option<String>,
    reply: Option<u16>,
    usage: Option<Usage>,
    decisions: Option<Decisions>,
}

impl Order {
    pub(super) fn read<'a>(path: &str, header: impl Fn(&str) -> Option<&'a str>) -> Self {
        let number = |name| header(name).map_or(0, |number| number.parse().unwrap());
        Self {
            path: path.to_owned(),
            status: header(steer::STATUS).map_or(200, |status| status.parse().unwrap()),
            panic: header(steer::PANIC).is_some(),
            hold: header(steer::HOLD).map(str::to_owned),
            stream: header(steer::STREAM).map(str::to_owned),
            ending: Ending::ALL[number(steer::ENDING)],
            header: header(steer::HEADER)
                .and_then(|line| line.split_once(": "))
                .map(|(name, value)| (name.to_owned(), value.to_owned())),
            size: number(steer::SIZE),
            blocks: number(steer::BLOCKS),
            used: header(steer::USED).map(|cost| cost.parse().unwrap()),
            used_later: header(steer::USED_LATER).map(|cost| cost.parse().unwrap()),
            check: header(steer::CHECK).map(str::to_owned),
            reply: header(steer::REPLY).map(|status| status.parse().unwrap()),
            usage: None,
            decisions: None,
        }
    }

    /// Adds what the gate put in the request's extensions.
    pub(super) fn with(self, usage: Option<&Usage>, decisions: Option<&Decisions>) -> Self {
        Self { usage: usage.cloned(), decisions: decisions.cloned(), ..self }
    }
}

/// What the app's authentication makes of a request.
pub(super) fn identity<'a>(header: impl Fn(&str) -> Option<&'a str>) -> Option<Identity> {
    let identity = Identity::new(header(steer::USER)?);
    let with_quota = |own: Identity, quota: &str| own.with_quota("only", quota.parse().unwrap());
    let identity = header(steer::QUOTA).into_iter().fold(identity, with_quota);
    Some(header(steer::PLAN).into_iter().fold(identity, Identity::with_plan))
}

/// The answer to the one key that [`Request::websocket`](super::Request::websocket) sends.
pub(super) const WEBSOCKET_ACCEPT: (&str, &str) =
    ("sec-websocket-accept", "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");

pub(super) struct Answer {
    pub(super) status: u16,
    pub(super) headers: Vec<(String, String)>,
    pub(super) body: Content,
}

pub(super) enum Content {
    Whole(String),
    Stream(BoxStream<'static, io::Result<Bytes>>),
}

/// Shared by a server's workers and its test.
#[derive(Debug, Default, Clone)]
pub(crate) struct Handler(Arc<watch::Sender<Activity>>);

impl Handler {
    pub(crate) fn runs(&self) -> usize {
        self.0.borrow().runs.len()
    }

    pub(crate) fn paths(&self) -> Vec<String> {
        self.0.borrow().runs.clone()
    }

    /// Names the gate whose limit `only` is charged for [`Request::check`](super::Request::check).
    pub(crate) fn checks_with(&self, gate: &Gate) {
        self.0.send_modify(|activity| activity.checked = Some(gate.clone()));
    }

    pub(super) fn gate(&self) -> Gate {
        self.0.borrow().checked.clone().expect("a call of `checks_with`")
    }

    pub(super) async fn check(&self, order: &Order) -> Result<(), Reply> {
        order.reply.map(Reply::new).map_or(Ok(()), Err)?;
        let Some(key) = &order.check else { return Ok(()) };
        let limit = self.gate().limit("only").unwrap();
        limit.check(key.as_str()).await.map(drop)
    }

    pub(super) fn arrived(&self) -> usize {
        self.0.borrow().arrived
    }

    /// Lets go every request that is, or will be, held or streamed under `name`.
    pub(crate) fn release(&self, name: &str) {
        self.0.send_modify(|activity| activity.released.extend([name.to_owned()]));
    }

    pub(crate) async fn until(&self, what: &str, holds: impl FnMut(&Activity) -> bool) {
        let mut activity = self.0.subscribe();
        let came = tokio::time::timeout(PATIENCE, activity.wait_for(holds)).await.is_ok();
        assert!(came, "still waiting for this: {what}; {:?}", *self.0.borrow());
    }

    async fn released(&self, name: &str) {
        drop(self.0.subscribe().wait_for(|activity| activity.released.contains(name)).await);
    }

    /// Watches a request's whole way through the middleware.
    pub(super) async fn escort<F: Future>(&self, response: F) -> F::Output {
        // Declared first, so that the gate has let go of the request by the time this counts it.
        let _departure = OnDrop(self, |activity| activity.departed += 1);
        // A guard, so that a request which panics at once has arrived too.
        let arrival = OnDrop(self, |activity| activity.arrived += 1);
        after_first_poll(response, || drop(arrival)).await
    }

    /// Reads the whole upload, then does as told. The body is `run N`, and `x-endpoint` names the
    /// router's choice. Each exposed decision is a header `x-left-NAME`.
    pub(super) async fn run<E>(
        &self,
        endpoint: &str,
        order: Order,
        upload: impl Stream<Item = Result<Bytes, E>>,
    ) -> Answer {
        if let Some(cost) = order.used {
            order.usage.as_ref().expect("a metered route").report(cost);
        }
        let mut number = 0;
        let _end = OnDrop(self, |activity| activity.running -= 1);
        let upload = after_first_poll(upload.try_for_each(|_| ready(Ok(()))), || {
            self.0.send_modify(|activity| {
                activity.runs.push(order.path);
                activity.running += 1;
                number = activity.runs.len();
            });
        });
        // As in many real handlers, a broken upload becomes a 500.
        let status = if upload.await.is_ok() { order.status } else { 500 };
        self.0.send_modify(|activity| activity.uploads_read += 1);
        if let Some(name) = &order.hold {
            self.released(name).await;
        }
        std::thread::sleep(std::time::Duration::from_millis(order.blocks as u64));
        if order.panic {
            panic_quietly();
        }
        let (mut text, handler) = (format!("run {number}"), self.clone());
        text += &" ".repeat(order.size.saturating_sub(text.len()));
        let body = match order.stream {
            None => Content::Whole(text),
            Some(name) => {
                let end = async move {
                    handler.released(&name).await;
                    if let Some(cost) = order.used_later {
                        order.usage.expect("a metered route").add(cost);
                    }
                    order.ending.chunks()
                };
                let start = stream::iter([Ok(text.into())]);
                Content::Stream(start.chain(stream::once(end).flatten()).boxed())
            }
        };
        let mut headers = vec![("x-endpoint".to_owned(), endpoint.to_owned())];
        headers.extend(order.header);
        for (name, decision) in order.decisions.iter().flat_map(Decisions::iter) {
            headers.push((format!("x-left-{name}"), decision.remaining().to_string()));
        }
        Answer { status, headers, body }
    }
}

/// Calls `announce` once `future` has begun to wait, so that a test which then moves the clock
/// cannot overtake it.
async fn after_first_poll<F: Future>(future: F, announce: impl FnOnce()) -> F::Output {
    let mut future = pin!(maybe_done(future));
    poll_immediate(future.as_mut()).await;
    announce();
    future.as_mut().await;
    future.take_output().expect("it has just ended")
}

struct OnDrop<'a>(&'a Handler, fn(&mut Activity));

impl Drop for OnDrop<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(self.1);
    }
}
