//! `rediss://`, with certificates that each test makes.

use limiter_testkit::{Certificates, Cluster, RedisServer, Sentinel, eventually_async};
use limiter_tower::{Redis, StoreConfig, TlsConfig};

use crate::support::*;

const HOST: &str = "127.0.0.1";
const NAME: &str = "localhost";

fn trusting(certificates: &Certificates) -> TlsConfig {
    TlsConfig::new().ca_file(certificates.ca_file())
}

fn config(server: &RedisServer, tls: TlsConfig) -> StoreConfig {
    StoreConfig::url(server.tls_url(HOST), PREFIX).tls(tls)
}

async fn assert_refused_for_a_certificate(server: &RedisServer, tls: TlsConfig) {
    let error = store(config(server, tls)).ready().await.unwrap_err();
    assert!(error.to_string().to_lowercase().contains("certificate"), "{error}");
    assert_eq!(server.query::<usize>("DBSIZE"), 0);
}

#[tokio::test]
async fn limits_are_shared_over_tls_and_after_a_restart() {
    let certificates = Certificates::for_host(HOST);
    let server = RedisServer::with_tls(&certificates);
    server.set_user("app", "opensesame", ACL);
    let url = with_login(&server.tls_url(HOST), "app", "opensesame");
    assert_shares(StoreConfig::url(url, PREFIX).tls(trusting(&certificates))).await;

    let limiter = limiter(&store(config(&server, trusting(&certificates))), 2_000);
    assert_eq!(passes(&limiter, "bob", 1).await, 1);
    server.restart();
    recovers(&limiter, "bob").await;
    assert_eq!(passes(&limiter, "bob", 2_001).await, 2_000);
}

#[tokio::test]
async fn a_client_certificate_is_shown_when_asked_for() {
    let certificates = Certificates::for_host(HOST);
    let server = RedisServer::with_tls(&certificates);
    server.run("CONFIG SET tls-auth-clients yes");
    store(config(&server, trusting(&certificates))).ready().await.unwrap_err();
    assert_eq!(server.query::<usize>("DBSIZE"), 0);

    let (cert, key) = (certificates.client_cert_file(), certificates.client_key_file());
    assert_shares(config(&server, trusting(&certificates).client_cert(&cert, &key))).await;
    let ca = certificates.ca_file();
    let tls = format!("tls = {{ ca_file = {ca:?}, cert_file = {cert:?}, key_file = {key:?} }}");
    let rules = "limits.site.rate = '3/day'\nroutes.'*'.limits = ['site']";
    let site = Site::new(&format!("url = '{}'\n{tls}", server.tls_url(HOST)), rules);
    assert_eq!(site.passes("/", 5).await, 3);
}

#[tokio::test]
async fn a_server_signed_by_another_authority_is_refused() {
    let certificates = Certificates::for_host(HOST);
    let (server, other) = (RedisServer::with_tls(&certificates), Certificates::for_host(HOST));
    assert_refused_for_a_certificate(&server, trusting(&other)).await;
}

#[tokio::test]
async fn a_certificate_for_another_host_is_refused() {
    let certificates = Certificates::for_host("other.invalid");
    let server = RedisServer::with_tls(&certificates);
    assert_refused_for_a_certificate(&server, trusting(&certificates)).await;
}

#[tokio::test]
async fn tls_never_falls_back_to_plain_text() {
    let certificates = Certificates::for_host(HOST);
    let server = RedisServer::with_tls(&certificates);
    let plain = server.url();
    let secure = StoreConfig::url(plain.replace("redis:", "rediss:"), PREFIX);
    impatient_store(secure.tls(trusting(&certificates))).ready().await.unwrap_err();
    let error = Redis::new(StoreConfig::url(plain, PREFIX).tls(trusting(&certificates)));
    assert!(error.unwrap_err().to_string().contains("rediss://"));
    assert_eq!(server.query::<usize>("DBSIZE"), 0);
}

#[test]
fn an_unusable_file_fails_the_load_with_its_field() {
    let (ours, other) = (Certificates::for_host(HOST), Certificates::for_host(HOST));
    let server = RedisServer::with_tls(&ours);
    let (cert, key) = (ours.client_cert_file(), ours.client_key_file());
    for (tls, field) in [
        (TlsConfig::new().ca_file(cert.with_extension("absent")), "ca_file"),
        (TlsConfig::new().ca_file(&key), "ca_file"),
        (trusting(&ours).client_cert(&key, &key), "cert_file"),
        (trusting(&ours).client_cert(&cert, &cert), "key_file"),
        (trusting(&ours).client_cert(&cert, other.client_key_file()), "key_file"),
    ] {
        let error = Redis::new(config(&server, tls)).unwrap_err().to_string();
        assert!(error.contains(field), "{error}");
    }
}

