//! `rediss://`, with certificates that each test makes.

use limiter_testkit::{Certificates, TlsServer};
use limiter_tower::{Redis, StoreConfig, TlsConfig};

use crate::support::*;

const HOST: &str = "127.0.0.1";

fn trusting(certificates: &Certificates) -> TlsConfig {
    TlsConfig::new().ca_file(certificates.ca_file())
}

fn config(server: &TlsServer, tls: TlsConfig) -> StoreConfig {
    StoreConfig::url(server.url(), PREFIX).tls(tls)
}

async fn assert_refused_for_a_certificate(server: &TlsServer, tls: TlsConfig) {
    let error = store(config(server, tls)).ready().await.unwrap_err();
    assert!(error.to_string().to_lowercase().contains("certificate"), "{error}");
    assert_eq!(server.server().query::<usize>("DBSIZE"), 0);
}

#[tokio::test]
async fn limits_are_shared_over_tls_and_after_a_restart() {
    let certificates = Certificates::for_host(HOST);
    let server = TlsServer::start(&certificates);
    server.server().set_user("app", "opensesame", ACL);
    let url = with_login(&server.url(), "app", "opensesame");
    assert_shares(StoreConfig::url(url, PREFIX).tls(trusting(&certificates))).await;

    let limiter = limiter(&store(config(&server, trusting(&certificates))), 2_000);
    assert_eq!(passes(&limiter, "bob", 1).await, 1);
    server.server().restart();
    recovers(&limiter, "bob").await;
    assert_eq!(passes(&limiter, "bob", 2_001).await, 2_000);
}

#[tokio::test]
async fn a_client_certificate_is_shown_when_asked_for() {
    let certificates = Certificates::for_host(HOST);
    let server = TlsServer::start(&certificates);
    server.require_client_certificates();
    store(config(&server, trusting(&certificates))).ready().await.unwrap_err();
    assert_eq!(server.server().query::<usize>("DBSIZE"), 0);

    let (cert, key) = (certificates.client_cert_file(), certificates.client_key_file());
    assert_shares(config(&server, trusting(&certificates).client_cert(&cert, &key))).await;
    let ca = certificates.ca_file();
    let tls = format!("tls = {{ ca_file = {ca:?}, cert_file = {cert:?}, key_file = {key:?} }}");
    let rules = "limits.site.rate = '3/day'\nroutes.'*'.limits = ['site']";
    let site = Site::new(&format!("url = '{}'\n{tls}", server.url()), rules);
    assert_eq!(site.passes("/", 5).await, 3);
}

#[tokio::test]
async fn a_server_signed_by_another_authority_is_refused() {
    let certificates = Certificates::for_host(HOST);
    let (server, other) = (TlsServer::start(&certificates), Certificates::for_host(HOST));
    assert_refused_for_a_certificate(&server, trusting(&other)).await;
}

#[tokio::test]
async fn a_certificate_for_another_host_is_refused() {
    let certificates = Certificates::for_host("other.invalid");
    let server = TlsServer::start(&certificates);
    assert_refused_for_a_certificate(&server, trusting(&certificates)).await;
}

#[tokio::test]
async fn tls_never_falls_back_to_plain_text() {
    let certificates = Certificates::for_host(HOST);
    let server = TlsServer::start(&certificates);
    let plain = server.server().url();
    let secure = StoreConfig::url(plain.replace("redis:", "rediss:"), PREFIX);
    impatient_store(secure.tls(trusting(&certificates))).ready().await.unwrap_err();
    let error = Redis::new(StoreConfig::url(plain, PREFIX).tls(trusting(&certificates)));
    assert!(error.unwrap_err().to_string().contains("rediss://"));
    assert_eq!(server.server().query::<usize>("DBSIZE"), 0);
}

#[test]
fn an_unusable_file_fails_the_load_with_its_field() {
    let (ours, other) = (Certificates::for_host(HOST), Certificates::for_host(HOST));
    let server = TlsServer::start(&ours);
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
async fn a_certificate_file_that_has_changed_makes_another_store() {
    let (trusted, other) = (Certificates::for_host(HOST), Certificates::for_host(HOST));
    let server = TlsServer::start(&trusted);
    let before = store(config(&server, trusting(&other)));
    before.ready().await.unwrap_err();
    std::fs::copy(trusted.ca_file(), other.ca_file()).unwrap();
    store(config(&server, trusting(&other))).ready().await.unwrap();
}
