//! The console, as routes of axum.

use axum::Router;
use axum::extract::Request;
use axum::routing::any;
use limiter_core::Console;
use limiter_core::adapter::{ConsoleRequest, answer, mount};

use crate::request::View;
use crate::response::respond;

/// The routes that serve `console` under `path`. Merge them into the app's outermost router, inside the gate's
/// layer or outside it: its gate lets their requests through untouched.
///
/// ```
/// use axum::{Router, routing::get};
/// use limiter_tower::{Console, Gate, GateLayer};
///
/// let gate = Gate::per_ip("100/min")?;
/// let console = Console::new(&gate, "from-your-secret-store")?;
/// let app: Router = Router::new()
///     .route("/", get(async || "hello"))
///     .merge(limiter_tower::console("/_limiter", &console))
///     .layer(GateLayer::new(&gate));
/// # Ok::<(), limiter_tower::ConfigError>(())
/// ```
///
/// # Panics
///
/// If `path` has other characters than letters, digits and `/_-.~`.
#[track_caller]
pub fn console<S: Clone + Send + Sync + 'static>(path: &str, console: &Console) -> Router<S> {
    let (mount, paths) =
        mount(console, path).unwrap_or_else(|error| panic!("cannot mount the console: {error}"));
    let console = console.clone();
    let handler = any(async move |request: Request| {
        let head = ConsoleRequest::new(&mount, request.uri().path(), &View(&request));
        respond(answer(&console, head, request.into_body().into_data_stream()).await)
    });
    paths.iter().fold(Router::new(), |router, path| router.route(path, handler.clone()))
}
