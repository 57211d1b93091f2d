//! Our side and the peers, each connected to Redis. All are set to fail rather than fall back, so
//! no verdict comes from an outage.

use std::convert::Infallible;
use std::sync::Arc;

use actix_extensible_rate_limit::backend::redis::RedisBackend;
use actix_extensible_rate_limit::backend::{Backend, SimpleInput};
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Response, StatusCode, Uri};
use limiter_core::{Gate, OnOutage, Quota, Redis, RedisLimiter, StoreConfig};
use limiter_testkit::RedisServer;
use limiter_tower::GateLayer;
use redis::aio::{ConnectionManager, MultiplexedConnection};
use tower::{Layer, Service, ServiceExt};
use tower_rate_tier::storage::{Storage, StorageKey};
use tower_rate_tier::{OnStorageError, RateTier, RedisStorage, TierIdentity, TierLimitLayer};

use super::drive::Client;
use crate::groups::Load;
use crate::groups::tower::{CLIENT, handler};

pub(super) const RATE_TIER: &str = "tower-rate-tier";
pub(super) const RATE_TIER_PLAIN: &str = "tower-rate-tier, plain";
pub(super) const FIXED_WINDOW: &str = "actix-extensible-rate-limit";

pub(crate) fn store(server: &RedisServer) -> Redis {
    let config = StoreConfig::url(server.url(), "bench").on_outage(OnOutage::Refuse);
    Redis::new(config).expect("a valid store")
}

pub(super) async fn limiter(server: &RedisServer, load: Load) -> RedisLimiter {
    RedisLimiter::new(&store(server), "api", load.quota()).expect("a valid name").lease(false)
}

impl Client for RedisLimiter {
    async fn admits(&self, key: &str) -> bool {
        self.check(key).await.expect("Redis answers").is_allowed()
    }
}

/// A limiter whose permits are dropped at once.
pub(super) struct Permits(pub(super) RedisLimiter);

pub(super) async fn permits(server: &RedisServer, quota: Quota) -> Permits {
    Permits(RedisLimiter::new(&store(server), "permits", quota).expect("a valid name").lease(false))
}

impl Client for Permits {
    async fn admits(&self, key: &str) -> bool {
        self.0.acquire(key).await.is_ok()
    }
}

struct Tiered<S> {
    storage: S,
    quota: tower_rate_tier::Quota,
}

pub(super) async fn rate_tier(server: &RedisServer, load: Load) -> impl Client + use<> {
    let connection = ConnectionManager::new(client(server)).await.expect("Redis answers");
    Tiered { storage: RedisStorage::new(connection), quota: load.rate_tier_quota() }
}

pub(super) async fn rate_tier_plain(server: &RedisServer, load: Load) -> impl Client + use<> {
    Tiered { storage: plain_storage(multiplexed(server).await), quota: load.rate_tier_quota() }
}

/// It neither hashes its keys nor reconnects.
fn plain_storage(connection: MultiplexedConnection) -> RedisStorage<MultiplexedConnection> {
    RedisStorage::new(connection).plain_user_ids()
}

pub(crate) async fn multiplexed(server: &RedisServer) -> MultiplexedConnection {
    client(server).get_multiplexed_async_connection().await.expect("Redis answers")
}

pub(super) fn client(server: &RedisServer) -> redis::Client {
    redis::Client::open(server.url()).expect("a valid URL")
}

impl<S: Storage> Client for Tiered<S> {
    async fn admits(&self, key: &str) -> bool {
        // The storage ignores the time that it is given, and reads Redis's.
        let check = self.storage.check_and_update(StorageKey::new(key, "all"), &self.quota, 1, 0);
        check.await.expect("Redis answers").is_ok()
    }
}

struct FixedWindow {
    backend: RedisBackend,
    load: Load,
}

pub(super) async fn fixed_window(server: &RedisServer, load: Load) -> impl Client + use<> {
    let client = redis_0_26::Client::open(server.url()).expect("a valid URL");
    let connection = client.get_connection_manager().await.expect("Redis answers");
    FixedWindow { backend: RedisBackend::builder(connection).build(), load }
}

impl Client for FixedWindow {
    async fn admits(&self, key: &str) -> bool {
        let Load { refill, burst, .. } = self.load;
        let input =
            SimpleInput { interval: refill * burst, max_requests: burst.into(), key: key.into() };
        self.backend.request(input).await.expect("Redis answers").0.is_allowed()
    }
}

/// A tower service under two limits for each client and one for all.
struct Layered<S>(S);

pub(super) async fn gate_layer(server: &RedisServer, load: Load) -> impl Client + use<> {
    let quota =
        format!("rate = '1/{}s', burst = {}, lease = false", load.refill.as_secs(), load.burst);
    let file = format!(
        r#"
        store = {{ url = "{url}", prefix = "bench", on_outage = "refuse" }}
        limits.first = {{ {quota}, key = "header:{CLIENT}" }}
        limits.second = {{ {quota}, key = "header:{CLIENT}" }}
        limits.everyone = {{ {quota}, key = "global" }}
        routes."*".limits = ["first", "second", "everyone"]
        "#,
        url = server.url(),
    );
    Layered(GateLayer::new(&Gate::from_toml(&file).expect("a valid file")).layer(handler()))
}

pub(super) async fn rate_tier_layers(server: &RedisServer, load: Load) -> impl Client + use<> {
    let connection = multiplexed(server).await;
    let layer = |tier: &'static str, identify: fn(&HeaderMap) -> Option<&str>| {
        let storage = Arc::new(plain_storage(connection.clone()));
        let tiers = RateTier::builder().tier(tier, load.rate_tier_quota()).storage(storage);
        TierLimitLayer::new(tiers.build())
            .on_storage_error(OnStorageError::Deny)
            .identifier_fn(move |headers| Some(TierIdentity::new(identify(headers)?, tier)))
    };
    let by_client = |tier| layer(tier, |headers| headers.get(CLIENT)?.to_str().ok());
    let layers = (by_client("first"), by_client("second"), layer("everyone", |_| Some("")));
    Layered(layers.layer(handler()))
}

impl<S, B> Client for Layered<S>
where
    S: Service<Request, Response = Response<B>, Error = Infallible, Future: Send>,
    S: Clone + Send + Sync + 'static,
{
    async fn admits(&self, key: &str) -> bool {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = Uri::from_static("/products");
        request.headers_mut().insert(CLIENT, HeaderValue::from_str(key).expect("a plain key"));
        let Ok(response) = self.0.clone().oneshot(request).await;
        assert!(response.headers().contains_key("x-ratelimit-remaining"), "no limit was asked");
        response.status() == StatusCode::OK
    }
}
