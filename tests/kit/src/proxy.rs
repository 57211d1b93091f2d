//! A loopback TCP proxy that fails on demand.

use std::io::{self, Read, Write};
use std::iter;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::port::{ATTEMPTS, Port};
use crate::{eventually, resp};

/// What the proxy does to traffic, on open connections and on new ones.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Fault {
    /// Forwards everything.
    #[default]
    None,
    /// Keeps connections open and discards what either side sends.
    Silent,
    /// Leaves requests unread, so that the client's writes block in the end. They arrive when the
    /// fault is lifted.
    StopReading,
    /// Forwards requests at once and each reply this much later.
    Delay(Duration),
    /// Cuts the open connections and stops listening.
    Refuse,
    /// Cuts the open connections, and each new one as soon as it is accepted and counted.
    HangUp,
    /// Forwards a request and cuts the connection when its reply arrives: the command ran, the
    /// client cannot know.
    CutBeforeReply,
    /// Forwards nothing and answers each Redis command with these bytes.
    Answer(Vec<u8>),
}

/// Stands between a client and a server that the test started. Dropping it closes every connection.
#[derive(Debug)]
pub struct FaultProxy {
    shared: Arc<Shared>,
    acceptor: Mutex<Option<JoinHandle<()>>>,
    port: Port,
}

impl FaultProxy {
    /// Starts forwarding to `upstream`, without a fault.
    pub fn start(upstream: SocketAddr) -> Self {
        assert_loopback(upstream);
        let (listener, port) = iter::repeat_with(Port::claim)
            .take(ATTEMPTS)
            .find_map(|port| Some((TcpListener::bind(port.addr()).ok()?, port)))
            .expect("no free loopback port");
        let state = State {
            upstream,
            fault: Fault::None,
            links: Vec::new(),
            accepted: 0,
            sent: 0,
            returned: 0,
        };
        let shared = Arc::new(Shared { state: Mutex::new(state), fault_changed: Condvar::new() });
        Self { acceptor: Mutex::new(Some(accept_on(listener, shared.clone()))), shared, port }
    }

    /// Where it listens.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// `redis://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        self.port.redis_url()
    }

    /// Applies `fault` to everything sent from now on.
    pub fn set(&self, fault: Fault) {
        let mut acceptor = self.acceptor.lock();
        let listen = fault != Fault::Refuse;
        self.shared.set(fault);
        if listen {
            acceptor.get_or_insert_with(|| accept_on(self.listen_again(), self.shared.clone()));
        } else if let Some(thread) = acceptor.take() {
            // Only a connection wakes a blocked `accept`. If this one fails, another has already
            // done it.
            let _ = TcpStream::connect(self.addr());
            thread.join().expect("the acceptor does not panic");
        }
    }

    /// Sends new connections to `upstream`. Open ones stay where they are.
    pub fn point_at(&self, upstream: SocketAddr) {
        assert_loopback(upstream);
        self.shared.state.lock().upstream = upstream;
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.shared.state.lock().accepted
    }

    /// How many bytes it has forwarded to the server.
    pub fn request_bytes(&self) -> usize {
        self.shared.state.lock().sent
    }

    /// How many bytes it has forwarded from the server.
    pub fn reply_bytes(&self) -> usize {
        self.shared.state.lock().returned
    }

    fn listen_again(&self) -> TcpListener {
        let mut listener = None;
        // A process that another test is just starting shares the old listener until it executes
        // its program.
        eventually("the proxy's port is free again", Duration::from_secs(30), || {
            listener = TcpListener::bind(self.addr()).ok();
            listener.is_some()
        });
        listener.expect("bound above")
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        self.set(Fault::Refuse);
    }
}

fn assert_loopback(upstream: SocketAddr) {
    assert!(upstream.ip().is_loopback(), "the proxy forwards to loopback only, not to {upstream}");
}

#[derive(Debug)]
struct Shared {
    state: Mutex<State>,
    fault_changed: Condvar,
}

#[derive(Debug)]
struct State {
    upstream: SocketAddr,
    fault: Fault,
    links: Vec<Weak<Link>>,
    accepted: usize,
    sent: usize,
    returned: usize,
}

impl Shared {
    fn set(&self, fault: Fault) {
        let mut state = self.state.lock();
        if matches!(fault, Fault::Refuse | Fault::HangUp) {
            state.links.drain(..).filter_map(|link| link.upgrade()).for_each(|link| link.cut());
        }
        state.fault = fault;
        self.fault_changed.notify_all();
    }

