//! What a gate has besides its configuration: a clock, a name and the user's closures.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use futures_util::future::BoxFuture;

use crate::algorithms::breaker::Outcome;
use crate::algorithms::slots::Priority;
use crate::gate::identity::{GateHints, KeyFn, RequestHead, RequestView};
use crate::metrics::Labels;
use crate::store::memory::Digester;
use crate::values::refusal::Refusal;
use crate::values::reply::Reply;
use crate::values::time::Clock;

/// The parts of a gate that no reload changes.
pub(crate) struct Context {
    pub(crate) clock: Clock,
    pub(crate) hooks: Hooks,
    /// On every metric of the gate: its name, if it has one.
    pub(crate) labels: Labels,
    pub(crate) hints: GateHints,
    pub(crate) overload: OverloadCounts,
    /// Makes the ids of callers.
    pub(crate) digester: Digester,
}

/// For the snapshot: the requests that were shed for lag, and those refused for their caller's share.
#[derive(Default)]
pub(crate) struct OverloadCounts {
    pub(crate) shed: AtomicU64,
    pub(crate) over_share: AtomicU64,
}

impl Context {
    pub(crate) fn new(clock: Clock, hooks: Hooks, labels: Labels) -> Self {
        let (hints, overload) = (GateHints::new(&labels), OverloadCounts::default());
        Self { clock, hooks, labels, hints, overload, digester: Digester::new() }
    }
}

pub(crate) type CostFn = Arc<dyn Fn(&dyn RequestView) -> Option<u64> + Send + Sync>;
pub(crate) type FallbackFn =
    Arc<dyn Fn(RequestHead, Refusal) -> BoxFuture<'static, Option<Reply>> + Send + Sync>;
type ReplyFn = Box<dyn Fn(&Refusal, Reply) -> Reply + Send + Sync>;
type PriorityFn = Box<dyn Fn(&dyn RequestView) -> Option<Priority> + Send + Sync>;
type FailureFn = Box<dyn Fn(&Answer<'_>) -> Option<Outcome> + Send + Sync>;

/// The user's closures.
#[derive(Default)]
pub(crate) struct Hooks {
    /// By name, in lower case.
    pub(crate) keys: BTreeMap<String, KeyFn>,
    /// By the name of the limit, in lower case.
    pub(crate) costs: BTreeMap<String, CostFn>,
    pub(crate) reply: Option<ReplyFn>,
    pub(crate) priority: Option<PriorityFn>,
    pub(crate) failure: Option<FailureFn>,
    /// With the patterns of their routes, as typed.
    pub(crate) fallbacks: Vec<(String, FallbackFn)>,
}

/// A handler's answer, as the hook of [`GateBuilder::failure_fn`](crate::GateBuilder::failure_fn)
/// sees it.
pub struct Answer<'a> {
    pub(crate) backend: &'a str,
    pub(crate) status: Option<u16>,
    pub(crate) header: &'a dyn Fn(&str) -> Option<&'a [u8]>,
}

impl Answer<'_> {
    /// The name of the backend that is being judged.
    pub fn backend(&self) -> &str {
        self.backend
    }

    /// `None` if the service gave an error instead of a response. For gRPC, the HTTP status that its
    /// `grpc-status` header stands for.
    pub fn status(&self) -> Option<u16> {
        self.status
    }

    /// The first line of the header `name`, if it is UTF-8.
    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8((self.header)(&name.to_ascii_lowercase())?).ok()
    }
}

impl fmt::Debug for Answer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut answer = f.debug_struct("Answer");
        answer.field("backend", &self.backend).field("status", &self.status).finish_non_exhaustive()
    }
}
