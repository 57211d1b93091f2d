//! The demo handler and its authentication, in no framework's terms.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use limiter_core::{Identity, Usage, parse_duration};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};

pub(crate) const HELP: &str = "\
One handler answers every method and path, and counts its runs in x-served. Request headers steer it:
  x-demo-sleep: 200ms   wait before answering (at most 10min), on a connection of --pool
  x-demo-cpu: 2ms       then compute for this long (at most 10s), which blocks the worker
  x-demo-status: 500    answer with this status (200 to 599)
  x-demo-stream: 2s     trickle the body for this long (at most 10min)
  x-demo-used: 40       the real cost, reported to metered limits when the body ends
  x-demo-user: ann      the Identity, for limits keyed by user
  x-demo-plan: pro      that user's plan

/_metrics (Prometheus) and /_status (JSON) sit outside the gate.";

pub(crate) const SERVED_HEADER: &str = "x-served";
pub(crate) const CONTENT_TYPE: &str = "text/plain; charset=utf-8";

const LONGEST: Duration = Duration::from_secs(600);
/// Nothing can cancel a handler while it computes, so its bound is lower.
const LONGEST_CPU: Duration = Duration::from_secs(10);
const DRIP_EVERY: Duration = Duration::from_millis(100);

static SERVED: AtomicU64 = AtomicU64::new(0);

/// A framework's request headers.
pub(crate) trait Headers {
    /// The first line of the header `name`.
    fn first(&self, name: &str) -> Option<&[u8]>;
}

pub(crate) struct Answer {
    /// From 200 to 599.
    pub(crate) status: u16,
    /// The handler's runs in this process, this one included.
    pub(crate) served: u64,
    pub(crate) body: Body,
}

pub(crate) enum Body {
    Whole(String),
    Trickle(BoxStream<'static, Result<Bytes, Infallible>>),
}

/// The connections that handlers sleep on. Clones share them.
#[derive(Clone)]
pub(crate) struct Pool(Arc<Semaphore>);

impl Pool {
    /// Without a size, no handler ever queues.
    pub(crate) fn new(size: Option<usize>) -> Self {
        Self(Arc::new(Semaphore::new(size.unwrap_or(Semaphore::MAX_PERMITS))))
    }

    /// Queues for a connection, first come first served, and holds it for `span`.
    async fn query(&self, span: Duration) {
        let _connection = self.0.acquire().await.expect("the pool is never closed");
        sleep(span).await;
    }
}

/// Runs outside the gate. It never rejects: the handler does, once the limits are charged.
pub(crate) fn identify(headers: &impl Headers) -> Option<Identity> {
    let identity = Identity::new(user(headers).ok()??);
    Some(match plan(headers).ok()? {
        Some(plan) => identity.with_plan(plan),
        None => identity,
    })
}

pub(crate) async fn handle<E>(
    pool: &Pool,
    path: &str,
    headers: &impl Headers,
    usage: Option<Usage>,
    upload: impl Stream<Item = Result<Bytes, E>>,
) -> Answer {
    let served = SERVED.fetch_add(1, Ordering::Relaxed) + 1;
    let Script { user, pause, cpu, status, stream, used } = match drain(upload)
        .await
        .and_then(|()| Script::read(headers))
    {
        Ok(script) => script,
        Err(bad) => return Answer { status: 400, served, body: Body::Whole(format!("{bad}\n")) },
    };
    if let Some(pause) = pause {
        pool.query(pause).await;
    }
    if let Some(cpu) = cpu {
        compute(cpu);
    }
    let text = format!("path={path} user={} served={served}\n", user.unwrap_or("-"));
    let report = move || {
        if let (Some(usage), Some(used)) = (&usage, used) {
            usage.report(used);
        }
    };
    let has_body = !matches!(status, 204 | 205 | 304);
    let body = match stream {
        Some(span) if has_body => trickle(text, span, report),
        _ => {
            report();
            Body::Whole(if has_body { text } else { String::new() })
        }
    };
    Answer { status, served, body }
}

#[derive(Debug, thiserror::Error)]
enum BadRequest {
    #[error("the request's body broke off")]
    Upload,
    #[error("{name}: send {wanted}")]
    Header { name: &'static str, wanted: &'static str },
}

/// What a request's demo headers ask for.
struct Script<'a> {
    user: Option<&'a str>,
    pause: Option<Duration>,
    cpu: Option<Duration>,
    status: u16,
    stream: Option<Duration>,
    used: Option<u64>,
}

impl<'a> Script<'a> {
    fn read(headers: &'a impl Headers) -> Result<Self, BadRequest> {
        let span = |name| {
            header(headers, name, "a duration of at most 10min, such as 200ms", |text| {
                parse_duration(text).ok().filter(|span| *span <= LONGEST)
            })
        };
        let status = header(headers, "x-demo-status", "a status from 200 to 599", |text| {
            text.parse().ok().filter(|status| (200..600).contains(status))
        })?;
        let cpu =
            header(headers, "x-demo-cpu", "a duration of at most 10s, such as 2ms", |text| {
                parse_duration(text).ok().filter(|span| *span <= LONGEST_CPU)
            })?;
        plan(headers)?;
        Ok(Self {
            user: user(headers)?,
            pause: span("x-demo-sleep")?,
            cpu,
            status: status.unwrap_or(200),
            stream: span("x-demo-stream")?,
            used: header(headers, "x-demo-used", "a whole number", |text| text.parse().ok())?,
        })
    }
}

fn user(headers: &impl Headers) -> Result<Option<&str>, BadRequest> {
    name_in(headers, "x-demo-user")
}

fn plan(headers: &impl Headers) -> Result<Option<&str>, BadRequest> {
    name_in(headers, "x-demo-plan")
}

fn name_in<'a>(
    headers: &'a impl Headers,
    name: &'static str,
) -> Result<Option<&'a str>, BadRequest> {
    header(headers, name, "a name in UTF-8", |text| (!text.is_empty()).then_some(text))
}

fn header<'a, T>(
    headers: &'a impl Headers,
    name: &'static str,
    wanted: &'static str,
    parse: impl FnOnce(&'a str) -> Option<T>,
) -> Result<Option<T>, BadRequest> {
    let Some(line) = headers.first(name) else { return Ok(None) };
    str::from_utf8(line).ok().and_then(parse).map(Some).ok_or(BadRequest::Header { name, wanted })
}

/// Keeps the thread busy for `span` without yielding to the runtime.
fn compute(span: Duration) {
    let start = Instant::now();
    while start.elapsed() < span {
        std::hint::spin_loop();
    }
}

/// Reads the whole upload and keeps none of it.
async fn drain<E>(upload: impl Stream<Item = Result<Bytes, E>>) -> Result<(), BadRequest> {
    let mut upload = pin!(upload);
    while let Some(chunk) = upload.next().await {
        chunk.map_err(|_| BadRequest::Upload)?;
    }
    Ok(())
}

/// `text` at once, then a line at a time until `span` is over, then `at_end`.
fn trickle(text: String, span: Duration, at_end: impl FnOnce() + Send + 'static) -> Body {
    let end = Instant::now() + span;
    let drips = stream::unfold((Instant::now(), at_end), move |(last, at_end)| async move {
        if last >= end {
            at_end();
            return None;
        }
        let next = end.min(last + DRIP_EVERY);
        sleep_until(next).await;
        Some((Bytes::from_static(b".\n"), (next, at_end)))
    });
    Body::Trickle(stream::iter([Bytes::from(text)]).chain(drips).map(Ok).boxed())
}
