//! The commands that talk to a console.

use std::net::SocketAddr;

use axum::Router;
use limiter_tower::{Console, Gate, GateLayer};
use tokio::runtime::Runtime;

use crate::support::*;

const TOKEN: &str = "a-token-of-enough-length";
const RULES: &str = "limits.api = { rate = '5/day', key = 'user' }
                     backends.db = {}
                     routes.'/orders' = { limits = ['api'], backend = 'db' }";

struct Service {
    gate: Gate,
    url: String,
    runtime: Runtime,
}

impl Service {
    fn start() -> Self {
        let (gate, runtime) = (Gate::from_toml(RULES).unwrap(), Runtime::new().unwrap());
        let app = Router::new()
            .merge(limiter_tower::console("/ops", &Console::new(&gate, TOKEN).unwrap()));
        let app =
            app.layer(GateLayer::new(&gate)).into_make_service_with_connect_info::<SocketAddr>();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}/ops/", listener.local_addr().unwrap());
        runtime.spawn(async { axum::serve(listener, app).await });
        Self { gate, url, runtime }
    }

    fn run(&self, args: &[&str]) -> Exit {
        run_with(&[args, &["--url", &self.url]].concat(), &[("LIMITER_TOKEN", TOKEN)], b"")
    }

    fn passes(&self, user: &str, tries: usize) -> usize {
        let limit = self.gate.limit("api").unwrap();
        (0..tries).filter(|_| self.runtime.block_on(limit.check(user)).is_ok()).count()
    }
}

#[test]
fn a_key_is_found_shown_raised_and_reset() {
    let service = Service::start();
    assert!(service.run(&["top"]).text().contains("no requests"));
    assert_eq!(service.passes("ann", 8), 5);
    let top = service.run(&["top", "API"]).text();
    assert!(top.lines().any(|line| line.split_whitespace().take(3).eq(["ann", "5", "3"])), "{top}");
    assert!(service.run(&["show", "api", "ann"]).text().contains("0 of 5 left"));
    assert!(service.run(&["quota", "api", "1/day", "--preview"]).text().contains("ann"));

    let raise = service
        .run(&[
            "quota", "api", "9/day", "--key", "ann", "--for", "2h", "--reason", "asked", "--json",
        ])
        .json();
    assert_eq!((service.passes("ann", 12), &raise["seconds_left"]), (9, &7_200.into()));
    let (id, listed) = (raise["id"].as_str().unwrap(), service.run(&["changes"]).text());
    assert!(
        listed.contains(id)
            && listed.contains("asked")
            && listed.contains("note: the gate has no store"),
        "{listed}"
    );
    service.run(&["undo", id]).text();
    service.run(&["reset", "api", "ann"]).text();
    assert_eq!(service.passes("ann", 8), 5);
}

#[test]
fn every_change_prints_its_id_and_shows_in_the_status() {
    let service = Service::start();
    let commands: [&[&str]; 5] = [
        &["block", "192.0.2.0/24"],
        &["allow", "user:ann"],
        &["shadow", "api"],
        &["degrade", "/orders"],
        &["breaker", "db", "OPEN"],
    ];
    let printed = commands.map(|command| service.run(command).text());
    let status = service.run(&["status"]).text();
    assert!(
        printed
            .iter()
            .all(|text| status.contains(&text[..12]) && text.contains("on this replica only")),
        "{status}"
    );
    assert_eq!(service.run(&["status", "--json"]).json()["gate"]["backends"][0]["breaker"], "open");
}

#[test]
fn a_failure_exits_with_its_cause() {
    let service = Service::start();
    service.run(&["block", "0.0.0.0/0"]).assert_fails_with("add --yes");
    service.run(&["block", "0.0.0.0/0", "--yes"]).text();
    service.run(&["top", "apo"]).assert_fails_with("there are api");
    service.run(&["undo", "123"]).assert_fails_with("no change in force");
    service.run(&["block", "ann"]).assert_fails_with("user:ann");

    let status =
        |url: &str, token| run_with(&["status", "--url", url], &[("LIMITER_TOKEN", token)], b"");
    status(&service.url, "").assert_fails_with("set LIMITER_TOKEN");
    status(&service.url, "a-wrong-token").assert_fails_with("check LIMITER_TOKEN");
    status(&service.url.replace("ops", "other"), TOKEN).assert_fails_with("is no console");
    status(&service.url.replace("http://", ""), TOKEN).assert_fails_with("--url must be like");
    let closed = limiter_testkit::FaultProxy::start(
        service.url[7..].trim_end_matches("/ops/").parse().unwrap(),
    );
    closed.set(limiter_testkit::Fault::HangUp);
    status(&format!("http://{}/ops", closed.addr()), TOKEN).assert_fails_with("cannot reach");
}

#[test]
fn a_strangers_text_cannot_act_on_the_terminal() {
    let (service, text) = (Service::start(), "\u{1b}[2J\u{9b}31m\u{202e}\r\nx");
    service.passes(text, 1);
    service.run(&["allow", &format!("user:{text}"), "--reason", text]).text();
    for command in [&["top"][..], &["changes"], &["status"], &["top", "--json"]] {
        let printed = service.run(command).text();
        assert!(
            printed.contains("[2J") && !printed.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']),
            "{printed:?}"
        );
    }
    assert_eq!(service.run(&["top", "--json"]).json()["limits"][0]["top"][0]["label"], text);
}
