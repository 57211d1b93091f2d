//! A [`Site`] being served, on threads of its own.

use std::net::TcpListener;
use std::ops::Deref;
use std::os::unix::net::UnixListener;
use std::thread::{self, JoinHandle};

use tempfile::TempDir;
use tokio::sync::oneshot;

use super::client::{Client, InFlight, Request};
use super::handler::Handler;
use super::site::{Site, Socket};
use super::{Framework, on_actix, on_axum};

pub(super) const WORKERS: usize = 4;

pub(super) type Stop = oneshot::Receiver<()>;

pub(super) enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// Stops when dropped. It is also its own [`Client`].
pub(crate) struct Server {
    pub(crate) handler: Handler,
    client: Client,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    _socket_dir: Option<TempDir>,
}

impl Server {
    pub(super) fn start(framework: Framework, site: Site) -> Self {
        let socket_dir = (site.socket == Socket::Unix).then(|| TempDir::new().unwrap());
        let (client, listener) = if let Some(dir) = &socket_dir {
            let path = dir.path().join("socket");
            let listener = UnixListener::bind(&path).unwrap();
            listener.set_nonblocking(true).unwrap();
            (Client::Unix(path), Listener::Unix(listener))
        } else {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            listener.set_nonblocking(true).unwrap();
            (Client::Tcp(listener.local_addr().unwrap()), Listener::Tcp(listener))
        };
        let serve = match framework {
            Framework::Axum => on_axum::serve,
            Framework::Actix => on_actix::serve,
        };
        let (handler, (stop, stopped)) = (Handler::default(), oneshot::channel());
        let shared = handler.clone();
        let thread = thread::spawn(move || serve(site, shared, listener, stopped));
        Self { handler, client, running: Some((stop, thread)), _socket_dir: socket_dir }
    }

    /// Sends `request`, and returns once it is waiting: in a leaky bucket, for Redis or in the
    /// handler.
    pub(crate) async fn begin(&self, request: Request) -> InFlight {
        let before = self.handler.arrived();
        let in_flight = request.spawn();
        self.handler.until("the request arrives", |seen| seen.arrived > before).await;
        in_flight
    }

    /// Closes the connection of the only request under way, and returns once it has been dropped.
    pub(crate) async fn hang_up(&self, in_flight: InFlight) {
        drop(in_flight);
        self.handler.until("the request is dropped", |seen| seen.departed == seen.arrived).await;
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            assert!(thread.join().is_ok() || thread::panicking(), "the server panicked");
        }
    }
}
