//! Look-ups, which are requests to `check.lua`.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use redis::{Value, from_redis_value};

use super::script::FilterScript;
use crate::algorithms::filter::{Id, Shape};
use crate::filter::state::{FilterState, Lookup};
use crate::store::redis::{Script, SharesScript};
use crate::values::store_error::StoreError;

static SCRIPT: Script = Script::new(concat!(include_str!("table.lua"), include_str!("check.lua")));

// The script's verdicts. Any other says that the filter is unbuilt.
const ABSENT: i64 = 0;
const MAYBE: i64 = 1;
const REBUILDING: i64 = 2;
/// Stands in place of the number of hashes, which is at most 60.
const CUCKOO: u8 = 255;

/// Looks ids up in one filter.
pub(super) struct Checker {
    script: FilterScript,
    /// The shape that the table had at the last look-up. The script checks it, so it may be out of date.
    shape: Mutex<Shape>,
}

impl Checker {
    pub(super) fn new(script: FilterScript, expected: Shape) -> Self {
        Self { script, shape: Mutex::new(expected) }
    }

    /// With `verify`, the filter's state is established even if its table has the id.
    pub(super) async fn check(&self, id: Id, verify: bool) -> Result<Lookup, StoreError> {
        let FilterScript { redis, keys } = &self.script;
        redis.check(&keys[0]).transpose()?;
        let ask = |shape| redis.send(Check { keys: keys.clone(), id, verify, shape });
        let (began, expected) = (Instant::now(), *self.shape.lock());
        let mut answer = ask(expected).await?;
        if let Answer::OtherShape(shape) = answer {
            *self.shape.lock() = shape;
            answer = Box::pin(redis.by_deadline(began, ask(shape))).await?;
        }
        Ok(match answer {
            Answer::Found(lookup) => lookup,
            Answer::OtherShape(_) => Lookup::unsure(FilterState::Rebuilding),
        })
    }
}

struct Check {
    keys: Arc<[Vec<u8>; 4]>,
    id: Id,
    verify: bool,
    shape: Shape,
}

enum Answer {
    Found(Lookup),
    /// The table has this shape, so the request's offsets meant nothing.
    OtherShape(Shape),
}

impl SharesScript for Check {
    type Reply = Answer;

    fn script() -> &'static Script {
        &SCRIPT
    }

    fn own_keys(&self) -> impl Iterator<Item = &[u8]> {
        self.keys[..2].iter().map(Vec::as_slice)
    }

    fn write_args(&self, out: &mut Vec<u8>) {
        let write_offset = |out: &mut Vec<u8>, offset: u64| {
            out.extend(itoa::Buffer::new().format(offset).as_bytes());
            out.push(0);
        };
        let hashes =
            if let Shape::Bloom { hashes, .. } = self.shape { hashes as u8 } else { CUCKOO };
        out.push(self.verify.into());
        out.extend((self.shape.bytes() as u32).to_le_bytes());
        out.extend([hashes, 0, 0]);
        let start = out.len();
        match self.shape {
            Shape::Bloom { bits, hashes } => {
                self.id.bits(bits, hashes).for_each(|bit| write_offset(out, bit));
            }
            Shape::Cuckoo { buckets } => {
                let fingerprint = self.id.fingerprint(buckets);
                out.extend(fingerprint.to_bytes());
                fingerprint.ranges().as_flattened().iter().for_each(|at| write_offset(out, *at));
            }
        }
        let length = (out.len() - start) as u16;
        out[start - 2..start].copy_from_slice(&length.to_le_bytes());
    }

    fn reply(items: &mut impl Iterator<Item = Value>) -> Option<Answer> {
        Some(Answer::Found(match items.next()? {
            Value::Int(ABSENT) => Lookup::ready(false),
            Value::Int(MAYBE) => Lookup::ready(true),
            Value::Int(REBUILDING) => Lookup::unsure(FilterState::Rebuilding),
            Value::Int(_) => Lookup::unsure(FilterState::Unbuilt),
            shape => {
                let (bytes, hashes): (u32, u8) = from_redis_value(shape).ok()?;
                return Shape::stored(bytes, (hashes != CUCKOO).then_some(hashes))
                    .map(Answer::OtherShape);
            }
        }))
    }
}
