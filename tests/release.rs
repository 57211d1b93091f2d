//! What no rule names any more is released. Allocations are counted per thread.

use limiter_tower::{Config, Gate};

#[test]
fn a_limit_that_a_reload_removes_gives_its_memory_back() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let mut kept = None;
    let counted = allocation_counter::measure(|| {
        let gate =
            Gate::from_toml("limits.big.rate = '1/day'\nroutes.'*'.limits = ['big']").unwrap();
        let limit = gate.limit("big").unwrap();
        (0..200_000).for_each(|key| assert!(runtime.block_on(limit.check(key)).is_ok()));
        for round in 0..3 {
            let routes = (0..2_000 * (2 - round) + 1)
                .map(|n| format!("routes.'/{round}/{n}'.exempt = true\n"));
            gate.reload(Config::from_toml(&routes.collect::<String>()).unwrap()).unwrap();
        }
        kept = Some(gate);
    });
    assert!(counted.bytes_max > 5_000_000, "{counted:?}");
    assert!(counted.bytes_current < 50_000, "{counted:?}");
}
