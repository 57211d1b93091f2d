//! `Cache` in memory on paused time, and `Cache` and `Lock` on real Redis.
#![cfg(all(feature = "cache", feature = "redis"))]

/// Makes two tests of each `async fn(Deployment)`: one on a single server, one on a Cluster.
macro_rules! on_server_and_cluster {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use crate::deployment::Deployment;

            #[tokio::test]
            async fn on_a_server() {
                super::$test(Deployment::server()).await;
            }

            #[tokio::test]
            async fn on_a_cluster() {
                super::$test(Deployment::cluster()).await;
            }
        }
    )+};
}

mod budget;
mod deployment;
mod faults;
mod fleet;
mod invalidation;
mod lifetimes;
mod lock;
mod model;
mod single_flight;
mod support;
mod values;