    fn fault(&self) -> Fault {
        self.state.lock().fault.clone()
    }

    fn fault_once_reading(&self) -> Fault {
        let mut state = self.state.lock();
        self.fault_changed.wait_while(&mut state, |state| state.fault == Fault::StopReading);
        state.fault.clone()
    }
}

fn accept_on(listener: TcpListener, shared: Arc<Shared>) -> JoinHandle<()> {
    thread::spawn(move || {
        for client in listener.incoming() {
            // Held until the link is listed, so that a fault set meanwhile cannot miss it.
            let mut state = shared.state.lock();
            if state.fault == Fault::Refuse {
                return;
            }
            let Ok(client) = client else { continue };
            state.accepted += 1;
            if state.fault != Fault::HangUp
                && let Ok(link) = Link::open(client, state.upstream, &shared)
            {
                state.links.push(Arc::downgrade(&link));
            }
        }
    })
}

/// One client's connection and the matching one to the server.
#[derive(Debug)]
struct Link {
    client: TcpStream,
    server: TcpStream,
}

struct Reply {
    bytes: Vec<u8>,
    due: Instant,
}

impl Link {
    fn open(
        client: TcpStream,
        upstream: SocketAddr,
        shared: &Arc<Shared>,
    ) -> io::Result<Arc<Self>> {
        let server = TcpStream::connect_timeout(&upstream, Duration::from_secs(5))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let link = Arc::new(Self { client, server });
        // Replies are read and written by different threads, so that the delays of pipelined ones
        // do not add up.
        let (queue, replies) = mpsc::channel();
        link.spawn(shared, |link, shared| {
            let _ = link.forward_requests(shared);
            link.cut();
        });
        link.spawn(shared, move |link, shared| link.read_replies(shared, &queue));
        link.spawn(shared, move |link, shared| {
            let _ = link.write_replies(shared, replies);
            link.cut();
        });
        Ok(link)
    }

    fn spawn(
        self: &Arc<Self>,
        shared: &Arc<Shared>,
        work: impl FnOnce(&Self, &Shared) + Send + 'static,
    ) {
        let (link, shared) = (self.clone(), shared.clone());
        thread::spawn(move || work(&link, &shared));
    }

    fn forward_requests(&self, shared: &Shared) -> io::Result<()> {
        let mut unanswered = Vec::new();
        for bytes in chunks(&self.client) {
            match shared.fault_once_reading() {
                Fault::Refuse | Fault::HangUp => break,
                Fault::Silent => {}
                Fault::Answer(answer) => {
                    unanswered.extend(bytes);
                    (&self.client)
                        .write_all(&answer.repeat(resp::take_commands(&mut unanswered)))?;
                }
                Fault::None | Fault::StopReading | Fault::Delay(_) | Fault::CutBeforeReply => {
                    // Counted first, so that whoever sees the bytes also sees the count.
                    shared.state.lock().sent += bytes.len();
                    (&self.server).write_all(&bytes)?;
                }
            }
        }
        Ok(())
    }

    /// The link is cut when this has returned and the queued replies are written.
    fn read_replies(&self, shared: &Shared, queue: &mpsc::Sender<Reply>) {
        for bytes in chunks(&self.server) {
            let delay = match shared.fault() {
                Fault::Refuse | Fault::HangUp | Fault::CutBeforeReply => break,
                Fault::Silent => continue,
                Fault::Delay(delay) => delay,
                Fault::None | Fault::StopReading | Fault::Answer(_) => Duration::ZERO,
            };
            if queue.send(Reply { bytes, due: Instant::now() + delay }).is_err() {
                break;
            }
        }
    }

    fn write_replies(&self, shared: &Shared, replies: mpsc::Receiver<Reply>) -> io::Result<()> {
        for Reply { bytes, due } in replies {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            shared.state.lock().returned += bytes.len();
            (&self.client).write_all(&bytes)?;
        }
        Ok(())
    }

    fn cut(&self) {
        // An error means that this side is already closed.
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}

/// What each read returns, until the stream ends or fails.
fn chunks(mut stream: &TcpStream) -> impl Iterator<Item = Vec<u8>> {
    let mut buffer = vec![0; 16 * 1024];
    iter::from_fn(move || {
        let length = stream.read(&mut buffer).ok()?;
        (length > 0).then(|| buffer[..length].to_vec())
    })
}
