//! Whatever Redis holds as the console's changes, a replica serves under them, can undo them, and can tell the fleet
//! of a new one.
//!
//! The input is the value. One that starts with `!` is stored as a list.

use std::cell::RefCell;

use limiter_testkit::redis::{Commands, Connection, pipe};
use limiter_testkit::{RedisServer, allow_open_files, eventually};
use limiter_tower::Gate;
use serde_json::{Value, json};

use crate::operator::{app, assert_serves, call_fleet, gate_on};
use crate::support::{PATIENCE, Target};

pub(super) const TARGET: Target = Target {
    name: "stored_changes",
    // The gate's clock stands an hour before these expire.
    seeds: &[
        r#"0123456789abcdef[
            {"id":"a1","action":"block","who":"10.0.0.0/24","reason":"a","made_ms":1,"expires_ms":1704070800000},
            {"undone":"a2","expires_ms":1704070800000}]"#,
        r#"0123456789abcdef[
            {"id":"b1","action":"quota","limit":"a","rate":"99/s","burst":5,"key":{"label":"a","handles":["@0123456789abcdef"]},"reason":"a","made_ms":1,"expires_ms":1704070800000},
            {"id":"b2","action":"quota","limit":"c","rate":"3","reason":"a","made_ms":1,"expires_ms":1704070800000}]"#,
        r#"0123456789abcdef[
            {"id":"c1","action":"allow","who":"user:ann","reason":"a","made_ms":1,"expires_ms":1704070800000},
            {"id":"c2","action":"shadow","limit":"b","reason":"a","made_ms":1,"expires_ms":1704070800000}]"#,
        r#"0123456789abcdef[
            {"id":"d1","action":"degrade","route":"GET /a/{id}","reason":"a","made_ms":1,"expires_ms":1704070800000},
            {"id":"d2","action":"breaker","backend":"db","state":"open","reason":"a","made_ms":1,"expires_ms":1704070800000}]"#,
        r#"0123456789abcdef[
            {"id":"e1","action":"reset","limit":"a","key":{"label":"a","handles":["@0123456789abcdef"]},"reason":"a","made_ms":1,"expires_ms":1704070800000}]"#,
        "0123456789abcdeé[]",
        "!a",
    ],
    check,
};

const KEY: &str = "shop:v1:console:changes:{console}";

struct Rig {
    /// It is never dropped, as the rig is dropped when the thread-locals that a gate uses may be gone.
    gate: &'static Gate,
    raw: Connection,
    _server: RedisServer,
}

impl Rig {
    fn new() -> Self {
        // The thread of each console, and its connection, outlive it by up to 400 ms.
        allow_open_files(16_384);
        let server = RedisServer::start();
        let gate = Box::leak(Box::new(gate_on(&server)));
        let mut rig = Self { gate, raw: server.connection(), _server: server };
        assert_eq!(rig.follow(TARGET.seeds[0].as_bytes()), 1, "the console reads what is planted");
        rig
    }

    fn plant(&mut self, value: &[u8]) {
        let () = match value {
            [b'!', ..] => pipe().atomic().del(KEY).rpush(KEY, value).exec(&mut self.raw),
            _ => self.raw.set_ex(KEY, value, 3_600),
        }
        .unwrap();
    }

    /// Returns the number of changes that were in force under `value`.
    fn follow(&mut self, value: &[u8]) -> usize {
        // A console remembers each change until it expires, so every input gets a new one.
        let mut new = None;
        eventually("the last console has ended", PATIENCE, || {
            self.plant(value);
            new = app(self.gate).ok();
            new.is_some()
        });
        let app = new.unwrap();
        let in_force =
            || call_fleet(&app, "changes", &Value::Null)["changes"].as_array().unwrap().clone();
        let planted = in_force();
        assert_serves(&app);
        for change in &planted {
            call_fleet(&app, "undo", &json!({ "id": change["id"] }));
        }
        call_fleet(&app, "changes", &json!({ "action": "block", "who": "192.0.2.1" }));
        assert_eq!(in_force().len(), 1);
        planted.len()
    }
}

fn check(input: &[u8]) {
    // The end of the thread, or of the process, stops the server.
    thread_local!(static RIG: RefCell<Rig> = Rig::new().into());
    RIG.with_borrow_mut(|rig| rig.follow(input));
}
