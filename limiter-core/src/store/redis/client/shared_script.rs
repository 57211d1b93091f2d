//! Scripts that serve many independent requests in one call.
//!
//! `KEYS` has the keys of each request in turn. `ARGV[1]` has for each a byte with its number of keys, and
//! then its arguments. That byte is 0 if it has the keys of the request before it, which are not repeated.
//! The reply is a list with the items of each in turn.

use std::ops::Range;

use redis::{Cmd, Value};

use super::batchable::Batchable;
use super::script::Script;

/// The requests in one call at most, which keeps it near 0.3 ms.
const MAX_REQUESTS: usize = 128;

/// A request to such a script.
pub(crate) trait SharesScript: Send + Sized + 'static {
    type Reply: Send;

    fn script() -> &'static Script;

    /// The request's keys: at least one, all in one cluster slot.
    fn own_keys(&self) -> impl Iterator<Item = &[u8]>;

    fn write_args(&self, out: &mut Vec<u8>);

    /// Takes this request's items. `None` if they are misshapen.
    fn reply(items: &mut impl Iterator<Item = Value>) -> Option<Self::Reply>;
}

#[derive(Default)]
pub(crate) struct Requests {
    /// All keys, end to end, and where each is.
    bytes: Vec<u8>,
    keys: Vec<Range<usize>>,
    /// The index of the last request's first key.
    last: usize,
    args: Vec<u8>,
    count: usize,
}

impl Requests {
    fn keys_from(&self, first: usize) -> impl Iterator<Item = &[u8]> {
        self.keys[first..].iter().map(|key| &self.bytes[key.clone()])
    }
}

impl<R: SharesScript> Batchable for R {
    type Batch = Requests;
    type Reply = R::Reply;

    const SHARES_CALLS: bool = true;
    const ERRORS_ARE_OUTAGES: bool = false;

    fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.own_keys()
    }

    fn join(&self, batch: &mut Requests) -> bool {
        if batch.count == MAX_REQUESTS {
            return false;
        }
        let before = batch.keys.len();
        if !self.own_keys().eq(batch.keys_from(batch.last)) {
            batch.last = before;
            for key in self.own_keys() {
                batch.keys.push(batch.bytes.len()..batch.bytes.len() + key.len());
                batch.bytes.extend_from_slice(key);
            }
        }
        batch.args.push((batch.keys.len() - before) as u8);
        self.write_args(&mut batch.args);
        batch.count += 1;
        true
    }

    fn command(&self, batch: &Requests, with_source: bool) -> Cmd {
        let mut command =
            Cmd::with_capacity(batch.keys.len() + 4, batch.bytes.len() + batch.args.len() + 64);
        command.arg(R::script().eval(with_source)).arg(batch.keys.len());
        batch.keys_from(0).for_each(|key| _ = command.arg(key));
        command.arg(&batch.args).take()
    }

    fn replies(batch: &Requests, value: Value) -> Option<impl Iterator<Item = R::Reply>> {
        let mut items = value.into_sequence().ok()?.into_iter();
        let replies: Vec<_> =
            (0..batch.count).map(|_| R::reply(&mut items)).collect::<Option<_>>()?;
        items.next().is_none().then(|| replies.into_iter())
    }
}
