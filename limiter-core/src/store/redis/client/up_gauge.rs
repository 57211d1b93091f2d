//! The `store_up` series of one server.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::metrics::{self, Gauge, Labels};

/// How many stores use each server, since they all write to the same series.
static USERS: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

/// A series cannot be deleted, so it reads NaN once no store uses its server.
#[derive(Debug)]
pub(super) struct UpGauge {
    server: String,
    gauge: Gauge,
}

impl UpGauge {
    pub(super) fn new(server: String) -> Self {
        *USERS.lock().entry(server.clone()).or_default() += 1;
        Self { gauge: metrics::STORE_UP.with(&Labels::NONE.and("server", &*server)), server }
    }

    pub(super) fn set(&self, up: bool) {
        self.gauge.set(up.into());
    }
}

impl Drop for UpGauge {
    fn drop(&mut self) {
        let mut users = USERS.lock();
        match users.get_mut(&self.server) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                users.remove(&self.server);
                self.gauge.set(f64::NAN);
            }
        }
    }
}