#[tokio::test]
async fn certificates_that_are_replaced_in_place_serve_the_next_connection() {
    let certificates = Certificates::for_host(HOST);
    let server = RedisServer::with_tls(&certificates);
    let (cert, key) = (certificates.client_cert_file(), certificates.client_key_file());
    let limiter =
        limiter(&store(config(&server, trusting(&certificates).client_cert(cert, key))), 5);
    assert_eq!(passes(&limiter, "ann", 2).await, 2);

    certificates.replace_with(&Certificates::for_host(HOST));
    server.restart();
    server.run("CONFIG SET tls-auth-clients yes");
    server.run("CLIENT KILL TYPE normal");
    recovers(&limiter, "ann").await;
    assert_eq!(passes(&limiter, "ann", 6).await, 5);
}

#[tokio::test]
async fn a_server_name_replaces_the_host() {
    let certificates = Certificates::for_host("cache.invalid");
    let server = RedisServer::with_tls(&certificates);
    assert_refused_for_a_certificate(&server, trusting(&certificates).server_name("other.invalid"))
        .await;
    assert_shares(config(&server, trusting(&certificates).server_name(" Cache.Invalid "))).await;
    let error =
        Redis::new(config(&server, trusting(&certificates).server_name("a b"))).unwrap_err();
    assert!(error.to_string().contains("tls.server_name"), "{error}");
}

#[tokio::test]
async fn a_clusters_nodes_are_verified_against_the_seeds_name_or_the_server_name() {
    let certificates = Certificates::for_host(NAME);
    let cluster = Cluster::with_tls(&certificates);
    let config =
        |host, tls| StoreConfig::cluster([cluster.masters()[0].tls_url(host)], PREFIX).tls(tls);
    assert_shares(config(NAME, trusting(&certificates))).await;
    assert_shares(config(HOST, trusting(&certificates).server_name(NAME))).await;
    for config in [
        config(HOST, trusting(&certificates)),
        config(NAME, trusting(&certificates).server_name(HOST)),
    ] {
        let error = store(config).ready().await.unwrap_err();
        assert!(error.to_string().contains("certificate"), "{error}");
    }
}

#[tokio::test]
async fn a_sentinels_masters_are_verified_against_its_name_also_after_a_failover() {
    let certificates = Certificates::for_host(NAME);
    let sentinel = Sentinel::with_tls(&certificates);
    let urls = sentinel.sentinels().iter().map(|own| own.tls_url(NAME));
    let config = StoreConfig::sentinel(Sentinel::NAME, urls, PREFIX).tls(trusting(&certificates));
    let limiter = limiter(&store(config), 10);
    assert_eq!(passes(&limiter, "ann", 4).await, 4);
    sentinel.replica().catch_up_with(sentinel.master());
    sentinel.master().kill();
    eventually_async("the failover ends", PATIENCE, async || sentinel.has_failed_over()).await;
    recovers(&limiter, "ann").await;
    assert_eq!(passes(&limiter, "ann", 10).await, 6);
}

#[tokio::test]
async fn an_announced_master_is_refused_if_its_certificate_is_for_a_stranger() {
    let (ours, strangers) = (Certificates::for_host(NAME), Certificates::for_host("other.invalid"));
    let master = RedisServer::with_tls(&strangers);
    let sentinel = RedisServer::sentinel(Some(&ours));
    sentinel.run(&format!("SENTINEL MONITOR main {HOST} {} 1", master.peer_addr().port()));
    let both = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &both,
        [&ours, &strangers].map(|own| std::fs::read(own.ca_file()).unwrap()).concat(),
    )
    .unwrap();
    let config = StoreConfig::sentinel("main", [sentinel.tls_url(NAME)], PREFIX);
    let error = store(config.tls(TlsConfig::new().ca_file(both.path()))).ready().await.unwrap_err();
    assert!(error.to_string().contains("not valid for name"), "{error}");
    assert_eq!(master.query::<usize>("DBSIZE"), 0);
}
