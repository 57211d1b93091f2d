//! The script on a real server whose time the tests set.

use limiter_testkit::RedisServer;
use redis::{Cmd, Commands, Connection, Value};

use super::action::{Action, Step};
use super::batch::{Batch, Readings, SOURCE};
use crate::store::redis::key::{EncodedKey, StoredKey};
use crate::values::quota::Ticks;

/// Reads the time from the key `now` and expires keys by it, a millisecond early as Redis may.
const PRELUDE: &str = r"
local real = redis.call
local clock = real('GET', 'now')
local redis = { pcall = redis.pcall, call = function(name, ...)
  if name == 'TIME' then return { clock:sub(1, -7), clock:sub(-6) } end
  if name == 'MGET' then
    for _, key in ipairs({ ... }) do
      local expiry = real('HGET', 'expiries', key)
      if expiry and expiry - 1000 <= tonumber(clock) then real('DEL', key) end
    end
    return real(name, ...)
  end
  local reply, key, seconds = real(name, ...), ...
  if name == 'SETEX' then
    real('PERSIST', key)
    real('HSET', 'expiries', key, string.format('%.0f', clock + seconds * 1000000))
  else
    real('HDEL', 'expiries', key)
  end
  return reply
end }
";

/// Microseconds, with more digits than Lua prints.
pub(super) const START: u64 = 1_812_345_678_901_234;
pub(super) const MICROS: u64 = 1_000_000;

pub(super) struct Store {
    pub(super) connection: Connection,
    /// Microseconds.
    pub(super) now: u64,
}

impl Store {
    pub(super) fn emptied(server: &RedisServer) -> Self {
        let mut connection = server.connection();
        redis::cmd("FLUSHALL").exec(&mut connection).unwrap();
        Self { connection, now: START }
    }

    pub(super) fn run(&mut self, batch: &Batch) -> Vec<Readings> {
        batch.readings(&self.eval(SOURCE, |eval| batch.command(eval))).unwrap().collect()
    }

    /// Runs the script `source`. `command` completes the call from its first two words.
    pub(super) fn eval(
        &mut self,
        source: &str,
        command: impl FnOnce((&str, &str)) -> Cmd,
    ) -> Value {
        let () = self.connection.set("now", self.now).unwrap();
        command(("EVAL", &format!("{PRELUDE}{source}"))).query(&mut self.connection).unwrap()
    }

    /// The backlog that `action` finds in the first key.
    pub(super) fn apply(&mut self, action: Action) -> Ticks {
        let mut batch = Batch::default();
        batch.push(&[Step { key: key(0), action }]);
        self.run(&batch)[0][0].backlog
    }

    /// When the key expires, if it exists.
    pub(super) fn expiry(&mut self, index: usize) -> Option<u64> {
        let key = key(index);
        let exists: bool = self.connection.exists(key.as_bytes()).unwrap();
        let expiry: Option<u64> = self.connection.hget("expiries", key.as_bytes()).unwrap();
        exists.then(|| expiry.expect("every key has an expiry"))
    }
}

pub(super) fn key(index: usize) -> StoredKey {
    StoredKey::new("test:", &EncodedKey::of(index))
}
