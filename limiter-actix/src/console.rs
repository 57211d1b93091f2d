//! The console, as a service of actix-web.

use actix_web::{HttpRequest, Resource, web};
use limiter_core::Console;
use limiter_core::adapter::{ConsoleRequest, answer, mount};

use crate::request::View;
use crate::response::respond;

/// The resource that serves `console` under `path`. Add it to the app itself, not to a scope. The gate of
/// `console` lets its requests through untouched.
///
/// ```
/// use actix_web::App;
/// use limiter_actix::{Console, Gate, GateMiddleware};
///
/// let gate = Gate::per_ip("100/min")?;
/// let console = Console::new(&gate, "from-your-secret-store")?; // outside the closure, like the gate
/// let app = move || App::new().wrap(GateMiddleware::new(&gate)).service(limiter_actix::console("/_limiter", &console));
/// # Ok::<(), limiter_actix::ConfigError>(())
/// ```
///
/// # Panics
///
/// If `path` has other characters than letters, digits and `/_-.~`.
#[track_caller]
pub fn console(path: &str, console: &Console) -> Resource {
    let (mount, paths) =
        mount(console, path).unwrap_or_else(|error| panic!("cannot mount the console: {error}"));
    let console = console.clone();
    web::resource(paths).to(move |request: HttpRequest, body: web::Payload| {
        let (console, head) =
            (console.clone(), ConsoleRequest::new(&mount, request.path(), &View(&request)));
        async move { respond(answer(&console, head, body).await) }
    })
}
