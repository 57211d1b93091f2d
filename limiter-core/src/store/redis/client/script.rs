//! A Lua script, and a call of one that is shared with no other request.

use std::sync::OnceLock;

use redis::{Cmd, ToRedisArgs, Value};

use super::batchable::Batchable;

/// A script, sent by its hash unless the server lacks it.
#[derive(Debug)]
pub(crate) struct Script {
    source: &'static str,
    hash: OnceLock<String>,
}

impl Script {
    pub(crate) const fn new(source: &'static str) -> Self {
        Self { source, hash: OnceLock::new() }
    }

    /// The `keys` must share a cluster slot.
    pub(crate) fn call(&'static self, keys: &[impl AsRef<[u8]>]) -> ScriptCall {
        let keys = keys.iter().map(|key| key.as_ref().to_owned()).collect();
        ScriptCall { script: self, keys, args: Vec::new() }
    }

    /// The first two words of a call.
    pub(crate) fn eval(&self, with_source: bool) -> (&str, &str) {
        let hash = || redis::Script::new(self.source).get_hash().to_owned();
        if with_source { ("EVAL", self.source) } else { ("EVALSHA", self.hash.get_or_init(hash)) }
    }
}

/// The keys and arguments of one call.
#[derive(Debug)]
pub(crate) struct ScriptCall {
    script: &'static Script,
    keys: Vec<Vec<u8>>,
    args: Vec<Vec<u8>>,
}

impl ScriptCall {
    pub(crate) fn arg(mut self, arg: impl ToRedisArgs) -> Self {
        arg.write_redis_args(&mut self.args);
        self
    }
}

impl Batchable for ScriptCall {
    type Batch = ();
    type Reply = Value;

    const SHARES_CALLS: bool = false;
    const ERRORS_ARE_OUTAGES: bool = false;

    fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.keys.iter().map(Vec::as_slice)
    }

    fn join(&self, (): &mut ()) -> bool {
        true
    }

    fn command(&self, (): &(), with_source: bool) -> Cmd {
        let eval = self.script.eval(with_source);
        Cmd::new().arg(eval).arg(self.keys.len()).arg(&self.keys).arg(&self.args).take()
    }

    fn replies((): &(), value: Value) -> Option<impl Iterator<Item = Value>> {
        Some(std::iter::once(value))
    }
}
