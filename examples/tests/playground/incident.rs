//! An operator's night, on real processes of both frameworks.

use std::io::Read;

use limiter_testkit::RedisServer;
use serde_json::{Value, json};

use crate::support::*;

const ABUSER: &str = "x-forwarded-for: 203.0.113.66";
const VISITOR: &str = "x-forwarded-for: 198.51.100.7";

#[test]
fn a_flood_is_found_blocked_on_the_whole_fleet_and_forgiven() {
    let redis = RedisServer::start();
    let config = file(&format!(
        "store = {{ url = '{}', prefix = 'shop', timeout = '30s' }}
         client.trusted_proxies = ['127.0.0.1']
         limits.per_ip = {{ rate = '1/h', burst = 50 }}
         routes.'/'.limits = ['per_ip']",
        redis.url()
    ));
    let fleet = FRAMEWORKS.map(|framework| Playground::start(framework, Some(&config)));
    // No limit applies to this path, so only a block can refuse it.
    let is_blocked = |replica: &Playground| replica.ask("GET /free", &[ABUSER]).status == 403;
    for replica in &fleet {
        (0..60).for_each(|_| drop(replica.ask("GET /", &[ABUSER])));
        assert_eq!(replica.ask("GET /", &[VISITOR]).status, 200);
    }

    let heaviest = || fleet[1].console("top", Value::Null)["limits"][0]["top"][0].take();
    eventually("both replicas' counts are merged", || heaviest()["refused"] == 70);
    let heaviest = heaviest();
    assert_eq!((&heaviest["label"], &heaviest["admitted"]), (&json!("203.0.113.66"), &json!(50)));

    let block = fleet[1].console(
        "changes",
        json!({ "action": "block", "who": heaviest["who"], "reason": "flood" }),
    );
    eventually("both refuse it", || fleet.iter().all(is_blocked));
    let late = Playground::start("axum", Some(&config));
    eventually("a late replica refuses it", || is_blocked(&late));
    assert!(fleet.iter().all(|replica| replica.ask("GET /", &[VISITOR]).status == 200));

    redis.restart();
    eventually("Redis has the block again", || {
        assert!(fleet.iter().chain([&late]).all(is_blocked));
        !redis.query::<Vec<String>>("KEYS *:console:changes:*").is_empty()
    });
    let later = Playground::start("actix", Some(&config));
    eventually("a replica that starts after that refuses it", || is_blocked(&later));

    later.console("undo", json!({ "id": block["id"] }));
    let all = || fleet.iter().chain([&late, &later]);
    eventually("all let it in again", || !all().any(is_blocked));
    let id = block["id"].as_str().unwrap();
    eventually("each has logged both", || {
        all().all(|replica| replica.log().matches(id).count() == 2)
    });
}

#[test]
fn both_frameworks_speak_http2_without_tls() {
    const SETTINGS: u8 = 4;
    on_both(None, |playground| {
        let mut connection =
            playground.connect().write("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0");
        let mut frame = [0; 9];
        connection.0.read_exact(&mut frame).unwrap();
        assert_eq!(frame[3], SETTINGS, "{frame:?}");
    });
}

#[test]
fn the_made_up_crowd_has_abusers_and_a_weak_token_is_refused() {
    let playground = Playground::start_with("actix", None, &["--traffic"]);
    eventually("some are admitted, refused and degraded", || {
        let status = playground.console("status", Value::Null);
        let traffic = status["traffic"].as_array().unwrap();
        ["admitted", "refused", "degraded"]
            .iter()
            .all(|kind| traffic.iter().any(|second| second[kind] != 0))
    });
    assert!(!playground.log().contains(TOKEN));
    let weak = run(command(None).args(["--listen", "127.0.0.1:0"]).env("LIMITER_TOKEN", "weak"));
    assert!(weak.code == Some(1) && weak.stderr.contains("LIMITER_TOKEN"), "{}", weak.stderr);
}
