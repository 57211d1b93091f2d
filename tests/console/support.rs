//! A server with a gate and its console, and a client for both.

use std::net::{SocketAddr, TcpListener};
use std::thread;
use std::time::Duration;

use actix_web::dev::Service;
use actix_web::{App, HttpMessage, HttpServer, web};
use axum::extract::Request;
use axum::{Router, middleware};
use limiter_actix::GateMiddleware;
use limiter_testkit::{RedisServer, eventually};
use limiter_tower::{Config, Console, Gate, GateLayer, Identity, ManualClock};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use ureq::http;

pub(crate) const TOKEN: &str = "a-token-of-enough-length";
pub(crate) const BEARER: (&str, &str) = ("authorization", "Bearer a-token-of-enough-length");
pub(crate) const PATIENCE: Duration = Duration::from_secs(40);
pub(crate) const ANN: &str = "192.0.2.1";
pub(crate) const BOB: &str = "192.0.2.2";

#[derive(Debug, Clone, Copy)]
pub(crate) enum Framework {
    Axum,
    Actix,
}

pub(crate) const BOTH: [Framework; 2] = [Framework::Axum, Framework::Actix];

/// Tests say who they are in `x-forwarded-for` and `x-user`.
pub(crate) fn config(rules: &str) -> Config {
    Config::from_toml(&format!("client.trusted_proxies = ['127.0.0.1']\n{rules}")).unwrap()
}

pub(crate) fn store(url: &str) -> String {
    format!("store = {{ url = '{url}', prefix = 'shop', timeout = '10s' }}\n")
}

/// Dropping it stops the server.
pub(crate) struct Replica {
    pub(crate) gate: Gate,
    address: SocketAddr,
    agent: ureq::Agent,
    _stop: oneshot::Sender<()>,
}

impl Replica {
    pub(crate) fn start(framework: Framework, rules: &str) -> Self {
        Self::serving(framework, Gate::builder().config(config(rules)).build().unwrap(), true)
    }

    pub(crate) fn on_clock(framework: Framework, rules: &str) -> (Self, ManualClock) {
        let time = ManualClock::new();
        let gate = Gate::builder().config(config(rules)).clock(time.clock()).build().unwrap();
        (Self::serving(framework, gate, true), time)
    }

    /// Without `serves_console`, that is mounted on another server, which is never started.
    pub(crate) fn serving(framework: Framework, gate: Gate, serves_console: bool) -> Self {
        let (listener, (stop, stopped)) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), oneshot::channel::<()>());
        listener.set_nonblocking(true).unwrap();
        let (address, console, own) =
            (listener.local_addr().unwrap(), Console::new(&gate, TOKEN).unwrap(), gate.clone());
        thread::spawn(move || {
            actix_web::rt::System::new().block_on(async {
                tokio::select! {
                    () = serve(framework, own, console, serves_console, listener) => {}
                    _ = stopped => {}
                }
            });
        });
        let agent =
            ureq::Agent::config_builder().http_status_as_error(false).max_redirects(0).proxy(None);
        Self {
            gate,
            address,
            agent: agent.timeout_global(Some(PATIENCE)).build().into(),
            _stop: stop,
        }
    }

    pub(crate) fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> http::Response<String> {
        let request =
            http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = match body {
            "" => self.agent.run(request.body(()).unwrap()),
            body => self.agent.run(request.body(body).unwrap()),
        };
        response.unwrap().map(|mut body| body.read_to_string().unwrap())
    }

    /// The status of a request to the app.
    pub(crate) fn status(&self, path: &str, headers: &[(&str, &str)]) -> u16 {
        self.send("GET", path, headers, "").status().as_u16()
    }

    pub(crate) fn status_of(&self, client: &str) -> u16 {
        self.status("/", &[("x-forwarded-for", client)])
    }

    /// How many of `tries` requests pass.
    pub(crate) fn passes(&self, tries: usize, headers: &[(&str, &str)]) -> usize {
        (0..tries).filter(|_| self.status("/", headers) == 200).count()
    }

    /// A call of the API, which is a GET if `body` is null.
    pub(crate) fn try_call(&self, call: &str, body: &Value) -> (u16, Value) {
        let (method, body) =
            if body.is_null() { ("GET", String::new()) } else { ("POST", body.to_string()) };
        let response = self.send(method, &format!("/ops/api/{call}"), &[BEARER], &body);
        (response.status().as_u16(), serde_json::from_str(response.body()).unwrap())
    }

    #[track_caller]
    pub(crate) fn call(&self, call: &str, body: Value) -> Value {
        let (status, answer) = self.try_call(call, &body);
        assert_eq!(status, 200, "{answer}");
        answer
    }

    #[track_caller]
    pub(crate) fn change(&self, order: Value) -> Value {
        self.call("changes", order)
    }

    #[track_caller]
    pub(crate) fn block(&self, who: &str) -> Value {
        self.change(json!({ "action": "block", "who": who }))
    }

    #[track_caller]
    pub(crate) fn undo(&self, change: &Value) -> Value {
        self.call("undo", json!({ "id": change["id"] }))
    }

    pub(crate) fn changes(&self) -> Vec<Value> {
        serde_json::from_value(self.call("changes", Value::Null)["changes"].take()).unwrap()
    }

    /// The top keys of the first limit.
    pub(crate) fn top(&self) -> Vec<Value> {
        serde_json::from_value(self.call("top", Value::Null)["limits"][0]["top"].take()).unwrap()
    }

    #[track_caller]
    pub(crate) fn until_status(&self, client: &str, status: u16) {
        eventually(&format!("{client} gets {status}"), PATIENCE, || {
            self.status_of(client) == status
        });
    }
}

/// Keeps its runtime from all other work, as a handler that computes does.
async fn busy() -> &'static str {
    thread::sleep(Duration::from_millis(20));
    "app"
}

async fn serve(
    framework: Framework,
    gate: Gate,
    console: Console,
    serves_console: bool,
    listener: TcpListener,
) {
    match framework {
        Framework::Axum => {
            let identify = async |mut request: Request| {
                let user =
                    request.headers().get("x-user").map(|own| Identity::new(own.to_str().unwrap()));
                user.map(|user| request.extensions_mut().insert(user));
                request
            };
            let routes = limiter_tower::console("/ops", &console);
            let app = if serves_console { routes } else { Router::new() }.fallback(async || "app");
            let app = app.route("/busy", axum::routing::get(busy));
            let app = app.layer(GateLayer::new(&gate)).layer(middleware::map_request(identify));
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
                .await
                .unwrap();
        }
        Framework::Actix => {
            let app = move || {
                let resource = limiter_actix::console("ops/", &console);
                App::new()
                    .wrap(GateMiddleware::new(&gate))
                    .wrap_fn(|request, inner| {
                        let user = request
                            .headers()
                            .get("x-user")
                            .map(|own| Identity::new(own.to_str().unwrap()));
                        user.map(|user| request.extensions_mut().insert(user));
                        inner.call(request)
                    })
                    .configure(|app| _ = serves_console.then(|| _ = app.service(resource)))
                    .route("/busy", web::get().to(busy))
                    .default_service(web::to(async || "app"))
            };
            HttpServer::new(app)
                .workers(1)
                .disable_signals()
                .listen(listener)
                .unwrap()
                .run()
                .await
                .unwrap();
        }
    }
}

/// Every string that Redis holds for the console.
pub(crate) fn stored(redis: &RedisServer) -> String {
    let keys: Vec<String> = redis.query("KEYS *:console:*");
    keys.iter().filter_map(|key| redis.query::<Option<String>>(&format!("GET {key}"))).collect()
}
