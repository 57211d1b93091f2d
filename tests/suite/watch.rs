//! A gate that follows its file.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use limiter_testkit::eventually_async;
use limiter_tower::Gate;
use tempfile::TempDir;

use crate::harness::{PATIENCE, Rig, Server, Site, Store, one_limit};

cases!(both_stores:
    saving_by_rename_is_seen,
    a_swapped_symlink_is_seen,
    a_bad_file_is_reported_and_the_old_rules_stay,
);

fn file(rig: &Rig, count: u64) -> String {
    let rules = one_limit(&format!("rate = '{count}/day'"));
    match rig.kind() {
        Store::Memory => rules,
        Store::Redis => {
            let url = rig.redis().url();
            format!("store = {{ url = '{url}', prefix = 'watch', timeout = '30s' }}\n{rules}")
        }
    }
}

/// Spends one of the five that the file allows.
async fn serve(rig: &Rig, path: &Path) -> (Server, Gate) {
    let gate = Gate::from_file(path).unwrap();
    gate.watch(path).unwrap();
    let server = rig.serve_site(Site::behind(&gate));
    assert_eq!(server.get("/").await.left_of(), (4, 5));
    (server, gate)
}

async fn until_reloads(gate: &Gate, count: u64) {
    eventually_async("it reloads", PATIENCE, async || gate.snapshot().reloads == count).await;
}

async fn saving_by_rename_is_seen(rig: &Rig) {
    let folder = TempDir::new().unwrap();
    let [path, draft] = ["limits.toml", "draft"].map(|name| folder.path().join(name));
    fs::write(&path, file(rig, 5)).unwrap();
    let (server, gate) = serve(rig, &path).await;
    for (reloads, count, left) in [(1, 7, 5), (2, 9, 6)] {
        fs::write(&draft, file(rig, count)).unwrap();
        fs::rename(&draft, &path).unwrap();
        until_reloads(&gate, reloads).await;
        assert_eq!(server.get("/").await.left_of(), (left, count));
    }
}

/// As Kubernetes updates a mounted ConfigMap.
async fn a_swapped_symlink_is_seen(rig: &Rig) {
    let folder = TempDir::new().unwrap();
    let at = |name: &str| folder.path().join(name);
    let publish = |version: &str, count| {
        fs::create_dir(at(version)).unwrap();
        fs::write(at(version).join("limits.toml"), file(rig, count)).unwrap();
        symlink(version, at("..data_tmp")).unwrap();
        fs::rename(at("..data_tmp"), at("..data")).unwrap();
    };
    publish("..1", 5);
    symlink("..data/limits.toml", at("limits.toml")).unwrap();
    let (server, gate) = serve(rig, &at("limits.toml")).await;
    publish("..2", 9);
    fs::remove_dir_all(at("..1")).unwrap();
    until_reloads(&gate, 1).await;
    assert_eq!(server.get("/").await.left_of(), (7, 9));
}

async fn a_bad_file_is_reported_and_the_old_rules_stay(rig: &Rig) {
    let folder = TempDir::new().unwrap();
    let (path, next) = (folder.path().join("limits.toml"), file(rig, 9));
    fs::write(&path, file(rig, 5)).unwrap();
    let (server, gate) = serve(rig, &path).await;
    let broken = next.replace("/day", "/dya");
    let (mid_line, before_routes) =
        (&next[..next.len() - 4], &next[..next.find("routes").unwrap()]);
    for (text, left) in [(&*broken, 3), ("", 2), (mid_line, 1), (before_routes, 0)] {
        let before = gate.snapshot().reload_error;
        fs::write(&path, text).unwrap();
        let reported = async || gate.snapshot().reload_error != before;
        eventually_async(&format!("{text:?} is reported"), PATIENCE, reported).await;
        assert_eq!(server.get("/").await.left_of(), (left, 5));
    }
    fs::write(&path, next).unwrap();
    until_reloads(&gate, 1).await;
    assert_eq!((server.get("/").await.left_of(), gate.snapshot().reload_error), ((3, 9), None));
}
