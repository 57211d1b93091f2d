//! Calls of Lua scripts other than the buckets'.

use std::sync::OnceLock;

use redis::{Cmd, ToRedisArgs, cmd};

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

    pub(crate) fn call(&'static self) -> ScriptCall {
        ScriptCall { script: self, keys: Vec::new(), args: Vec::new(), with_source: false }
    }
}

/// Its keys must share one hash tag.
#[derive(Debug)]
pub(crate) struct ScriptCall {
    script: &'static Script,
    pub(super) keys: Vec<Vec<u8>>,
    args: Vec<Vec<u8>>,
    pub(super) with_source: bool,
}

impl ScriptCall {
    pub(crate) fn key(mut self, key: impl AsRef<[u8]>) -> Self {
        self.keys.push(key.as_ref().to_owned());
        self
    }

    pub(crate) fn arg(mut self, arg: impl ToRedisArgs) -> Self {
        arg.write_redis_args(&mut self.args);
        self
    }

    pub(super) fn command(&self) -> Cmd {
        let Script { source, hash } = self.script;
        let hash =
            || hash.get_or_init(|| redis::Script::new(source).get_hash().to_owned()).as_str();
        let (name, script) = if self.with_source { ("EVAL", *source) } else { ("EVALSHA", hash()) };
        cmd(name).arg(script).arg(self.keys.len()).arg(&self.keys).arg(&self.args).take()
    }
}
