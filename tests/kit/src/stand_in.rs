//! A loopback server that reads Redis commands and lets a test answer them, usually by asking real servers.

use std::collections::HashMap;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use parking_lot::Mutex;
use redis::{Cmd, ConnectionLike, Parser, Value, from_redis_value, parse_redis_value};

use crate::{RedisServer, resp};

/// A command's name and arguments.
#[derive(Debug, Clone)]
pub struct Command(pub Vec<Word>);

type Word = Vec<u8>;

impl Command {
    /// Whether it has this name, which is in upper case.
    pub fn is(&self, name: &str) -> bool {
        self.0[0].eq_ignore_ascii_case(name.as_bytes())
    }

    /// Whether `text` is part of any of its words.
    pub fn mentions(&self, text: &str) -> bool {
        self.0.iter().any(|word| String::from_utf8_lossy(word).contains(text))
    }

    /// For a call of a script, its keys and its arguments.
    pub fn script_inputs(&self) -> Option<(&[Word], &[Word])> {
        let count = self.0.get(2).filter(|_| self.is("EVAL") || self.is("EVALSHA"))?;
        self.0[3..].split_at_checked(str::from_utf8(count).ok()?.parse().ok()?)
    }

    /// The server's reply, which may be an error. `None` if the connection is lost.
    pub fn send(&self, connection: &mut redis::Connection) -> Option<Value> {
        connection.req_command(Cmd::new().arg(&self.0)).ok()
    }
}

/// Plays a hosted service or a proxy. Dropping it stops it from accepting connections.
#[derive(Debug)]
pub struct StandIn {
    addr: SocketAddr,
    is_stopped: Arc<AtomicBool>,
}

impl StandIn {
    /// `open` makes the handler of each new connection, which gives the reply to a command, or `None` to
    /// hang up.
    pub fn start<H>(open: impl Fn() -> H + Send + 'static) -> Self
    where
        H: FnMut(Command) -> Option<Value> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free loopback port");
        let (addr, is_stopped) =
            (listener.local_addr().expect("bound"), Arc::new(AtomicBool::new(false)));
        let stop = is_stopped.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !stop.load(SeqCst)) {
                let handler = open();
                thread::spawn(move || serve(&client, handler));
            }
        });
        Self { addr, is_stopped }
    }

    /// Stands before `server`, and lets no script call `command`, as some hosts do.
    pub fn forbidding_in_scripts(command: &str, server: &RedisServer) -> Self {
        let guard = format!(
            "local real, refusal = redis, {{ err = 'ERR This Redis command is not allowed from script' }} \
             local redis = setmetatable({{ \
               call = function(name, ...) if name == '{command}' then error(refusal) end return real.call(name, ...) end, \
               pcall = function(name, ...) return name == '{command}' and refusal or real.pcall(name, ...) end, \
             }}, {{ __index = real }}) "
        );
        let client = redis::Client::open(server.url()).expect("a valid URL");
        // The scripts' hashes as the client knows them, and as the server does.
        let hashes = Arc::new(Mutex::new(HashMap::new()));
        Self::start(move || {
            let (mut server, guard, hashes) =
                (client.get_connection().ok(), guard.clone(), hashes.clone());
            move |mut command: Command| {
                let hash = |source: &[u8]| {
                    redis::Script::new(&String::from_utf8_lossy(source))
                        .get_hash()
                        .as_bytes()
                        .to_vec()
                };
                if command.is("EVALSHA") {
                    command.0[1] =
                        hashes.lock().get(&command.0[1]).unwrap_or(&command.0[1]).clone();
                } else if command.is("EVAL") || command.is("SCRIPT") {
                    let at = if command.is("EVAL") { 1 } else { 2 };
                    let guarded = [guard.as_bytes(), &command.0[at]].concat();
                    hashes.lock().insert(hash(&command.0[at]), hash(&guarded));
                    command.0[at] = guarded;
                }
                command.send(server.as_mut()?)
            }
        })
    }

    /// `redis://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("redis://{}", self.addr)
    }

    /// The reply that is the error `text`.
    pub fn error(text: &str) -> Value {
        parse_redis_value(format!("-{text}\r\n").as_bytes()).expect("one line")
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.is_stopped.store(true, SeqCst);
        // Only a connection wakes a blocked `accept`.
        let _ = TcpStream::connect(self.addr);
    }
}

fn serve(mut client: &TcpStream, mut handler: impl FnMut(Command) -> Option<Value>) -> Option<()> {
    client.set_nodelay(true).ok()?;
    let mut parser = Parser::new();
    loop {
        let command = from_redis_value(parser.parse_value(client).ok()?).ok()?;
        client.write_all(&resp::encode(&handler(Command(command))?)).ok()?;
    }
}
