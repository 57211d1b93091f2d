//! Passwords that change or expire while a service runs.

use std::fs;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use limiter_testkit::redis::{self, Value};
use limiter_testkit::{Command, Logs, RedisServer, StandIn, eventually_async};
use limiter_tower::{Credentials, Gate, Lock, Redis, StoreConfig, StoreErrorKind};
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use crate::support::*;

fn file_with(text: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}

fn as_app(url: String) -> StoreConfig {
    StoreConfig::url(url, PREFIX).username("app")
}

type Password = Mutex<Vec<u8>>;

/// A stand-in, and the password that each of its open connections has last logged in with.
struct Logins {
    stand_in: StandIn,
    connections: Arc<Mutex<Vec<Weak<Password>>>>,
}

impl Logins {
    fn watch(server: &RedisServer) -> Self {
        let (client, connections) =
            (redis::Client::open(server.url()).unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let list = connections.clone();
        let stand_in = StandIn::start(move || {
            let (mut server, password) = (client.get_connection().ok(), Arc::<Password>::default());
            list.lock().push(Arc::downgrade(&password));
            move |command: Command| {
                let reply = command.send(server.as_mut()?)?;
                if command.is("AUTH") && reply == Value::Okay {
                    password.lock().clone_from(command.0.last()?);
                }
                Some(reply)
            }
        });
        Self { stand_in, connections }
    }

    /// Waits until every connection has a password that `is_new`, and asserts that none was made for that.
    async fn all_renew(&self, is_new: impl Fn(&str) -> bool) {
        let before = self.connections.lock().len();
        eventually_async("all connections have logged in again", PATIENCE, async || {
            let open =
                Vec::from_iter(self.connections.lock().iter().filter_map(|own| own.upgrade()));
            assert!(open.len() >= 2);
            open.iter().all(|password| is_new(&String::from_utf8_lossy(&password.lock())))
        })
        .await;
        assert_eq!(self.connections.lock().len(), before);
    }
}

#[tokio::test]
async fn a_password_file_is_read_for_each_new_connection() {
    let (server, file) = (RedisServer::start(), file_with("\u{feff}first-one \r\n"));
    server.set_user("app", "first-one", ACL);
    let location =
        format!("url = '{}'\nusername = 'app'\npassword_file = {:?}", server.url(), file.path());
    let site = Site::new(&location, "limits.api.rate = '3/day'\nroutes.'*'.limits = ['api']");
    assert_eq!(site.passes("/", 2).await, 2);

    server.set_user("app", "second-one", ACL);
    fs::write(&file, "second-one\n").unwrap();
    server.run("CLIENT KILL USER app");
    eventually_async("Redis is in use", PATIENCE, async || site.0.ready().await.is_ok()).await;
    assert_eq!(site.passes("/", 2).await, 1);
}

#[tokio::test]
async fn idle_connections_log_in_again_even_if_the_server_is_told_last() {
    let (server, file) = (RedisServer::start(), file_with("first-one"));
    server.set_user("app", "first-one", ACL);
    let (logins, logs) = (Logins::watch(&server), Logs::all_threads());
    let redis = store(as_app(logins.stand_in.url()).password_file(file.path()));
    let limiter = limiter(&redis, 5);
    redis.ready().await.unwrap();
    assert_eq!(passes(&limiter, "ann", 2).await, 2);

    fs::write(&file, "second-one").unwrap();
    let was_rejected = async || server.query::<Value>("ACL LOG") != Value::Array(Vec::new());
    eventually_async("the new password is tried", PATIENCE, was_rejected).await;
    assert_eq!(passes(&limiter, "ann", 1).await, 1);
    until_logged(&logs, &["rejects the new password"]).await;
    // A lock has a connection of its own, which is new.
    server.run("ACL SETUSER app +set");
    assert!(
        Lock::new(&redis, "jobs")
            .unwrap()
            .try_acquire(1)
            .await
            .unwrap()
            .unwrap()
            .release()
            .await
            .unwrap()
    );
    server.run("ACL SETUSER app >second-one <first-one");
    logins.all_renew(|password| password == "second-one").await;

    // A file that is being replaced may be missing for a moment.
    file.close().unwrap();
    server.run("CLIENT KILL USER app");
    eventually_async("Redis is in use", PATIENCE, async || redis.ready().await.is_ok()).await;
    until_answered(&limiter, "ann").await;
    assert_eq!(passes(&limiter, "ann", 3).await, 2);
}

/// A hook that issues `token-1`, `token-2` and so on, and the number of its calls.
fn issuing(
    server: &Arc<RedisServer>,
    config: StoreConfig,
    valid_for: Duration,
) -> (StoreConfig, Arc<AtomicUsize>) {
    let (server, calls) = (server.clone(), Arc::new(AtomicUsize::new(0)));
    let count = calls.clone();
    let config = config.credentials(move || {
        let token = format!("token-{}", count.fetch_add(1, SeqCst) + 1);
        server.run(&format!("ACL SETUSER app on >{token} {ACL}"));
        async move { Ok::<_, String>(Credentials::new(token).username("app").valid_for(valid_for)) }
    });
    (config, calls)
}

#[tokio::test]
async fn a_hooks_token_is_renewed_on_open_connections_before_it_expires() {
    let server = Arc::new(RedisServer::start());
    let logins = Logins::watch(&server);
    let (config, calls) =
        issuing(&server, StoreConfig::url(logins.stand_in.url(), PREFIX), Duration::from_secs(4));
    let redis = store(config);
    let limiter = limiter(&redis, 5);
    assert_eq!(passes(&limiter, "ann", 2).await, 2);
    redis.ready().await.unwrap();
    let issued = calls.load(SeqCst);
    logins.all_renew(|token| token["token-".len()..].parse::<usize>().unwrap() > issued).await;
    assert_eq!(passes(&limiter, "ann", 4).await, 3);
}

#[tokio::test]
async fn a_hook_is_called_early_only_when_its_token_is_rejected() {
    let server = Arc::new(RedisServer::start());
    let (config, calls) =
        issuing(&server, StoreConfig::url(server.url(), PREFIX), Duration::from_secs(900));
    let redis = store(config);
    let limiter = limiter(&redis, 5);
    assert_eq!(passes(&limiter, "ann", 2).await, 2);
    redis.ready().await.unwrap();
    assert_eq!(calls.load(SeqCst), 1);

    server.run("ACL DELUSER app");
    eventually_async("the hook is called", PATIENCE, async || calls.load(SeqCst) > 1).await;
    recovers(&limiter, "ann").await;
    assert_eq!(passes(&limiter, "ann", 4).await, 3);
}

#[tokio::test]
async fn a_hook_that_fails_or_panics_is_reported_and_called_again() {
    let (server, logs, calls) =
        (RedisServer::start(), Logs::all_threads(), Arc::new(AtomicUsize::new(0)));
    server.set_user("app", "the-token", ACL);
    let stage = calls.clone();
    let redis = store(as_app(server.url()).credentials(move || {
        std::future::ready(match stage.load(SeqCst) {
            0 => Err("the identity service is away"),
            1 => panic!("a planted panic"),
            _ => Ok(Credentials::new("the-token")),
        })
    }));
    let error = redis.ready().await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Authentication);
    assert!(error.to_string().contains("the identity service is away"), "{error}");
    until_logged(&logs, &["cannot renew", "the identity service is away"]).await;
    calls.store(1, SeqCst);
    let has_panicked = async || redis.ready().await.unwrap_err().to_string().contains("panicked");
    eventually_async("the panic is reported", PATIENCE, has_panicked).await;
    calls.store(2, SeqCst);
    until_answered(&limiter(&redis, 5), "ann").await;
    assert!(!format!("{:?}{}", Credentials::new("the-token"), logs.text()).contains("the-token"));
}

#[test]
fn a_password_that_cannot_be_used_fails_the_load_with_the_cause() {
    let server = RedisServer::start();
    let files = [
        file_with(" \n"),
        file_with("hunter2\nother"),
        file_with(vec![b'a'; 70_000]),
        file_with([0xff, 0xfe]),
    ];
    let paths = files.iter().map(NamedTempFile::path).chain(["hunter2".as_ref()]);
    for (path, cause) in paths.zip(["empty", "several lines", "64 KiB", "UTF-8", "No such file"]) {
        let text =
            format!("[store]\nurl = '{}'\nprefix = 'shop'\npassword_file = {path:?}", server.url());
        let error = Gate::from_toml(&text).unwrap_err();
        assert!(
            error.to_string().contains("store.password_file") && error.to_string().contains(cause),
            "{error}"
        );
        assert_hides(&error, "hunter2");
    }
    let both = as_app(server.url()).password_env("HOME").password_file(files[0].path());
    assert!(Redis::new(both).unwrap_err().to_string().contains("only one of"));
}
