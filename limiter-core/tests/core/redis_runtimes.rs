//! A store whose runtimes stall or end in the middle of their work.

use limiter_testkit::{Fault, RedisServer, eventually};
use tokio::runtime::{Builder, Runtime};

use crate::support::shared::*;
use crate::support::{HOUR, ms, token};

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn a_runtime_that_ends_with_calls_in_flight_takes_no_other_along() {
    let (_server, proxy) = behind_proxy(Fault::None);
    let limiter = replica(strict(proxy.url()), token(1, HOUR, 100));
    let survivor = runtime();
    for left in (95..100).rev() {
        let (doomed, own) = (runtime(), limiter.clone());
        doomed.block_on(until_reachable(&limiter));
        proxy.set(Fault::Delay(ms(200)));
        doomed.spawn(async move { passes(&own, "bob", 1_000).await });
        doomed.block_on(async { tokio::time::sleep(ms(20)).await });
        drop(doomed);
        proxy.set(Fault::None);
        assert_eq!(survivor.block_on(limiter.check("ann")).unwrap().remaining(), left);
    }
}

#[test]
fn a_runtime_that_blocks_beyond_the_timeout_does_not_blame_redis() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()).timeout(ms(500)), token(1, HOUR, 100));
    runtime().block_on(async {
        until_reachable(&limiter).await;
        server.freeze();
        let block = async {
            tokio::time::sleep(ms(10)).await;
            server.thaw();
            std::thread::sleep(ms(1_000));
        };
        assert_eq!(tokio::join!(passes(&limiter, "ann", 500), block).0, 100);
    });
}

#[test]
fn an_outage_ends_although_the_runtime_that_met_it_is_gone() {
    let (_server, proxy) = behind_proxy(Fault::Refuse);
    let limiter = runtime().block_on(async {
        let limiter = replica(strict(proxy.url()), token(1, HOUR, 5));
        assert!(limiter.check("ann").await.is_err());
        limiter
    });
    proxy.set(Fault::None);
    eventually("Redis is in use", PATIENCE, || runtime().block_on(limiter.peek("ann")).is_ok());
    assert_eq!(runtime().block_on(passes(&limiter, "ann", 9)), 5);
}
