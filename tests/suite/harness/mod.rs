//! A test is an `async fn` that takes a [`Rig`], listed in [`cases!`]. It builds a gate, serves a
//! [`Site`] behind it, and steers the one handler with the headers of a [`Request`].

#[macro_use]
mod typed;

mod client;
mod handler;
mod on_actix;
mod on_axum;
mod server;
mod site;

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use limiter_testkit::{RedisServer, avoid_period_end, eventually_async};
use limiter_tower::{
    Backend, CalendarUnit, ClientConfig, Config, Gate, GateBuilder, Limiter, ManualClock, Quota,
    StoreConfig,
};

pub(crate) use self::client::{Client, Request, Response, at_once, in_turn};
pub(crate) use self::handler::Ending;
pub(crate) use self::server::Server;
pub(crate) use self::site::{Endpoint, Layer, Site, Socket};

/// Generous, because the machine may be loaded; only a broken test waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
pub(crate) const SECOND: Duration = Duration::from_secs(1);

/// Runs each function once per framework, on the stores named first.
macro_rules! cases {
    (memory: $($test:ident),+ $(,)?) => {
        $(cases!(@ $test: axum Axum Memory, actix Actix Memory);)+
    };
    (redis: $($test:ident),+ $(,)?) => {
        $(cases!(@ $test: axum_redis Axum Redis, actix_redis Actix Redis);)+
    };
    (both_stores: $($test:ident),+ $(,)?) => {
        $(cases!(@ $test: axum Axum Memory, actix Actix Memory,
            axum_redis Axum Redis, actix_redis Actix Redis);)+
    };
    (tower_on_both_stores: $($test:ident),+ $(,)?) => {
        $(cases!(@ $test: memory Axum Memory, redis Axum Redis);)+
    };
    (@ $test:ident: $($name:ident $framework:ident $store:ident),+) => {
        mod $test {
            use crate::harness::{Framework, Rig, Store};
            $(
                #[tokio::test]
                async fn $name() {
                    super::$test(&Rig::new(Framework::$framework, Store::$store)).await;
                }
            )+
        }
    };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framework {
    Axum,
    Actix,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Store {
    Memory,
    Redis,
}

/// One framework, one store and a clock that stands still.
///
/// Redis keeps its own time, so tests on it use rates that refill nothing while they run.
pub(crate) struct Rig {
    pub(crate) framework: Framework,
    pub(crate) time: ManualClock,
    number: u32,
    redis: Option<RedisServer>,
}

impl Rig {
    pub(crate) fn new(framework: Framework, store: Store) -> Self {
        static RIGS: AtomicU32 = AtomicU32::new(0);
        let redis = (store == Store::Redis).then(RedisServer::start);
        let number = RIGS.fetch_add(1, Ordering::Relaxed);
        Self { framework, time: ManualClock::new(), number, redis }
    }

    /// A name that is no part of any other rig's.
    pub(crate) fn unique(&self, stem: &str) -> String {
        format!("{stem}-{:05}", self.number)
    }

    pub(crate) fn kind(&self) -> Store {
        if self.redis.is_some() { Store::Redis } else { Store::Memory }
    }

    pub(crate) fn redis(&self) -> &RedisServer {
        self.redis.as_ref().expect("a case on Redis")
    }

    /// The gates of one rig share a prefix, like replicas of one service.
    pub(crate) fn store(&self) -> StoreConfig {
        StoreConfig::url(self.redis().url(), self.unique("suite")).timeout(PATIENCE)
    }

    /// `rules` is a configuration file without its `[store]`.
    pub(crate) fn config(&self, rules: &str) -> Config {
        let config = Config::from_toml(rules).unwrap_or_else(|error| panic!("{error}"));
        if self.redis.is_some() { config.store(self.store()) } else { config }
    }

    pub(crate) fn builder(&self, rules: &str) -> GateBuilder {
        Gate::builder().config(self.config(rules)).clock(self.time.clock())
    }

    pub(crate) fn gate(&self, rules: &str) -> Gate {
        build(self.builder(rules))
    }

    /// Serves every path behind a gate with these rules.
    pub(crate) fn serve(&self, rules: &str) -> Server {
        self.serve_built(self.builder(rules))
    }

    /// Like [`serve`](Self::serve), and gives the gate.
    pub(crate) fn serve_gate(&self, rules: &str) -> (Server, Gate) {
        let gate = self.gate(rules);
        (self.serve_site(Site::behind(&gate)), gate)
    }

    /// Like [`serve`](Self::serve), and believes [`Request::client`].
    pub(crate) fn serve_behind_proxy(&self, rules: &str) -> Server {
        let client = ClientConfig::new().trusted_proxies(["127.0.0.1"]);
        self.serve_built(self.builder(rules).client(client))
    }

    /// Like [`serve`](Self::serve), and gives the backend `db`.
    pub(crate) fn serve_db(&self, rules: &str) -> (Server, Backend) {
        let gate = self.gate(rules);
        (self.serve_site(Site::behind(&gate)), gate.backend("db").unwrap())
    }

    pub(crate) fn serve_built(&self, builder: GateBuilder) -> Server {
        self.serve_site(Site::behind(&build(builder)))
    }

    pub(crate) fn serve_site(&self, site: Site) -> Server {
        Server::start(self.framework, site)
    }

    /// On Redis, waits for the new year if the old one in `zone` could end during the test.
    pub(crate) async fn avoid_new_year(&self, zone: &str) {
        if self.redis.is_some() {
            let yearly =
                Quota::calendar(1, CalendarUnit::Year).unwrap().in_time_zone(zone).unwrap();
            avoid_period_end(Limiter::new(yearly).check(()).reset_after()).await;
        }
    }

    /// Lets time pass for the gate and its store, which on Redis takes that long.
    pub(crate) async fn wait(&self, span: Duration) {
        self.time.advance(span);
        if self.redis.is_some() {
            tokio::time::sleep(span).await;
        }
    }
}

pub(crate) fn build(builder: GateBuilder) -> Gate {
    builder.build().unwrap_or_else(|error| panic!("{error}"))
}

/// Waits for the limit `only` to hold `left` for `user`: no response waits for a settlement.
pub(crate) async fn until_left(gate: &Gate, user: &str, left: u64) {
    let limit = gate.limit("only").unwrap();
    let holds = async || limit.peek(user).await.unwrap().remaining() == left;
    eventually_async(&format!("{user} has {left} left"), PATIENCE, holds).await;
}

/// Rules with one backend, named `db`, on every path. `settings` is the inside of an inline table.
pub(crate) fn one_backend(settings: &str) -> String {
    format!("backends.db = {{ {settings} }}\nroutes.'*'.backend = 'db'\n")
}

/// Rules with one limit, named `only`, on every path. `settings` is the inside of an inline table.
pub(crate) fn one_limit(settings: &str) -> String {
    format!("limits.only = {{ {settings} }}\nroutes.'*'.limits = ['only']\n")
}
