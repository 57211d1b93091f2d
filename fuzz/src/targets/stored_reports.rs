//! Whatever Redis holds as the other replicas' reports, the console shows the fleet.
//!
//! An input's first line is the list of reporters, in which `NOW` stands for the present second. The rest is the
//! report of both `a` and `b`, so that its counts are added up.

use std::cell::RefCell;
use std::time::SystemTime;

use axum::Router;
use limiter_testkit::redis::{Commands, Connection};
use limiter_testkit::{RedisServer, eventually};
use serde_json::{Value, json};

use crate::operator::{app, call_fleet, gate_on};
use crate::support::{PATIENCE, Target, lines};

pub(super) const TARGET: Target = Target {
    name: "stored_reports",
    // The gate's clock stands ten seconds after the traffic in this report.
    seeds: &[r#"a:NOW b:NOW c:NOW d:1
        {"name":"a:1","rules":"0123","changes":1,"lag_seconds":0.5,"shedding":true,"tripped":["db"],
        "traffic":[[1704067190,{"admitted":1,"refused":2,"degraded":3}]],"counted_for":60,
        "top":{"a":[{"handle":"@0123456789abcdef","label":"a","who":"10.0.0.1","admitted":900,"refused":9}]}}"#],
    check,
};

struct Rig {
    /// One console serves all inputs, as a new one's first look takes 650 ms. It is never dropped, as the rig is
    /// dropped when the thread-locals that a gate uses may be gone.
    app: &'static Router,
    raw: Connection,
    _server: RedisServer,
}

impl Rig {
    fn new() -> Self {
        let server = RedisServer::start();
        let app = Box::leak(Box::new(app(&gate_on(&server)).unwrap()));
        let mut rig = Self { app, raw: server.connection(), _server: server };
        eventually("the console reads what is planted", PATIENCE, || {
            rig.look(TARGET.seeds[0].as_bytes()) == 3
        });
        rig
    }

    /// Returns the number of replicas that the console shows, its own included.
    fn look(&mut self, input: &[u8]) -> u64 {
        let [reporters, report] = lines(input);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs().to_string();
        let reporters = String::from_utf8_lossy(reporters).replace("NOW", &now);
        for (name, value) in
            [("report:a", report), ("report:b", report), ("reporters", reporters.as_bytes())]
        {
            let () = self
                .raw
                .set_ex(format!("shop:v1:console:{name}:{{console}}"), value, 3_600)
                .unwrap();
        }
        call_fleet(self.app, "status", &Value::Null);
        call_fleet(self.app, "preview", &json!({ "action": "quota", "limit": "a", "rate": "1/s" }));
        call_fleet(self.app, "top", &Value::Null)["replicas"].as_u64().unwrap()
    }
}

fn check(input: &[u8]) {
    // The end of the thread, or of the process, stops the server.
    thread_local!(static RIG: RefCell<Rig> = Rig::new().into());
    RIG.with_borrow_mut(|rig| rig.look(input));
}
